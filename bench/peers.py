"""Faiss, set up fairly."""

import importlib.util

import faiss
import numpy as np


def ivf_flat(centroids: np.ndarray, base: np.ndarray, metric: int = faiss.METRIC_L2) -> faiss.IndexIVFFlat:
    """Over given centroids, with the rows filed by Faiss itself."""
    quantizer = faiss.IndexFlat(base.shape[1], metric)
    quantizer.add(centroids)
    index = faiss.IndexIVFFlat(quantizer, base.shape[1], len(centroids), metric)
    index.add(base)
    return index


def filled(index: faiss.Index, base: np.ndarray) -> faiss.Index:
    index.train(base)
    index.add(base)
    return index


def trained(base: np.ndarray, description: str) -> faiss.Index:
    return filled(faiss.index_factory(base.shape[1], description), base)


def flat(base: np.ndarray) -> faiss.Index:
    return trained(base, "Flat")


def is_installed(package: str) -> bool:
    """Says so if not, since the figures then have one peer fewer."""
    found = importlib.util.find_spec(package) is not None
    if not found:
        print(f"{package} is not installed, and is left out", flush=True)
    return found
