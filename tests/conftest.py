import inspect
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from ivfkit import backend as backends
from ivfkit.backend.cuda import probe
from ivfkit.backend.errors import DeviceError
from tests.emulator import fake_cupy

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["IVFKIT_DEVICE"] = "cpu"


def _has_gpu():
    try:
        backends.select("cuda")
    except DeviceError:
        if os.environ.get("IVFKIT_REQUIRE_GPU"):
            raise
        return False
    return True


EMULATED = not _has_gpu()
if EMULATED:
    fake_cupy.install()


def pytest_report_header():
    return f"cuda tests run on: {'the CPU emulator' if EMULATED else 'a real GPU'}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.name or "cupy" in item.fixturenames or '"cuda"' in inspect.getsource(item.function):
            item.add_marker("cuda")


@pytest.fixture(params=["cpu", "cuda"], scope="session")
def device(request):
    return request.param


@pytest.fixture(scope="session")
def scale(device):
    """`scale(full, small)`: the emulator takes large cases scaled down."""
    return lambda full, small: small if EMULATED and device == "cuda" else full


@pytest.fixture
def little_scratch(device, monkeypatch):
    """Forces small input through the splits that large input takes."""
    monkeypatch.setattr(backends.select(device), "scratch_bytes", 40_000)


@pytest.fixture
def cupy():
    return sys.modules["cupy"]


@pytest.fixture
def emulator(cupy):
    if not EMULATED:
        pytest.skip("needs the emulator, and a real GPU is in use")
    return cupy


@pytest.fixture
def unprobed(emulator, monkeypatch):
    """As in a new process on a machine with a GPU."""
    monkeypatch.delenv("IVFKIT_DEVICE")
    monkeypatch.setattr(probe, "_opened", {})
    monkeypatch.setattr(backends, "_fallback", [])
    monkeypatch.setattr(probe, "_driver_sees_gpu", lambda: True)
    return emulator
