"""`KMeans(balanced=True)` beside a plain fit."""

from functools import partial

import numpy as np

import ivfkit
from bench.datasets import Data
from bench.measure import report, seconds, timed

DATA = ("sentences", "photosift")
_MOST_ROWS, _ROUNDS = 250_000, 40


def run(data: Data) -> None:
    rows = data.base[:: -(-len(data.base) // _MOST_ROWS)]
    for k in (1000, 4000):
        even, plain = models = [ivfkit.KMeans(k, balanced=b, max_iter=_ROUNDS, random_state=0) for b in (True, False)]
        times = [seconds(timed(partial(model.fit, rows))) for model in models]
        ours, theirs = (np.bincount(model.labels_).max() * k / len(rows) for model in models)
        notes = f"plain {theirs:.2f}; inertia {even.inertia_ / plain.inertia_ - 1:+.2%}; {' against '.join(times)}"
        report(f"{data.name}, k {k:,}: largest over mean", ours, "limit", 2, 1, notes, "{:.2f}".format)
