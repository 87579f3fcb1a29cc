"""Searches never wait for a change, and nothing hangs around a fork or an exit."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ivfkit
from ivfkit import backend as backends
from ivfkit.backend.cpu import threads
from tests.reference import X, assert_same, filled, normal, run_python

PATIENCE = 20


def elsewhere(call, *arguments):
    """Fails, and does not hang, if the call does."""
    outcome = []
    thread = threading.Thread(target=lambda: outcome.append(call(*arguments)), daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert outcome
    return outcome[0]


@pytest.fixture
def pause_in(device, monkeypatch):
    """Holds the first call of a method of the backend until the test ends or sets the event."""
    reached, resume = threading.Event(), threading.Event()

    def pause(name, call):
        method = getattr(backend := backends.select(device), name)

        def paused(*arguments):
            if not reached.is_set():
                reached.set()
                resume.wait(3 * PATIENCE)
            return method(*arguments)

        monkeypatch.setattr(backend, name, paused)
        running = pool.submit(call)
        assert reached.wait(PATIENCE)
        return running, resume

    with ThreadPoolExecutor() as pool:
        yield pause
        resume.set()


@pytest.mark.parametrize("change", ["add", "upsert", "retrain"])
def test_reading_goes_on_in_the_middle_of_a_change(device, pause_in, tmp_path, change):
    index = ivfkit.build(X, device=device)
    calls = {"add": lambda: index.add(X), "upsert": lambda: index.upsert(X + 1, range(1000)), "retrain": index.retrain}

    def answers():
        index.save(tmp_path / "index")
        return *index.search(X[:5], nprobe=2), index.get([3]), index.ids, index.cell_sizes, index.tune().recall

    before = answers()
    running, _ = pause_in("read_rows" if change == "retrain" else "write_rows", calls[change])
    assert_same(elsewhere(answers), before)
    assert not running.done()


def test_a_save_holds_up_nothing_and_writes_the_state_that_it_began_with(device, pause_in, tmp_path):
    index = ivfkit.build(X, device=device)
    running, resume = pause_in("read_rows", lambda: index.save(tmp_path / "index"))
    for start in range(0, 1000, 100):
        elsewhere(lambda part: index.upsert(-X[part], part) or True, np.arange(start, start + 100))
    assert elsewhere(index.search, -X[7], 1).ids.item() == 7
    resume.set()
    running.result(PATIENCE)
    np.testing.assert_array_equal(ivfkit.load(tmp_path / "index").get(range(1000)), X)


def test_a_filter_may_consult_the_index_while_a_writer_works():
    index = filled(X[:4], X[:100])

    def allowed():
        elsewhere(index.add, X[100])
        yield from (row_id for row_id in (5, 100, 500) if row_id in index)

    assert sorted(elsewhere(lambda: index.search(X[0], 2, allow=allowed())).ids[0]) == [5, 100]


@pytest.mark.parametrize("call", [lambda index: index.search(X[0], nprobe=2), lambda index: index.add(X[0])])
def test_another_thread_can_add_after_a_ctrl_c_at_any_line(call):
    index = filled(X[:4], X[:300])
    for stop in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, argument, stop=stop, lines=lines):
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return interrupt if frame.f_code.co_filename.startswith(ivfkit.__path__[0]) else None

        sys.settrace(interrupt)
        try:
            call(index)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert elsewhere(index.add, X[1]).item() in index
    assert stop > 20


def test_searches_for_a_recall_on_any_state_leave_the_calibration_right():
    rows = normal(6000, 8)
    index = ivfkit.build(rows)
    earlier, expected = ivfkit.IVFIndex._from_state(index._state), index.to("cpu").tune()
    index.upsert(rows[:100] + 1, range(100))
    later = index.to("cpu").tune()
    for view, curve in ((index, later), (earlier, expected), (index, later)):
        assert_same(view.tune(), curve)


SETUP = """
        import atexit, os, threading, ivfkit
        from tests.reference import normal
        rows = normal(30_000, 64)
        index = ivfkit.build(rows)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_fork_while_another_thread_upserts():
    code = f"""{SETUP}
        done = threading.Event()
        def churn():
            while not done.is_set():
                index.upsert(rows[:9000], range(9000))
        (thread := threading.Thread(target=churn)).start()
        try:
            for _ in range(8):
                if (child := os.fork()) == 0:
                    __import__("signal").alarm(60)
                    index.upsert(rows[:5000] + 1, range(5000))
                    os._exit(int((index.search(rows[:900] + 1, 1, nprobe=1).ids[:, 0] != range(900)).any()))
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()
        thread.join()
        assert (index.get(range(30_000)) == rows).all()
    """
    run_python(code, NUMBA_NUM_THREADS="2")


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    "later",
    ["atexit.register(work)", "threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()"],
)
def test_work_after_the_main_thread_has_ended(tmp_path, later, has_run):
    code = f"""{SETUP if has_run else SETUP.replace("ivfkit.build(rows)", "ivfkit.IVFIndex(rows[:99])")}
        def work():
            index.upsert(rows, range(30_000))
            index.save({str(tmp_path / "index")!r})
        {later}
    """
    assert "Error" not in run_python(code, NUMBA_NUM_THREADS="2").stderr
    assert len(ivfkit.load(tmp_path / "index")) == 30_000


@pytest.mark.parametrize("caller_has_gone", [False, True])
def test_a_change_after_a_failed_one_waits_only_for_abandoned_work(caller_has_gone):
    index, started, resume = filled(X[:4], X, device="cpu"), threading.Event(), threading.Event()
    job = threads._Job(lambda part: (started.set(), resume.wait(3 * PATIENCE)), iter([slice(0, 1)]))
    threads._helpers(1)[0].put(job.help)
    assert started.wait(PATIENCE)
    if caller_has_gone:
        job._task = None
    with pytest.raises(ValueError, match="already"):
        index.add(X[0], [0])
    writer = threading.Thread(target=index.add, args=(X[0],), daemon=True)
    writer.start()
    writer.join(0.3 if caller_has_gone else PATIENCE)
    waited = writer.is_alive()
    resume.set()
    writer.join()
    assert waited == caller_has_gone and len(index) == len(X) + 1
