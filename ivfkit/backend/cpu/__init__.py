"""The CPU backend, and the Numba code behind its primitives."""
