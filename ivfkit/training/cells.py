"""Centroids for an index, which are judged by the rows a search must scan, not by inertia.

Lloyd rounds on a sample, with three changes. Most rounds compare a row only with the centroids
around its own. Centroids of tiny cells move into oversized ones. Outliers pull on nothing.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np

from ivfkit._core.arguments import whole_number
from ivfkit._core.arrays import Array, to_host
from ivfkit._core.metrics import L2, Metric
from ivfkit._core.progress import Progress
from ivfkit.backend.base import Backend
from ivfkit.backend.codecs import for_rows
from ivfkit.backend.means import means
from ivfkit.backend.packing import Centroids, Groups, no_results
from ivfkit.backend.table import BLOCK_ROWS
from ivfkit.backend.tally import FixedPoint
from ivfkit.inputs.precision import check_rounding
from ivfkit.inputs.rows import Rows, check_scale
from ivfkit.training.balancing import Bounds, Members, evened

FEWEST_ROWS_A_CENTROID = 39
SAMPLE_ROWS_A_CENTROID = 256
_SAMPLE_BYTES_ON_DISK = 256 << 20
_SMALLEST_STAGE = 4096
_ALWAYS_FULL_UP_TO = 64
_EVEN = Bounds(0.6, 1.5)
_OUTLIER_KEY = 25  # Times the key that nine rows in ten are within.


class Stage(NamedTuple):
    rows_a_centroid: int
    neighbours: int  # The most centroids that a row is compared with, after the first round.
    rounds: int
    evening_rounds: int  # The first rounds, after which centroids may move between cells.
    settled_below: float  # The stage ends at its second round if that moves a smaller share of the rows.


# The long early moves need few rows to guide them. Only weak clusters repay many rounds on all.
_STAGES = (Stage(48, 32, 9, 9, 0), Stage(SAMPLE_ROWS_A_CENTROID, 64, 8, 6, 0.15))


class _Run(NamedTuple):
    """What the stages share."""

    backend: Backend
    sums_in: FixedPoint
    spherical: bool
    random: np.random.Generator
    bar: Progress


def default_nlist(rows: int, dim: int = 1, bits: int = 8) -> int:
    factor = 1 if for_rows(dim, bits).is_proven else 2
    return max(1, min(round(factor * math.sqrt(rows)), rows // FEWEST_ROWS_A_CENTROID))


class Plan(NamedTuple):
    nlist: int
    training_rows: int


def plan(nlist: object, rows: int, dim: int, bits: int, is_on_disk: bool = False) -> Plan:
    """An index on disk may be larger than memory, so its sample is limited."""
    room = _SAMPLE_BYTES_ON_DISK // (4 * dim) if is_on_disk else rows
    usual = min(default_nlist(rows, dim, bits), max(room // FEWEST_ROWS_A_CENTROID, 1))
    chosen = _checked_nlist(usual if nlist is None else nlist, rows, usual)
    return Plan(chosen, min(rows, SAMPLE_ROWS_A_CENTROID * chosen, max(room, FEWEST_ROWS_A_CENTROID * chosen)))


def _checked_nlist(nlist: object, rows: int, usual: int) -> int:
    if rows == 0:
        raise ValueError("there are no rows to train on")
    nlist = whole_number("nlist", nlist)
    if nlist > rows:
        raise ValueError(f"nlist {nlist} is more than the {rows} rows to train on")
    if nlist > usual and rows < FEWEST_ROWS_A_CENTROID * nlist:
        warnings.warn(
            f"nlist {nlist} leaves {rows / nlist:.3g} of the {rows} training rows for each centroid; at least "
            f"{FEWEST_ROWS_A_CENTROID} are advised, so lower nlist or give more rows",
            stacklevel=5,
        )
    return int(nlist)


def sample_numbers(rows: int, size: int, seed: int) -> np.ndarray:
    """Which rows to train on: drawn across all of them, and ascending."""
    return np.sort(np.random.default_rng([seed, 0]).choice(rows, size, replace=False, shuffle=False))


def checked_sample(backend: Backend, rows: Rows, size: int, seed: int) -> Array:
    largest = rows.largest_magnitude(backend)
    check_scale(largest, rows.name)
    check_rounding(rows, largest)
    numbers = sample_numbers(rows.count, size, seed)
    if len(numbers) == rows.count:
        return rows.convert(backend, slice(None))
    sample = backend.xp.empty((len(numbers), rows.dim), np.float32)
    for part in Rows(sample).chunks(backend, 28 * rows.dim):
        sample[part] = rows.convert(backend, numbers[part])
    return sample


def train_cells(backend: Backend, sample: Array, nlist: int, metric: Metric, seed: int, progress: bool | None) -> Array:
    random = np.random.default_rng([seed, 1])
    sample = metric.prepared(backend, sample)
    sums_in = FixedPoint.covering(*backend.magnitudes(sample), len(sample))
    centroids = sample[backend.asarray(random.choice(len(sample), nlist, replace=False))]
    centroids = _with_directions(centroids) if metric.spherical else centroids
    with Progress("Training", sum(stage.rows_a_centroid * stage.rounds for stage in _STAGES), progress) as bar:
        run = _Run(backend, sums_in, metric.spherical, random, bar)
        for stage in _STAGES:
            rows, size = sample, max(stage.rows_a_centroid * nlist, _SMALLEST_STAGE)
            if size < len(sample) and stage is not _STAGES[-1]:
                rows = sample[backend.asarray(np.sort(random.choice(len(sample), size, replace=False)))]
            centroids = _run_stage(run, stage, rows, centroids)
    return centroids


def _run_stage(run: _Run, stage: Stage, rows: Array, centroids: Array) -> Array:
    backend, sums_in, spherical, random, bar = run
    nlist, origins = len(centroids), centroids
    labels = counted = backend.xp.zeros(0, np.int32)
    sums = backend.xp.zeros(sums_in.shape(nlist + 1, rows.shape[1]), np.int64)  # The last group takes the outliers.
    for number in range(stage.rounds):
        table = Centroids(backend, centroids, L2)
        if number == 0 or nlist <= _ALWAYS_FULL_UP_TO:
            keys, labels = backend.nearest(table, rows)
        else:
            if number == (2 if stage.settled_below else 1):  # Many rounds are to come, and now read memory in order.
                order = backend.asarray(np.argsort(to_host(labels), kind="stable"))
                rows, labels, counted = rows[order], labels[order], counted[order]
            keys, labels = _nearest_nearby(backend, table, origins, rows, labels, stage.neighbours)
        previous, counted = counted, backend.xp.where(keys <= _outlier_limit(keys), labels, np.int32(nlist))
        backend.sum_rows(sums, sums_in, rows, counted, previous if number else None)
        centroids = origins = means(backend, *sums_in.totals(sums[:nlist]), centroids, spherical)
        bar.advance(stage.rows_a_centroid)
        if number == 1 and int((counted != previous).sum()) < stage.settled_below * len(rows):
            break
        if number < stage.evening_rounds:
            members = Members(rows, to_host(counted), to_host(keys))
            centroids = evened(
                backend, origins, np.bincount(members.labels, minlength=nlist)[:nlist], members, _EVEN, random
            )
            centroids = _with_directions(backend.unit_rows(centroids)) if spherical else centroids
    return centroids


def _with_directions(centroids: Array) -> Array:
    """Unit centroids in which any zero vector has become the first axis."""
    centroids[:, 0] += (centroids == 0).all(axis=1)
    return centroids


def _nearest_nearby(
    backend: Backend, table: Centroids, origins: Array, sample: Array, labels: Array, most: int
) -> tuple[Array, Array]:
    """Assign each row among the centroids nearest to the mean of its last cell."""
    count = min(most, BLOCK_ROWS * -(-len(origins) // 256))  # About a sixteenth.
    members = to_host(table.first(origins, count)).ravel()
    groups = table.table_of(Groups(origins, members, np.full(len(origins), count)))
    keys, numbers = no_results(backend, len(sample), 1)
    backend.scan(groups, sample, labels.astype(np.int64)[:, None], keys, numbers)
    return keys[:, 0], numbers[:, 0].astype(np.int32)


def _outlier_limit(keys: Array) -> float:
    some = to_host(keys[:: len(keys) // 4096 + 1])
    some = np.sort(some[some > 0])
    return min(_OUTLIER_KEY * float(some[len(some) * 9 // 10]), 1e38) if len(some) else np.inf
