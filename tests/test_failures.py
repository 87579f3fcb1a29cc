"""A change happens whole or not at all, whatever stops it."""

import gc
import itertools
import sys

import numpy as np
import pytest

import ivfkit
from tests.emulator import arrays, fake_cupy
from tests.reference import X, assert_same, filled, normal, run_python

PACKAGE = ivfkit.__path__[0]


def names(*span):
    return list(map(str, range(*span)))


CHANGES = {
    "add one": lambda index: index.add(X[999], "new"),
    "add": lambda index: index.add(X[400:], names(400, 1000)),
    "upsert": lambda index: index.upsert(X[850:], names(260, 410)),
    "remove": lambda index: index.remove(names(50)),
    "remove most": lambda index: index.remove(names(390)),
    "retrain": lambda index: index.retrain(3),
}


class Subject:
    """An index that is checked whole after each failure, and then changed again to bring out anything left behind."""

    def __init__(self, device, change):
        self.device, self.change = device, CHANGES[change]
        self.renew()
        self.before = self.answers()
        self.change(self.index)
        self.after = self.answers()
        self.renew()
        self.followed = self.answers_after_more()
        self.renew()

    def renew(self):
        self.index = filled(X[:8], X[:400], names(400), metric="cosine", device=self.device)
        self.index.remove(["399"])
        self.selection = self.index.select(names(0, 400, 2))

    def answers(self):
        index = self.index
        searches = (index.search_exact(X[:2], 400), index.search(X[:2], 5, nprobe=2, allow=self.selection))
        return [index.ids, index.get(index.ids), index.cell_sizes, *(part for found in searches for part in found)]

    def answers_after_more(self):
        self.index.add(X[500:503], ["new", "401", "other"])
        self.index.remove(["398"])
        return self.answers()

    def check(self, thorough):
        found = self.answers()
        is_whole = all(map(np.array_equal, found, self.after))
        if not is_whole:
            assert_same(found, self.before)
        if thorough and not is_whole:
            assert_same(self.answers_after_more(), self.followed)
        if thorough or is_whole:
            self.renew()


def run_traced(call, index, tracer):
    """Whether the call was stopped."""
    sys.settrace(tracer)
    try:
        call(index)
        return False
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("change", CHANGES)
def test_an_interruption_at_any_line(device, scale, change):
    subject = Subject(device, change)
    for stop in itertools.count(0, scale(1, 23)):
        visits, lines = {}, itertools.count()

        def interrupt(frame, event, argument, stop=stop, lines=lines, visits=visits):
            if not frame.f_code.co_filename.startswith(PACKAGE):
                return None
            place = frame.f_code, frame.f_lineno
            visits[place] = visits.get(place, 0) + (event == "line")
            if event == "line" and visits[place] <= 3 and next(lines) == stop:  # Loops over ids run hundreds of times.
                raise KeyboardInterrupt
            return interrupt

        if not run_traced(subject.change, subject.index, interrupt):
            break
        subject.check(thorough=stop % 2)
    assert stop > 50
    assert_same(subject.answers(), subject.after)


def failures_of_each_allocation(subject, owner, makers, error):
    """For every n, the `makers` in `owner` fail from their n-th call on. Gives how often that failed the change."""
    failures = 0
    for stop in itertools.count():
        made = itertools.count()

        def failing(make, stop=stop, made=made):
            def call(*arguments, **options):
                if next(made) >= stop:
                    raise error()
                return make(*arguments, **options)

            return call

        try:
            with pytest.MonkeyPatch.context() as patch:
                for name in makers:
                    patch.setattr(owner, name, failing(getattr(owner, name)))
                subject.change(subject.index)
        except MemoryError:
            failures += 1
        subject.check(thorough=stop % 2)
        if next(made) <= stop:
            return failures


@pytest.mark.parametrize("change", CHANGES)
def test_a_failure_of_any_allocation_on_the_host(change):
    """Other allocations are covered by stopping at their lines."""
    makers = ("empty", "zeros", "full", "array", "arange", "concatenate", "where", "sort", "bincount", "resize")
    assert failures_of_each_allocation(Subject("cpu", change), np, makers, MemoryError) > 2


@pytest.mark.parametrize("change", CHANGES)
def test_a_failure_of_any_allocation_on_cuda(emulator, change):
    subject = Subject("cuda", change)
    failures = failures_of_each_allocation(subject, arrays, ["allocate"], lambda: fake_cupy.OutOfMemoryError(512))
    assert failures > 0 or change.startswith("remove")  # Which marks rows on the host.


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on address space")
def test_adding_until_memory_runs_out():
    run_python("""
        import resource, ivfkit, numpy as np
        from tests.reference import normal
        rows = normal(30_000, 128)
        index = ivfkit.build(rows)
        index.search_exact(rows[:9]), index.add(rows[:1000])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (40 << 20), -1))
        count = len(index)
        try:
            while True:
                count += len(index.add(rows[:1000]))
        except MemoryError:
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert index.add(rows[5]).tolist() == [count] and len(index) == count + 1 > 31_001
        assert (index.get(range(30_000)) == rows).all() and (index.get(range(count - 1000, count)) == rows[:1000]).all()
        assert (index.search_exact(rows[2000:2050], 1).ids[:, 0] == np.arange(2000, 2050)).all()
    """)


def test_a_traceback_that_is_kept_undoes_nothing_later():
    """Each of the last lines of an add is interrupted in turn."""
    index, kept, lines = filled(X[:8], X[:100]), [], []

    def record(frame, event, argument):
        lines.extend([1] * (event == "line"))
        if len(lines) == stop:
            raise KeyboardInterrupt
        return record if frame.f_code.co_filename.startswith(PACKAGE) else None

    stop = -1
    run_traced(lambda index: index.add(X[0]), index, record)
    for stop in range(len(lines) - 15, len(lines)):  # noqa: B007 (the tracer reads it)
        lines.clear()
        sys.settrace(record)
        try:
            index.add(X[0])
        except KeyboardInterrupt as error:
            kept.append(error)
        finally:
            sys.settrace(None)
    later = index.add(X[100:200])
    count, interruptions = len(index), len(kept)
    kept.clear()
    gc.collect()
    assert interruptions > 5 and len(index) == count
    np.testing.assert_array_equal(index.get(later), X[100:200])


def test_any_number_of_ctrl_cs_in_a_large_change(tmp_path):
    code = f"""
        import signal, ivfkit, numpy as np
        from tests.reference import normal
        rows, ids = normal(50_000, 64), np.arange(50_000).astype(str)
        whole, armed, stopped = ivfkit.build(rows, ids), False, 0
        def interrupt(*given):
            if armed:
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        for delay in np.linspace(0.001, 0.08, 12):
            index = whole.to("cpu")
            try:
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, delay, 0.0003)
                    index.remove(ids[:37_500])
                finally:
                    armed = False
            except KeyboardInterrupt:
                armed, stopped = False, stopped + 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            index.upsert(rows[-300:], ids[-300:])
            index.save({str(tmp_path / "index")!r})
            loaded = ivfkit.load({str(tmp_path / "index")!r})
            assert len(loaded) in (12_500, 50_000) and loaded.ids.tolist() == ids[-len(loaded):].tolist()
            assert (loaded.get(loaded.ids) == rows[-len(loaded):]).all()
        assert stopped
    """
    run_python(code, NUMBA_NUM_THREADS="2")


@pytest.mark.parametrize("kind", [ivfkit.KMeans, ivfkit.MiniBatchKMeans])
def test_a_fit_that_fails_keeps_the_earlier_model(kind):
    model, bad = kind(3, random_state=0).fit(X), normal(50, 5)
    labels, bad[7, 0] = model.predict(X), np.nan
    with pytest.raises(ValueError, match="row 7"):
        model.fit(bad)
    np.testing.assert_array_equal(model.predict(X), labels)
