"""The public face of an index: checks arguments, takes the current state and delegates."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from ivfkit import backend as backends
from ivfkit._core.arguments import real_number, whole_number
from ivfkit._core.arrays import Array, as_array, like, to_host
from ivfkit._core.metrics import metric_named
from ivfkit._core.row_types import RowType
from ivfkit.backend.codecs import checked_bits
from ivfkit.index import health, saving
from ivfkit.index.root import Outcome, Prepare, Root
from ivfkit.index.saving import Pickled
from ivfkit.index.state import IndexState
from ivfkit.inputs.rows import Rows
from ivfkit.inputs.tables import frame_ids
from ivfkit.persistence import faiss_export, index_file
from ivfkit.persistence.snapshot import Snapshot
from ivfkit.search import effort, searcher
from ivfkit.search.results import RadiusResult, RecallCurve, SearchResult
from ivfkit.search.selection import Selection
from ivfkit.storage.base import NewRows
from ivfkit.storage.ids import IdMap, Ids, distinct, parse_ids
from ivfkit.storage.local import LocalStorage
from ivfkit.storage.partition import Partition
from ivfkit.training.cells import default_nlist

if TYPE_CHECKING:
    import faiss

_new_tuple = tuple.__new__  # Spares the shortest searches a call.


class IVFIndex:
    """An inverted file: every vector is stored in the cell of its nearest centroid.

    Args:
        centroids: (nlist, dim), as from `train_centroids`. The index starts empty.
        metric: "l2" (squared distance), "cosine" (1 - cos) or "ip" (inner product, largest first).
        bits: For each dimension of a row's code. 1 is smaller and answers a few queries sooner; 8 suits large batches.
        seed: Chooses the rows that calibrate `search(recall=...)`.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Threads may share an index. A change happens whole or not at all, and searches never wait for one.
    """

    def __init__(
        self, centroids: ArrayLike, *, metric: str = "l2", bits: int = 8, seed: int = 0, device: str = "auto"
    ) -> None:
        chosen, bits, seed = metric_named(metric), checked_bits(bits), whole_number("seed", seed, 0)
        rows = Rows(centroids, "centroids")
        backend = backends.select(device, rows.dim, chosen.key, bits)
        with backend.activate():
            storage = LocalStorage.empty(Partition.from_user(backend, rows.array, chosen, bits))
            self._adopt(IndexState.around(storage, IdMap(), seed))

    def _adopt(self, state: IndexState) -> None:
        partition = state.storage.partition
        self._backend, self._dim, self._metric = partition.backend, partition.dim, partition.metric
        self._root, self._identity = Root(state), object()

    @property
    def _state(self) -> IndexState:
        """Take it once for each call: it may be another the next time."""
        return self._root.state

    def _change(self, prepare: Prepare[Outcome]) -> Outcome:
        return self._root.change(prepare)

    @classmethod
    def _from_state(cls, state: IndexState) -> Self:
        index = cls.__new__(cls)
        index._adopt(state)
        return index

    @property
    def dim(self) -> int:
        return int(self._dim)

    @property
    def nlist(self) -> int:
        return int(self._state.storage.partition.nlist)

    @property
    def metric(self) -> str:
        return self._metric.name

    @property
    def bits(self) -> int:
        return self._state.storage.partition.bits

    @property
    def device(self) -> str:
        return self._backend.name

    @property
    def centroids(self) -> np.ndarray:
        """A copy; unit vectors for cosine."""
        with self._backend.activate():
            return self._state.storage.partition.host_centroids.copy()

    @property
    def cell_sizes(self) -> np.ndarray:
        with self._backend.activate():
            return self._state.storage.all_rows.eligible.copy()

    @property
    def ids(self) -> np.ndarray:
        """Every id: integers ascending, strings in the order they were added."""
        state = self._state
        return state.id_map.ids_of(state.storage.sample_ids(1.0, 0))

    @property
    def has_string_ids(self) -> bool:
        return self._state.id_map.names is not None

    def __len__(self) -> int:
        return self._state.storage.count

    def __contains__(self, row_id: int | str) -> bool:
        state = self._state
        try:
            (number,) = numbers = state.id_map.numbers_of(parse_ids(row_id))
        except ValueError:
            return False
        return bool(number >= 0 and state.storage.holds_any(numbers))

    def __repr__(self) -> str:
        shape = f"{len(self):,} rows, dim={self.dim}, nlist={self.nlist}"
        return f"<{type(self).__name__}: {shape}, metric={self.metric!r}, bits={self.bits}, device={self.device!r}>"

    def search(
        self, queries: ArrayLike, k: int = 10, *, nprobe: int | None = None, recall: float | None = None,
        allow: Ids | Selection | None = None, progress: bool | None = None,
    ) -> SearchResult:  # fmt: skip
        """The k best rows for each query, among the cells nearest to it.

        Args:
            queries: (queries, dim), or one vector.
            nprobe: Cells to scan. More are scanned if these hold fewer than k eligible rows.
            recall: The mean recall to reach, instead of an nprobe. The default is 0.95.
            allow: The only ids to return: a collection, or the result of `select`.
        """
        state, arguments = self._root.state, None
        is_plain = (
            type(k) is int and (nprobe is None or type(nprobe) is int) and (recall is None or type(recall) is float)
        )
        if is_plain and allow is None and not progress and type(queries) is np.ndarray:
            shortcut = state.shortcuts.get(arguments := (k, nprobe, recall))
            if shortcut and (found := shortcut(queries)):
                result = _new_tuple(SearchResult, (self._metric.distances(found[0]), state.id_map.ids_of(found[1])))
                result.rows_scanned = found[2]
                return result
        rows, k = Rows(queries, "queries", self._dim), whole_number("k", k)
        wanted, selection = effort.checked(nprobe, recall), self._selection(allow)
        state = self._state  # Again, since reading the filter may have taken long.
        with self._backend.activate():
            allowed = state.rows_in(selection)
            if isinstance(wanted, effort.Recall):
                wanted = effort.cheapest_for(wanted, k, allowed, state.storage.all_rows, state.calibration)
            if arguments:
                state.note_search(arguments, allowed, k, wanted)
            return SearchResult(*self._deliver(state, rows, *searcher.search(allowed, rows, k, wanted, progress)))

    def search_exact(
        self, queries: ArrayLike, k: int = 10, *, allow: Ids | Selection | None = None, progress: bool | None = None
    ) -> SearchResult:
        """The true k best rows for each query, scanning only the cells that could hold them."""
        return self.search(queries, k, recall=1.0, allow=allow, progress=progress)

    def search_radius(
        self, queries: ArrayLike, radius: float, *, allow: Ids | Selection | None = None, progress: bool | None = None
    ) -> RadiusResult:
        """Every row within `radius`, inclusive, in the unit of the distances returned.

        So it is a squared distance for l2, and the least score for ip.
        """
        rows, limit = Rows(queries, "queries", self.dim), self._metric.key_limit(real_number("radius", radius))
        selection, state = self._selection(allow), self._state
        with self._backend.activate():
            offsets, keys, numbers = searcher.search_radius(state.rows_in(selection), rows, limit, progress)
            distances, ids, offsets = self._deliver(state, rows, keys, numbers, offsets)
            return RadiusResult(offsets, distances, ids)

    def select(self, ids: Ids) -> Selection:
        """A filter for `allow=` that is prepared once, and follows the index as it changes."""
        parsed = parse_ids(ids, "allow")
        self._state.id_map.numbers_of(parsed[:1])  # Refuses the wrong kind of id now.
        return Selection(
            self._identity, np.array(list(set(parsed)), object) if parsed.dtype == object else distinct(parsed)
        )

    def tune(self, queries: ArrayLike | None = None, k: int = 10) -> RecallCurve:
        """Recall and rows scanned at each nprobe.

        Given `queries`, later searches for a recall are set for queries like those, which is usually cheaper.
        """
        k = whole_number("k", k)

        def curve_of(state: IndexState) -> tuple[IndexState, RecallCurve]:
            return state, state.calibration.curve(state.storage, k)

        if queries is None:
            with self._backend.activate():
                return curve_of(self._state)[1]
        rows = Rows(queries, "queries", self.dim)
        return self._change(lambda state: curve_of(state.tuned(rows)))

    def _selection(self, allow: Ids | Selection | None) -> Selection | None:
        if allow is not None and not isinstance(allow, Selection):
            return self.select(allow)
        if allow is not None and allow.owner is not self._identity:
            raise ValueError("this selection belongs to another index; call select() on this one")
        return allow

    def _deliver(
        self, state: IndexState, queries: Rows, keys: Array, numbers: Array, counts: Array
    ) -> tuple[Array, Array, Array]:
        """Distances, ids and counts, where the queries live. Strings stay on the host."""
        distances, has_names = self._metric.distances(keys), state.id_map.names is not None
        ids = state.id_map.ids_of(to_host(numbers)) if has_names else numbers
        if type(distances) is type(queries.array) is np.ndarray:
            return distances, ids, counts
        return (
            like(queries.array, distances),
            ids if has_names else like(queries.array, ids),
            like(queries.array, counts),
        )

    def add(self, x: ArrayLike, ids: Ids | None = None, *, progress: bool | None = None) -> np.ndarray:
        """Store rows under new ids, and return the ids. A table may bring its own. Automatic ids are never reused."""
        ids = frame_ids(x) if ids is None else ids
        rows, parsed = self._new_rows(x), None if ids is None else parse_ids(ids)

        def add(state: IndexState) -> tuple[IndexState, np.ndarray]:
            state, given = state.added(rows, parsed, progress)
            return state, given if given.dtype == object else like(rows.array, given)

        return self._change(add)

    def upsert(self, x: ArrayLike, ids: Ids, *, progress: bool | None = None) -> None:
        """Replace the rows of present ids, and add those of absent ones."""
        rows, parsed = self._new_rows(x), parse_ids(ids)
        self._change(lambda state: (state.upserted(rows, parsed, progress), None))

    def remove(self, ids: Ids) -> int:
        """Remove rows, and return how many there were. Unknown ids are ignored."""
        parsed = parse_ids(ids)
        return self._change(lambda old: (new := old.without(parsed), old.storage.count - new.storage.count))

    def get(self, ids: Ids) -> Array:
        """The stored float32 rows, (len(ids), dim). Raises `KeyError` for an unknown id."""
        parsed, state = parse_ids(ids), self._state
        with self._backend.activate():
            numbers = state.id_map.numbers_of(parsed)
            absent = parsed[state.storage.cells_of(numbers) < 0]
            if len(absent):
                raise KeyError(absent[:1].tolist()[0])
            template = as_array(ids) if hasattr(ids, "__dlpack__") else parsed
            return like(template, state.storage.fetch(numbers))

    def _new_rows(self, x: ArrayLike) -> NewRows:
        return Rows(x, "x", self._dim)

    def health(self) -> health.HealthReport:
        """Cell sizes, drift, and whether to `retrain`. Prints as a table."""
        state = self._state
        with self._backend.activate():
            suitable = default_nlist(state.storage.count, self.dim, self.bits)
            return health.assess(state.storage.fit(), state.baseline.fit, state.baseline.training_rows, suitable)

    def retrain(self, nlist: int | None = None, *, seed: int = 0, progress: bool | None = None) -> None:
        """Train new centroids on the stored rows, and refile them. Searches go on meanwhile."""
        seed = whole_number("seed", seed, 0)
        self._change(lambda state: (state.retrained(nlist, seed, progress), None))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. Whatever was at `path` survives a failure."""
        with self._backend.activate():
            index_file.write(saving.take(self._state), path)

    def to(self, device: str) -> IVFIndex:
        """An independent copy on a device."""
        with self._backend.activate():
            return IVFIndex._from_state(saving.restore(saving.take(self._state), device))

    def to_faiss(self) -> faiss.IndexIVFFlat:
        """A Faiss `IndexIVFFlat` with these centroids, rows and integer ids."""
        state = self._state
        if state.id_map.names is not None:
            raise ValueError("Faiss holds only integer ids, and this index has strings")
        with self._backend.activate():
            return faiss_export.to_faiss(state.storage)

    def __copy__(self) -> IVFIndex:
        return self.to(self.device)

    def __deepcopy__(self, memo: object) -> IVFIndex:
        return self.to(self.device)

    def __getstate__(self) -> Pickled:
        with self._backend.activate():
            header, tensors, chunks, row_type = saving.take(self._state)
            rows, on_cpu = list(map(row_type.narrow, chunks)), self.device == "cpu"
            return Pickled(header=header, tensors=tensors, rows=rows, row_type=int(row_type), on_cpu=on_cpu)

    def __setstate__(self, pickled: Pickled) -> None:
        row_type = RowType(pickled.get("row_type", RowType.FLOAT32))  # Version 0.1.0 pickled only float32.
        taken = Snapshot(pickled["header"], pickled["tensors"], map(row_type.widen, pickled["rows"]), row_type)
        self._adopt(saving.restore(taken, "cpu" if pickled["on_cpu"] else "auto"))
