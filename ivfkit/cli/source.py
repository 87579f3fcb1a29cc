"""Where a command's vectors are."""

from pathlib import Path
from typing import NamedTuple


class Source(NamedTuple):
    path: Path
    columns: str | None  # With commas between.
    member: str | None
    id_column: str | None
    header: bool | None
