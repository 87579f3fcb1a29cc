"""Runs kernels/ on the CPU, behind a strict stand-in for CuPy."""
