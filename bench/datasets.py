"""Data sets with their float64 truth, cached in $IVFKIT_DATA or ~/.cache/ivfkit-data."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

import ivfkit
from bench import options
from bench.recipes import RECIPES
from ivfkit.cli.demo import clustered_rows
from ivfkit.index.evaluation import squared_distances, true_distances
from ivfkit.training.cells import default_nlist

REAL = ("photosift", "glove100", "fashion", "sentences", "tokens")
JUDGED_QUERIES = 2000
PACKED_ROWS = Path(__file__).parents[1] / "build/carry/photosift.npy"
_NLIST = {"photosift": 1024, "glove100": 1024, "fashion": 256}
_CACHE = Path(os.environ.get("IVFKIT_DATA", Path.home() / ".cache/ivfkit-data"))


def cache_path(name: str, *inputs: np.ndarray) -> Path:
    """Where to keep the outcome of slow work that is not being timed."""
    _CACHE.mkdir(parents=True, exist_ok=True)
    return _CACHE / f"{name}_{hashlib.sha256(b''.join(rows[::7].tobytes() for rows in inputs)).hexdigest()[:12]}"


def cached(name: str, inputs: tuple[np.ndarray, ...], compute: Callable[[], np.ndarray]) -> np.ndarray:
    path = cache_path(name, *inputs).with_suffix(".npy")
    if not path.exists():
        np.save(path, compute())
    return np.load(path)


@dataclass
class Data:
    name: str
    base: np.ndarray
    queries: np.ndarray

    @property
    def nlist(self) -> int:
        return _NLIST.get(self.name, default_nlist(len(self.base)))

    @cached_property
    def index(self) -> ivfkit.IVFIndex:
        return ivfkit.build(self.base, nlist=self.nlist if options.bits == 8 else None, bits=options.bits)

    @property
    def judged(self) -> np.ndarray:
        """The queries that recall is measured on."""
        return self.queries[:JUDGED_QUERIES]

    @cached_property
    def truth(self) -> np.ndarray:
        return cached(
            f"{self.name}_truth", (self.base, self.judged), lambda: true_distances(self.base, self.judged, 100)
        )

    def recall(self, ids: np.ndarray, truth: np.ndarray | None = None) -> float:
        """A neighbour counts if it is no farther than the true k-th, so ties do not matter."""
        truth = self.truth if truth is None else truth
        ids = np.asarray(ids[: len(truth)], np.int64)
        found = squared_distances(self.base, self.queries[: len(ids)], ids)
        return float(((found <= truth[: len(ids), ids.shape[1] - 1, None] * (1 + 1e-6)) & (ids >= 0)).mean())


def generated(rows: int = 200_000, dim: int = 128, queries: int = 10_000) -> Data:
    both = clustered_rows(rows + queries, dim)
    return Data("generated", both[:rows], both[rows:])


def is_made(name: str) -> bool:
    return (_CACHE / f"{name}_query.npy").exists()


def pack_real_rows() -> None:
    """300,000 rows of photosift and then its queries, in under 40 MB, for a machine that has no network."""
    data = load("photosift")
    np.save(PACKED_ROWS, np.vstack([data.base[:300_000], data.queries]).astype(np.uint8))


@lru_cache(4)
def load(name: str) -> Data:
    if name == "generated":
        return generated()
    if name in RECIPES:
        paths = [_CACHE / f"{name}_{part}.npy" for part in ("base", "query")]
        if not is_made(name):
            _CACHE.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as folder:
                for path, rows in zip(paths, RECIPES[name](Path(folder)), strict=True):
                    np.save(path, rows)
        return Data(name, *(np.load(path).astype(np.float32) for path in paths))
    sets = [np.array(ivfkit.read_vectors(name, member=member)[0], np.float32) for member in ("train", "test")]
    import h5py

    with h5py.File(name) as file:
        if file.attrs.get("distance") == "angular":  # On unit vectors, l2 ranks as cosine does.
            sets = [rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30) for rows in sets]
    return Data(Path(name).stem, *sets)
