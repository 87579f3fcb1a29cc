"""The trainer: k-means for clustering and for an index, for every backend."""
