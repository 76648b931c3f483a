import ctypes
import shutil
from pathlib import Path

import pynvml
import pytest

from fr_otel.host import nvml
from tests.harness.native import shared_library
from tests.harness.waiting import wait_until


class Gpu(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("index", "error", "registered")),
        *((name, ctypes.c_ulonglong) for name in ("ecc_errors", "throttle_bits")),
    )


class Driver:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.gpus = (Gpu * 2).in_dll(self.library, "gpus")
        self.raise_xid = self.library.raise_xid

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value


@pytest.fixture(scope="session")
def built_driver(tmp_path_factory):
    return shared_library(Path(__file__).with_name("nvml.c"), tmp_path_factory.mktemp("nvml") / "double.so")


@pytest.fixture(autouse=True)
def driver(built_driver, tmp_path, monkeypatch):
    """The real nvidia-ml-py, over a fresh copy of the double."""
    driver = Driver(shutil.copy(built_driver, tmp_path))
    monkeypatch.setattr(pynvml, "nvmlLib", driver.library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    nvml._library.cache_clear()
    yield driver
    driver["init_hangs"] = driver["gpu_hangs"] = 0
    wait_until(lambda: not driver["calls_hanging"], "the hanging calls to return")
    nvml._library.cache_clear()
