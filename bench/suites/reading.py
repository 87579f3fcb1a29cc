"""`read_vectors` against the faster of pandas and PyArrow, each turning the same file into a row-major matrix."""

import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, feather, json, parquet

import ivfkit
from bench import options
from bench.measure import race, report

DATA = ()
_ROWS, _DIM = 4000, 256


def _cells(column: pa.ChunkedArray) -> np.ndarray:
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)


def _spread(table: pa.Table) -> np.ndarray:
    return np.ascontiguousarray(table.drop_columns("id").to_pandas())


def _parsed_cells(path: Path) -> np.ndarray:
    return np.array([np.array(cell[1:-1].split(","), np.float32) for cell in pd.read_csv(path)["embedding"]])


_Peers = dict[str, Callable[[Path], np.ndarray]]
_SPREAD_CSV: _Peers = {
    "PyArrow": lambda path: _spread(csv.read_csv(path)),
    "pandas": lambda path: np.ascontiguousarray(pd.read_csv(path, index_col="id")),
}
_FORMS: dict[str, _Peers] = {
    "spread.csv": _SPREAD_CSV,
    "spread.csv.gz": _SPREAD_CSV,
    "cells.csv": {"pandas": _parsed_cells},
    "cells.jsonl": {"PyArrow": lambda path: _cells(json.read_json(path)["embedding"])},
    "cells.parquet": {"PyArrow": lambda path: _cells(parquet.read_table(path)["embedding"])},
    "spread.parquet": {"PyArrow": lambda path: _spread(parquet.read_table(path))},
    "cells.feather": {"PyArrow": lambda path: _cells(feather.read_table(path)["embedding"])},
}


def _write(path: Path, rows: np.ndarray) -> None:
    frame = (
        pd.DataFrame(rows).add_prefix("e")
        if path.name.startswith("spread")
        else pd.DataFrame({"embedding": list(rows)})
    )
    frame = frame.copy().assign(id=np.arange(len(rows)) + 7)
    if path.name == "cells.csv":
        frame.assign(embedding=list(map(str, rows.tolist()))).to_csv(path, index=False)
    elif ".csv" in path.name:
        with pa.output_stream(path) as stream:
            csv.write_csv(pa.table(frame), stream)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path)


def _peak_bytes(path: Path) -> int:
    """NumPy's peak and PyArrow's, added."""
    usual = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(usual))
    tracemalloc.start()
    ivfkit.read_vectors(path)
    peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    tracemalloc.stop()
    pa.set_memory_pool(usual)
    _POOLS.append(pool)
    return peak


_POOLS: list[pa.MemoryPool] = []  # A pool must outlive anything allocated from it.


def _measure(path: Path, peers: _Peers, count: int) -> None:
    _write(path, rows := np.random.default_rng(0).standard_normal((count, _DIM), np.float32))
    np.testing.assert_allclose(ivfkit.read_vectors(path)[0], rows, atol=1e-6)
    ours, *theirs = race(lambda: ivfkit.read_vectors(path), *(lambda peer=peer: peer(path) for peer in peers.values()))
    notes = f"peak memory {_peak_bytes(path) / rows.nbytes:.1f}x the float32 rows"
    report(f"{path.name}, {count:,} rows", ours, list(peers)[np.argmin(theirs)], min(theirs), 1 / 1.5, notes)


def run(_: None) -> None:
    for name, peers in _FORMS.items():
        for count in (_ROWS, 10 * _ROWS) if options.match in name else ():
            with tempfile.TemporaryDirectory() as folder:
                _measure(Path(folder, name), peers, count)
