"""The ways to get a sharded index."""

import os
from collections.abc import Callable
from functools import partial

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
from ivfkit.distributed.shards import Shards
from ivfkit.distributed.storage import ShardedStorage, add_blocks, train_on
from ivfkit.distributed.waiting import LostWorkerError, compute
from ivfkit.index.state import IndexState
from ivfkit.inputs.rows import Rows, check_scale
from ivfkit.inputs.tables import frame_ids
from ivfkit.storage.ids import IdMap, Ids, check_new, parse_ids
from ivfkit.storage.partition import Partition
from ivfkit.training import cells


def _client_backend() -> Backend:
    backend = CpuBackend()
    backend.scratch_bytes *= 4  # Each batch costs a round trip to every worker.
    return backend


def _shards(client: Client, device: str) -> Shards:
    client = client or distributed.get_client()
    addresses = sorted(client.nthreads())
    if not addresses:
        raise LostWorkerError("the cluster has no worker")
    return Shards(client, addresses, device)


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
    ids: Ids | da.Array | None, x: da.Array, blocks: list[Block], shards: Shards
) -> tuple[IdMap, list[Delayed | Array]]:
    """Each block's id numbers. Automatic ids, and integers in a Dask array, never reach the client."""
    if ids is None:
        return IdMap(x.shape[0]), [range(block.span.start, block.span.stop) for block in blocks]
    if is_dask_array(ids) and ids.dtype.kind in "iu" and ids.shape == x.shape[:1]:
        pieces, count = [piece.rows for piece in blocks_of(ids.rechunk(x.chunks[:1]))], len(shards)
        classes = [[dask.delayed(_ids_with_remainder)(piece, n, count) for piece in pieces] for n in range(count)]
        largest = compute(
            dask.delayed(max)([dask.delayed(_largest_unique)(*parts) for parts in classes]), shards.client
        )
        return IdMap(largest + 1), shards.client.compute(pieces)
    parsed = parse_ids(ids)
    check_new(parsed, x.shape[0])
    numbers = IdMap().new_numbers(parsed)
    return IdMap().admitting(parsed, numbers), [shards.upload(numbers[block.span]) for block in blocks]


def build(
    x: da.Array,
    ids: Ids | da.Array | None = None,
    *,
    client: Client | None = None,
    nlist: int | None = None,
    metric: str = "l2",
    bits: int = 8,
    seed: int = 0,
    device: str = "auto",
) -> ShardedIndex:
    """Index a Dask array with a shard on each worker. The centroids are those that `ivfkit.build` would train."""
    measure, bits, seed = metric_named(metric), checked_bits(bits), whole_number("seed", seed, 0)
    ids = frame_ids(x) if ids is None else ids
    x = row_blocks(x if is_dask_array(x) else da.from_array(Rows(x).array, ("auto", -1), name=False))
    nlist, shards = cells.choose_nlist(nlist, x.shape[0], x.shape[1], bits), _shards(client, device)
    if x.numblocks[0] < len(shards):
        x = x.rechunk({0: -(-x.shape[0] // len(shards))})
    blocks = blocks_of(x)
    id_map, numbers = _numbered(ids, x, blocks, shards)

    chosen = dask.delayed(cells.sample_numbers)(x.shape[0], nlist, seed)
    samples = [dask.delayed(_sampled)(block.rows, block.span.start, chosen, device) for block in blocks]
    train = partial(cells.train_cells, nlist=nlist, metric=measure, seed=seed, progress=False)
    centroids = shards.gather([shards.client.compute(dask.delayed(_train)(device, train, *samples))])[0]
    partition = Partition.from_user(_client_backend(), centroids, measure, bits)
    shards.each("open", partition.host_centroids, metric, bits)
    add_blocks(shards, np.zeros(len(shards), np.int64), blocks, numbers)
    state = IndexState.around(ShardedStorage(partition, shards), id_map, seed, cells.sample_size(x.shape[0], nlist))
    return ShardedIndex._from_state(state)


def load(path: str | os.PathLike[str], *, client: Client | None = None, device: str = "auto") -> ShardedIndex:
    """Read a folder that `ShardedIndex.save` wrote, onto however many workers there are."""
    return ShardedIndex._from_state(folder.read(path, _shards(client, device), _client_backend()))
