"""k-means and inverted-file search with float32 answers, on a GPU or the CPU."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ivfkit.backend.errors import DeviceError
    from ivfkit.curation.duplicates import find_duplicates
    from ivfkit.estimators.kmeans import KMeans
    from ivfkit.estimators.minibatch import MiniBatchKMeans
    from ivfkit.estimators.neighbors import KNeighborsTransformer, RadiusNeighborsTransformer
    from ivfkit.index.building import build, from_faiss, load, open, train_centroids
    from ivfkit.index.health import HealthReport
    from ivfkit.index.ivf_index import IVFIndex
    from ivfkit.io.metadata import read_metadata
    from ivfkit.io.vectors import read_vectors
    from ivfkit.search.results import RadiusResult, RecallCurve, SearchResult
    from ivfkit.search.selection import Selection

# Loaded on first use: NumPy, Numba and scikit-learn each take longer to import than `--help` may.
_MODULES = {
    "DeviceError": "backend.errors",
    "HealthReport": "index.health",
    "IVFIndex": "index",
    "KMeans": "estimators.kmeans",
    "KNeighborsTransformer": "estimators.neighbors",
    "MiniBatchKMeans": "estimators.minibatch",
    "RadiusNeighborsTransformer": "estimators.neighbors",
    "RadiusResult": "search.results",
    "RecallCurve": "search.results",
    "SearchResult": "search.results",
    "Selection": "search.selection",
    "build": "index.building",
    "find_duplicates": "curation.duplicates",
    "from_faiss": "index.building",
    "load": "index.building",
    "open": "index.building",
    "read_metadata": "io.metadata",
    "read_vectors": "io.vectors",
    "train_centroids": "index.building",
}

__all__ = [
    "DeviceError", "HealthReport", "IVFIndex", "KMeans", "KNeighborsTransformer", "MiniBatchKMeans",
    "RadiusNeighborsTransformer", "RadiusResult", "RecallCurve", "SearchResult", "Selection", "build",
    "find_duplicates", "from_faiss", "load", "open", "read_metadata", "read_vectors", "train_centroids",
]  # fmt: skip


def __getattr__(name: str) -> object:
    if name == "distributed":
        return import_module("ivfkit.distributed")
    if name not in _MODULES:
        raise AttributeError(f"module 'ivfkit' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"ivfkit.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
