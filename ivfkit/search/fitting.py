"""Setting the stopping rule: the limits at which every kind of sample query reaches each recall, at least cost."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Doubles, Floats, Ints
from ivfkit.backend.signs import NEARLY_SURE
from ivfkit.backend.stopping import ALWAYS, Rule, Shape
from ivfkit.search import panel as panels
from ivfkit.search.limits import DEPTHS, MISSES, UNKNOWN, Limits, first_rows
from ivfkit.search.panel import Panel, Truth
from ivfkit.search.rounds import cell_scores, first_round
from ivfkit.storage.base import RowSet, Storage

_SOFTNESSES, _LEANS = (1 / 32, 1 / 64, 1 / 128), (0.0, -0.1, 0.15, 0.4)
_CORE = 1.6  # Times the median cell's spread.
_UNUSUAL_COST = 1.15  # The usual shape has guarded best against what the sample misses, so only a real saving ousts it.
_JUDGED_DEPTH, _JUDGED_MISSES = 10, np.searchsorted(MISSES, [0.01, 0.05, 0.05, 0.2])
_DEEP_SHARE = 4  # Deep searches need fewer queries, since each one averages more neighbours.
_THINNING = 7
_FEWEST_MISSES = 4  # A recall that expects fewer misses than this in the sample cannot be told from 1.
_COST_STEP, _COST_STEPS = 16, 1 << 14
_FEWEST_QUERIES, _COSTED_QUERIES = 16, 256

# Limits are raised, against kinds of query that no sample foresees, for as long as that is cheap: while ordinary
# queries scan fewer rows than under a fixed nprobe, and up to a third more than they need.
_OF_FIXED, _OF_NEEDED = 0.97, (1.02, 1.33)


class Margin(NamedTuple):
    """How far a kind's true misses are allowed to exceed those asked for, and by how many standard errors."""

    tolerance: float
    errors: float
    least_errors: float
    optimism: float = 1.0


_GIVEN = Margin(0.01, 3, 0.5)
_STORED = _GIVEN._replace(optimism=1.07)  # Rows that trained the centroids miss less than unseen queries do.
_HARD = Margin(0.02, 3, -0.25, 1.05)  # They too are made from stored rows.
_TOPIC = Margin(0.015, 2, 0, 1.15)  # One topic can be harder than the mean of many.
_NONE = Margin(0, 0, 0)


class Trial(NamedTuple):
    """One kind of query at one k, after its first round."""

    truth: Truth
    k: int
    last: Floats
    worst: Floats
    margin: Margin
    deepest: int  # It binds searches from k to this.

    def scores(self, allowed: RowSet, rule: Rule) -> Ints:
        return cell_scores(allowed, rule, self.truth.routed, self.last, self.worst)

    def limits(self, scores: Ints) -> Doubles:
        """For each of `MISSES`, the least limit that keeps to it."""
        (count, k), margin = (len(scores), self.k), self.margin
        neighbours = -np.sort(-np.take_along_axis(scores, self.truth.cells[:, :k], axis=1), axis=1).ravel()
        order = np.argsort(-neighbours, kind="stable")  # As the limit falls, neighbours are missed in this order.
        mean = np.arange(count * k) / (count * k)
        squares = (np.cumsum(2 * (order % k) + 1) - (2 * (order % k) + 1)) / (count * k * k)
        error = np.sqrt(np.maximum(squares - mean**2, 0) / count)
        feared = mean * margin.optimism + np.maximum(
            margin.least_errors * error, margin.errors * error - margin.tolerance
        )
        missed = np.searchsorted(np.maximum.accumulate(feared), MISSES, side="right") - 1
        limits = neighbours[order][missed].astype(np.float64)
        return (
            limits
            if margin.tolerance > _GIVEN.tolerance
            else np.where(MISSES * count * k < _FEWEST_MISSES, UNKNOWN, limits)
        )


def _truths(storage: Storage, panel: Panel) -> list[Truth]:
    """A shallow one, and a deep one of fewer queries."""
    shallow = panels.true_neighbours(storage, panel, _JUDGED_DEPTH)
    deep = panels.true_neighbours(storage, panel.first(len(panel.routed.queries) // _DEEP_SHARE + 1), DEPTHS[-1])
    return [shallow, deep]


def _trials(storage: Storage, truths: list[Truth], margin: Margin) -> list[Trial]:
    """One for each of `DEPTHS`, but for a depth at which too few of the queries have neighbours to go by."""
    trials = []
    for k in DEPTHS:
        truth = truths[k > _JUDGED_DEPTH]
        if len(truth.cells) >= _FEWEST_QUERIES:
            wanted_rows, most = (
                first_rows(k, storage.count / storage.partition.nlist) + truth.left_out,
                k + int(truth.left_out.max()),
            )
            last, found = first_round(storage.all_rows, truth.routed, wanted_rows, most, NEARLY_SURE)
            trials.append(Trial(truth, k, last, truth.kth_key(found, k), margin, k))
    return trials


def _new_topic_trials(storage: Storage, deep: Truth, share: float, seed: int) -> list[Trial]:
    """A young topic is sparse, so shallow trials get only some of the neighbours, and bind deep searches too.

    They are not really in their new cells, so the true k-th key stands in for the first round's.
    """
    step = _THINNING if storage.partition.metric.is_distance else 1
    dense, some = panels.as_new_topic(storage, deep, share, seed), np.s_[:, step - 1 :: step]
    trials = _trials(storage, [dense._replace(cells=dense.cells[some], keys=dense.keys[some]), dense], _TOPIC)
    trials = [trial._replace(worst=trial.truth.keys[:, trial.k - 1]) for trial in trials]
    return [trial._replace(deepest=DEPTHS[-1]) if trial.k == _JUDGED_DEPTH else trial for trial in trials]


class Costs:
    """The rows that some queries scan, on average, against the limit."""

    def __init__(self, allowed: RowSet, scores: Ints) -> None:
        scores = scores[:_COSTED_QUERIES]
        self._lowest = int(scores.min(where=scores > ALWAYS, initial=-ALWAYS)) - _COST_STEP
        steps = ((scores - self._lowest) // _COST_STEP).clip(0, _COST_STEPS)
        sizes = np.broadcast_to(allowed.eligible / len(scores), scores.shape)
        self._rows = np.bincount(steps.ravel(), sizes.ravel()).cumsum()
        self._limits = self._lowest + _COST_STEP * np.arange(1, len(self._rows) + 1)

    def at(self, limits: Doubles) -> Doubles:
        return np.interp(limits, self._limits, self._rows)

    def limit_for(self, rows: Doubles) -> Doubles:
        return np.interp(rows, self._rows, self._limits)


def _fixed_nprobe_costs(allowed: RowSet, trial: Trial) -> Doubles:
    order = np.argsort(trial.truth.routed.cell_keys, axis=1, kind="stable")
    ranks = np.empty(order.shape, np.int32)
    np.put_along_axis(ranks, order, np.arange(order.shape[1]), axis=1)
    rows = allowed.eligible[order].mean(axis=0).cumsum()
    return np.interp(trial._replace(margin=_NONE).limits(ranks), np.arange(len(rows)), rows)


def _needs(allowed: RowSet, rule: Rule, trials: list[Trial]) -> tuple[Doubles, Costs]:
    """The limits that serve every trial, and what limits cost the first one's queries."""
    scores = trials[0].scores(allowed, rule)
    others = (trial.limits(trial.scores(allowed, rule)) for trial in trials[1:])
    return np.max([trials[0].limits(scores), *others], axis=0), Costs(allowed, scores)


def _table(allowed: RowSet, rule: Rule, trials: list[Trial], insured: bool) -> Doubles:
    """By depth and by misses. A depth at which nothing was measured is searched exactly."""
    table = np.full((len(DEPTHS), len(MISSES)), UNKNOWN)
    for row, depth in zip(table, DEPTHS, strict=True):
        if own := [trial for trial in trials if trial.k <= depth <= trial.deepest]:
            row[:], costs = _needs(allowed, rule, own)
            spent = np.clip(_OF_FIXED * _fixed_nprobe_costs(allowed, own[0]), *np.outer(_OF_NEEDED, costs.at(row)))
            row[:] = np.maximum(row, costs.limit_for(spent * insured))
    return table


def _cost(allowed: RowSet, rule: Rule, trials: list[Trial]) -> float:
    """Of the first trial's queries, at limits that serve them all."""
    limits, costs = _needs(allowed, rule, trials)
    return float(np.exp(np.log(costs.at(limits[_JUDGED_MISSES])).mean()))


def _cheapest_rule(allowed: RowSet, spreads: Floats, trials: list[Trial]) -> Rule:
    """Tries one setting at a time."""
    judged, best = [trial for trial in trials if trial.k == _JUDGED_DEPTH], Shape(_SOFTNESSES[0], 0.0, 1.0)

    @cache
    def cost(shape: Shape) -> float:
        is_unusual = shape.wariness < 1 or shape.core > 0
        return (
            _cost(allowed, Rule(spreads, 0, 0, shape), judged) * (_UNUSUAL_COST if is_unusual else 1) if judged else 0
        )

    best = min((best._replace(softness=softness) for softness in _SOFTNESSES), key=cost)
    best = min((best._replace(lean=lean) for lean in _LEANS), key=cost)
    if allowed.partition.metric.is_distance:
        core = _CORE * float(np.median(spreads[allowed.eligible > 0]))
        best = min(best, best._replace(wariness=0.0), *(Shape(each, 0.0, 1.0, core) for each in _SOFTNESSES), key=cost)
    return Rule(spreads, 0, 0, best)


def _spreads(storage: Storage) -> Floats:
    """A mean of bit patterns is nearly a geometric mean, which outliers hardly move, and is the same in any order."""
    sizes = storage.all_rows.eligible
    sums = storage.spread_sums()
    squares = (
        (np.where(sizes, sums // np.maximum(sizes, 1), sums.sum() // sizes.sum()) << 8)
        .astype(np.int32)
        .view(np.float32)
    )
    return squares if storage.partition.metric.is_distance else np.sqrt(squares)


def fit_limits(storage: Storage, seed: int, given: Floats | None, given_suffice: bool) -> Limits:
    """With `given_suffice`, unfiltered searches are set for those queries alone."""
    allowed, spreads = storage.all_rows, _spreads(storage)
    stored = panels.of_stored_rows(storage, seed)
    like_rows, margin = _truths(storage, stored), _GIVEN if given_suffice else _HARD
    own = [] if given is None else _trials(storage, _truths(storage, panels.of_given_queries(storage, given)), margin)
    every = _trials(storage, like_rows, _STORED) + own
    for share in panels.TOPIC_SHARES:
        every += _new_topic_trials(storage, like_rows[1], share, seed)
    every += _trials(storage, _truths(storage, panels.of_missing_topics(stored, seed)), _TOPIC)
    for panel in panels.of_hard_queries(storage, stored, seed):
        every += _trials(storage, _truths(storage, panel), _HARD)
    rule = _cheapest_rule(allowed, spreads, own if given_suffice else every)
    general = _table(allowed, rule, every, insured=True)
    table = np.array([_table(allowed, rule, own, insured=False) if given_suffice else general, general])
    return Limits(allowed.backend.asarray(spreads), rule.shape, table, allowed.partition.codec.is_proven)
