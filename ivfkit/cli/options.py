"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Vectors = Annotated[
    Path, Argument(help="A file such as npy, HDF5, Parquet, CSV or JSON Lines; a folder; or a quoted glob.")
]
Index = Annotated[Path, Argument(help="A saved index: a file or a folder.")]
Columns = Annotated[str | None, Option(help="The vector's columns in a table, such as a,b,c or e0:e99.")]
Member = Annotated[str | None, Option(help="The array or column to read, where the file holds several.")]
IdColumn = Annotated[str | None, Option(help="The column that holds ids: its name, or its number from 0.")]
Header = Annotated[bool | None, Option(help="Whether a text file starts with column names.", show_default=False)]
Keep = Annotated[str | None, Option(help="Columns of the table to store as metadata, such as tenant,year.")]
Where = Annotated[str | None, Option(help="""A filter on the metadata, as JSON such as '{"year": {"$gte": 2020}}'.""")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Nlist = Annotated[int | None, Option(help="Cells. By default, about the square root of the rows; more with --bits 1.")]
Bits = Annotated[
    int, Option(help="For each dimension of a code: 8 for large batches, 1 for few queries or little memory.")
]
Seed = Annotated[int, Option(help="One seed gives one result.")]
Neighbours = Annotated[int, Option("-k", help="Neighbours for each query.")]
Plot = Annotated[Path | None, Option(help="Also draw a .png, .svg or .pdf here.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]


NewIndex = Annotated[Path, Option("--output", "-o", help="The index to write.")]
