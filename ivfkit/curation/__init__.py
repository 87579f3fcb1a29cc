"""Cleaning a set of vectors."""
