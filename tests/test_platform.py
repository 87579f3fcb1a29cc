"""What docs/platform.md promises of threads, the compile cache and file systems."""

import ast
import contextlib
import errno
import os
import struct
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
import pytest
from filelock import FileLock
from threadpoolctl import threadpool_limits

import ivfkit
from ivfkit._core import compile_cache, compiling, jit, loading, signatures
from ivfkit.backend.cpu import thread_limits, threads
from ivfkit.io import atomic
from tests.reference import ROOT, X, filled, normal, run_python

NOBODY = 65534
needs_root = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can act as another user")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
needs_cores = pytest.mark.skipif(thread_limits.cores() < 2, reason="a limit cannot show on one core")
UNSET = dict.fromkeys(["PYTHONHASHSEED", "MALLOC_TRIM_THRESHOLD_"]) | {
    f"{library}_NUM_THREADS": None for library in ("NUMBA", "OMP", "OPENBLAS", "MKL")
}


@pytest.fixture
def open_folder():
    """One that other users can reach, as pytest's own are not."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@contextlib.contextmanager
def as_nobody(groups=()):
    before = os.getgroups()
    os.setgroups(groups), os.setegid(NOBODY), os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0), os.setegid(0), os.setgroups(before)


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


# Threads


@pytest.fixture
def threads_used(monkeypatch):
    """`threads_used(call)` is the most that any of its jobs took, on a machine with 8 cores."""
    monkeypatch.setattr(thread_limits, "cores", lambda: 8)
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 1)
    for name in UNSET:
        monkeypatch.delenv(name, raising=False)
    counts = []
    monkeypatch.setattr(threads, "_helpers", lambda count: counts.append(count + 1) or [])

    def measure(call=lambda: threads.split(lambda part: None, 100, 100)):
        counts.clear()
        call()
        return max(counts)

    yield measure
    threads.thread_count.cache_clear()


def test_threadpoolctl_limits_a_search_and_lets_go(threads_used, monkeypatch):
    index = filled(X[:8], X)
    with threadpool_limits(3):
        with threadpool_limits(1, user_api="ivfkit"):
            assert threads_used(lambda: index.search(X, nprobe=2)) == 1
        assert threads_used(lambda: index.search(X, nprobe=2)) == 3
    assert threads_used() == 8
    monkeypatch.setenv("NUMBA_NUM_THREADS", "12")
    assert threads_used() == 12


@pytest.mark.parametrize(
    ("omp", "numba_threads", "expected"), [("3,1", "", 3), ("1", "5", 5), ("²", "0", 8), ("many", "-1", 8)]
)
def test_the_environment_is_read_again(threads_used, monkeypatch, omp, numba_threads, expected):
    assert threads_used() == 8
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    monkeypatch.setenv("NUMBA_NUM_THREADS", numba_threads)
    assert threads_used() == expected


@needs_cores
@pytest.mark.skipif(sys.platform == "darwin", reason="threadpoolctl cannot limit Apple's BLAS")
def test_a_limit_that_began_before_the_first_use():
    code = """
        import ivfkit, numpy, threadpoolctl
        with threadpoolctl.threadpool_limits(1):
            from ivfkit.backend.cpu import thread_limits
            with threadpoolctl.threadpool_limits(1):
                pass
            print(thread_limits.of_process())
        print(thread_limits.of_process())
    """
    assert run_python(code, **UNSET).stdout.split() == ["1", str(thread_limits.cores())]


def test_a_setting_for_the_blas_alone_is_no_limit(monkeypatch):
    monkeypatch.setattr(thread_limits, "cores", lambda: 8)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    with threadpool_limits(1, user_api="blas"):
        assert not thread_limits._limited_blas()


@pytest.mark.parametrize(("n_jobs", "expected"), [(None, 8), (1, 1), (np.int64(3), 3), (-1, 8), (-2, 7), (-99, 1)])
def test_n_jobs(threads_used, n_jobs, expected):
    model, rows = ivfkit.KNeighborsTransformer(n_jobs=n_jobs, recall=1), normal(600, 16)
    for call in (lambda: model.fit(rows), lambda: model.transform(rows), model.kneighbors):
        assert threads_used(call) == expected
    assert threads_used() == 8


def test_n_jobs_among_other_limits(threads_used, monkeypatch):
    with joblib.parallel_config(n_jobs=2):
        assert threads_used(lambda: ivfkit.KNeighborsTransformer().fit(X)) == 2
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    assert threads_used(lambda: ivfkit.KNeighborsTransformer(n_jobs=-1).fit(X)) == 3
    for wrong in (0, 1.5, "all"):
        with pytest.raises(ValueError, match="n_jobs"):
            ivfkit.KNeighborsTransformer(n_jobs=wrong).fit(X)


@needs_cores
def test_joblib_workers_keep_to_their_share():
    code = """
        from joblib import Parallel, cpu_count, delayed
        def count():
            from ivfkit.backend.cpu import thread_limits
            return thread_limits.of_process()
        assert Parallel(2)([delayed(count)()]) == [cpu_count() // 2]
    """
    run_python(code, **UNSET)


@needs_cores
@pytest.mark.parametrize("own_setting", [False, True])
def test_a_local_cluster_limits_its_workers_and_not_the_client(own_setting):
    code = f"""
        import os
        if {own_setting}:
            os.environ["OMP_NUM_THREADS"] = "1"
        from distributed import Client
        def count():
            from ivfkit.backend.cpu import thread_limits
            return thread_limits.of_process()
        with Client(n_workers=1, dashboard_address=None) as client:
            there = client.submit(count)
            print(os.environ["OMP_NUM_THREADS"], count(), there.result())
    """
    assert run_python(code, **UNSET).stdout.split() == ["1", str(1 if own_setting else thread_limits.cores()), "1"]


VERSION_1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "12800000 100000\n"}, 64),
        ("0::/", {"cpu.max": ""}, 64),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000\n", "pod/job/cpu.max": "400000 100000\n"}, 2),
        ("5:memory:/a\n4:cpu,cpuacct:/docker/1", {**VERSION_1, "cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("4:cpu,cpuacct:/", {**VERSION_1, "cpu/cpu.cfs_quota_us": "-1\n"}, 64),
        ("", {}, 64),
    ],
)
def test_a_containers_quota(monkeypatch, tmp_path, own, files, expected):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(thread_limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(thread_limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(thread_limits, "_quota", thread_limits._quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    assert thread_limits.cores() == expected


# The compile cache


def doubled(number):
    return 2 * number


def was_cached():
    """Compiles as a new process would, and checks the result."""
    with mock.patch.object(compiling, "object_code", wraps=compiling.object_code) as compiler:
        assert jit.entry(signatures.int64)(doubled)(21) == 42
    return not compiler.called


@pytest.fixture
def cache(open_folder, monkeypatch):
    """The shared folder and the user's own, with the function compiled into the first."""
    folders = [open_folder / "shared", open_folder / "own"]
    monkeypatch.setattr(compile_cache, "folders", lambda: folders)
    assert not was_cached()
    return folders


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda whole: whole[:-9], lambda whole: whole[:99] + b"?" * 512 + whole[611:]]
)
def test_a_damaged_file_is_compiled_again(cache, damage):
    (file,) = cache[0].iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert not was_cached() and was_cached()


def test_a_cache_that_cannot_be_written(cache, monkeypatch, capsys):
    (file,) = cache[0].iterdir()
    file.unlink(), file.mkdir()
    with monkeypatch.context() as full_disk:
        full_disk.setattr(Path, "write_bytes", failing(errno.ENOSPC))
        compile_cache._say_once.cache_clear()
        assert not was_cached() and not was_cached()
        assert capsys.readouterr().err.count("NUMBA_CACHE_DIR") == 1
        compile_cache._say_once.cache_clear()
        full_disk.setattr(sys, "stderr", None)
        assert not was_cached()
    assert not was_cached() and was_cached() and (cache[1] / file.name).is_file()


@needs_root
def test_a_cache_that_root_warmed_serves_another_user(cache):
    assert was_cached()
    with as_nobody():
        assert was_cached()
    assert not cache[1].exists()


def test_cpus_that_share_a_cache_are_kept_apart(cache, monkeypatch):
    (ours,) = cache[0].iterdir()
    with monkeypatch.context() as other_cpu:
        generic = loading.target()._replace(cpu="generic", features="")
        other_cpu.setattr(loading, "target", lambda: generic)
        assert not was_cached() and was_cached()
    (theirs,) = set(cache[0].iterdir()) - {ours}
    assert was_cached()
    theirs.replace(ours)
    assert not was_cached()


def test_an_edit_to_any_source_is_noticed(cache, monkeypatch, tmp_path):
    monkeypatch.setattr(compile_cache, "sources", lambda: [tmp_path / "helper.py"])
    monkeypatch.setattr(compile_cache, "_digest", compile_cache._digest.__wrapped__)
    assert not was_cached() and not was_cached()  # With no source to check, nothing is kept.
    for text in ("LIMIT = 1", "LIMIT = 2"):
        (tmp_path / "helper.py").write_text(text)
        assert not was_cached() and was_cached()


def test_the_key_covers_all_that_compiled_code_imports():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "ivfkit").rglob("*.py")}
    imports = {}
    for module, path in paths.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)]
        named = {f"{node.module}{tail}" for node in nodes for tail in ("", *(f".{each.name}" for each in node.names))}
        imports[module] = named & paths.keys()
    reached = [module for module in paths if imports[module] & {"ivfkit._core.jit", "ivfkit.backend.cpu.simd"}]
    reached.remove("ivfkit.cli.warmup")  # It compiles other modules' functions, and has none of its own.
    for module in reached:
        reached += imports[module] - set(reached)
    assert "ivfkit.storage.ledger" in reached
    assert not {paths[module] for module in reached} - set(compile_cache.sources())


def test_cached_code_needs_no_numba():
    code = "import sys, ivfkit; from tests.reference import X; ivfkit.build(X).search(X); print('numba' in sys.modules)"
    run_python(code)
    assert run_python(code).stdout.strip() == "False"


@pytest.mark.parametrize(
    "given",
    [np.ones(4, "f8"), np.ones(4, "i4"), np.ones(4, ">f4"), np.ones(8, "f4")[::2], np.ones((2, 2), "f4"), [1.0], None],
)
def test_compiled_code_refuses_an_array_that_it_would_misread(given):
    first = jit.entry(jit.reads(signatures.float32))(lambda values: values[0])
    assert first(np.full(4, 3, "f4")) == 3
    with pytest.raises(TypeError):
        first(given)


COMPILED_AFRESH = """
    import numba, numpy as np
    from ivfkit._core.jit import entry, inner
    half = inner(lambda number: number // 2)
    assert entry(np.dtype("i8"))(lambda number: half(number) << 62)(8) == 0  # Python's integers would not wrap.
    assert numba.njit(own := lambda: 0) is own
"""


def test_numba_disable_jit_holds_for_the_callers_functions_only(tmp_path):
    run_python(COMPILED_AFRESH, NUMBA_DISABLE_JIT="1", NUMBA_CACHE_DIR=str(tmp_path))
    assert len(list(tmp_path.glob("ivfkit/*"))) == 1


@pytest.mark.optin
def test_every_kernel_compiles_under_numba_disable_jit(tmp_path):
    run_python("from tests import workout; workout.run('cpu')", NUMBA_DISABLE_JIT="1", NUMBA_CACHE_DIR=str(tmp_path))


# File systems


@pytest.fixture
def saved(open_folder):
    filled(X[:2], X[:10]).save(open_folder / "index")
    (open_folder / "index").chmod(0o640)
    return open_folder / "index"


def save_over(path):
    filled(X[:2], X[:20]).save(path)
    assert len(ivfkit.load(path)) == 20 and os.listdir(path.parent) == [path.name]


def access(path):
    return path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777


@needs_root
def test_root_keeps_another_users_file_theirs(saved):
    os.chown(saved, NOBODY, 1234)
    save_over(saved)
    assert access(saved) == (NOBODY, 1234, 0o640)


@needs_root
def test_a_lock_that_root_took_does_not_shut_out_the_owner(saved):
    os.chown(saved, NOBODY, NOBODY)
    with FileLock(atomic.lock_file(saved.with_name("lock"), saved)):
        pass
    with as_nobody(), FileLock(atomic.lock_file(saved.with_name("lock"), saved)) as lock:
        assert lock.is_locked


@needs_root
def test_a_member_of_the_group_keeps_the_group(saved):
    os.chown(saved, 0, 1234)
    saved.parent.chmod(0o777)
    with as_nobody([1234]), atomic.replacing(saved) as file:
        file.write(b"new")
    assert access(saved) == (NOBODY, 1234, 0o640) and saved.read_bytes() == b"new"


@needs_root
def test_a_folder_that_can_be_written_but_not_opened(saved):
    saved.parent.chmod(0o333)
    with as_nobody(), atomic.replacing(saved) as file:
        file.write(b"new")
    assert saved.read_bytes() == b"new"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's access lists")
def test_an_access_list_is_kept(saved):
    entries = [(0x01, 6, -1), (0x02, 4, NOBODY), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]  # One more reader.
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(saved, "system.posix_acl_access", listed)
    except OSError:
        pytest.skip("this file system has no access lists")
    save_over(saved)
    assert os.getxattr(saved, "system.posix_acl_access") == listed


@needs_posix
def test_a_share_that_refuses_all_but_writing(saved, monkeypatch):
    saved.chmod(0o600)
    for name in ("fchmod", "fchown", "getxattr", "posix_fadvise"):
        monkeypatch.setattr(os, name, failing(errno.EPERM), raising=False)
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    save_over(saved)
    assert access(saved)[2] == 0o600


def test_a_failed_sync_is_an_error_for_the_file_but_not_for_its_folder(saved, monkeypatch):
    sync = atomic._sync
    monkeypatch.setattr(atomic, "_sync", failing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        save_over(saved)
    assert len(ivfkit.load(saved)) == 10 and os.listdir(saved.parent) == [saved.name]
    calls = iter([sync, failing(errno.EIO)])
    monkeypatch.setattr(atomic, "_sync", lambda descriptor: next(calls)(descriptor))
    save_over(saved)


@needs_posix
@pytest.mark.parametrize(("refusal", "expected"), [(None, ["full"] * 2), (errno.ENOTSUP, ["full", "plain"] * 2)])
def test_macos_asks_the_drive_to_flush(saved, monkeypatch, refusal, expected):
    calls = []

    def control(descriptor, command):
        calls.append(command)
        if refusal:
            failing(refusal)()

    monkeypatch.setattr(atomic, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", types.SimpleNamespace(F_FULLFSYNC="full", fcntl=control))
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
    save_over(saved)
    assert calls == expected
