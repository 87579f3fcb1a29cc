"""Settings from the command line that only some suites read."""

from pathlib import Path

match = ""
bits = 8
plots: Path | None = None
