"""Settings from the command line that only some suites read."""

from pathlib import Path

match = ""
plots: Path | None = None
