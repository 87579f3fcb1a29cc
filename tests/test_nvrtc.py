"""Every kernel compiles for every supported generation, with no driver present."""

import pytest

from bench import cubins
from ivfkit._core.metrics import COSINE, IP, L2
from ivfkit.backend.codecs import BYTES, for_rows
from ivfkit.backend.cuda.source import TILES, Variant, kernel_source, signatures, variants_for
from ivfkit.inputs.rows import MAX_DIM

_KEYS = {75: (L2, COSINE, IP), 80: (COSINE, IP, L2), 90: (IP, COSINE, COSINE), 120: (IP, L2, COSINE)}
CASES = (
    [(None, 75), (None, 90), *((Variant(tile, L2), 90) for tile in TILES)]
    + [(Variant(TILES[-1], COSINE), 75), (Variant(TILES[-1], IP), 120)]
    + [
        (Variant.of(dim, for_rows(dim), key), arch)
        for arch, keys in _KEYS.items()
        for dim, key in zip((3, 128, 768), keys, strict=True)
    ]
)


def compiled(variant, arch):
    try:
        return cubins.compiled(variant, arch)
    except cubins.MissingToolError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(("variant", "arch"), CASES)
def test_kernels_compile_without_spills(variant, arch):
    cubin = compiled(variant, arch)
    assert "warning" not in cubin.log and "0 bytes spill stores" in cubin.log and cubin.spilled_bytes == 0
    assert cubin.registers.keys() == signatures(kernel_source(variant, arch)).keys()


@pytest.mark.parametrize(("dim", "arch", "multiplies"), [(128, 90, 256), (768, 90, 48), (128, 75, 1024)])
def test_the_tile_runs_on_tensor_cores_and_copies_asynchronously_where_it_can(dim, arch, multiplies):
    loop = cubins.multiplying_loop(compiled(Variant.of(dim, BYTES, COSINE), arch))
    assert loop["IMMA"] == multiplies and not loop["MUFU"] and not loop["CALL"]
    assert arch < 80 or (loop["LDGSTS"] and not loop["LDG"])


def test_the_number_of_variants_is_bounded():
    needed = [
        variants_for(dim, key, bits) for bits in (8, 1) for dim in (*range(1, 300), MAX_DIM) for key in (L2, COSINE, IP)
    ]
    assert len({variant for variants in needed for variant in variants}) == 21 and max(map(len, needed)) == 5
