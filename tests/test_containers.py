"""HDF5, npz and word2vec files give the right numbers or a ValueError, and quickly."""

import gzip
import io
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest

from ivfkit import read_vectors

ROWS = np.random.default_rng(0).integers(0, 100, (12, 5)).astype(np.float32)


def with_hdf5(path, write, **options):
    with h5py.File(path, "w", **options) as file:
        file["test"] = ROWS[:2]
        write(file)
    return path


def typed(file, kind):
    h5py.h5d.create(file.id, b"train", kind, h5py.h5s.create_simple(ROWS.shape))
    file["train"][:] = ROWS - 50


def twelve_bits(file):
    kind = h5py.h5t.STD_I16LE.copy()
    kind.set_precision(12)
    typed(file, kind)


def bfloat16(file):
    kind = h5py.h5t.IEEE_F32LE.copy()
    kind.set_fields(15, 7, 8, 0, 7)
    kind.set_precision(16)
    kind.set_size(2)
    typed(file, kind)


def linked(file):
    file["deep/rows"], file["train"] = ROWS - 50, h5py.SoftLink("/deep/rows")


@pytest.mark.parametrize("write", [twelve_bits, bfloat16, linked])
@pytest.mark.parametrize("userblock_size", [0, 512])
def test_unusual_hdf5_gives_the_right_numbers(tmp_path, write, userblock_size):
    path = with_hdf5(tmp_path / "a.h5", write, userblock_size=userblock_size)
    np.testing.assert_array_equal(read_vectors(path)[0], ROWS - 50)
    np.testing.assert_array_equal(read_vectors(path, member="test")[0], ROWS[:2])


def virtual(file):
    layout = h5py.VirtualLayout(ROWS.shape, "f4")
    layout[:] = h5py.VirtualSource("missing.h5", "x", ROWS.shape)
    file.create_virtual_dataset("train", layout)


def part_written(file):
    file.create_dataset("train", ROWS.shape, "f4", chunks=(4, 5))[:8] = 1


REFUSED = {
    "other files": [virtual, lambda file: file.create_dataset("train", (2, 2), "f4", external=[("raw", 0, 16)])],
    "ever written": [
        part_written,
        lambda file: file.create_dataset("train", (10**9, 100), "f4"),
        lambda file: file.create_dataset("train", (10**9, 100), "f4", compression="gzip"),
        lambda file: file.create_dataset("ids", (2,), "S1000000000"),
    ],
    "no matrix": [lambda file: file.update(train=np.zeros((2, 2, 2)))],
    "link": [
        lambda file: file.update(train=h5py.ExternalLink("missing.h5", "x")),
        lambda file: file.update(train=h5py.SoftLink("/train")),
        lambda file: file.update(ids=h5py.SoftLink("/nothing")),
    ],
}


@pytest.mark.parametrize(("message", "write"), [(message, write) for message in REFUSED for write in REFUSED[message]])
def test_hdf5_that_does_not_hold_its_values_is_refused(tmp_path, message, write):
    with pytest.raises(ValueError, match=message):
        read_vectors(with_hdf5(tmp_path / "a.h5", write))


def npy_bytes(rows, shape=None):
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape or rows.shape}
    )
    return file.getvalue() + rows.tobytes()


def zipped(path, compression, shape=None):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("train.npy", npy_bytes(ROWS, shape))
        archive.writestr("test.npy", npy_bytes(ROWS))
    return path


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_an_npz_member_shorter_than_its_header_says(tmp_path, compression):
    np.testing.assert_array_equal(read_vectors(zipped(tmp_path / "a.npz", compression))[0], ROWS)
    tracemalloc.start()
    for shape in ((13, 5), (10**9, 5)):
        with pytest.raises(ValueError, match="cut short"):
            read_vectors(zipped(tmp_path / "a.npz", compression, shape))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**9


@pytest.mark.parametrize("name", ["a.h5", "a.npz"])
def test_damage_raises_nothing_but_value_errors(tmp_path, name):
    path, random, refused = tmp_path / name, np.random.default_rng(0), 0
    with_hdf5(path, lambda file: file.update(train=ROWS)) if name == "a.h5" else zipped(path, zipfile.ZIP_LZMA)
    whole = np.fromfile(path, np.uint8)
    for _ in range(150):
        damaged = whole.copy()
        damaged[random.choice(np.flatnonzero(whole))] ^= 1 << random.integers(8)
        damaged.tofile(path)
        try:
            read_vectors(path)
        except ValueError:
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("line_end", [b"", b"\n"])
def test_word2vec_binary(tmp_path, line_end):
    words = [f"caf\u00e9{number}" for number in range(12)]
    body = b"".join(word.encode() + b" " + row.tobytes() + line_end for word, row in zip(words, ROWS, strict=True))
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(b"12 5\n" + body))
    rows, ids = read_vectors(tmp_path / "a.bin.gz")
    assert (rows.tolist(), ids.tolist()) == (ROWS.tolist(), words)
    for spoiled in (b"12 5\n" + body[:-3], b"9999999999 5\n" + body, b"12 4\n" + body):
        (tmp_path / "a.bin").write_bytes(spoiled)
        with pytest.raises(ValueError, match="cut short"):
            read_vectors(tmp_path / "a.bin")
