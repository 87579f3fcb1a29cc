"""Kinds of query that a recall must hold for. Each makes a trial from any rows, and queries like them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import ivfkit

_TOPICS = 10


class Trial(NamedTuple):
    rows: np.ndarray
    queries: np.ndarray
    trained_on: int | None = None  # The rows after these are added to the built index.
    allowed: np.ndarray | None = None

    def index(self, **settings: object) -> ivfkit.IVFIndex:
        index = ivfkit.build(self.rows[: self.trained_on], **settings)
        index.add(self.rows[len(index) :])
        return index


Kind = Callable[[np.ndarray, np.ndarray], Trial]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(len(shape) + shape[0]).standard_normal(shape, np.float32)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30)


def _copied(rows: np.ndarray, times: int, noise: float) -> np.ndarray:
    copies = np.tile(rows[: len(rows) // min(times, 4)], (times, 1))[: 2 * len(rows)]
    return copies + noise * np.linalg.norm(copies, axis=1, keepdims=True) * _unit(_normal(*copies.shape))


def _topic(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Queries of one topic, its other rows, and the rows of the other topics."""
    labels = ivfkit.KMeans(_TOPICS, random_state=0, max_iter=20, n_init=1, device="cpu").fit_predict(rows)
    inside = labels == np.argsort(np.bincount(labels))[_TOPICS // 2]
    return *np.split(rows[inside], [min(count, inside.sum() // 2)]), rows[~inside]


def ordinary(rows: np.ndarray, queries: np.ndarray) -> Trial:
    return Trial(rows, queries)


def twins(rows: np.ndarray, queries: np.ndarray) -> Trial:
    return Trial(_copied(rows, 2, 1e-6), queries)


def loose_twins(rows: np.ndarray, queries: np.ndarray) -> Trial:
    return Trial(_copied(rows, 2, 1e-2), queries)


def twelve_copies(rows: np.ndarray, queries: np.ndarray) -> Trial:
    return Trial(_copied(rows[: len(rows) // 2], 12, 1e-3), queries)


def twenty_equal_units(rows: np.ndarray, queries: np.ndarray) -> Trial:
    return Trial(np.tile(_unit(rows[: len(rows) // 10]), (20, 1)), _unit(queries))


def excluded_topic(rows: np.ndarray, queries: np.ndarray) -> Trial:
    asked, inside, outside = _topic(rows, len(queries))
    return Trial(np.vstack([outside, inside]), asked, allowed=np.arange(len(outside)))


def absent_topic(rows: np.ndarray, queries: np.ndarray) -> Trial:
    asked, _, outside = _topic(rows, len(queries))
    return Trial(outside, asked)


def new_topic(rows: np.ndarray, queries: np.ndarray) -> Trial:
    asked, inside, outside = _topic(rows, len(queries))
    return Trial(np.vstack([outside, inside[: len(outside) // 49]]), asked, len(outside))


def other_modality(rows: np.ndarray, queries: np.ndarray) -> Trial:
    """Like text against images: the two lie in cones of their own, and agree only in part."""
    centre, dim = rows.mean(axis=0), rows.shape[1]
    rotation = np.linalg.qr(_normal(dim, dim))[0]
    u, v, (a, b) = _unit(rows - centre), _unit(queries - centre), rotation[:2]
    return Trial(_unit(u + a), _unit(0.6 * v + 0.8 * v @ rotation + b))


def noise(rows: np.ndarray, queries: np.ndarray) -> Trial:
    return Trial(rows, rows.mean(axis=0) + rows[:5000].std(axis=0) * _normal(*queries.shape))


def blends(rows: np.ndarray, queries: np.ndarray) -> Trial:
    """Means of three unrelated queries, like a user's taste."""
    return Trial(rows, (queries + np.roll(queries, 1, axis=0) + np.roll(queries, 2, axis=0)) / 3)


def far_out(rows: np.ndarray, queries: np.ndarray) -> Trial:
    return Trial(rows, 4 * queries - 3 * rows.mean(axis=0))


def half_blanked(rows: np.ndarray, queries: np.ndarray) -> Trial:
    return Trial(rows, queries * (np.arange(rows.shape[1]) < rows.shape[1] / 2))


def disguised_rows(rows: np.ndarray, queries: np.ndarray) -> Trial:
    return Trial(rows, 0.7 * rows[: len(queries)] + 0.3 * queries)


def longer_rows(rows: np.ndarray, queries: np.ndarray) -> Trial:
    """A few rows come later at three times the length, which under ip makes them everyone's neighbours."""
    return Trial(np.vstack([rows, 3 * rows[: len(rows) // 50]]), queries, len(rows))


def random_filter(rows: np.ndarray, queries: np.ndarray) -> Trial:
    return Trial(rows, queries, allowed=np.flatnonzero(_normal(len(rows)) > 0.7))


def slab_filter(rows: np.ndarray, queries: np.ndarray) -> Trial:
    """The rows on one side of a plane, which cuts through most cells."""
    return Trial(rows, queries, allowed=np.argsort(rows @ _normal(rows.shape[1]))[: len(rows) // 3])


def outlier_filter(rows: np.ndarray, queries: np.ndarray) -> Trial:
    """The longest rows, which lie in every part of the data but are typical of none."""
    return Trial(rows, queries, allowed=np.argsort(np.linalg.norm(rows, axis=1))[-len(rows) // 10 :])


def drift(rows: np.ndarray, queries: np.ndarray) -> Trial:
    """A third of the rows come later, from half of the data that the centroids never saw."""
    direction = rows[0] - rows[1]
    cut = np.median(rows @ direction)
    early, late = rows[rows @ direction < cut], rows[rows @ direction >= cut]
    return Trial(
        np.vstack([early, late[::2]]),
        np.vstack([queries[queries @ direction >= cut], late[1::2]])[: len(queries)],
        len(early),
    )


def recall_of(index: ivfkit.IVFIndex, found: ivfkit.SearchResult, truth: ivfkit.SearchResult) -> float:
    """A row counts if it is no worse than the true k-th, so ties do not matter."""
    sign, k = -1 if index.metric == "ip" else 1, found.ids.shape[1]
    return float((sign * found.distances <= sign * truth.distances[:, k - 1 : k]).mean())


LIKE_THE_ROWS: tuple[Kind, ...] = (ordinary, twins, loose_twins, twelve_copies, twenty_equal_units)
UNLIKE_THE_ROWS: tuple[Kind, ...] = (
    *(excluded_topic, absent_topic, new_topic, other_modality),
    *(
        noise,
        blends,
        far_out,
        half_blanked,
        disguised_rows,
        longer_rows,
        random_filter,
        slab_filter,
        outlier_filter,
        drift,
    ),
)
TOLERANCES = dict.fromkeys(LIKE_THE_ROWS, 0.01) | dict.fromkeys(UNLIKE_THE_ROWS, 0.02)
