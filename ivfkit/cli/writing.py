"""The commands that make or change an index."""

from pathlib import Path

import ivfkit
from ivfkit.cli.display import Report, outline
from ivfkit.cli.files import check_output, read_kept, read_rows
from ivfkit.cli.source import Settings, Source, parse_filter
from ivfkit.cli.turns import changing, save_in_turn
from ivfkit.io import binary
from ivfkit.io.hdf5 import declared_metric
from ivfkit.io.request import open_text
from ivfkit.metadata.columns import Kind
from ivfkit.storage.ids import parse_ids


def _saved(index: ivfkit.IVFIndex, output: Path) -> Report:
    with index:
        if not output.is_dir():
            save_in_turn(index, output)
        return {**outline(index), "device": index.device, "saved": str(output)}


def build(source: Source, output: Path, is_folder: bool, settings: Settings, device: str) -> Report:
    check_output(output, (), source.path)
    if output.is_dir() and not is_folder:
        raise IsADirectoryError(f"{output} is a folder; to build in an empty one, add --folder")
    (rows, ids), (nlist, metric, bits, adapt, seed) = read_rows(source), settings
    index = ivfkit.build(
        rows, ids, metadata=read_kept(source), nlist=nlist, metric=metric or declared_metric(source.path) or "l2",
        bits=bits, path=output if is_folder else None, adapt=adapt, seed=seed, device=device,
    )  # fmt: skip
    return _saved(index, output)


def convert(old: Path, output: Path, bits: int, seed: int, device: str) -> Report:
    check_output(output, (), old)
    if output.is_dir():
        raise IsADirectoryError(f"{output} is a folder")
    index = ivfkit.from_faiss(old, bits=bits, seed=seed, device=device)
    return _saved(index, output)


def add(path: Path, source: Source, upsert: bool, device: str) -> Report:
    rows, ids = read_rows(source)
    if upsert and ids is None:
        raise ValueError(f"--upsert needs ids, and {source.path} has none")
    with changing(path, device) as index:
        texts = [name for name, field in index._state.schema.items() if field.kind is Kind.STRING]
        before, metadata = len(index), read_kept(source, texts)
        ids = ids.astype(str) if ids is not None and ids.dtype.kind in "iu" and index.has_string_ids else ids
        if upsert and ids is not None:
            index.upsert(rows, ids, metadata=metadata)
        else:
            given = index.add(rows, ids, metadata=metadata)
        report = {"added": len(index) - before, "replaced": len(rows) + before - len(index)}
        if ids is None and len(given):
            report["first_id"] = int(given[0])
        return {**report, **outline(index), "needs_retrain": index.health().needs_retrain}


def remove(path: Path, ids: list[str], ids_file: Path | None, where: str | None, device: str) -> Report:
    if (not ids and ids_file is None) == (where is None):
        raise ValueError("give the ids to remove, or --ids-file; or else --where")
    if where is not None:
        with changing(path, device) as index:
            return {"removed": index.remove(where=parse_filter(where)), **outline(index)}
    if ids_file is not None and ids_file.suffix.lower() == ".npy":
        ids = ids + list(map(str, parse_ids(binary.read_list(ids_file))))
    elif ids_file is not None:
        with open_text(ids_file) as file:
            ids = ids + [line.rstrip("\r\n") for line in file if line.strip()]
    with changing(path, device) as index:
        if index.has_string_ids:
            wanted: set[int | str] = set(ids)
        elif odd := [text for text in ids if not text.strip().isdecimal()]:
            raise ValueError(f"this index has integer ids, and {odd[0]!r} is not one (a file goes after --ids-file)")
        else:
            wanted = set(map(int, ids))
        removed = index.remove(wanted)
        return {"removed": removed, "unknown": len(wanted) - removed, **outline(index)}


def retrain(path: Path, nlist: int | None, seed: int, device: str) -> Report:
    with changing(path, device) as index:
        index.retrain(nlist, seed=seed)
        return outline(index)


def compact(path: Path, device: str) -> Report:
    with changing(path, device) as index:
        index.compact()
        return outline(index)
