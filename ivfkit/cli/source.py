"""The groups of options that commands share."""

import json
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


def _unrepeated(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """JSON would keep only the last of a key's conditions, so that more rows matched."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated; put its conditions in one object, or join them with $and")
    return fields


def parse_filter(text: str | None) -> dict[str, object] | None:
    try:
        where = None if text is None else json.loads(text, object_pairs_hook=_unrepeated)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"""--where takes JSON, such as '{{"year": {{"$gte": 2020}}}}' ({error})""") from None
    if text is not None and not isinstance(where, dict):
        raise ValueError("--where takes one JSON object")
    return where


def listed(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]
