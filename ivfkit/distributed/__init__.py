"""An index sharded over Dask workers."""

from ivfkit.extras import require

require("distributed", "dask", "ivfkit.distributed")

from ivfkit.distributed.building import build, load  # noqa: E402
from ivfkit.distributed.index import ShardedIndex  # noqa: E402
from ivfkit.distributed.waiting import LostWorkerError  # noqa: E402

__all__ = ["LostWorkerError", "ShardedIndex", "build", "load"]
