"""`ivfkit doctor`."""

import os
import platform
import warnings
from importlib import metadata

import ivfkit
from ivfkit import backend as backends
from ivfkit._core import compile_cache
from ivfkit.backend.cpu import screen, thread_limits

_TYPICAL_DIM = 128


def diagnose() -> dict[str, object]:
    with warnings.catch_warnings(action="ignore"):
        backend = backends.select("auto", _TYPICAL_DIM)
    setting = os.environ.get("IVFKIT_DEVICE", "auto")
    if setting not in ("", "auto"):
        reason = f"IVFKIT_DEVICE is {setting}. Unset it to let ivfkit choose."
    else:
        reason = backends.fallback_reason() or "The kernels compiled, ran and gave the expected answer."
    return {
        "device": backend.name,
        "reason": reason,
        "cpu_threads": thread_limits.of_process(),
        "cpu_instructions": type(screen.FORM).__name__.lower(),
        "compile_cache": os.pathsep.join(map(str, compile_cache.folders())),
        "ivfkit": ivfkit.__version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("numpy", "numba")},
    }
