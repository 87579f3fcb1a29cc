"""The client's handle on one edition of the shards, which start on a worker each."""

from __future__ import annotations

import contextlib
import uuid
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
from distributed import Client, Future

from ivfkit._core.locks import Turns
from ivfkit.distributed.origins import Origin
from ivfkit.distributed.shard import ACTOR_PREFIX, Edition, IndexShard, ShardAddress, call
from ivfkit.distributed.waiting import LostWorkerError, check_paused, check_workers, gather, lost_shard
from ivfkit.storage.partition import Partition

_LARGEST_INLINE_BYTES = 1 << 20


class Upload:
    """An array for tasks. A large one is sent apart from them, and again if it is lost with a worker."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.future: Future | None = None


class _Actors:
    """What all the editions share. The workers free their shards when this goes."""

    def __init__(self, client: Client, workers: Sequence[str], device: str) -> None:
        self.client, self.device = client, device
        started = [self.start(*pair) for pair in enumerate(workers)]
        self.addresses, self.futures = [address for address, _ in started], [future for _, future in started]
        self.editions: dict[int, weakref.ref[Shards]] = {}
        self.issued, self.reviving = 0, Turns()
        self.releasing: list[Future] = []  # Dask would cancel a task that nobody holds.

    def start(self, number: int, worker: str) -> tuple[ShardAddress, Future]:
        # Not the actor's key, which Dask would replace with a proxy wherever it is passed.
        address = ShardAddress(uuid.uuid4().hex, number, worker)
        key = ACTOR_PREFIX + address.name
        return address, self.client.submit(IndexShard, self.device, key=key, workers=[worker], actor=True)

    def in_use(self) -> frozenset[int]:
        for number, edition in list(self.editions.items()):
            if edition() is None:
                self.editions.pop(number, None)
        return frozenset(self.editions)


class Shards:
    def __init__(self, actors: _Actors, partition: Partition, parent: Shards | None = None) -> None:
        self.client, self.device, self._actors, self.partition = actors.client, actors.device, actors, partition
        self._number = actors.issued
        self._parent_number = self._number if parent is None else parent._number
        self.origins: list[Origin | None] = [None] * len(self)  # Where a shard's rows are saved, just as they are.
        actors.editions[self._number] = weakref.ref(self)
        actors.issued = self._number + 1

    @classmethod
    def opened(cls, client: Client, device: str, partition: Partition, origins: Mapping[str, Origin | None]) -> Shards:
        """One on each of some workers."""
        shards = cls(_Actors(client, list(origins), device), partition)
        shards.gather(shards._actors.futures)
        shards.origins = list(origins.values())
        shards.gather([shards._open(address, []) for address in shards._actors.addresses])
        return shards

    def _open(self, address: ShardAddress, twins: list[int]) -> Future:
        partition = self.partition
        given = (partition.host_centroids, partition.metric.name, partition.bits, self.origins[address.number], twins)
        return self._submit(address, "open", *given)

    def next_edition(self, partition: Partition | None = None) -> Shards:
        """For a change to be prepared in, while the caller holds this one. If that fails, just drop it."""
        self._revive_lost()
        return Shards(self._actors, partition or self.partition, self)

    def _revive_lost(self) -> bool:
        """Open again, on living workers, each lost shard that is saved just as it was. Returns whether any was."""
        return any(self.origins) and self._actors.reviving.take(self._revive_in_turn)

    def _revive_in_turn(self) -> bool:
        actors, alive = self._actors, sorted(self.client.nthreads())
        lost = [address.number for address in actors.addresses if address.worker not in alive]
        if not alive or not lost or not all(self.origins[number] for number in lost):
            return False
        editions = {number: each for number, edition in list(actors.editions.items()) if (each := edition())}
        for number in lost:
            address, actor = actors.start(number, min(alive, key=self.workers.count))
            twins = [each for each, edition in editions.items() if edition.origins[number] == self.origins[number]]
            try:
                gather(self.client, [actor], [address.worker])
                gather(self.client, [self._open(address, twins)], [address.worker])
            except (ValueError, OSError) as error:
                raise lost_shard(number, self.workers[number]) from error
            actors.addresses[number], actors.futures[number] = address, actor
        return True

    def release_old_editions(self) -> None:
        """Without waiting. It cannot fail a change that is complete: any later call frees them too."""
        with contextlib.suppress(Exception):
            self._actors.releasing = [self.submit(number, "release") for number in range(len(self))]

    @property
    def workers(self) -> list[str]:
        return [address.worker for address in self._actors.addresses]

    def __len__(self) -> int:
        return len(self._actors.addresses)

    def submit(self, number: int, method: str, *arguments: object) -> Future:
        return self._submit(self._actors.addresses[number], method, *arguments)

    def _submit(self, address: ShardAddress, method: str, *arguments: object) -> Future:
        issued = self._actors.issued  # Read first, so that no edition below it can be missing from the list.
        edition = Edition(self._number, self._parent_number, self._actors.in_use(), issued)
        return self.client.submit(call, address, edition, method, *arguments, workers=[address.worker], pure=False)

    def gather(self, futures: Sequence[Future]) -> list:
        return gather(self.client, futures, self.workers)

    def each(self, method: str, *arguments: object) -> list:
        while True:
            workers = self.workers
            try:
                given = [self.sent(each) if isinstance(each, Upload) else each for each in arguments]
                return gather(self.client, [self.submit(n, method, *given) for n in range(len(self))], workers)
            except LostWorkerError:
                if not self._revive_lost() and workers == self.workers:
                    raise

    def sent(self, upload: Upload, number: int | None = None) -> np.ndarray | Future:
        """As an argument for tasks on one shard, or on all."""
        if upload.array.nbytes <= _LARGEST_INLINE_BYTES:
            return upload.array
        if upload.future is None or upload.future.status != "finished":
            check_workers(self.client, self.workers)
            workers = self.workers if number is None else [self.workers[number]]
            try:
                upload.future = self.client.scatter(upload.array, workers=workers, hash=False, timeout=1)
            except (OSError, KeyError):
                check_workers(self.client, self.workers)
                check_paused(self.client, workers)
                raise
        return upload.future
