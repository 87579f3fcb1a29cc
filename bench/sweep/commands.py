"""Each command beside a Python script that does its job with Faiss or scikit-learn. Both times include start-up."""

import shutil
import subprocess
import sys
from functools import partial

import faiss
import numpy as np

from bench.sweep.calls import Match, call
from bench.sweep.points import NPROBE, Point

_PREAMBLE = "import faiss, numpy as np; "
_OPEN = "i = faiss.read_index('faiss'); "
_WRITE = "; faiss.write_index(i, 'out'); import os; os.fsync(os.open('out', 0))"
_BUILD = "i = faiss.index_factory(x.shape[1], f'IVF{round(len(x) ** 0.5)},Flat'); i.train(x); i.add(x)" + _WRITE
_COMMANDS = {
    "build rows.npy -o out": "x = np.load('rows.npy'); " + _BUILD,
    f"search copy queries.npy --nprobe {NPROBE} -o out.npz": _OPEN
    + "np.savez('out', *i.search(np.load('queries.npy'), 10))",
    "add copy queries.npy": _OPEN + "i.add(np.load('queries.npy'))" + _WRITE,
    "remove copy 3 4": _OPEN + "i.remove_ids(np.array([3, 4]))" + _WRITE,
    "retrain copy": _OPEN + "x = i.reconstruct_n(0, i.ntotal); " + _BUILD,
    "info copy": _OPEN + "print(i.invlists.imbalance_factor())",
    "cluster rows.npy -k 8 -o out.npz": "from sklearn.cluster import KMeans; "
    "np.savez('out', KMeans(8, random_state=0).fit_predict(np.load('rows.npy')))",
    "verify copy": _OPEN + "print(i.ntotal)",
    "dedup rows.npy --threshold 0.01 -o out.npz": None,
    "import faiss -o out": None,
    "warmup": None,
    "eval copy queries.npy": None,
    "doctor": None,
    "demo": None,
}


def _python(at: Point, *arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], cwd=at.folder, check=True, capture_output=True)


def _prepare(command: str, script: str | None, at: Point) -> Match | None:
    if at.rows > 10**6:
        return None
    if not (marker := at.folder / f"{at.name} is written").exists():
        np.save(at.folder / "rows.npy", at.base)
        np.save(at.folder / "queries.npy", at.queries)
        at.index.save(at.folder / "original")
        faiss.write_index(at.peer, str(at.folder / "faiss"))
        marker.touch()
    fresh_copy = partial(shutil.copy, at.folder / "original", at.folder / "copy")
    ours = (fresh_copy, partial(_python, at, "-m", "ivfkit", *command.split()))
    return Match(ours, "script", partial(_python, at, "-c", _PREAMBLE + script)) if script else Match(ours)


for _command, _script in _COMMANDS.items():
    call(f"ivfkit {_command.split()[0]}", ("rows",) if _script else ())(partial(_prepare, _command, _script))
