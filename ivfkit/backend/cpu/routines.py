"""The compiled calls that serve each codec. Each comes with the bytes of scratch memory that it needs."""

from collections.abc import Callable
from typing import NamedTuple

from ivfkit._core.jit import Entry
from ivfkit.backend.codecs import BYTES, FLOATS, SIGNS, Codec
from ivfkit.backend.cpu import rounds, rows, scan, search
from ivfkit.backend.cpu.signs import coding as sign_coding
from ivfkit.backend.cpu.signs import search as sign_search
from ivfkit.backend.signs import PROVEN


class Routine[Result](NamedTuple):
    call: Entry[Result]
    work_bytes: Callable[[int, int, int, int, int], int]  # From the dim, cells, queries, probes and k.


class Routines(NamedTuple):
    encode: Callable[..., None]
    scan: Routine[None]
    search_nearest: Routine[int]
    search_by_rule: Routine[int]


_PROVEN = Routines(
    rows.encode,
    Routine(scan.scan, scan.work_bytes),
    Routine(search.search, search.work_bytes),
    Routine(rounds.search, rounds.work_bytes),
)
_SIGNS = Routines(
    sign_coding.encode,
    Routine(sign_search.scan_probes, sign_search.scan_bytes),
    Routine(sign_search.search_nearest, sign_search.nearest_bytes),
    Routine(sign_search.search_by_rule, sign_search.rule_bytes),
)
ROUTINES = {BYTES: _PROVEN, FLOATS: _PROVEN, SIGNS: _SIGNS}


def scanning(codec: Codec, sigmas: float) -> Routines:
    """A scan of signs that may miss no row has no use for them, and the proven one measures every row."""
    return _PROVEN if sigmas == PROVEN else ROUTINES[codec]
