"""The CUDA backend. Nothing here imports CuPy until a GPU is opened."""
