"""Checking a mapped file a page at a time, just before each page is first used.

Compiled code cannot raise. It marks the guard as damaged and passes over those bytes, and its caller then raises.
"""

import ctypes
import mmap
from typing import Protocol

import numpy as np
from llvmlite import ir

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Longs, address
from ivfkit._core.hashing import scramble
from ivfkit._core.jit import entry, inner, reads, writes
from ivfkit._core.spans import spans
from ivfkit.backend.cpu.simd import I32, I64, Code, Value, address_of, emitted, longs, record_at, unsigned_bytes
from ivfkit.backend.table import PageGuard

PAGE_BYTES = 4096
_PAGES_A_REQUEST = 32  # Linux may cut a longer one short.
_PAGES_A_CALL = 1 << 16  # Ctrl-C is heard only between calls.
_BYTES_AHEAD = 4 << 20
_ITEMS_AHEAD = 256
_UNSEEN, _REQUESTED, _SOUND = range(3)
_FACTORS = (scramble(np.arange(1, PAGE_BYTES // 8 + 2, dtype=np.uint64)) | np.uint64(1)).view(np.int64)
_WILL_NEED = getattr(mmap, "MADV_WILLNEED", 0)


class GuardRecord(Protocol):
    start: int
    checksums: int
    states: int  # A byte for each page.
    advise: int  # The C library's `madvise`, if it has one.
    page_mask: int  # For the system's own pages.
    is_damaged: int


_RECORD = np.dtype([(name, np.int64) for name in GuardRecord.__annotations__])
guard_at = record_at(_RECORD)


@inner
def _checksum(start: int, page: int) -> int:
    words, total = longs(start + page * PAGE_BYTES), (page + 1) * _FACTORS[-1]
    for i in range(PAGE_BYTES // 8):
        total += (words[i] ^ words[i] >> 32 & 0xFFFFFFFF) * _FACTORS[i]
    return total


@entry(types.int64, types.int64, writes(types.int64))
def write_checksums(start: int, first_page: int, checksums: Longs) -> None:
    for i in range(len(checksums)):
        checksums[i] = _checksum(start, first_page + i)


@emitted(types.void, types.int64, types.int64, types.int64)
def _advise(code: Code, function: Value, start: Value, size: Value) -> None:
    callee = code.builder.inttoptr(function.raw, ir.FunctionType(I32, [I64, I64, I32]).as_pointer())
    code.builder.call(callee, [start.raw, size.raw, I32(_WILL_NEED)])


@inner
def request(guard: GuardRecord, at: int, size: int) -> None:
    """Have the system start to read any of these bytes that are new to this process."""
    states, page, last = unsigned_bytes(guard.states), (at - guard.start) >> 12, (at + size - 1 - guard.start) >> 12
    while guard.advise and page <= last:
        first = page
        while page <= last and page - first < _PAGES_A_REQUEST and states[page] == _UNSEEN:
            states[page], page = _REQUESTED, page + 1
        for start, unit in ((guard.start, PAGE_BYTES), (guard.checksums, 8)):
            if page > first:
                aligned = (start + first * unit) & guard.page_mask
                _advise(guard.advise, aligned, start + page * unit - aligned)
        page += page == first


@inner
def is_sound(guard: GuardRecord, at: int, size: int) -> bool:
    states = unsigned_bytes(guard.states)
    for page in range((at - guard.start) >> 12, ((at + size - 1 - guard.start) >> 12) + 1):
        if states[page] != _SOUND:
            if _checksum(guard.start, page) != longs(guard.checksums)[page]:
                guard.is_damaged = 1
                return False
            states[page] = _SOUND
    return True


@entry(types.int64, types.int64, types.int64, reads(types.int64), types.int64)
def _check_items(record: int, first: int, size: int, numbers: Longs, ahead: int) -> None:
    guard, lead = guard_at(record), min(ahead, len(numbers))
    for i in range(-lead, len(numbers)):
        if i + lead < len(numbers):
            request(guard, first + numbers[i + lead] * size, size)
        if i >= 0:
            is_sound(guard, first + numbers[i] * size, size)


@inner
def place_in(guard: GuardRecord, ascending: Longs, value: int) -> int:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) >> 1
        is_sound(guard, address_of(ascending) + 8 * middle, np.int64(8))
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low


@entry(types.int64, reads(types.int64), reads(types.int64), writes(types.int64))
def _find_places(record: int, ascending: Longs, wanted: Longs, places: Longs) -> None:
    for i in range(len(wanted)):
        places[i] = place_in(guard_at(record), ascending, wanted[i])


class Guard:
    def __init__(self, name: str, pages: np.ndarray, checksums: Longs) -> None:
        """`pages` is a map of a file's bytes up to its `checksums`."""
        self._name, self._held = name, (pages, checksums, states := np.zeros(len(checksums), np.uint8))
        advise = ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value if _WILL_NEED else 0
        self._record = np.array([address(pages), address(checksums), address(states), advise, -mmap.PAGESIZE, 0])
        self.address, self._checked = address(self._record), set[tuple[int, int]]()

    def damage(self, cause: str = "a checksum does not match") -> ValueError:
        return ValueError(f"{self._name} is damaged: {cause}")

    def raise_if_damaged(self) -> None:
        if self._record[-1]:
            raise self.damage()

    def checked(self, array: np.ndarray) -> np.ndarray:
        """Any contiguous part of the map."""
        span = (start := address(array) - address(self._held[0])), start + array.nbytes
        if array.size and span not in self._checked:
            for pages in spans(-(-span[1] // PAGE_BYTES), _PAGES_A_CALL, start // PAGE_BYTES):
                self._check_pages(pages.start, pages.stop)
            self._checked.add(span)
        return array

    def _check_pages(self, first: int, stop: int) -> None:
        runs, start = (stop - first) // _PAGES_A_REQUEST, address(self._held[0])
        run_bytes, rest = _PAGES_A_REQUEST * PAGE_BYTES, first + runs * _PAGES_A_REQUEST
        _check_items(self.address, start + first * PAGE_BYTES, run_bytes, np.arange(runs), _BYTES_AHEAD // run_bytes)
        _check_items(self.address, start, PAGE_BYTES, np.arange(rest, stop), _PAGES_A_REQUEST)
        self.raise_if_damaged()

    def check_items(self, array: np.ndarray, numbers: np.ndarray) -> None:
        if len(numbers) and not 0 <= numbers.min() <= numbers.max() < len(array):
            raise self.damage("a number is out of range")
        size = array.nbytes // max(len(array), 1)
        _check_items(self.address, address(array), size, np.ascontiguousarray(numbers, np.int64), _ITEMS_AHEAD)
        self.raise_if_damaged()

    def take(self, array: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return taken(self, array, numbers)

    def places_in(self, ascending: Longs, wanted: Longs) -> Longs:
        """As `searchsorted` gives them."""
        places = np.empty(len(wanted), np.int64)
        _find_places(self.address, ascending, np.ascontiguousarray(wanted), places)
        self.raise_if_damaged()
        return places


def taken(guard: PageGuard | None, array: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    if guard:
        guard.check_items(array, numbers)
    return array[numbers]
