"""Saving, loading, starting up and the command line."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import faiss
import numpy as np

import ivfkit
from bench.datasets import Data
from bench.measure import race, report, timed

DATA = ("photosift",)
_FIRST_ANSWER = "import ivfkit, numpy; x = numpy.random.rand(5000, 64); ivfkit.build(x).search(x[:1])"


def _python(*arguments: str, **variables: str) -> None:
    subprocess.run([sys.executable, *arguments], env=os.environ | variables, check=True, capture_output=True)


def _peak_anonymous_megabytes(*arguments: str) -> float:
    process, peak = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()))])
        time.sleep(0.005)
    return peak * 1024 / 1e6


def run(data: Data) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs, rows = (f"{folder}/{name}" for name in ("ours", "theirs", "rows.npy"))
        peer = data.index.to_faiss()

        def write_and_sync() -> None:
            faiss.write_index(peer, theirs)
            with open(theirs, "rb") as file:
                os.fsync(file.fileno())

        times = race(lambda: data.index.save(ours), write_and_sync)
        report(f"{data.name}, save", times[0], "Faiss and fsync", times[1], 1 / 2)
        times = race(lambda: ivfkit.load(ours), lambda: faiss.read_index(theirs))
        report(f"{data.name}, load", times[0], "Faiss", times[1], 1 / 3)

        np.save(rows, data.base)
        os.sync()
        command = ("-m", "ivfkit", "build", rows, "-o", ours)
        times = race(lambda: _python(*command), lambda: ivfkit.build(np.load(rows, mmap_mode="r")), repeats=2)
        report(f"{data.name}, `ivfkit build`", times[0], "1.2x the call + 2 s", 1.2 * times[1] + 2, 1)
        allowed = 1.4 * data.base.nbytes / 1e6 + 500
        report(
            "its anonymous memory",
            _peak_anonymous_megabytes(*command),
            "index + 500",
            allowed,
            1,
            "MB",
            "{:.0f}".format,
        )

        first = timed(lambda: _python("-c", _FIRST_ANSWER, NUMBA_CACHE_DIR=folder))
        report("first answer, compiling", first, "limit", 30, 1)
        times = race(
            lambda: _python("-c", _FIRST_ANSWER, NUMBA_CACHE_DIR=folder), lambda: _python("-m", "ivfkit", "--help")
        )
        report("first answer, cached", times[0], "limit", 1.5, 1)
        report("`ivfkit --help`", times[1], "limit", 0.3, 1)
