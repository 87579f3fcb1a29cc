"""The commands and their options. Each imports what it needs when it runs, so that --help is instant."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import ivfkit
from ivfkit._core.printable import printable
from ivfkit.cli.display import show
from ivfkit.cli.options import (
    Bits,
    Columns,
    Device,
    Header,
    IdColumn,
    Index,
    Json,
    Keep,
    Member,
    Neighbours,
    NewIndex,
    Nlist,
    Plot,
    Seed,
    Vectors,
    Where,
)  # fmt: skip
from ivfkit.cli.source import Asked, Nearness, Settings, Source

app = typer.Typer(
    help="Cluster vectors and search them, on a GPU or the CPU.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.callback(invoke_without_command=True)
def _global_options(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(ivfkit.__version__)
        raise typer.Exit


@app.command()
def demo(
    rows: Annotated[int, Option(min=1000)] = 100_000,
    dim: Annotated[int, Option(min=1)] = 128,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Train and search generated data; print the device, recall and speed."""
    from ivfkit.cli.demo import run_demo

    show(run_demo(rows, dim, device), as_json)


@app.command()
def build(
    vectors: Vectors,
    output: NewIndex,
    nlist: Nlist = None,
    metric: Annotated[str | None, Option(help="l2, cosine or ip. By default l2, or what an HDF5 file names.")] = None,
    bits: Bits = 8,
    folder: Annotated[
        bool, Option("--folder", help="Build a folder, so that the rows need not fit in memory.")
    ] = False,
    adapt: Annotated[bool, Option("--adapt", help="Let later changes split and merge cells.")] = False,
    seed: Seed = 0,
    keep: Keep = None,
    columns: Columns = None,
    member: Member = None,
    id_column: IdColumn = None,
    header: Header = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Train an index on a file of vectors, and save it."""
    from ivfkit.cli import writing

    source = Source(vectors, columns, member, id_column, header, keep)
    show(writing.build(source, output, folder, Settings(nlist, metric, bits, adapt, seed), device), as_json)


@app.command("import")
def convert(
    old: Annotated[Path, Argument(help="A Faiss index that keeps whole rows.")],
    output: NewIndex,
    bits: Bits = 8,
    seed: Seed = 0,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Convert a Faiss index."""
    from ivfkit.cli import writing

    show(writing.convert(old, output, bits, seed, device), as_json)


@app.command()
def add(
    index: Index,
    vectors: Vectors,
    upsert: Annotated[bool, Option("--upsert", help="Replace the rows of present ids.")] = False,
    keep: Keep = None,
    columns: Columns = None,
    member: Member = None,
    id_column: IdColumn = None,
    header: Header = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Add vectors to a saved index."""
    from ivfkit.cli import writing

    show(writing.add(index, Source(vectors, columns, member, id_column, header, keep), upsert, device), as_json)


@app.command()
def remove(
    index: Index,
    ids: Annotated[list[str] | None, Argument(help="The ids to remove.")] = None,
    ids_file: Annotated[Path | None, Option(help="More ids: a .npy array, or text with one on each line.")] = None,
    where: Where = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Remove rows from a saved index, by id or by a filter."""
    from ivfkit.cli import writing

    show(writing.remove(index, ids or [], ids_file, where, device), as_json)


@app.command()
def retrain(index: Index, nlist: Nlist = None, seed: Seed = 0, device: Device = "auto", as_json: Json = False) -> None:
    """Train new centroids on a saved index's own rows."""
    from ivfkit.cli import writing

    show(writing.retrain(index, nlist, seed, device), as_json)


@app.command()
def compact(index: Index, device: Device = "auto", as_json: Json = False) -> None:
    """Rewrite a folder's rows as one file, without the removed ones."""
    from ivfkit.cli import writing

    show(writing.compact(index, device), as_json)


@app.command()
def verify(index: Index, as_json: Json = False) -> None:
    """Check every byte of a saved index."""
    from ivfkit.cli import reading

    show(reading.verify(index), as_json)


@app.command()
def search(
    index: Index,
    queries: Vectors,
    output: Annotated[Path, Option("--output", "-o", help="Where to write: .npz, .csv, .parquet or .ivecs.")],
    k: Neighbours = 10,
    recall: Annotated[float | None, Option(help="The recall to reach. The default is 0.95.")] = None,
    nprobe: Annotated[int | None, Option(help="Cells to scan.")] = None,
    exact: Annotated[bool, Option("--exact", help="Find the true neighbours.")] = False,
    where: Where = None,
    keep: Annotated[str | None, Option(help="Stored columns to write beside each result, in .csv or .parquet.")] = None,
    columns: Columns = None,
    member: Member = None,
    id_column: IdColumn = None,
    header: Header = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Find each query's neighbours."""
    from ivfkit.cli import reading

    if (recall is not None) + (nprobe is not None) + exact > 1:
        raise ValueError("give only one of --recall, --nprobe and --exact")
    source = Source(queries, columns, member, id_column, header)
    show(
        reading.search(index, source, output, Asked(k, nprobe, 1.0 if exact else recall, where, keep), device), as_json
    )


@app.command("eval")
def evaluate(
    index: Index,
    queries: Vectors,
    truth: Annotated[
        Path | None, Option("--truth", "--ground-truth", help="True neighbours' ids; else computed.")
    ] = None,
    k: Neighbours = 10,
    plot: Plot = None,
    columns: Columns = None,
    member: Member = None,
    id_column: IdColumn = None,
    header: Header = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Measure recall against queries a second."""
    from ivfkit.cli import reading

    source = Source(queries, columns, member, id_column, header)
    show(reading.evaluate(index, source, truth, k, plot, device), as_json)


@app.command()
def info(index: Index, plot: Plot = None, as_json: Json = False) -> None:
    """Report an index's cell sizes and drift, and whether to retrain."""
    from ivfkit.cli import reading

    report = reading.info(index, plot)
    show({name: value for name, value in report.items() if as_json or not name.endswith("cell_sizes")}, as_json)


@app.command()
def cluster(
    vectors: Vectors,
    k: Annotated[int, Option("-k", help="Clusters.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help=".npz or .csv; by default VECTORS.clusters.npz.")
    ] = None,
    metric: Annotated[str, Option(help="l2 or cosine.")] = "l2",
    balanced: Annotated[bool, Option("--balanced", help="Aim at no cluster above twice the mean size.")] = False,
    seed: Seed = 0,
    columns: Columns = None,
    member: Member = None,
    id_column: IdColumn = None,
    header: Header = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Run k-means, and write the labels and centres."""
    from ivfkit.cli import curating

    source = Source(vectors, columns, member, id_column, header)
    show(curating.cluster(source, k, output, metric, balanced, seed, device), as_json)


@app.command()
def dedup(
    vectors: Vectors,
    threshold: Annotated[float, Option(help="The most that copies differ: 1 - cos, or for l2 the squared distance.")],
    output: Annotated[Path, Option("--output", "-o", help="Where to write: .csv, .parquet or .npz.")],
    metric: Annotated[str, Option(help="cosine, l2 or ip.")] = "cosine",
    recall: Annotated[float, Option(help="The share of true pairs to join; 1 is exact.")] = 0.99,
    plot: Plot = None,
    seed: Seed = 0,
    columns: Columns = None,
    member: Member = None,
    id_column: IdColumn = None,
    header: Header = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Find near copies, and write each row's group and whether to keep it."""
    from ivfkit.cli import curating

    source = Source(vectors, columns, member, id_column, header)
    show(curating.dedup(source, output, Nearness(threshold, metric, recall, seed), plot, device), as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Say which device would be used, why, and what to do about it."""
    from ivfkit.cli.doctor import diagnose

    show(diagnose(), as_json)


@app.command()
def warmup(as_json: Json = False) -> None:
    """Compile all the CPU code now, so that no later call or command has to."""
    from ivfkit.cli.warmup import fill_cache

    show(fill_cache(), as_json)


def _one_line(kind: str, message: object) -> None:
    print(f"ivfkit: {kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def run() -> None:
    warnings.showwarning = lambda message, *_, **__: _one_line("warning", message)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="ivfkit", standalone_mode=False))
    except (typer.Abort, KeyboardInterrupt):
        sys.exit(130)
    except (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError) as error:
        _one_line("error", error)
        sys.exit(1)
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export the base class of its usage errors.
            raise
        _one_line("error", f"{error.format_message()} See --help.")
        sys.exit(2)
