"""`search(recall=...)` on unseen queries, against the least nprobe that reaches the target."""

from bench.datasets import REAL, Data
from bench.measure import count, least_nprobe, report

DATA = REAL


def run(data: Data) -> None:
    for k in (1, 10, 100):
        for target in (0.8, 0.9, 0.95, 0.99):
            _compare(data, k, target)


def _compare(data: Data, k: int, target: float) -> None:
    index, queries = data.index, data.judged
    found = index.search(queries, k, recall=target)
    recall = data.recall(found.ids)
    nprobe = least_nprobe(lambda p: data.recall(index.search(queries, k, nprobe=p).ids), target, index.nlist)
    fewest = index.search(queries, k, nprobe=nprobe).rows_scanned.mean()
    notes = f"rows scanned; recall {recall:.3f}" + ("" if recall >= target - 0.01 else " **missed**")
    case = f"{data.name}, k {k}, recall {target}"
    report(case, found.rows_scanned.mean(), f"nprobe {nprobe}:", fewest, 1 / 1.5, notes, count)
