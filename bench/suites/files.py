"""Saving, loading, copying and the command line."""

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
from bench.measure import race, report, run_python

DATA = ("photosift",)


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
        report(f"{data.name}, load", times[0], "Faiss", times[1], 1)
        times = race(lambda: data.index.to("cpu"), lambda: faiss.clone_index(peer))
        report(f"{data.name}, to", times[0], "Faiss", times[1], 1)

        np.save(rows, data.base)
        os.sync()
        command = ("-m", "ivfkit", "build", rows, "-o", ours)
        times = race(lambda: run_python(*command), lambda: ivfkit.build(np.load(rows, mmap_mode="r")), repeats=2)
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
