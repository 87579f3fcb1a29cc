"""Coding and scanning with one bit a dimension, as `backend/signs.py` describes."""
