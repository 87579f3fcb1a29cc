"""The client's handle on one shard on each of some workers."""

import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from ivfkit.distributed.shard import ACTOR_PREFIX, IndexShard, call
from ivfkit.distributed.waiting import check_workers, gather

_LARGEST_INLINE_BYTES = 1 << 20


class Shards:
    def __init__(self, client: Any, addresses: Sequence[str], device: str) -> None:
        self.client, self.addresses, self.device = client, list(addresses), device
        # Not the actors' keys, which Dask would replace with proxies wherever they are passed.
        self.names = [uuid.uuid4().hex for _ in addresses]
        self._actors = [
            client.submit(IndexShard, device, key=ACTOR_PREFIX + name, workers=[address], actor=True)
            for name, address in zip(self.names, addresses, strict=True)
        ]
        self.gather(self._actors)

    def __len__(self) -> int:
        return len(self.addresses)

    def submit(self, number: int, method: str, *arguments: Any) -> Any:
        address = self.addresses[number]
        return self.client.submit(
            call, self.names[number], number, address, method, *arguments, workers=[address], pure=False
        )

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        return gather(self.client, futures, self.addresses)

    def each(self, method: str, *arguments: Any) -> list[Any]:
        return self.gather([self.submit(number, method, *arguments) for number in range(len(self))])

    def upload(self, array: np.ndarray, number: int | None = None) -> Any:
        """An argument for tasks on one shard, or on all. A large one is sent apart from the task."""
        if array.nbytes <= _LARGEST_INLINE_BYTES:
            return array
        check_workers(self.client, self.addresses)
        workers = self.addresses if number is None else [self.addresses[number]]
        try:
            return self.client.scatter(array, workers=workers, hash=False, timeout=1)
        except (OSError, KeyError):
            check_workers(self.client, self.addresses)
            raise
