"""Small problems of every awkward shape."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from tests.reference import METRICS, filled


def _two_far_groups(random, shape):
    return random.standard_normal(shape) + random.choice([-1e4, 1e4], (shape[0], 1))


SHAPES = {
    "normal": lambda random, shape: random.standard_normal(shape),
    "lattice": lambda random, shape: random.integers(-1, 2, shape),  # Ties, copies, zeros and boundaries.
    "far": lambda random, shape: random.standard_normal(shape) + 1e5,
    "two far groups": _two_far_groups,
    "heavy tails": lambda random, shape: random.standard_cauchy(shape),
    "mixed scales": lambda random, shape: (
        random.standard_normal(shape) * 10.0 ** random.integers(-12, 12, (shape[0], 1))
    ),
    "signs": lambda random, shape: random.choice([-1, 1], (shape[0], 1)) + 1e-3 * random.standard_normal(shape),
    "huge": lambda random, shape: random.uniform(-1e16, 1e16, shape),
    "tiny": lambda random, shape: random.choice([-1, 1], shape) * random.uniform(1e-15, 2e-15, shape),
    "a line": lambda random, shape: random.standard_normal((shape[0], 1)) * np.linspace(1, 2, shape[1]),
}


class Problem(NamedTuple):
    shape: str
    metric: str
    k: int
    rows: np.ndarray
    queries: np.ndarray
    centroids: np.ndarray

    def index(self, device, bits=8):
        return filled(self.centroids, self.rows, metric=self.metric, bits=bits, device=device)


@st.composite
def problems(draw, metrics=METRICS):
    """Centroids repeat, which leaves cells empty, and some rows and queries lie halfway between two."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape, metric = random.choice(list(SHAPES)), random.choice(metrics)
    dim, count, nlist = random.choice([1, 2, 3, 8, 9, 31, 33, 64, 130]), random.integers(1, 400), random.integers(1, 25)
    rows, queries, centroids = (SHAPES[shape](random, (n, dim)).astype(np.float32) for n in (count, 9, nlist))
    centroids[~centroids.any(axis=1), 0] = 1
    centroids = centroids[random.integers(nlist, size=nlist)]
    for points in (rows[::3], queries[::3]):
        points[:] = centroids[random.integers(nlist, size=(2, len(points)))].mean(axis=0)
    queries[1] = rows[-1]
    return Problem(str(shape), str(metric), int(random.choice([1, 2, 10, 70])), rows, queries, centroids)
