"""k-means and inverted-file search with float32 answers, on a GPU or the CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ivfkit.backend.errors import DeviceError
    from ivfkit.building import build, from_faiss, load, train_centroids
    from ivfkit.estimators.kmeans import KMeans
    from ivfkit.estimators.minibatch import MiniBatchKMeans
    from ivfkit.estimators.neighbors import KNeighborsTransformer
    from ivfkit.files.vectors import read_vectors
    from ivfkit.health import HealthReport
    from ivfkit.index import IVFIndex
    from ivfkit.search.results import RadiusResult, RecallCurve, SearchResult
    from ivfkit.search.selection import Selection

# Loaded on first use: NumPy, Numba and scikit-learn each take longer to import than `--help` may.
_MODULES = {
    "DeviceError": "backend.errors",
    "HealthReport": "health",
    "IVFIndex": "index",
    "KMeans": "estimators.kmeans",
    "KNeighborsTransformer": "estimators.neighbors",
    "MiniBatchKMeans": "estimators.minibatch",
    "RadiusResult": "search.results",
    "RecallCurve": "search.results",
    "SearchResult": "search.results",
    "Selection": "search.selection",
    "build": "building",
    "from_faiss": "building",
    "load": "building",
    "read_vectors": "files.vectors",
    "train_centroids": "building",
}

__all__ = [
    "DeviceError", "HealthReport", "IVFIndex", "KMeans", "KNeighborsTransformer", "MiniBatchKMeans", "RadiusResult",
    "RecallCurve", "SearchResult", "Selection", "build", "from_faiss", "load", "read_vectors", "train_centroids",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "distributed":
        return import_module("ivfkit.distributed")
    if name not in _MODULES:
        raise AttributeError(f"module 'ivfkit' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"ivfkit.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
