"""The kernels' text in each variant that is compiled, and what it declares."""

import re
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from typing import NamedTuple

from ivfkit._core.metrics import L2
from ivfkit.backend import codecs, signs, stopping
from ivfkit.backend.codecs import BYTES, FLOATS, SIGNS, Codec
from ivfkit.backend.cuda import translate
from ivfkit.backend.errors import DeviceError

OPTIONS = ("--std=c++17",)
STEP_COMPONENTS = 32  # What one tensor-core instruction takes of a row.

_COMMON_UNITS = ("rows.cu", "sums.cu")
_SEARCH_UNITS = ("all_keys.cu", "route.cu", "pairs.cu", "choose.cu", "merge.cu")
_TRAINING_UNITS = ("assign.cu", "seeding.cu")
_FIRST_WITH_ASYNC_COPIES = 80


class Tile(NamedTuple):
    """One shape of the kernel `bound_blocks`. Its file asserts that these figures suit it."""

    kind: str
    steps: int  # Of a row, held at once.
    queries: int  # For each block of threads.
    shared_bytes: int

    @property
    def codec(self) -> Codec:
        return {"float": FLOATS, "signs": SIGNS}.get(self.kind, BYTES)

    @property
    def units(self) -> list[str]:
        if self.codec == SIGNS:
            return ["encode_signs.cu", *_SEARCH_UNITS, "tile_plain.cu"]
        return ["encode.cu", *_SEARCH_UNITS, *_TRAINING_UNITS, f"tile_{self.kind if self.steps else 'plain'}.cu"]

    def coded_words(self, dim: int) -> int:
        """The padded length of a coded query. Signs add room to rotate it in."""
        if self.codec == SIGNS:
            return (8 + 32) * SIGNS.words(dim)
        return -(-dim // 4) * 4 if self.kind == "float" else -(-dim // (STEP_COMPONENTS * self.steps)) * 8 * self.steps


_FLOAT, _SIGNS, _WIDE = Tile("float", 0, 64, 0), Tile("signs", 0, 64, 0), Tile("wide", 2, 96, 38_912)
_NARROW = tuple(Tile("narrow", steps, 256, 10_240 * steps + 3072) for steps in (1, 2, 3, 4))
TILES = (_FLOAT, *_NARROW, _WIDE, _SIGNS)


class Variant(NamedTuple):
    """What the kernels that touch codes or keys are compiled for."""

    tile: Tile
    key: int

    @classmethod
    def of(cls, dim: int, codec: Codec, key: int) -> "Variant":
        steps = -(-dim // STEP_COMPONENTS)
        for_bytes = _NARROW[steps - 1] if steps <= len(_NARROW) else _WIDE
        return cls({FLOATS: _FLOAT, SIGNS: _SIGNS}.get(codec, for_bytes), key)


def variants_for(dim: int, key: int, bits: int = 8) -> list[Variant]:
    """All that an index or a fit can launch, its rows' own first. Training and filing always use l2."""
    forms = (codecs.for_rows(dim), codecs.for_centroids(dim))
    proven = (Variant.of(dim, codec, each) for each in (key, L2) for codec in forms)
    return list(dict.fromkeys([Variant.of(dim, codecs.for_rows(dim, bits), key), *proven]))


def _folder() -> Traversable:
    folder = resources.files("ivfkit") / "kernels"
    if not folder.is_dir():
        raise DeviceError(
            f"The CUDA sources are missing from {folder}. In a checkout that is a link to ../kernels: "
            "clone with `git -c core.symlinks=true clone`, and install again."
        )
    return folder


@cache
def kernel_source(variant: Variant | None, arch: int) -> str:
    """One string with the headers pasted in, because CuPy's cache does not notice edits to headers.

    With no variant, the kernels that serve every width and key. `arch` is a compute capability, such as 90.
    """
    folder, pasted = _folder(), set()

    def paste(name: str) -> str:
        if name in pasted:
            return ""
        pasted.add(name)
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate((folder / name).read_text("ascii").splitlines(), 1):
            include = re.fullmatch(r'#include "(.+)"', line)
            lines.append(f'{paste(include[1])}\n#line {number + 1} "{name}"' if include else line)
        return "\n".join(lines)

    prelude, units = [f"#define ARCH {min(arch, _FIRST_WITH_ASYNC_COPIES)}"], list(_COMMON_UNITS)
    if variant is not None:
        tile = variant.tile
        settings = {"KEY": variant.key, "DENSE": int(tile == _FLOAT), "SIGNS": int(tile == _SIGNS), "STEPS": tile.steps}
        settings |= {"TILE_QUERIES": tile.queries, "TILE_BYTES": tile.shared_bytes}
        prelude += [f"#define {name} {value}" for name, value in settings.items()]
        arithmetic = [*stopping.ARITHMETIC, *(signs.ARITHMETIC if tile == _SIGNS else ())]
        prelude, units = [*prelude, translate.PRELUDE, *map(translate.to_cuda, arithmetic)], tile.units
    return "\n".join([*prelude, *map(paste, units)]) + "\n"


def signatures(source: str) -> dict[str, list[str]]:
    """Each kernel's parameter types, such as "float*" and "int"."""
    kernels = re.findall(r"__global__ void __launch_bounds__\([^)]*\)\s+(\w+)\(([^)]*)\)", source)
    return {
        name: [" ".join(parameter.replace("const ", "").split()[:-1]) for parameter in parameters.split(",")]
        for name, parameters in kernels
    }


@cache
def constant(name: str) -> int:
    """An integer that the kernels define, so that launch code need not repeat it."""
    texts = (entry.read_text("ascii") for entry in _folder().iterdir() if entry.name.endswith((".cu", ".cuh")))
    return int(re.findall(rf"constexpr int [^;]*?\b{name} = (\d+)[,;]", "".join(texts))[0])
