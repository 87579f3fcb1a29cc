"""The shim: turns a device name into a backend."""

import os
import re
import warnings
from functools import cache

from ivfkit._core.metrics import L2
from ivfkit.backend.base import Backend
from ivfkit.backend.errors import DeviceError, NoGpuError


def select(device: str, dim: int | None = None, key: int = L2, bits: int = 8) -> Backend:
    """Given the work's shape, its kernels are tested now, while falling back to the CPU can lose nothing."""
    source = "device"
    if device == "auto" and os.environ.get("IVFKIT_DEVICE"):
        source, device = "IVFKIT_DEVICE", os.environ["IVFKIT_DEVICE"]
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise ValueError(f'{source} must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}')
    if device == "cpu":
        return _open_cpu()
    if device == "auto":
        return _gpu_or_cpu(dim, key, bits)
    return _open_gpu(int(device[5:]) if ":" in device else None, dim, key, bits)


def _open_gpu(number: int | None, dim: int | None, key: int, bits: int) -> Backend:
    from ivfkit.backend.cuda import probe

    backend = probe.open_device(number)
    if dim is not None:
        backend.prepare(dim, key, bits)
    return backend


@cache
def _open_cpu() -> Backend:
    from ivfkit.backend.cpu.backend import CpuBackend

    return CpuBackend()


# Why "auto" gave up on the GPU, so that it tries and warns once. The error itself would keep its callers' data alive.
_fallback: list[str] = []


def _gpu_or_cpu(dim: int | None, key: int, bits: int) -> Backend:
    if not _fallback:
        try:
            return _open_gpu(None, dim, key, bits)
        except DeviceError as error:
            _fallback.append(str(error))
            if not isinstance(error, NoGpuError):
                warnings.warn(f'ivfkit is using the CPU. {error} (device="cpu" silences this.)', stacklevel=4)
    return _open_cpu()


def fallback_reason() -> str | None:
    """Why "auto" chose the CPU, if it has."""
    return _fallback[0] if _fallback else None
