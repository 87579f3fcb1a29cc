"""Waiting for tasks without hanging when their workers are gone."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import dask
import dask.array as da
import distributed
from dask.delayed import Delayed
from distributed import Client, Future

_POLL_SECONDS = 0.5
_SECONDS_WITHOUT_WORKERS = 20  # Long enough for a nanny to restart one.
_SECONDS_PAUSED = 5  # A worker may pause briefly while it spills to disk.


class LostWorkerError(RuntimeError):
    """Part of the data went with a worker, so no complete answer can be given."""


class PausedWorkerError(MemoryError):
    """A worker has stopped taking tasks, as Dask's do when they are short of memory."""


def lost_shard(number: int, address: str) -> LostWorkerError:
    return LostWorkerError(
        f"shard {number} was lost with its worker at {address}, and is not saved as it was; "
        "load the index from its last save, or build it again"
    )


@contextlib.contextmanager
def _unless_slow() -> Iterator[None]:
    """Dask's timeout is in a cycle with its traceback, which would keep every caller's locals, and so old shards."""
    try:
        yield
    except TimeoutError as error:
        error.__traceback__ = None


def gather(client: Client, futures: Sequence[Future], shard_addresses: Sequence[str] = ()) -> list[Any]:
    """A task pinned to a dead worker would wait for ever, so the cluster is checked while waiting."""
    last_seen = last_running = time.monotonic()
    while True:
        try:
            for future in futures:
                with _unless_slow():
                    distributed.wait(future, _POLL_SECONDS)
                if future.status == "error":
                    future.result()
                if future.status != "finished":
                    break
            else:
                with _unless_slow():  # A result can still be lost on its way here.
                    return [future.result(_SECONDS_WITHOUT_WORKERS) for future in futures]
        except (distributed.KilledWorker, distributed.CancelledError) as error:
            check_workers(client, shard_addresses)
            raise LostWorkerError(f"a worker was lost with data that cannot be computed again ({error!r})") from error
        except RuntimeError:  # Dask reports an actor that went with its worker as no more than this.
            check_workers(client, shard_addresses)
            raise
        try:
            check_paused(client, shard_addresses)
            last_running = time.monotonic()
        except PausedWorkerError:
            if time.monotonic() - last_running > _SECONDS_PAUSED:
                raise
        if check_workers(client, shard_addresses):
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > _SECONDS_WITHOUT_WORKERS:
            raise LostWorkerError(f"the cluster has had no worker for {_SECONDS_WITHOUT_WORKERS} seconds")


def check_workers(client: Client, shard_addresses: Sequence[str]) -> int:
    alive = client.nthreads()
    for number, address in enumerate(shard_addresses):
        if address not in alive:
            raise lost_shard(number, address)
    return len(alive)


def check_paused(client: Client, needed: Sequence[str]) -> None:
    """Raises if a needed worker is paused. With none named, any one that is running will do."""
    workers = client.scheduler_info(n_workers=-1)["workers"]
    paused = [address for address, worker in workers.items() if worker["status"] == "paused"]
    if stuck := [address for address in paused if address in needed or len(paused) == len(workers)]:
        raise PausedWorkerError(
            f"the worker at {stuck[0]} is paused, as Dask does when it nears its memory limit; "
            "give the workers more memory, or use more of them"
        )


def compute(value: "Delayed | da.Array", client: Client | None = None) -> Any:
    """On the cluster if there is one, else with Dask's local scheduler."""
    if client is None:
        try:
            client = distributed.get_client()
        except ValueError:
            return dask.compute(value)[0]
    return gather(client, [client.compute(value)])[0]
