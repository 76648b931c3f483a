"""GPUs and InfiniBand ports, over doubles of NVML's library and of sysfs."""

import os
import shutil
import sys
import threading

import pynvml
import pytest

from fr_otel.host.health import HealthMonitor
from fr_otel.host.nvml import throttle_reasons
from fr_otel.model.health import HealthSignal
from tests.harness.waiting import wait_until

GPU0, GPU1 = (f"GPU-0000000{index}-aaaa-bbbb-cccc-dddddddddddd" for index in range(2))


@pytest.fixture
def sysfs(tmp_path):
    return tmp_path / "infiniband"


@pytest.fixture
def begin(sysfs):
    def begin():
        monitor = HealthMonitor(sysfs=sysfs, driver_wait_s=60)
        assert monitor.read([]) == ()
        return monitor

    return begin


def set_port(sysfs, device, state, downs):
    port = sysfs / device / "ports" / "1"
    (port / "counters").mkdir(parents=True, exist_ok=True)
    (port / "state").write_text(f"{state}\n")
    (port / "counters" / "link_downed").write_text(f"{downs}\n")
    return port


def texts(monitor, gpus=(GPU0, GPU1)):
    return [signal.text for signal in monitor.read(gpus)]


def test_a_new_xid_names_its_gpu_at_every_reading_and_an_old_one_does_not(driver, begin):
    driver.raise_xid(0, 48)
    monitor = begin()
    driver.raise_xid(1, 79)
    driver.raise_xid(1, 79)
    as_torch_spells_it = GPU1.removeprefix("GPU-")
    for _ in range(2):
        assert monitor.read([GPU0, as_torch_spells_it]) == (
            HealthSignal("gpu", "GPU 1 reported Xid 79 (it fell off the bus) 2 times", as_torch_spells_it),
        )


def test_an_applications_xid_and_another_jobs_gpu_are_no_fault(driver, begin):
    monitor = begin()
    for xid in (13, 31, 43, 45, 63):
        driver.raise_xid(0, xid)
    driver.raise_xid(1, 79)
    driver.gpus[1].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert texts(monitor, [GPU0]) == []
    assert len(texts(monitor, [GPU1])) == 2


def test_only_ecc_errors_of_this_run_count(driver, begin):
    driver.gpus[0].ecc_errors = driver.gpus[1].ecc_errors = 5
    monitor = begin()
    driver.gpus[1].ecc_errors = 7
    assert texts(monitor) == ["GPU 1 had 2 uncorrected ECC errors in this run"]


def test_a_gpu_is_lost_before_or_after_the_baseline(driver, begin):
    driver.gpus[0].error = pynvml.NVML_ERROR_GPU_IS_LOST
    monitor = begin()
    driver.gpus[1].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert texts(monitor) == [f"{name} is lost: the driver cannot reach it" for name in (GPU0, "GPU 1")]


def test_a_gpu_that_may_not_be_asked_is_no_fault(driver, begin):
    monitor = begin()
    driver.gpus[0].error = pynvml.NVML_ERROR_NOT_SUPPORTED
    driver.gpus[1].error = pynvml.NVML_ERROR_NO_PERMISSION
    assert texts(monitor, [GPU0, GPU1, "not a uuid"]) == []


@pytest.mark.parametrize("lacking", ["driver", "package"])
def test_ports_are_read_without_nvml(driver, begin, sysfs, monkeypatch, lacking):
    if lacking == "driver":
        driver["init_error"] = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    else:
        monkeypatch.setitem(sys.modules, "pynvml", None)
    set_port(sysfs, "mlx5_0", "4: ACTIVE", 0)
    monitor = begin()
    set_port(sysfs, "mlx5_0", "1: DOWN", 1)
    assert [signal.kind for signal in monitor.read([GPU0])] == ["network"]
    assert throttle_reasons(GPU0, 60) == ()


def test_only_a_port_that_went_down_in_this_run_counts(begin, sysfs):
    before_and_after = {
        "always_down": (("1: DOWN", 0), ("1: DOWN", 3)),
        "back_up": (("4: ACTIVE", 2), ("4: ACTIVE", 3)),
        "counters_reset": (("4: ACTIVE", 9), ("4: ACTIVE", 0)),
        "down": (("4: ACTIVE", 0), ("1: DOWN", 1)),
        "fell_last_week": (("4: ACTIVE", 7), ("4: ACTIVE", 7)),
        "gone": (("4: ACTIVE", 0), ("4: ACTIVE", 0)),
        "virtual": (("4: ACTIVE", "N/A (no PMA)"), ("4: ACTIVE", "N/A (no PMA)")),
    }
    for device, (before, _) in before_and_after.items():
        set_port(sysfs, device, *before)
    monitor = begin()
    for device, (_, after) in before_and_after.items():
        set_port(sysfs, device, *after)
    shutil.rmtree(sysfs / "gone")
    assert texts(monitor) == [
        "InfiniBand port back_up:1 went down once in this run, and is up again",
        "InfiniBand port down:1 went down in this run, and is DOWN now",
        "InfiniBand port gone:1 has disappeared in this run",
    ]


def test_a_port_that_the_job_has_not_used_is_no_fault(begin, sysfs):
    def set_ports(state, **sent):
        for device, words in sent.items():
            set_port(sysfs, device, state, 0)
            (sysfs / device / "ports/1/counters/port_xmit_data").write_text(f"{words}\n")

    set_ports("4: ACTIVE", spare=10**12, used=10**12)
    monitor = begin()
    set_ports("1: DOWN", spare=10**12 + 720, used=2 * 10**12)
    assert texts(monitor) == ["InfiniBand port used:1 went down in this run, and is DOWN now"]


def test_a_driver_that_hangs_at_once_holds_up_neither_the_constructor_nor_a_reading(driver, sysfs):
    driver["init_hangs"] = 1
    monitor = HealthMonitor(sysfs=sysfs, driver_wait_s=0.05)
    wait_until(lambda: driver["calls_hanging"], "the call to hang")
    assert texts(monitor) == texts(monitor) == []
    assert driver["calls_hanging"] == 1
    driver["init_hangs"] = 0
    driver.gpus[0].error = pynvml.NVML_ERROR_GPU_IS_LOST
    wait_until(lambda: texts(monitor), "the driver to be read again")


def test_what_was_found_before_a_call_hung_is_kept_and_one_thread_is_spent(driver, sysfs):
    port = set_port(sysfs, "mlx5_0", "4: ACTIVE", 0)
    set_port(sysfs, "mlx5_1", "4: ACTIVE", 0)
    monitor = HealthMonitor(sysfs=sysfs, driver_wait_s=0.05)
    baselines = ("fr-otel-nvml", "fr-otel-infiniband")
    wait_until(lambda: not any(one.name in baselines for one in threading.enumerate()), "the baselines")
    driver.raise_xid(0, 119)
    driver["gpu_hangs"] = 1
    (port / "state").write_text("1: DOWN\n")
    hanging_file = sysfs / "mlx5_1" / "ports" / "1" / "state"
    hanging_file.unlink()
    os.mkfifo(hanging_file)
    wait_until(lambda: len(texts(monitor)) == 2 and driver["calls_hanging"], "both signals")
    assert [signal.kind for signal in monitor.read([GPU0])] == ["gpu", "network"]
    assert driver["calls_hanging"] == 1
    hanging_file.write_text("4: ACTIVE\n")


def test_throttle_reasons_leave_out_idleness_and_do_not_wait_for_a_hung_driver(driver):
    driver.gpus[0].throttle_bits = pynvml.nvmlClocksThrottleReasonGpuIdle
    driver.gpus[1].throttle_bits = (
        pynvml.nvmlClocksThrottleReasonSwPowerCap
        | pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
        | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
    )
    assert throttle_reasons(GPU0, 60) == throttle_reasons("no such GPU", 60) == ()
    assert throttle_reasons(GPU1.removeprefix("GPU-"), 60) == ("its power cap", "heat")
    driver["gpu_hangs"] = 1
    assert throttle_reasons(GPU1, 0.05) == ()
    wait_until(lambda: driver["calls_hanging"], "the call to hang")
    assert throttle_reasons(GPU1, 0.05) == ()
