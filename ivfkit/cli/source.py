"""The groups of options that commands share."""

from pathlib import Path
from typing import NamedTuple


class Source(NamedTuple):
    path: Path
    columns: str | None  # With commas between.
    member: str | None
    id_column: str | None
    header: bool | None
    keep: str | None = None


class Settings(NamedTuple):
    nlist: int | None
    metric: str | None
    bits: int
    adapt: bool
    seed: int


class Asked(NamedTuple):
    k: int
    nprobe: int | None
    recall: float | None
    where: str | None
    keep: str | None


class Nearness(NamedTuple):
    threshold: float
    metric: str
    recall: float
    seed: int


def listed(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]
