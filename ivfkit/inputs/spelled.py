"""Numbers and whole vectors that are spelled as text. PyArrow does the parsing."""

import re
from typing import TYPE_CHECKING

import numpy as np

from ivfkit._core.arrays import check_widths
from ivfkit.inputs.columns import Kind

if TYPE_CHECKING:
    import pyarrow as pa

NUMBER = r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?|(?i:nan|infinity|inf))"
# In a local spelling, such as 1,5 or 1'000.5. It counts as a number, so that it is refused and not passed over.
_LOCAL = "[(+\u2212-]?[$\u20ac\u00a3]?\\d+(?:[.,'\u00a0\u202f]\\d+| \\d{3}\\b)*(?:[eE][+-]?\\d+)? ?[)%\u20ac-]?"
_ANY_NUMBER = re.compile(f"{NUMBER}|{_LOCAL}", re.ASCII)
_TWO_POINTS = re.compile(r"\.\d+[, ]\d+\.")
_MISSING = frozenset(("", "na", "n/a", "#n/a", "null", "none", "?", "-"))

# What NumPy, PyTorch, Python and databases print around the numbers.
_WRAPPING = r"(?:dtype|device|grad_fn|shape)=(?:\([^)]*\)|[^,)]*)|\b[A-Za-z_][\w.]{0,40}[(\[]|::\w+"
_PUNCTUATION = "[]{}(),;|"
_AS_SPACES = str.maketrans(_PUNCTUATION, " " * len(_PUNCTUATION))
_BRACKETED = re.compile(r"[\w.]*[\[{(].*[\]})](::\w+)?", re.DOTALL)
_BYTES_AS_SPACES = bytes.maketrans(f"{_PUNCTUATION}'\"".encode(), b" " * (len(_PUNCTUATION) + 2))
_LIKE_A_VECTOR = re.compile(r"""[\w.]{0,40}[\[{(]+\s*["']?[-+.]*\d""")
_IS_NUMBER = re.compile(NUMBER, re.ASCII).fullmatch


class NotANumberError(ValueError):
    def __init__(self, place: int, text: str) -> None:
        """`place` counts the texts, or the cells, before it."""
        shown = repr(text) if len(text) < 40 else f"{text[:30]!r}..."
        problem = f"holds {shown}, which is not a number" if text else "is empty"
        if text == "...":
            problem = "holds a vector that was printed with '...' in place of most values; save it again, as lists"
        elif re.search(r"\d[,' ]\d", text):
            problem += "; write numbers with one kind of decimal point and no grouping"
        super().__init__(problem)
        self.place = place


def is_number(text: str) -> bool:
    return bool(_ANY_NUMBER.fullmatch(text)) and not _TWO_POINTS.search(text)


def values_in(text: str) -> float:
    """How many numbers a cell holds. Brackets add a quarter, and a vector with none counts half a number less."""
    if is_number(text):
        return 1
    if _BRACKETED.fullmatch(text) and not re.search("[\"']", inside := re.sub(_WRAPPING, " ", text)):
        parts = inside.translate(_AS_SPACES).split()
        numbers = sum(bool(_IS_NUMBER(part)) for part in parts)
        is_vector = numbers > 1 or (numbers == 1 and text[0] + text[-1] == "[]")
        return numbers + 0.25 if is_vector and 2 * numbers >= len(parts) else 0
    parts = text.split("," if "," in text else None)
    return len(parts) - 0.5 if len(parts) > 1 and all(_IS_NUMBER(part.strip()) for part in parts) else 0


def kind_of(texts: list[str]) -> Kind:
    """Of a column, by most of its values. One with none is OTHER."""
    counts = [values_in(text) for text in map(str.strip, texts) if text.lower() not in _MISSING]
    if not counts:
        return Kind.NUMBER if any(map(str.strip, texts)) else Kind.OTHER
    if 2 * sum(count > 1 for count in counts) > len(counts):
        return Kind.VECTOR
    if 2 * sum(bool(_LIKE_A_VECTOR.match(text.strip())) for text in texts) > len(counts) > 2 * counts.count(1):
        return Kind.UNREAD
    return Kind.NUMBER if 2 * counts.count(1) >= len(counts) else Kind.TEXT


def numbers_from(texts: "pa.Array", decimal_comma: bool = False) -> np.ndarray:
    """Float64 values, or `NotANumberError`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    plain = pc.replace_substring(pc.replace_substring(texts, ".", "?"), ",", ".") if decimal_comma else texts
    try:
        return np.asarray(plain.cast(pa.float64()).to_numpy())
    except pa.ArrowInvalid:
        place = max(pc.index(pc.match_substring_regex(plain, f"^{NUMBER}$"), False).as_py(), 0)
        raise NotANumberError(place, texts[place].as_py()) from None


def vectors_from(cells: "pa.Array", first_row: int = 0) -> np.ndarray:
    """A row for each cell. Punctuation is blanked in the bytes, where a regular expression would take far longer."""
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = cells.cast(pa.large_string())
    if pc.any(pc.match_substring_regex(cells, r"^\s*\[?[A-Za-z]|\w\s*$")).as_py():
        cells = pc.replace_substring_regex(cells, _WRAPPING, " ")
    if pc.any(faults := pc.match_substring_regex(cells, r"[,;]\s*[,;]|[\d\]][,\s]*\[")).as_py():
        row = first_row + pc.index(faults, True).as_py()
        raise ValueError(f"row {row} has an empty place in its vector, or lists within it")
    _, offsets, text = cells.buffers()
    blanked = text.to_pybytes().translate(_BYTES_AS_SPACES)
    cells = pa.LargeStringArray.from_buffers(len(cells), offsets, pa.py_buffer(blanked), offset=cells.offset)
    parts = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(cells))
    widths = pc.list_value_length(parts).to_numpy()
    try:
        values = numbers_from(parts.flatten())
    except NotANumberError as error:
        raise ValueError(f"row {first_row + np.searchsorted(widths.cumsum(), error.place, 'right')} {error}") from None
    check_widths(widths, first_row)
    return values.reshape(len(cells), -1)
