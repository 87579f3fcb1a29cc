"""LanceDB, set up fairly. It keeps its own threads, whatever the limit on the others."""

from pathlib import Path

import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import BTree, IvfSq

_REFINE_FACTOR = 2


def arrow_table(rows: np.ndarray, ids: np.ndarray, **columns: np.ndarray) -> pa.Table:
    return pa.table({"id": ids, "vector": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1]), **columns})


class Lance:
    """With IVF_SQ, which answers from a cold cache twice as fast as IVF_RQ."""

    def __init__(self, folder: Path) -> None:
        self.table = lancedb.connect(folder).open_table("rows")

    @classmethod
    def built(cls, folder: Path, rows: np.ndarray, nlist: int, **columns: np.ndarray) -> "Lance":
        table = lancedb.connect(folder).create_table("rows", arrow_table(rows, np.arange(len(rows)), **columns))
        table.create_index("vector", config=IvfSq(num_partitions=nlist))
        for name in ("id", *columns):
            table.create_index(name, config=BTree())
        return cls(folder)

    def search(self, query: np.ndarray, nprobe: int, where: str | None = None) -> np.ndarray:
        asked = self.table.search(query).limit(10).nprobes(nprobe).refine_factor(_REFINE_FACTOR)
        asked = asked.select(["id", "_distance"])
        ids = (asked.where(where, prefilter=True) if where else asked).to_arrow()["id"].to_numpy()
        return np.pad(ids, (0, 10 - len(ids)), constant_values=-1)

    def upsert(self, rows: np.ndarray, ids: np.ndarray) -> None:
        merge = self.table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
        merge.execute(arrow_table(rows, ids))
