"""Users' ids. Storage knows only integers; a string id stands for the number of its arrival."""

from __future__ import annotations

import numbers
import uuid
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ivfkit._core.arrays import Ints, Longs, as_array, to_host
from ivfkit.metadata.texts import TextTable

type Ids = ArrayLike | Iterable[int | str | uuid.UUID]  # One id, or any collection.

LARGEST_ID = 2**63 - 1
ABSENT = -1
_AS_STRINGS = "pass hashes as strings, such as [str(i) for i in ids]"


def parse_ids(ids: Ids, name: str = "ids") -> np.ndarray:
    """One id or a collection, as a flat int64 array or an object array of `str`."""
    if type(ids) is np.ndarray and ids.ndim == 1 and ids.dtype == np.int64:
        return ids.copy()
    if isinstance(ids, range) and max(abs(ids.start), abs(ids.stop)) <= LARGEST_ID:
        array = np.arange(ids.start, ids.stop, ids.step, dtype=np.int64)
    elif isinstance(ids, str | bytes | uuid.UUID | numbers.Number):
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
    if all(issubclass(kind, str | uuid.UUID) for kind in kinds):
        return np.array(list(map(str, array.tolist())), object)
    if any(issubclass(kind, bool | np.bool_) for kind in kinds):
        raise ValueError(f"{name} holds booleans; pass ids rather than a mask, such as np.flatnonzero(mask)")
    if not all(issubclass(kind, numbers.Integral) for kind in kinds) or array.dtype.kind == "m":
        found = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise ValueError(f"{name} must be all integers or all strings, not {found}")
    if array.dtype.kind != "i" and not (array.min() >= -LARGEST_ID and array.max() <= LARGEST_ID):
        raise ValueError(f"{name} must fit in int64, but reach {max(array.min(), array.max(), key=abs)}; {_AS_STRINGS}")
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
        ordered = ids if rows < 2 else np.sort(ids)
        if rows and ordered[0] < 0:
            raise ValueError(f"ids must not be negative, but include {ordered[0]}; {_AS_STRINGS}")
        repeated = ordered[1:][ordered[1:] == ordered[:-1]].tolist() if rows > 1 else []
    if repeated:
        raise ValueError(f"id {repeated[0]!r} is given more than once")


class _Holder(Protocol):
    count: int

    def cells_of(self, ids: Longs) -> Ints: ...

    def sample_ids(self, rate: float, seed: int) -> Longs: ...


type _Numbers = int | tuple[int, _Numbers]  # A name's latest number, and any that it had before.


class Names(NamedTuple):
    """String ids. Later maps share these dictionaries, and only add entries for numbers that earlier ones lack."""

    by_number: dict[int, str]
    numbers: dict[str, _Numbers]
    tables: tuple[TextTable, ...] = ()  # Earlier ones, which stay in their files. The latest comes first.

    @classmethod
    def of(cls, by_number: dict[int, str]) -> Names:
        return cls(by_number, {name: number for number, name in by_number.items()})

    def numbers_of(self, names: np.ndarray, below: int) -> Longs:
        numbers = np.fromiter((self._number_of(name, below) for name in names), np.int64, len(names))
        for table in self.tables:
            if len(unknown := np.flatnonzero(numbers < 0)):
                numbers[unknown] = table.numbers_of(names[unknown].tolist())
        return numbers

    def at(self, numbers: Longs) -> list[str]:
        """None stands for -1."""
        layers = [table.at(numbers) for table in self.tables]
        if self.by_number or not layers:
            layers.append(list(map(self.by_number.get, numbers.tolist())))  # type: ignore[arg-type]
        names = layers.pop()
        for others in layers:
            names = [other if name is None else name for name, other in zip(names, others, strict=True)]
        return names

    def _number_of(self, name: str, below: int) -> int:
        """The second test passes over a number that a failed change gave this name, and a later one another."""
        rest = self.numbers.get(name)
        while rest is not None:
            number, rest = rest if isinstance(rest, tuple) else (rest, None)
            if number < below and self.by_number[number] == name:
                return number
        return ABSENT


class IdMap(NamedTuple):
    """The next automatic number, and any strings. It may still know a removed id, whose number storage lacks."""

    next_number: int = 0
    names: Names | None = None

    def numbers_of(self, ids: np.ndarray) -> Longs:
        """Parsed ids as storage knows them; unknown strings become -1."""
        is_text, names = ids.dtype == object, self.names
        if len(ids) and self.next_number and is_text != (names is not None):
            have, given = ("integer", "strings") if is_text else ("string", "integers")
            raise ValueError(f"this index has {have} ids, but {given} were given")
        if not is_text:
            return ids
        if names is None:
            return np.full(len(ids), ABSENT)
        return names.numbers_of(ids, self.next_number)

    def are_unused(self, numbers: Longs) -> bool:
        """Whether all lie past every number ever stored, as rising ids do. That spares looking each one up."""
        return (numbers.item() if len(numbers) == 1 else int(numbers.min(initial=LARGEST_ID))) >= self.next_number

    def ids_of(self, numbers: Longs) -> np.ndarray:
        if self.names is None:
            return numbers
        return np.array(self.names.at(numbers.ravel()), object).reshape(numbers.shape)

    def automatic(self, count: int) -> Longs:
        if self.names is not None and count:
            raise ValueError("this index has string ids, so ids must be given")
        return self._fresh(count)

    def _fresh(self, count: int) -> Longs:
        if self.next_number + count - 1 > LARGEST_ID:
            raise ValueError("automatic ids would pass the largest int64; give ids explicitly")
        first = min(self.next_number, LARGEST_ID)
        return np.arange(first, first + count, dtype=np.int64)

    def new_numbers(self, ids: np.ndarray) -> Longs:
        """The numbers to store absent ids under."""
        return self._fresh(len(ids)) if ids.dtype == object else ids

    def numbers_for(self, ids: np.ndarray, storage: _Holder) -> Longs:
        """The same for any ids. A string keeps its number only if `storage` holds its row."""
        numbers = self.numbers_of(ids)
        if ids.dtype == object:
            is_new = storage.cells_of(numbers) < 0
            numbers[is_new] = self.new_numbers(ids[is_new])
        return numbers

    def admitting(self, ids: np.ndarray, numbers: Longs) -> IdMap:
        """Call it once the rows are stored, so that a refused batch leaves no names behind."""
        names, largest = self.names, numbers.item() if len(numbers) == 1 else int(numbers.max(initial=-1))
        if ids.dtype == object:
            names, is_new = names or Names({}, {}), numbers >= self.next_number
            for number, name in zip(numbers[is_new].tolist(), ids[is_new], strict=True):
                earlier = names.numbers.get(name)
                names.by_number[number], names.numbers[name] = name, number if earlier is None else (number, earlier)
        return IdMap(max(self.next_number, largest + 1), names)

    def pruned(self, storage: _Holder) -> IdMap:
        """Without the names of removed rows and interrupted changes, once those are many."""
        most = storage.count + storage.count // 8 + 64
        if self.names is None or max(len(self.names.by_number), len(self.names.numbers)) <= most:
            return self
        return self.in_memory(storage.sample_ids(1.0, 0))

    def in_memory(self, numbers: Longs) -> IdMap:
        """A map of its own, which knows only these numbers' names."""
        if self.names is None:
            return self
        return IdMap(self.next_number, Names.of(dict(zip(numbers.tolist(), self.names.at(numbers), strict=True))))
