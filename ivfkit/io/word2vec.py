"""word2vec's binary form: a line with the shape, and then each word, a space and its float32 values."""

import io
import re

import numpy as np

from ivfkit.io.request import Request, Vectors, open_bytes

_LONGEST_WORD = 4096
_CHUNK_BYTES = 1 << 24


def read_word2vec(request: Request) -> Vectors:
    """Memory grows with what is read, and not with what the first line declares."""
    with io.BufferedReader(open_bytes(request.path)) as file:
        shape = re.fullmatch(rb"(\d+) +([1-9]\d{0,5})\s*\n", file.readline(64))
        if not shape:
            raise ValueError(
                "it is not word2vec's binary form; for DiskANN's, use a suffix with the type, such as .fbin"
            )
        count, dim = map(int, shape.groups())
        row = re.compile(rb"\n?([^ ]{1,%d}) (.{%d})" % (_LONGEST_WORD, 4 * dim), re.DOTALL)
        words, values, rest = [], bytearray(), b""
        while len(rest) <= 4 * dim + _LONGEST_WORD + 2 and (chunk := file.read(_CHUNK_BYTES)):
            chunk, end = rest + chunk, 0
            while found := row.match(chunk, end):
                words.append(found[1])
                values += found[2]
                end = found.end()
            rest = chunk[end:]
    if len(words) != count or rest.strip():
        raise ValueError(f"it is cut short or damaged at row {len(words)}, and its first line promises {count} rows")
    # The original tool cuts long words in the middle of a character.
    ids = np.array([word.decode("utf-8", "backslashreplace") for word in words], object)
    return Vectors(np.frombuffer(values, "<f4").reshape(count, dim), ids)
