"""Users' ids. Storage knows only integers; a string id stands for the number of its arrival."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from ivfkit.arrays import as_array, to_host
from ivfkit.undo import Undo

LARGEST_ID = 2**63 - 1
ABSENT = -1


def parse_ids(ids: Any, name: str = "ids") -> np.ndarray:
    """One id or a collection, as a flat int64 array or an object array of `str`."""
    if type(ids) is np.ndarray and ids.ndim == 1 and ids.dtype == np.int64:
        return ids.copy()
    if isinstance(ids, range) and max(abs(ids.start), abs(ids.stop)) <= LARGEST_ID:
        array = np.arange(ids.start, ids.stop, ids.step, dtype=np.int64)
    elif isinstance(ids, str | bytes | numbers.Number):
        array = np.array([ids], object)
    elif isinstance(ids, Iterable) and not hasattr(ids, "__array__") and not hasattr(ids, "__dlpack__"):
        array = np.array(list(ids), object)  # NumPy would turn [1, "a"] into text, and [1, 2**63] into floats.
    else:
        array = np.atleast_1d(to_host(as_array(ids)))
    if array.ndim != 1:
        raise ValueError(f"{name} must be a flat collection, not of shape {array.shape}")
    if not len(array):
        return np.zeros(0, np.int64)

    kinds = set(map(type, array)) if array.dtype == object else {array.dtype.type}
    if all(issubclass(kind, str) for kind in kinds):
        return np.array(list(map(str.__str__, array.tolist())), object)
    if any(issubclass(kind, bool | np.bool_) for kind in kinds):
        raise ValueError(f"{name} holds booleans; pass ids rather than a mask, such as np.flatnonzero(mask)")
    if not all(issubclass(kind, numbers.Integral) for kind in kinds) or array.dtype.kind == "m":
        found = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise ValueError(f"{name} must be all integers or all strings, not {found}")
    if array.dtype.kind != "i" and not (array.min() >= -LARGEST_ID and array.max() <= LARGEST_ID):
        raise ValueError(f"{name} must fit in int64, but reach {max(array.min(), array.max(), key=abs)}")
    return np.array(array, np.int64)


def distinct(ids: np.ndarray) -> np.ndarray:
    """The distinct values of an integer array, ascending."""
    ids = np.sort(ids)
    return np.concatenate([ids[:1], ids[1:][ids[1:] != ids[:-1]]])


def check_new(ids: np.ndarray, rows: int) -> None:
    if len(ids) != rows:
        raise ValueError(f"there are {len(ids):,} ids for {rows:,} rows")
    if ids.dtype == object:
        seen: set[str] = set()
        repeated = [name for name in ids if name in seen or seen.add(name)]  # type: ignore[func-returns-value]
    else:
        ordered = np.sort(ids)
        if rows and ordered[0] < 0:
            raise ValueError(f"ids must not be negative, but include {ordered[0]}")
        repeated = ordered[1:][ordered[1:] == ordered[:-1]].tolist()
    if repeated:
        raise ValueError(f"id {repeated[0]!r} is given more than once")


class IdBook:
    """The kind of id that an index uses, the next automatic number, and any strings."""

    def __init__(self, next_number: int = 0, names: dict[int, str] | None = None) -> None:
        self.next_number = next_number
        self.names = names
        self._numbers = {name: number for number, name in (names or {}).items()}

    def numbers_of(self, ids: np.ndarray) -> np.ndarray:
        """Parsed ids as storage knows them; unknown strings become -1."""
        is_text = ids.dtype == object
        if len(ids) and self.next_number and is_text != (self.names is not None):
            have, given = ("integer", "strings") if is_text else ("string", "integers")
            raise ValueError(f"this index has {have} ids, but {given} were given")
        if is_text:
            return np.fromiter((self._numbers.get(name, ABSENT) for name in ids), np.int64, len(ids))
        return ids

    def ids_of(self, numbers: np.ndarray) -> np.ndarray:
        if self.names is None:
            return numbers
        return np.array(list(map(self.names.get, numbers.ravel().tolist())), object).reshape(numbers.shape)

    def automatic(self, count: int) -> np.ndarray:
        if self.names is not None and count:
            raise ValueError("this index has string ids, so ids must be given")
        return self._fresh(count)

    def _fresh(self, count: int) -> np.ndarray:
        if self.next_number + count - 1 > LARGEST_ID:
            raise ValueError("automatic ids would pass the largest int64; give ids explicitly")
        return np.arange(count, dtype=np.int64) + min(self.next_number, LARGEST_ID)

    def admit(self, ids: np.ndarray, undo: Undo) -> np.ndarray:
        """Record ids that are about to be stored, and return their numbers."""
        numbers = self.numbers_of(ids)
        undo.keep_attributes(self)
        if ids.dtype == object:
            new = numbers == ABSENT
            numbers[new] = self._fresh(int(new.sum()))
            entries = dict(zip(numbers[new].tolist(), ids[new].tolist(), strict=True))
            self.names = self.names or {}
            undo.on_failure(lambda: self._drop(entries))
            self._enter(entries)
        if len(numbers):
            self.next_number = max(self.next_number, int(numbers.max()) + 1)
        return numbers

    def forget(self, numbers: np.ndarray, undo: Undo) -> None:
        if self.names is not None:
            entries = {number: self.names[number] for number in numbers.tolist()}
            undo.on_failure(lambda: self._enter(entries))
            self._drop(entries)

    def _enter(self, entries: dict[int, str]) -> None:
        assert self.names is not None
        self.names.update(entries)
        self._numbers.update(zip(entries.values(), entries, strict=True))

    def _drop(self, entries: dict[int, str]) -> None:
        assert self.names is not None
        for number, name in entries.items():
            self.names.pop(number, None)
            self._numbers.pop(name, None)
