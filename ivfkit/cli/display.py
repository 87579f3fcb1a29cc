"""What commands report, as text or JSON."""

import json

import ivfkit
from ivfkit._core.printable import printable

type Report = dict[str, object]


def outline(index: "ivfkit.IVFIndex") -> Report:
    return {"rows": len(index), "dim": index.dim, "nlist": index.nlist, "metric": index.metric, "bits": index.bits}


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else "unknown" if value is None else printable(str(value))


def show(report: Report, as_json: bool) -> None:
    """Plain values as aligned lines, and a list of records as a table."""
    if as_json:
        print(json.dumps(report))
        return
    width = max(map(len, report)) + 2
    for name, value in report.items():
        if not isinstance(value, list):
            print(f"{name.replace('_', ' '):<{width}}{_cell(value)}")
            continue
        from rich.console import Console
        from rich.table import Column, Table

        table = Table(*(Column(column.replace("_", " "), justify="right") for column in value[0]))
        for record in value:
            table.add_row(*map(_cell, record.values()))
        Console().print(table)
