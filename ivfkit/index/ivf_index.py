"""The public face of an index: checks arguments, takes the current state and delegates."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ivfkit import backend as backends
from ivfkit._core.arguments import flag, real_number, whole_number
from ivfkit._core.arrays import Array, as_array, like, to_host
from ivfkit._core.metrics import metric_named
from ivfkit.backend.codecs import checked_bits
from ivfkit.index import answering, health, saving, snapshots
from ivfkit.index.root import ClosedRoot, Outcome, Prepare, Root
from ivfkit.index.state import Batch, IndexState
from ivfkit.inputs.rows import MAX_DIM, Rows
from ivfkit.inputs.tables import frame_ids
from ivfkit.metadata.conditions import Where, settled
from ivfkit.metadata.given import Metadata, parse_columns
from ivfkit.metadata.schema import values_under
from ivfkit.persistence import faiss_export
from ivfkit.search import effort
from ivfkit.search.radius import Reach
from ivfkit.search.results import RadiusResult, RecallCurve, SearchResult
from ivfkit.search.selection import ChosenIds, Matches, Selection
from ivfkit.storage.base import NewRows
from ivfkit.storage.ids import IdMap, Ids, distinct, parse_ids
from ivfkit.storage.local import LocalStorage
from ivfkit.storage.partition import Partition
from ivfkit.training.adapting import Adaptation
from ivfkit.training.cells import default_nlist

if TYPE_CHECKING:
    import faiss

Filters: TypeAlias = Where | Sequence[Where | None]  # One for all the queries, or one for each.

_new_tuple = tuple.__new__  # Spares the shortest searches a call.


class IVFIndex:
    """An inverted file: every vector is stored in the cell of its nearest centroid.

    Args:
        centroids: (nlist, dim), as from `train_centroids`. The index starts empty.
        dim: The width of the rows, in place of centroids. The index then adapts.
        metric: "l2" (squared distance), "cosine" (1 - cos) or "ip" (inner product, largest first).
        bits: For each dimension of a row's code. 1 is smaller and answers a few queries sooner; 8 suits large batches.
        adapt: Whether changes split and merge cells as needed. Otherwise the centroids stay put until `retrain`.
        seed: Chooses the rows that calibrate `search(recall=...)`.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Threads may share an index. A change happens whole or not at all, and searches never wait for one.
    """

    def __init__(
        self, centroids: ArrayLike | None = None, *, dim: int | None = None, metric: str = "l2", bits: int = 8,
        adapt: bool | None = None, seed: int = 0, device: str = "auto",
    ) -> None:  # fmt: skip
        chosen, bits, seed = metric_named(metric), checked_bits(bits), whole_number("seed", seed, 0)
        adapt = centroids is None if adapt is None else flag("adapt", adapt)
        if centroids is None:
            if dim is None:
                raise TypeError("give centroids, or dim for an index that finds its own")
            centroids = np.eye(1, min(whole_number("dim", dim), MAX_DIM + 1), dtype=np.float32) * chosen.spherical
        rows = Rows(centroids, "centroids" if dim is None else "the index", dim)
        backend = backends.select(device, rows.dim, chosen.key, bits)
        with backend.activate():
            storage = LocalStorage.empty(Partition.from_user(backend, rows.array, chosen, bits))
            state = IndexState.around(storage, IdMap(), seed)
        state.adaptation = Adaptation(rows.count) if adapt else None
        self._adopt(Root(state))

    def _adopt(self, root: Root) -> None:
        partition = root.state.storage.partition
        self._backend, self._dim, self._metric = partition.backend, partition.dim, partition.metric
        self._root, self._identity = root, object()

    @property
    def _state(self) -> IndexState:
        """Take it once for each call: it may be another the next time."""
        return self._root.state

    def _change(self, prepare: Prepare[Outcome]) -> Outcome:
        return self._root.change(prepare)

    @classmethod
    def _from_root(cls, root: Root) -> Self:
        index = cls.__new__(cls)
        index._adopt(root)
        return index

    @classmethod
    def _from_state(cls, state: IndexState) -> Self:
        return cls._from_root(Root(state))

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
    def adapt(self) -> bool:
        """Whether changes split and merge cells."""
        return self._state.adaptation is not None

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
        if isinstance(self._root, ClosedRoot):
            return f"<{type(self).__name__}: closed>"
        shape = f"{len(self):,} rows, dim={self.dim}, nlist={self.nlist}"
        return f"<{type(self).__name__}: {shape}, metric={self.metric!r}, bits={self.bits}, device={self.device!r}>"

    def search(
        self, queries: ArrayLike, k: int = 10, *, nprobe: int | None = None, recall: float | None = None,
        where: Filters | None = None, allow: Ids | Selection | None = None, progress: bool | None = None,
    ) -> SearchResult:  # fmt: skip
        """The k best rows for each query, among the cells nearest to it.

        Args:
            queries: (queries, dim), or one vector.
            nprobe: Cells to scan. More are scanned if these hold fewer than k eligible rows.
            recall: The mean recall to reach, instead of an nprobe. The default is 0.95.
            where: A filter on the metadata, such as `{"year": {"$gte": 2020}}`, or a list with one for each query.
            allow: The only ids to return: a collection, or the result of `select`.
        """
        state, arguments = self._root.state, None
        is_plain = (
            type(k) is int and (nprobe is None or type(nprobe) is int) and (recall is None or type(recall) is float)
        )
        if is_plain and allow is None and where is None and not progress and type(queries) is np.ndarray:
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
            if arguments:
                state.note_search(arguments, allowed, k, wanted := answering.effort_for(state, allowed, k, wanted))
            found = answering.nearest(state, allowed, where, rows, k, wanted, progress)
            return SearchResult(*self._deliver(state, rows, *found))

    def search_exact(
        self, queries: ArrayLike, k: int = 10, *, where: Filters | None = None, allow: Ids | Selection | None = None,
        progress: bool | None = None,
    ) -> SearchResult:  # fmt: skip
        """The true k best rows for each query, as `(distances, ids)`. `where` and `allow` are as in `search`."""
        return self.search(queries, k, recall=1.0, where=where, allow=allow, progress=progress)

    def search_radius(
        self, queries: ArrayLike, radius: float, *, recall: float | None = None, max_results: int | None = None,
        where: Filters | None = None, allow: Ids | Selection | None = None, progress: bool | None = None,
    ) -> RadiusResult:  # fmt: skip
        """The rows within `radius` of each query, as `(offsets, distances, ids)`.

        Args:
            radius: Inclusive, and in the unit of the distances: a squared distance for l2, and the least score for ip.
            recall: The share of those rows to find, on average. By default, all are found.
            max_results: Keep only this many of each query's best.
            where, allow: As in `search`.
        """
        rows, limit = Rows(queries, "queries", self.dim), self._metric.key_limit(real_number("radius", radius))
        reach = Reach(limit, None if max_results is None else whole_number("max_results", max_results))
        wanted = None if recall is None or effort.checked_recall(recall).mean == 1 else effort.checked_recall(recall)
        selection, state = self._selection(allow), self._state
        with self._backend.activate():
            offsets, keys, numbers = answering.within(
                state, state.rows_in(selection), where, rows, reach, wanted, progress
            )
            distances, ids, offsets = self._deliver(state, rows, keys, numbers, offsets)
            return RadiusResult(offsets, distances, ids)

    def select(self, ids: Ids | None = None, *, where: Where | None = None) -> Selection:
        """A value for `allow=` that is prepared once, and follows the index as it changes.

        It holds the rows that have one of these ids, or that match a filter, or both.
        """
        chosen = None if ids is None else self._chosen(ids)
        if where is None:
            if chosen is None:
                raise TypeError("give ids or where")
            return chosen
        self._state.condition(where := settled(where))
        return Matches(self._identity, where, chosen)

    def _chosen(self, ids: Ids) -> ChosenIds:
        parsed = parse_ids(ids, "allow")
        self._state.id_map.numbers_of(parsed[:1])  # Refuses the wrong kind of id now.
        return ChosenIds(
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
            return self._chosen(allow)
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

    def add(
        self, x: ArrayLike, ids: Ids | None = None, *, metadata: Metadata | None = None, progress: bool | None = None
    ) -> np.ndarray:
        """Store rows under new ids, and return the ids. A table may bring its own. Automatic ids are never reused.

        `metadata` is a dict of columns or a table, with a value for each row.
        """
        batch = self._batch(x, frame_ids(x) if ids is None else ids, metadata, progress)

        def add(state: IndexState) -> tuple[IndexState, np.ndarray]:
            state, given = state.added(batch)
            return state, given if given.dtype == object else like(batch.rows.array, given)

        return self._change(add)

    def upsert(
        self, x: ArrayLike, ids: Ids, *, metadata: Metadata | None = None, replace: Where | None = None,
        progress: bool | None = None,
    ) -> None:  # fmt: skip
        """Replace the rows of present ids, and add those of absent ones. Columns that are not given keep their values.

        Any other rows that match the filter `replace` are removed in the same change.
        """
        batch = self._batch(x, parse_ids(ids), metadata, progress)
        self._change(lambda state: (state.upserted(batch, replace), None))

    def remove(self, ids: Ids | None = None, *, where: Where | None = None) -> int:
        """Remove the rows with these ids, or those that match a filter. Returns how many; unknown ids are ignored."""
        if (ids is None) == (where is None):
            raise TypeError("give either ids or where")
        parsed = None if ids is None else parse_ids(ids)

        def remove(old: IndexState) -> tuple[IndexState, int]:
            new = old.without(old.numbers_where(where) if parsed is None else old.id_map.numbers_of(parsed))
            return new, old.storage.count - new.storage.count

        return self._change(remove)

    def get(self, ids: Ids) -> Array:
        """The stored float32 rows, (len(ids), dim). Raises `KeyError` for an unknown id."""
        parsed, state = parse_ids(ids), self._state
        with self._backend.activate():
            template = as_array(ids) if hasattr(ids, "__dlpack__") else parsed
            return like(template, state.storage.fetch(state.present_numbers(parsed)))

    def metadata(self, ids: Ids) -> dict[str, np.ndarray]:
        """Every column's values for these ids, with None, NaN or NaT where missing. An unknown id is a `KeyError`."""
        parsed, state = parse_ids(ids), self._state
        with self._backend.activate():
            return values_under(state.schema, state.storage.columns_of(state.present_numbers(parsed)), len(parsed))

    def update_metadata(self, ids: Ids, columns: Metadata) -> None:
        """Set some columns of these ids' rows. Raises `KeyError` for an unknown id."""
        parsed = parse_ids(ids)
        given = parse_columns(columns, len(parsed))
        self._change(lambda state: (state.relabelled(parsed, given), None))

    def _batch(self, x: ArrayLike, ids: Ids | None, metadata: Metadata | None, progress: bool | None) -> Batch:
        rows = self._new_rows(x)
        return Batch(rows, None if ids is None else parse_ids(ids), parse_columns(metadata, rows.count), progress)

    def _new_rows(self, x: ArrayLike) -> NewRows:
        return Rows(x, "x", self._dim)

    def health(self) -> health.HealthReport:
        """Cell sizes, drift, and whether to `retrain`. Prints as a table."""
        state = self._state
        with self._backend.activate():
            suitable = default_nlist(state.storage.count, self.dim, self.bits)
            return health.assess(
                state.storage.fit(), state.baseline.fit, state.baseline.training_rows, suitable, state.adaptation
            )

    def retrain(self, nlist: int | None = None, *, seed: int = 0, progress: bool | None = None) -> None:
        """Train new centroids on the stored rows, and refile them. Searches go on meanwhile."""
        seed = whole_number("seed", seed, 0)
        self._change(lambda state: (state.retrained(nlist, seed, progress), None))

    def save(self, path: str | os.PathLike[str], *, folder: bool = False) -> None:
        """Write one file, or a new folder that `open` can change. Whatever was at `path` survives a failure."""
        with self._backend.activate():
            (saving.write_folder if folder else saving.write_file)(self._state, path)

    def refresh(self) -> None:
        """See the changes that have been made to an opened file or folder since it was last read."""
        self._root.refresh()

    def compact(self) -> None:
        """Free the room of removed rows. A folder's rows are rewritten as one file, and its calibration is stored."""
        self._root.compact()

    def close(self) -> None:
        """Let go of the rows, and of the right to write a folder. Any later call raises `ValueError`."""
        try:
            self._root.close()
        finally:
            self._root = ClosedRoot()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def to(self, device: str) -> IVFIndex:
        """An independent copy in the memory of a device."""
        with self._backend.activate():
            return IVFIndex._from_state(saving.copied(self._state, device))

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

    def __getstate__(self) -> snapshots.Pickled:
        with self._backend.activate():
            return snapshots.pickled(self._state, self.device == "cpu")

    def __setstate__(self, pickled: snapshots.Pickled) -> None:
        self._adopt(Root(snapshots.unpickled(pickled)))
