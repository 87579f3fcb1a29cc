"""A new process that builds an index of 10,000 x 64 rows and searches it, against one that does so with Faiss."""

import tempfile
from functools import partial

from bench.measure import race, report, run_python, timed

DATA = ()
_ROWS = "import numpy; x = numpy.random.default_rng(0).standard_normal((10_000, 64), numpy.float32); "
_OURS = _ROWS + "import ivfkit; ivfkit.build(x).search(x[:1])"
_THEIRS = _ROWS + "import faiss; i = faiss.index_factory(64, 'IVF100,Flat'); i.train(x); i.add(x); i.search(x[:1], 10)"


def run(data: None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours = partial(run_python, "-c", _OURS, NUMBA_CACHE_DIR=folder, XDG_CACHE_HOME=folder)
        cold = timed(ours)
        warm, theirs, helping = race(
            ours, partial(run_python, "-c", _THEIRS), partial(run_python, "-m", "ivfkit", "--help"), repeats=7
        )
    report("empty cache", cold, "Faiss", theirs, 1 / 30)
    report("warm cache", warm, "Faiss", theirs, 1 / 3)
    report("`ivfkit --help`", helping, "limit", 0.3, 1)
