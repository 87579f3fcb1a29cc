"""Faiss, set up fairly."""

import faiss
import numpy as np


def ivf_flat(centroids: np.ndarray, base: np.ndarray, metric: int = faiss.METRIC_L2) -> faiss.IndexIVFFlat:
    """Over given centroids, with the rows filed by Faiss itself."""
    quantizer = faiss.IndexFlat(base.shape[1], metric)
    quantizer.add(centroids)
    index = faiss.IndexIVFFlat(quantizer, base.shape[1], len(centroids), metric)
    index.add(base)
    return index


def trained(base: np.ndarray, description: str) -> faiss.Index:
    index = faiss.index_factory(base.shape[1], description)
    index.train(base)
    index.add(base)
    return index


def flat(base: np.ndarray) -> faiss.Index:
    return trained(base, "Flat")
