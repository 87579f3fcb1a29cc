"""LanceDB, set up fairly. It keeps its own threads, whatever the limit on the others."""

from pathlib import Path

import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import BTree, IvfRq, IvfSq

INDEXES = {"IVF_RQ": (IvfRq, 5), "IVF_SQ": (IvfSq, 2)}  # Each with its refine factor.


def arrow_table(rows: np.ndarray, ids: np.ndarray, **columns: np.ndarray) -> pa.Table:
    return pa.table({"id": ids, "vector": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1]), **columns})


class Lance:
    def __init__(self, folder: Path, kind: str) -> None:
        self.folder, self.kind, self.table = folder, kind, lancedb.connect(folder).open_table("rows")

    @classmethod
    def built(cls, folder: Path, kind: str, rows: np.ndarray, nlist: int, **columns: np.ndarray) -> "Lance":
        table = lancedb.connect(folder).create_table("rows", arrow_table(rows, np.arange(len(rows)), **columns))
        table.create_index("vector", config=INDEXES[kind][0](num_partitions=nlist))
        for name in ("id", *columns):
            table.create_index(name, config=BTree())
        return cls(folder, kind)

    def search(self, query: np.ndarray, nprobe: int, where: str | None = None) -> np.ndarray:
        asked = self.table.search(query).limit(10).nprobes(nprobe).refine_factor(INDEXES[self.kind][1])
        asked = asked.select(["id", "_distance"])
        ids = (asked.where(where, prefilter=True) if where else asked).to_arrow()["id"].to_numpy()
        return np.pad(ids, (0, 10 - len(ids)), constant_values=-1)

    def upsert(self, rows: np.ndarray, ids: np.ndarray) -> None:
        merge = self.table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
        merge.execute(arrow_table(rows, ids))
