"""Opens a GPU only after its kernels have compiled, run and given the right answer."""

import ctypes
import os
import sys
from typing import Any

import numpy as np

from ivfkit.backend.cuda.backend import FORKED, CudaBackend
from ivfkit.backend.errors import DeviceError, NoGpuError
from ivfkit.backend.packing import Centroids
from ivfkit.metrics import L2

_OLDEST_CAPABILITY = 75
_NO_DEVICE = 100  # The same status in the driver's API and the runtime's.
_INSTALL = 'Install the extra that matches the driver: pip install ".[cuda12]" or ".[cuda13]".'

_opened: dict[int, CudaBackend] = {}


def _driver_sees_gpu() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    stub_library = 34
    return driver.cuInit(0) not in (_NO_DEVICE, stub_library)


def _import_cupy() -> Any:
    no_gpu = NoGpuError("No NVIDIA driver or no visible GPU was found. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    # Importing CuPy is slow, and pointless without a GPU.
    if sys.modules.get("cupy") is None and not _driver_sees_gpu():
        raise no_gpu
    try:
        import cupy
    except Exception as error:
        raise DeviceError(f"There is a GPU, but CuPy cannot be imported ({error}). {_INSTALL}") from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        if not _driver_sees_gpu():
            raise no_gpu from error
        raise DeviceError(f"CuPy cannot reach the GPU ({error}). Update the driver. {_INSTALL}") from error
    if not count:
        raise no_gpu
    return cupy


def open_device(number: int | None) -> CudaBackend:
    """GPU `number`, or CuPy's current one."""
    if any(backend.process != os.getpid() for backend in _opened.values()):
        raise DeviceError(FORKED)
    cupy = _import_cupy()
    try:
        number = cupy.cuda.runtime.getDevice() if number is None else number
        if number not in _opened:
            _opened[number] = _tested_backend(cupy, number)
    except DeviceError:
        raise
    except Exception as error:
        raise DeviceError(f"The kernels could not be compiled or run ({error}). {_INSTALL}") from error
    return _opened[number]


def _tested_backend(cupy: Any, number: int) -> CudaBackend:
    count = cupy.cuda.runtime.getDeviceCount()
    if number >= count:
        raise DeviceError(f"There is no cuda:{number}; the visible GPUs are numbered 0 to {count - 1}.")
    capability = int(cupy.cuda.Device(number).compute_capability)
    if capability < _OLDEST_CAPABILITY:
        raise DeviceError(f'cuda:{number} has compute capability {capability / 10}, below 7.5. Use device="cpu".')
    backend = CudaBackend(cupy, number)

    # Small integers, whose distances are exact, at a width that takes the tensor-core path.
    rows, centroids = np.random.default_rng(0).integers(-9, 10, (2, 70, 50)).astype(np.float32)
    expected = np.argsort(((rows[:, None] - centroids) ** 2).sum(axis=2), axis=1, kind="stable")[:, :3]
    with backend.activate():
        table, queries = Centroids(backend, backend.asarray(centroids), L2), backend.asarray(rows)
        labels, numbers = backend.nearest(table, queries)[1].get(), table.first(queries, 3).get()
    if not (np.array_equal(labels, expected[:, 0]) and np.array_equal(numbers, expected)):
        raise DeviceError(f'The kernels gave a wrong answer on cuda:{number}. Use device="cpu", and report this.')
    return backend
