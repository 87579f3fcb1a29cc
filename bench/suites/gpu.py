"""On a real GPU, with generated data: beside flashlib where it is installed. Needs neither Faiss nor a network."""

import importlib.util
from collections.abc import Callable
from functools import partial

import cupy
import numpy as np

import ivfkit
from bench.datasets import generated
from bench.measure import race, report, seconds

DATA = ()
_NLIST, _NPROBE, _ROUNDS = 1024, 64, 20
_HAS_PEER = importlib.util.find_spec("flashlib") is not None
if _HAS_PEER:
    import flashlib
    import torch


def _compare(
    case: str, goal: float, ours: Callable[[], object], theirs: Callable[[], object] | None, notes: str = ""
) -> None:
    def finished(call: Callable[[], object]) -> None:
        call()
        cupy.cuda.runtime.deviceSynchronize()

    times = race(*(partial(finished, side) for side in (ours, theirs) if side is not None), repeats=6)
    if theirs is None:
        print(f"| {case} | {seconds(times[0])} | flashlib is not installed | | | {notes} |", flush=True)
    else:
        report(case, times[0], "flashlib", times[1], goal, notes)


def _search(rows: int, dim: int, count: int) -> None:
    data = generated(rows, dim, count)
    base, queries = cupy.asarray(data.base), cupy.asarray(data.queries)
    index = ivfkit.build(base, nlist=_NLIST, device="cuda")
    on_cpu = index.to("cpu").search(data.queries[:200], nprobe=_NPROBE)
    np.testing.assert_array_equal(index.search(data.queries, nprobe=_NPROBE).ids[:200], on_cpu.ids)
    truth = index.search_exact(data.queries[:1000]).ids

    def recall(ids: np.ndarray) -> float:
        return float((ids[:1000, :, None] == truth[:, None]).any(axis=2).mean())

    notes, resident, from_host = f"recall {recall(index.search(data.queries, nprobe=_NPROBE).ids):.3f}", None, None
    if _HAS_PEER:
        peer = flashlib.IVFFlat(nlist=_NLIST, nprobe=_NPROBE, niter=_ROUNDS).fit(torch.from_dlpack(base))
        search = partial(peer.kneighbors, n_neighbors=10, nprobe=_NPROBE)
        resident = partial(search, torch.from_dlpack(queries))
        notes += f" against {recall(resident()[1].cpu().numpy()):.3f}"

        def from_host() -> object:
            return [part.cpu() for part in search(torch.from_numpy(data.queries).cuda())]

    case = f"search {rows:,} x {dim}, {count:,} queries"
    _compare(f"{case}, on the device", 3, lambda: index.search(queries, nprobe=_NPROBE), resident, notes)
    _compare(f"{case}, from the host", 3, lambda: index.search(data.queries, nprobe=_NPROBE), from_host)


def _lloyd(rows: int, k: int) -> None:
    base = cupy.asarray(generated(rows, 128, 1).base)
    model = ivfkit.KMeans(k, init=base[:k], max_iter=_ROUNDS, tol=0, device="cuda")

    def theirs() -> object:
        x = torch.from_dlpack(base)
        return flashlib.flash_kmeans(x, k, max_iters=_ROUNDS, tol=0.0, init_centroids=x[:k].clone(), backend="triton")

    _compare(
        f"{_ROUNDS} Lloyd rounds, {rows:,} x 128, k {k:,}", 2, lambda: model.fit(base), theirs if _HAS_PEER else None
    )


def run(data: None) -> None:
    print(f"| GPU: {cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())['name'].decode()} |")
    _search(1_000_000, 128, 10_000)
    _lloyd(262_144, 1024)
    _lloyd(1_000_000, 4096)
    _search(1_000_000, 960, 1000)
