"""Where a shard's rows are saved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ivfkit.index import opening, snapshots
from ivfkit.persistence import format_1
from ivfkit.persistence.container import blaming
from ivfkit.storage.part import Contents
from ivfkit.storage.partition import Partition


@dataclass(frozen=True)
class Origin:
    """A run of a saved index's rows, counted through its files in turn."""

    path: Path
    version: str
    start: int
    stop: int

    def runs(self, counts: Sequence[int]) -> Iterator[tuple[int, slice]]:
        """The part of it in each of some files that has any."""
        first = 0
        for number, count in enumerate(counts):
            if (start := max(self.start - first, 0)) < (stop := min(self.stop - first, count)):
                yield number, slice(start, stop)
            first += count


def format_1_counts(path: Path) -> tuple[list[Path], list[int]]:
    files = opening.format_1_files(path)[1]
    return files, list(map(format_1.row_count, files))


def contents_at(origin: Origin, partition: Partition) -> Iterator[Contents]:
    """The version is tested last, so that a change at any time before is noticed."""
    if opening.is_format_1(origin.path):
        files, counts = format_1_counts(origin.path)
        for number, run in origin.runs(counts):
            with blaming(files[number]):
                yield snapshots.contents_of(format_1.read(files[number]), partition, run)
    else:
        parts = opening.mapped(origin.path)[0].parts
        for number, run in origin.runs([part.count for part in parts]):
            yield parts[number].contents(which=run)
    if opening.version_of(origin.path) != origin.version:
        raise ValueError(f"{origin.path} has changed since it was read")
