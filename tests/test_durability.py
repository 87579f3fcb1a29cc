"""Whatever kills a writer or damages a file, an answer is right or there is none."""

import contextlib
import itertools
import os
import sys

import numpy as np
import pytest

import ivfkit
from ivfkit.index import opening
from tests.reference import X, assert_same, blobs, run_python

KILLED_WRITERS = """
    import os, signal, sys, time
    import numpy as np
    import ivfkit
    from ivfkit.index import folder_state
    folder_state._MOST_CHANGES = 4
    PATH, IDS = {path!r}, [f"row {{n}}" for n in range(300)]

    def rows_after(step):
        '''Each step writes its number into a tenth of the rows.'''
        return np.maximum(step - (step - np.arange(300)) % 10, 0)

    def step_of(index):
        rows = index.get(IDS)
        step = int(rows[:, 0].max())
        assert len(index) == 300 and (rows[:, 0] == rows_after(step)).all() and (rows[:, 1] == np.arange(300)).all()
        assert (index.metadata(IDS)["step"] == rows[:, 0]).all()
        assert index.search_exact(rows[:20], 1).ids.ravel().tolist() == IDS[:20]
        return step

    def write(acknowledge, steps):
        with ivfkit.open(PATH, "a") as index:
            first = step_of(index)
            for step in range(first + 1, first + steps):
                which = np.arange(step % 10, 300, 10)
                rows = np.column_stack([np.full(30, step), which])
                index.upsert(rows, [IDS[n] for n in which], metadata={{"step": step}})
                acknowledge(step)
                if step % 7 == 0:
                    index.compact()

    ivfkit.build(np.column_stack([np.zeros(300), np.arange(300)]), IDS, metadata={{"step": 0}}, path=PATH).close()
    write(int, 12)
    start = time.monotonic()
    write(int, 12)
    span, reader, random, seen = time.monotonic() - start, ivfkit.open(PATH), np.random.default_rng(0), 0
    for _ in range({kills}):
        heard, told = os.pipe()
        if not (child := os.fork()):
            while True:
                write(lambda step: os.write(told, b"%d " % step), 12)
        deadline = time.monotonic() + 2 * span * random.random()
        while time.monotonic() < deadline:
            reader.refresh()
            assert seen <= (seen := step_of(reader))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        os.close(told)
        with open(heard) as pipe:
            acknowledged = max(map(int, pipe.read().split()), default=0)
        assert step_of(ivfkit.load(PATH)) >= max(acknowledged, seen)
    assert seen > {kills}
    write(int, 1)
    assert len(os.listdir(PATH)) < 12
"""


@pytest.mark.parametrize("kills", [40, pytest.param(200, marks=pytest.mark.optin)])
def test_a_writer_killed_at_random_moments(tmp_path, kills):
    run_python(KILLED_WRITERS.format(path=str(tmp_path), kills=kills))


@pytest.mark.parametrize("change", [lambda index: index.upsert(X[:3], [1, 2, 900]), ivfkit.IVFIndex.compact])
def test_after_an_interruption_memory_and_disk_agree(tmp_path, change):
    index = ivfkit.build(X[:200], path=tmp_path)
    for stop in itertools.count(0, 3):
        lines, marker = itertools.count(), 1000 + stop
        index.upsert(X[500:502], [1, 2])
        index.remove([900])

        def interrupt(frame, event, argument, stop=stop, lines=lines):
            if frame.f_code.co_filename.rpartition(os.sep)[2] not in (
                "root.py",
                "opened_roots.py",
                "folder_state.py",
                "folder.py",
                "journal.py",
            ):
                return None
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return interrupt

        sys.settrace(interrupt)
        with contextlib.suppress(KeyboardInterrupt):
            change(index)
        sys.settrace(None)
        assert (900 in index) == (index.get([1]) == X[0]).all() == (900 in ivfkit.open(tmp_path))
        index.add(X[9], [marker])
        on_disk = ivfkit.load(tmp_path)
        assert_same([on_disk.ids, on_disk.get(index.ids)], [index.ids, index.get(index.ids)])
        if next(lines) <= stop:
            break
    assert stop > 30


def _damaged(good, random, number):
    at = int(random.integers(min(len(good), 3000) if number % 4 == 0 else len(good)))
    if number % 10 == 9:
        return good[:at]
    patch = (
        random.bytes(600)
        if number % 10 == 7
        else bytes(5000)
        if number % 10 == 5
        else bytes([good[at] ^ 1 << number % 8])
    )
    return (good[:at] + patch + good[at + len(patch) :])[: len(good)]


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_thousand_damaged_copies(tmp_path, is_folder):
    rows, ids, path = blobs(2300, 24, 9), [f"row {n}" for n in range(2300)], tmp_path / "index"
    columns = {"n": np.arange(2300), "tag": [str(n % 5) for n in range(2300)]}
    ivfkit.build(rows, ids, metadata=columns, bits=1 if is_folder else 8, metric="cosine").save(path, folder=is_folder)
    if is_folder:
        with ivfkit.open(path, "a") as index:
            index.upsert(rows[:5] + 1, ["row 3", *"abcd"])
            index.remove(["row 7"])
    calls = [
        lambda index: index.search(rows[:3]),
        lambda index: index.search(rows[4], 1, nprobe=2),
        lambda index: index.search(rows[:2], where={"tag": "2", "n": {"$gt": 50}}),
        lambda index: index.search_exact(rows[:5], allow=ids[:99]),
        lambda index: [index.get(ids[9::250]), *index.metadata(ids[9::250]).values(), len(index), "row 7" in index],
    ]
    expected, random, outcomes = [call(ivfkit.open(path)) for call in calls], np.random.default_rng(0), []
    files = [file for file in path.iterdir() if file.stat().st_size] if is_folder else [path]
    for number in range(1000):
        file = files[random.integers(len(files))]
        good = file.read_bytes()
        file.write_bytes(bad := _damaged(good, random, number))
        for turn in range(len(calls)):
            at = (number + turn) % len(calls)
            try:
                found = calls[at](index := index if turn else ivfkit.open(path))
            except ValueError as error:
                assert "damaged" in str(error) or "upgrade" in str(error)
                outcomes.append("refused")
                break
            assert_same(found, expected[at])
            outcomes.append("right")
        index = found = None
        if bad != good:
            with pytest.raises(ValueError, match=r"damaged|upgrade"):
                opening.verify(path)
        file.write_bytes(good)
    assert min(map(outcomes.count, ("right", "refused"))) > 300


def test_missing_and_swapped_files_are_named(tmp_path):
    with ivfkit.build(X, path=tmp_path) as index:
        index.retrain(5)
    (rows,), (head,) = tmp_path.glob("rows-*"), tmp_path.glob("head-*")
    rows.write_bytes(head.read_bytes())
    with pytest.raises(ValueError, match=f"{rows.name} is damaged"):
        ivfkit.open(tmp_path)
    rows.unlink()
    with pytest.raises(ValueError, match=f"{rows.name} is missing"):
        ivfkit.open(tmp_path, "a", dim=16)
