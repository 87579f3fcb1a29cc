"""A stand-in for the `cupy` module, with only functions that CuPy has."""

import sys
import types

import numpy as np

from tests.emulator import arrays
from tests.emulator.arrays import Device, Stream, ndarray, on_device
from tests.emulator.module import RawModule

FUNCTIONS = (
    "arange concatenate count_nonzero cumsum full full_like maximum minimum searchsorted sort sqrt tile where zeros"
)
FUNCTIONS_THAT_WAIT = "flatnonzero"
MEMORY_BYTES = 4 << 30
READS_PAGEABLE_MEMORY = 0


class OutOfMemoryError(MemoryError):
    def __init__(self, size):
        super().__init__(f"Out of memory allocating {size:,} bytes (allocated so far: 0 bytes).")


def asarray(array):
    if isinstance(array, ndarray):
        if array.device.id == arrays.get_device():
            return array
        assert array.device.id not in arrays.busy, "a copy from another GPU may overtake that GPU's work"
        return array.copy()
    array = np.asarray(array)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"Unsupported dtype {array.dtype}")
    arrays.queue("bytes to device", array.nbytes)
    arrays.counts["allocations"] += 1
    arrays.pinned.now += array.nbytes
    arrays.pinned.most = max(arrays.pinned.most, arrays.pinned.now)
    return ndarray(np.array(array, array.dtype.newbyteorder("=")))


def ascontiguousarray(array, dtype=None):
    if array.flags.c_contiguous and dtype in (None, array.dtype):
        return array
    return on_device(np.ascontiguousarray)(array, dtype)


def empty(shape, dtype=float):
    """Spoiled, so that reading before writing shows."""
    memory = np.empty(shape, dtype)
    arrays.counts["allocations"] += 1
    memory.reshape(-1).view(np.uint8).fill(0xFE if memory.dtype.kind in "fu" else 0x7F)
    return ndarray(memory)


def install():
    cupy, space = types.ModuleType("cupy"), types.SimpleNamespace
    vars(cupy).update({name: on_device(getattr(np, name)) for name in FUNCTIONS.split()})
    vars(cupy).update({name: on_device(getattr(np, name), waits=True) for name in FUNCTIONS_THAT_WAIT.split()})
    vars(cupy).update(
        ndarray=ndarray,
        asarray=asarray,
        ascontiguousarray=ascontiguousarray,
        empty=empty,
        RawModule=RawModule,
        from_dlpack=lambda tensor: tensor.__dlpack__(),
        get_default_memory_pool=lambda: space(free_bytes=lambda: 0),
        cuda=space(
            Device=Device,
            PinnedMemory=lambda size, flags: np.full(size, 0xFE, np.uint8),
            PinnedMemoryPointer=lambda memory, offset: memory[offset:].data,
            Stream=Stream,
            get_current_stream=Stream,
            memory=space(OutOfMemoryError=OutOfMemoryError),
            driver=space(ctxGetCurrent=arrays.get_context, ctxSetCurrent=arrays.set_context),
            runtime=space(
                getDeviceCount=lambda: 1,
                deviceSynchronize=Stream().synchronize,
                getDevice=arrays.get_device,
                setDevice=arrays.set_device,
                CUDARuntimeError=RuntimeError,
                deviceGetAttribute=lambda attribute, number: READS_PAGEABLE_MEMORY,
                memGetInfo=lambda: (MEMORY_BYTES,) * 2,
            ),
        ),
    )
    sys.modules["cupy"] = cupy
    return cupy
