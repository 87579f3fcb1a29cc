"""Reading and writing indexes, vectors and results."""
