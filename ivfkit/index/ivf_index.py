"""The public face of an index: checks arguments, takes the current state and delegates."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from ivfkit import backend as backends
from ivfkit._core.arguments import flag, real_number, whole_number
from ivfkit._core.arrays import Array, as_array, is_found, like, to_host
from ivfkit._core.metrics import metric_named
from ivfkit.backend.codecs import checked_bits
from ivfkit.index import answering, health, saving, snapshots
from ivfkit.index.root import ClosedRoot, Prepare, Root
from ivfkit.index.state import Batch, IndexState
from ivfkit.index.summary import Summary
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

if TYPE_CHECKING:
    import faiss

type Filters = Where | Sequence[Where | None]  # One for all the queries, or one for each.

_new_tuple = tuple.__new__  # Spares the shortest searches a call.


class IVFIndex:
    """An inverted-file index: each row is stored in the cell of its nearest centroid, and a search scans a few cells.

    The constructor makes an empty index. `ivfkit.build` trains and fills one in a single call.
    Threads may share an index. A change happens whole or not at all, and searches never wait for one.

    Args:
        centroids: (nlist, dim), as from `train_centroids`.
        dim: The width of the rows. Give it in place of centroids, and the index finds its own as rows arrive.
        metric: "l2" (squared distance), "cosine" (1 - cos) or "ip" (inner product, largest first).
        bits: 8 or 1, the size of a row's code for each dimension. 8 suits large batches of queries. 1 suits a few
            queries at a time, and rows that are larger than memory.
        adapt: Whether changes split and merge cells as needed. Otherwise the centroids stay put until `retrain`.
            The default is True if there are no centroids, and False otherwise.
        seed: Chooses the rows that calibrate `search(recall=...)`.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Raises:
        TypeError: Neither centroids nor dim is given.
        DeviceError: A GPU was asked for and cannot be used.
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

    def _change[Outcome](self, prepare: Prepare[Outcome]) -> Outcome:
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
        """The width of each row."""
        return int(self._dim)

    @property
    def nlist(self) -> int:
        """The number of cells."""
        return int(self._state.storage.partition.nlist)

    @property
    def metric(self) -> str:
        """The name of the metric: "l2", "cosine" or "ip"."""
        return self._metric.name

    @property
    def bits(self) -> int:
        """The size of a row's code for each dimension: 8 or 1."""
        return self._state.storage.partition.bits

    @property
    def adapt(self) -> bool:
        """Whether changes split and merge cells."""
        return self._state.adaptation is not None

    @property
    def device(self) -> str:
        """Where searches run, such as "cpu" or "cuda:0"."""
        return self._backend.name

    @property
    def centroids(self) -> np.ndarray:
        """A NumPy copy of the centroids, (nlist, dim). They are unit vectors for cosine."""
        with self._backend.activate():
            return self._state.storage.partition.host_centroids.copy()

    @property
    def cell_sizes(self) -> np.ndarray:
        """The number of rows in each cell, (nlist,)."""
        with self._backend.activate():
            return self._state.storage.all_rows.eligible.copy()

    @property
    def ids(self) -> np.ndarray:
        """Every id: integers ascending, strings in the order they were added."""
        state = self._state
        return state.id_map.ids_of(state.storage.sample_ids(1.0, 0))

    @property
    def has_string_ids(self) -> bool:
        """Whether the ids are strings. The first rows that are added decide this."""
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
        """Find about the k nearest rows to each query, by scanning the cells that are nearest to it.

        Args:
            queries: (queries, dim), or one vector.
            k: The number of neighbours for each query.
            nprobe: The number of cells to scan. More are scanned if these hold fewer than k eligible rows.
            recall: The share of the true neighbours to find, as a mean over queries. Give it in place of nprobe.
                The default is 0.95, and 1 is exact. The first such search may have to calibrate the index.
            where: A filter on the metadata, such as `{"year": {"$gte": 2020}}`, or a list with one for each query.
            allow: The only ids to return: a collection, or the result of `select`.
            progress: Whether to show a progress bar. By default, long calls show one at a terminal.

        Returns:
            A `SearchResult`, which unpacks as `distances, ids`. Each is (queries, k), best first. If fewer than k
            rows are eligible, the remaining ids are -1, or None for string ids.

        Raises:
            ValueError: A query has the wrong width or is not finite, both nprobe and recall are given, or a filter
                names an unknown column or operator.
            TypeError: A filter compares a column with a value of another type.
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
        """Find the true k nearest rows to each query. Only cells that provably hold none of them are skipped.

        Args:
            queries: (queries, dim), or one vector.
            where: A filter on the metadata, or a list with one for each query.
            allow: The only ids to return: a collection, or the result of `select`.

        Returns:
            A `SearchResult`, which unpacks as `distances, ids`, each (queries, k) and best first. Its padding and
            the errors are those of `search`.
        """
        return self.search(queries, k, recall=1.0, where=where, allow=allow, progress=progress)

    def search_radius(
        self, queries: ArrayLike, radius: float, *, recall: float | None = None, max_results: int | None = None,
        where: Filters | None = None, allow: Ids | Selection | None = None, progress: bool | None = None,
    ) -> RadiusResult:  # fmt: skip
        """Find the rows within a distance of each query.

        Args:
            queries: (queries, dim), or one vector.
            radius: Inclusive, and in the metric's unit: a squared distance for l2, 1 - cos for cosine, and the least
                score for ip.
            recall: The share of those rows to find, on average. By default, all are found.
            max_results: Keep only this many of each query's best.
            where: A filter on the metadata, or a list with one for each query.
            allow: The only ids to return: a collection, or the result of `select`.

        Returns:
            A `RadiusResult`, which unpacks as `offsets, distances, ids`. `offsets` is (queries + 1,), and query i's
            results are `ids[offsets[i]:offsets[i + 1]]`, best first.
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
        """Prepare a set of rows once, to pass as `allow=` to many searches of this index.

        Args:
            ids: The rows must have one of these ids. An id that is absent now counts once it is added.
            where: The rows must match this filter on the metadata.

        Returns:
            A `Selection`, which stays right as the index changes.

        Raises:
            TypeError: Neither ids nor where is given.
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
        """Measure recall at each nprobe, and optionally set later searches for your own kind of query.

        Args:
            queries: A sample of real queries, (queries, dim). Given 100 or more, later unfiltered searches for a
                recall are set for queries like these, which is usually cheaper. This counts as a change, and is saved.
                By default nothing changes, and the curve is for the last such sample, or else for stored rows.
            k: The number of neighbours that the curve is for.

        Returns:
            A `RecallCurve` of three arrays: `nprobe`, `recall` and `rows_scanned`.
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
        """Store new rows.

        Args:
            x: (rows, dim), or one vector.
            ids: A non-negative integer or a string for each row. By default, a table's id column, or else integers
                above any that the index has used.
            metadata: A dict of columns or a table, with a value for each row. A single value stands for all of them.

        Returns:
            The ids, (rows,).

        Raises:
            ValueError: An id is repeated or already present, or a row has the wrong width or is not finite.
            TypeError: A column is given values of another type than it holds.
            io.UnsupportedOperation: The index is open read-only.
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
        """Store rows, replacing any that have the same ids.

        Args:
            x: (rows, dim), or one vector.
            ids: A non-negative integer or a string for each row.
            metadata: A dict of columns or a table. A replaced row keeps its values in the columns that are not given.
            replace: A filter. Any other rows that match it are removed in the same change.

        Raises:
            ValueError: An id is repeated, a row has the wrong width or is not finite, or `replace` is empty.
            io.UnsupportedOperation: The index is open read-only.
        """
        batch = self._batch(x, parse_ids(ids), metadata, progress)
        self._change(lambda state: (state.upserted(batch, replace), None))

    def remove(self, ids: Ids | None = None, *, where: Where | None = None) -> int:
        """Remove rows, either by id or by a filter on the metadata.

        Args:
            ids: One id or a collection. Unknown ids are ignored.
            where: A filter, such as `{"doc": "d7"}`.

        Returns:
            The number of rows removed.

        Raises:
            TypeError: Both ids and where are given, or neither.
            ValueError: The filter is empty, so it would remove every row.
            io.UnsupportedOperation: The index is open read-only.
        """
        if (ids is None) == (where is None):
            raise TypeError("give either ids or where")
        parsed = None if ids is None else parse_ids(ids)

        def remove(old: IndexState) -> tuple[IndexState, int]:
            new = old.without(old.numbers_where(where) if parsed is None else old.id_map.numbers_of(parsed))
            return new, old.storage.count - new.storage.count

        return self._change(remove)

    def get(self, ids: Ids) -> Array:
        """The rows with these ids as they were added, in float32, (len(ids), dim). An unknown id raises `KeyError`."""
        parsed, state = parse_ids(ids), self._state
        with self._backend.activate():
            template = as_array(ids) if hasattr(ids, "__dlpack__") else parsed
            return like(template, state.storage.fetch(state.present_numbers(parsed)))

    def metadata(self, ids: Ids) -> dict[str, np.ndarray]:
        """Read the metadata of the rows with these ids: one id, a collection, or the `ids` of a search.

        Returns:
            A dict with an array for each column, shaped like `ids`. A missing value is NaN among floats, NaT among
            datetimes, and otherwise None. All values are missing for a search's padding.

        Raises:
            KeyError: An id is unknown.
        """
        given, state = to_host(as_array(ids)) if getattr(ids, "ndim", 0) else parse_ids(ids), self._state
        numbers, is_real = np.full(given.shape, -1), is_found(given)
        with self._backend.activate():
            numbers[is_real] = state.present_numbers(parse_ids(given[is_real]))
            columns = values_under(state.schema, state.storage.columns_of(numbers.ravel()), numbers.size)
        return {name: values.reshape(given.shape) for name, values in columns.items()}

    def update_metadata(self, ids: Ids, columns: Metadata) -> None:
        """Change the metadata of some rows, and leave their vectors as they are.

        Args:
            ids: The rows to change.
            columns: A dict of columns or a table, with a value for each id. Other columns keep their values.

        Raises:
            KeyError: An id is unknown.
            TypeError: A column is given values of another type than it holds.
            io.UnsupportedOperation: The index is open read-only.
        """
        parsed = parse_ids(ids)
        given = parse_columns(columns, len(parsed))
        self._change(lambda state: (state.relabelled(parsed, given), None))

    def _batch(self, x: ArrayLike, ids: Ids | None, metadata: Metadata | None, progress: bool | None) -> Batch:
        rows = self._new_rows(x)
        return Batch(rows, None if ids is None else parse_ids(ids), parse_columns(metadata, rows.count), progress)

    def _new_rows(self, x: ArrayLike) -> NewRows:
        return Rows(x, "x", self._dim)

    def health(self) -> health.HealthReport:
        """Check whether the centroids still suit the rows. Returns a `HealthReport`, which says when to `retrain`."""
        with self._backend.activate():
            return Summary.of(self._state).health()

    def retrain(self, nlist: int | None = None, *, seed: int = 0, progress: bool | None = None) -> None:
        """Train new centroids on the stored rows, and move each row to its new cell. Searches go on meanwhile.

        The rows, ids and metadata stay as they are.

        Args:
            nlist: The new number of cells. By default, what `build` would choose for these rows.
            seed: Chooses the training sample and the first centroids.

        Raises:
            ValueError: The index is empty, or has fewer rows than nlist.
            io.UnsupportedOperation: The index is open read-only.
        """
        seed = whole_number("seed", seed, 0)
        self._change(lambda state: (state.retrained(nlist, seed, progress), None))

    def save(self, path: str | os.PathLike[str], *, folder: bool = False) -> None:
        """Write the index to disk, for `ivfkit.load` or `ivfkit.open`. Whatever was at `path` survives a failure.

        Args:
            path: Where to write. An existing file is replaced.
            folder: Write a new folder in place of one file. Only a folder can be opened with mode "a".

        Raises:
            FileExistsError: `folder` is True, and `path` is neither absent nor an empty folder.
        """
        with self._backend.activate():
            (saving.write_folder if folder else saving.write_file)(self._state, path)

    def refresh(self) -> None:
        """Catch up with the changes that a writer has made to the file or folder that this index was opened from.

        An index that lives in memory has nothing to catch up with, so the call does nothing.
        """
        self._root.refresh()

    def compact(self) -> None:
        """Free the room of removed rows now, without waiting for the index to do so by itself.

        A folder's rows are rewritten as one file, and its calibration is stored. An index that is open read-only
        raises `io.UnsupportedOperation`.
        """
        self._root.compact()

    def close(self) -> None:
        """Let go of the rows, and of the right to write a folder. A `with` block does this at its end.

        After that, searching or changing the index raises `ValueError`. Closing it again does nothing.
        """
        try:
            self._root.close()
        finally:
            self._root = ClosedRoot()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def to(self, device: str) -> IVFIndex:
        """Return an independent copy in the memory of a device: "auto", "cpu", "cuda" or "cuda:N"."""
        with self._backend.activate():
            return IVFIndex._from_state(saving.copied(self._state, device))

    def to_faiss(self) -> faiss.IndexIVFFlat:
        """Return a Faiss `IndexIVFFlat` with these centroids, rows and ids, and no metadata.

        A cosine index becomes unit rows under inner product. String ids raise `ValueError`.
        """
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
