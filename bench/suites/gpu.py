"""On a real GPU, beside flashlib where it is installed. Needs neither Faiss nor a network."""

import importlib.util
import multiprocessing
import re
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial

import cupy
import numpy as np

import ivfkit
from bench import datasets, options
from bench.measure import race, report, seconds
from ivfkit._core.metrics import METRICS
from ivfkit.backend import select
from ivfkit.inputs.rows import Rows
from ivfkit.training import seeding
from ivfkit.training.data import LocalDataset, Shard

DATA = ()
NLIST, NPROBE, QUERIES = 1024, 64, 10_000
_JUDGED = 200
_PEERS_LARGEST_K = 100  # flashlib compiles a kernel that holds all k in registers.
_HAS_PEER = importlib.util.find_spec("flashlib") is not None
if _HAS_PEER:
    import flashlib
    import torch

Call = Callable[[], object]
Set = tuple[str, int, int]  # Kind, rows and dimensions.


def _generate(count: int, dim: int, far_apart: bool) -> cupy.ndarray:
    """On the device, since the largest set would take minutes on the host."""
    random, rows = cupy.random.default_rng(0), cupy.empty((count, dim), np.float32)
    groups, hidden, spread = (20, dim, 1e3) if far_apart else (200, 24, 1)
    centres, axes = (random.standard_normal(shape, np.float32) for shape in ((groups, hidden), (hidden, dim)))
    for part in cupy.array_split(rows, count // 65_536 + 1):
        points = spread * centres[random.integers(0, groups, len(part))]
        points += random.standard_normal(points.shape, np.float32)
        part[:] = points if far_apart else points @ axes + 0.5 * random.standard_normal(part.shape, np.float32)
    return rows


@lru_cache(1)
def _load(data: Set) -> tuple[cupy.ndarray, cupy.ndarray]:
    """The rows and the queries."""
    kind, count, dim = data
    if kind == "photosift":
        rows = cupy.asarray(np.load(datasets.PACKED_ROWS).astype(np.float32))
    else:
        rows = _generate(count + QUERIES, dim, kind == "far groups")
    return rows[:-QUERIES], rows[-QUERIES:]


@lru_cache(1)
def _indexes(data: Set) -> tuple[ivfkit.IVFIndex, object]:
    rows = _load(data)[0]
    return ivfkit.build(rows, nlist=NLIST, device="cuda"), _their_index(rows) if _HAS_PEER else None


def _their_index(rows: cupy.ndarray) -> object:
    return flashlib.IVFFlat(nlist=NLIST, nprobe=NPROBE).fit(torch.from_dlpack(rows))


def _time(*calls: Call) -> list[float]:
    def finished(call: Call) -> None:
        call()
        cupy.cuda.runtime.deviceSynchronize()

    return race(*(partial(finished, call) for call in calls), repeats=4, within=0.2 if len(calls) > 1 else None)


def _runnable(calls: dict[str, Call]) -> dict[str, Call]:
    """Those of the peer's ways that work here. Trying one also compiles it."""
    working = {}
    for name, call in calls.items() if _HAS_PEER else ():
        try:
            call()
            working[name] = call
        except Exception as error:
            print(f"{name} does not run: {error!r:.200}")
    return working


def _show(case: str, ours: float, theirs: dict[str, float], goal: float | None, notes: str = "") -> None:
    if theirs:
        fastest = min(theirs, key=theirs.__getitem__)
        report(case, ours, fastest, theirs[fastest], goal, notes)
    else:
        print(f"| {case} | {seconds(ours)} | | | | {notes} |", flush=True)


def _compare(case: str, ours: Call, theirs: Call, goal: float | None, notes: str = "") -> None:
    peers = _runnable({"flashlib": theirs})
    ours()
    time, *times = _time(ours, *peers.values())
    _show(case, time, dict(zip(peers, times, strict=True)), goal, notes)


def search(case: str, data: Set, count: int, k: int = 10, goal: float | None = None) -> None:
    (index, peer), queries = _indexes(data), _load(data)[1][:count]
    on_host, judged = queries.get(), queries[:_JUDGED]
    ours = partial(index.search, k=k, nprobe=NPROBE)
    found, expected = ours(queries), index.to("cpu").search(judged.get(), k, nprobe=NPROBE)
    for mine, reference in zip(found, expected, strict=True):
        np.testing.assert_array_equal(mine[:_JUDGED].get(), reference)
    truth = index.search_exact(judged, k).ids.get()

    def recall(ids: np.ndarray) -> str:
        return f"{np.mean([np.isin(*pair).mean() for pair in zip(truth, ids, strict=False)]):.3f}"

    def theirs(from_host: bool = False) -> list:
        given = torch.from_numpy(on_host).cuda() if from_host else torch.from_dlpack(queries)
        return [part.cpu() if from_host else part for part in peer.kneighbors(given, n_neighbors=k, nprobe=NPROBE)]

    notes = f"recall {recall(found.ids.get())}"
    if k > _PEERS_LARGEST_K:
        return _show(case, _time(partial(ours, queries))[0], {}, None, notes)
    if _runnable({"flashlib": theirs}):
        notes += f" against {recall(theirs(True)[1].numpy())}"
    _compare(f"{case}, on the device", partial(ours, queries), theirs, goal, notes)
    _compare(f"{case}, from the host", partial(ours, on_host), partial(theirs, True), None)


def lloyd(case: str, data: Set, k: int, rounds: int = 20, goal: float | None = None) -> None:
    """A round is the difference between a fit of one round and a longer one, so neither side pays for setting up."""
    rows = _load(data)[0]

    def ours(most: int) -> ivfkit.KMeans:
        return ivfkit.KMeans(k, init=rows[:k], max_iter=most, tol=0, device="cuda").fit(rows)

    def theirs(x: object, backend: str, most: int = 1) -> int:
        return int(flashlib.flash_kmeans(x, k, max_iters=most, init_centroids=x[:k].clone(), backend=backend)[2])

    model, sample = ours(rounds), rows[:_JUDGED].get()
    on_cpu = ivfkit.IVFIndex(model.cluster_centers_.get()[:1], device="cpu")
    on_cpu.add(model.cluster_centers_.get())
    np.testing.assert_array_equal(model.labels_[:_JUDGED].get(), on_cpu.search_exact(sample, 1).ids[:, 0])

    def a_round(fit: Callable[[int], object], done: int) -> float:
        short, long = _time(partial(fit, 1), partial(fit, rounds))
        return (long - short) / (done - 1)

    time = a_round(ours, model.n_iter_)
    for form in ("float32", "float16") if _HAS_PEER and goal else ("float32",):
        x = torch.from_dlpack(rows).to(getattr(torch, form)) if _HAS_PEER else None
        ways = {f"flashlib {name}": partial(theirs, x, name) for name in ("triton", "cutedsl") if goal}
        times = {name: a_round(fit, fit(rounds)) for name, fit in _runnable(ways).items()}
        _show(f"{case}, peer on {form}" if times else case, time, times, goal)


def seeds(case: str, data: Set, k: int) -> None:
    def ours() -> object:
        with (backend := select("cuda")).activate():
            dataset = LocalDataset(Shard(backend, Rows(_load(data)[0]), None, METRICS["l2"]))
            return seeding.kmeans_plus_plus(dataset, k, np.random.default_rng(0), False)

    _show(case, _time(ours)[0], {}, None)


def build(case: str, data: Set) -> None:
    rows = _load(data)[0]
    on_host, ours = rows.get(), partial(ivfkit.build, nlist=NLIST, device="cuda")
    _compare(f"{case}, on the device", partial(ours, rows), partial(_their_index, rows), None)
    _compare(f"{case}, from the host", partial(ours, on_host), lambda: _their_index(cupy.asarray(on_host)), None)


_MILLION, _REAL = ("generated", 1_000_000, 128), ("photosift", 0, 128)
CASES = {  # Headlines first, in case time runs out.
    "search 1M x 128, 10,000 queries": partial(search, data=_MILLION, count=10_000, goal=6),
    "Lloyd round, 1M x 128, k 4,096": partial(lloyd, data=_MILLION, k=4096, goal=2),
    "search of 1 query (goal 0.1 ms)": partial(search, data=_MILLION, count=1),
    "search of 100 queries (goal 0.1 ms)": partial(search, data=_MILLION, count=100),
    "search at k 2,000, 10,000 queries": partial(search, data=_MILLION, count=10_000, k=2000),
    "k-means++, k 4,096 (goal 0.2 s)": partial(seeds, data=_MILLION, k=4096),
    "build 1M x 128": partial(build, data=_MILLION),
    "Lloyd round, 256K x 128, k 1,024": partial(lloyd, data=("generated", 262_144, 128), k=1024, goal=2),
    "search photosift, 10,000 queries": partial(search, data=_REAL, count=10_000, goal=6),
    "Lloyd round, photosift, k 4,096": partial(lloyd, data=_REAL, k=4096, goal=2),
    "build photosift": partial(build, data=_REAL),
    "search 1M x 960, 1,000 queries": partial(search, data=("generated", 1_000_000, 960), count=1000, goal=4),
    "Lloyd round, 20 groups far apart, k 4,096": partial(lloyd, data=("far groups", 1_000_000, 128), k=4096, rounds=4),
    "Lloyd round, 10M x 768, k 16,384 (goal 0.4 s)": partial(
        lloyd, data=("generated", 10_000_000, 768), k=16_384, rounds=3
    ),
}


def _run_case(name: str) -> None:
    CASES[name](name)


def run(data: None) -> None:
    """Cases run in another process, replaced after a failure, since a fault in a kernel spoils its process."""
    print(f"| GPU: {cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())['name'].decode()} |")
    new_worker = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    worker, failures = new_worker(), 0
    for name in filter(re.compile(options.match).search, CASES):
        if "photosift" in name and not datasets.PACKED_ROWS.exists():
            print(f"| {name} | skipped: `bench/gpu.sh prepare` packs its rows |", flush=True)
            continue
        try:
            worker.submit(_run_case, name).result()
        except Exception as error:
            traceback.print_exc()
            print(f"| {name} | **failed**: {error!r:.200} |", flush=True)
            worker.shutdown()
            worker, failures = new_worker(), failures + 1
    worker.shutdown()
    if failures:
        raise SystemExit(f"{failures} case(s) failed")
