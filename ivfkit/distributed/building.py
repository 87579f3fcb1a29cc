"""The ways to get a sharded index."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
from dask.delayed import Delayed
from distributed import Client

from ivfkit import backend as backends
from ivfkit._core.arguments import whole_number
from ivfkit._core.arrays import Array, Floats, Longs, is_dask_array, to_host
from ivfkit._core.metrics import metric_named
from ivfkit.backend.base import Backend
from ivfkit.backend.codecs import checked_bits
from ivfkit.backend.cpu.backend import CpuBackend
from ivfkit.distributed import folder
from ivfkit.distributed.blocks import Block, blocks_of, row_blocks, rows_at
from ivfkit.distributed.index import ShardedIndex
from ivfkit.distributed.shards import Shards, Upload
from ivfkit.distributed.storage import ShardedStorage, add_blocks, train_on
from ivfkit.distributed.waiting import LostWorkerError, compute, gather
from ivfkit.index.state import IndexState
from ivfkit.inputs.rows import Rows, check_scale
from ivfkit.inputs.tables import frame_ids
from ivfkit.metadata import schema as schemas
from ivfkit.metadata.given import Metadata, parse_columns
from ivfkit.storage.ids import IdMap, Ids, check_new, parse_ids
from ivfkit.storage.partition import Partition
from ivfkit.training import cells


def _client_backend() -> Backend:
    backend = CpuBackend()
    backend.scratch_bytes *= 4  # Each batch costs a round trip to every worker.
    return backend


def _workers(client: Client) -> list[str]:
    if not (addresses := sorted(client.nthreads())):
        raise LostWorkerError("the cluster has no worker")
    return addresses


def _sampled(
    block: Array, first_row: int, numbers: np.ndarray, device: str
) -> tuple[float, tuple[np.ndarray, np.ndarray]]:
    backend, rows = backends.select(device), rows_at(block, first_row)
    with backend.activate():
        largest = rows.largest_magnitude(backend)
        ours = numbers[slice(*np.searchsorted(numbers, [first_row, first_row + rows.count]))]
        return largest, (ours, to_host(rows.convert(backend, ours - first_row)))


def _train(device: str, train: Callable[..., Array], *samples: tuple[float, tuple[Longs, Floats]]) -> np.ndarray:
    check_scale(max(largest for largest, _ in samples), "x")
    return train_on(device, train, *(sample for _, sample in samples))


def _ids_with_remainder(ids: Array, remainder: int, divisor: int) -> np.ndarray:
    parsed = parse_ids(ids)
    return parsed[parsed % divisor == remainder]


def _largest_unique(*pieces: np.ndarray) -> int:
    ids = np.concatenate(pieces)
    check_new(ids, len(ids))
    return int(ids.max(initial=-1))


def _numbered(
    ids: Ids | da.Array | None, x: da.Array, blocks: list[Block], client: Client
) -> tuple[IdMap, list[Delayed | Array]]:
    """Each block's id numbers. Automatic ids, and integers in a Dask array, never reach the client."""
    if ids is None:
        return IdMap(x.shape[0]), [range(block.span.start, block.span.stop) for block in blocks]
    if is_dask_array(ids) and ids.dtype.kind in "iu" and ids.shape == x.shape[:1]:
        pieces, count = [piece.rows for piece in blocks_of(ids.rechunk(x.chunks[:1]))], len(_workers(client))
        classes = [[dask.delayed(_ids_with_remainder)(piece, n, count) for piece in pieces] for n in range(count)]
        largest = compute(dask.delayed(max)([dask.delayed(_largest_unique)(*parts) for parts in classes]), client)
        return IdMap(largest + 1), client.compute(pieces)
    parsed = parse_ids(ids)
    check_new(parsed, x.shape[0])
    numbers = IdMap().new_numbers(parsed)
    return IdMap().admitting(parsed, numbers), [numbers[block.span] for block in blocks]


def build(
    x: da.Array,
    ids: Ids | da.Array | None = None,
    *,
    metadata: Metadata | None = None,
    client: Client | None = None,
    nlist: int | None = None,
    metric: str = "l2",
    bits: int = 8,
    adapt: bool = False,
    seed: int = 0,
    device: str = "auto",
) -> ShardedIndex:
    """Index a Dask array, with a shard in the memory of each worker.

    The centroids are those that `ivfkit.build` would train.

    Args:
        x: (rows, dim). It is computed twice unless it is persisted.
        ids: A non-negative integer or a string for each row. By default, the row numbers.
        metadata: Columns to filter by, as a dict or a table in the client's memory.
        client: By default, the current Dask client.
        nlist, metric, bits, seed: As for `ivfkit.build`.
        adapt: Must be False, since a sharded index cannot adapt.
        device: What each worker uses: "auto", "cpu", "cuda" or "cuda:N".

    Raises:
        ValueError: The rows or ids are not valid, or `adapt` is set.
        LostWorkerError: The cluster has no worker, or lost one during the build.
    """
    measure, bits, seed = metric_named(metric), checked_bits(bits), whole_number("seed", seed, 0)
    if adapt:
        raise ValueError(folder.NO_ADAPTING)
    ids = frame_ids(x) if ids is None else ids
    x = row_blocks(x if is_dask_array(x) else da.from_array(Rows(x).array, ("auto", -1), name=False))
    plan, client = cells.plan(nlist, x.shape[0], x.shape[1], bits), client or distributed.get_client()
    workers, (schema, columns) = _workers(client), schemas.admitting({}, parse_columns(metadata, x.shape[0]))
    if x.numblocks[0] < len(workers):
        x = x.rechunk({0: -(-x.shape[0] // len(workers))})
    blocks = blocks_of(x)
    id_map, numbers = _numbered(ids, x, blocks, client)

    chosen = dask.delayed(cells.sample_numbers)(x.shape[0], plan.training_rows, seed)
    samples = [dask.delayed(_sampled)(block.rows, block.span.start, chosen, device) for block in blocks]
    train = partial(cells.train_cells, nlist=plan.nlist, metric=measure, seed=seed, progress=False)
    centroids = gather(client, [client.compute(dask.delayed(_train)(device, train, *samples))], workers)[0]
    partition = Partition.from_user(_client_backend(), centroids, measure, bits)
    shards = Shards.opened(client, device, partition, dict.fromkeys(workers))
    numbers = [shards.sent(Upload(each)) if isinstance(each, np.ndarray) else each for each in numbers]
    add_blocks(shards, np.zeros(len(shards), np.int64), blocks, numbers, columns)
    state = IndexState.around(ShardedStorage(shards), id_map, seed, plan.training_rows)
    state.schema = schema
    return ShardedIndex._from_state(state)


def load(path: str | os.PathLike[str], *, client: Client | None = None, device: str = "auto") -> ShardedIndex:
    """Read a saved index into the memory of however many workers there are, as a `ShardedIndex`.

    Args:
        path: A file or a folder, saved by a cluster or by one machine. The client and every worker must reach it.
        client: By default, the current Dask client.
        device: What each worker uses: "auto", "cpu", "cuda" or "cuda:N".

    Raises:
        ValueError: The index is damaged, or is one that adapts.
        LostWorkerError: The cluster has no worker.
    """
    client = client or distributed.get_client()
    saved = folder.describe(Path(path).absolute(), _client_backend())
    origins = dict(zip(workers := _workers(client), saved.origins(len(workers)), strict=True))
    return ShardedIndex._from_state(
        saved.around(ShardedStorage(Shards.opened(client, device, saved.partition, origins)))
    )
