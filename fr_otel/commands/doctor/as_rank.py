"""Checks torch as a rank would find it, in a child process that has FR_OTEL=1 and makes no process group."""

import importlib.metadata
import os
import sys
from collections.abc import Iterator
from typing import Any

from fr_otel import config
from fr_otel.commands.doctor.finding import Finding, Status

_BACKENDS = ("gloo", "nccl", "xccl")
_FROM_CODE = "or call fr_otel.start() before init_process_group"


def _activation(version: str) -> Finding:
    lifecycle = sys.modules.get("fr_otel.hook.lifecycle")
    if lifecycle and lifecycle.is_armed():
        return Finding("activation", Status.OK, "importing torch loads the hook")
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        text = "TORCH_DEVICE_BACKEND_AUTOLOAD keeps torch from loading the hook"
        return Finding("activation", Status.FAIL, text, f"unset it, {_FROM_CODE}")
    if "fr_otel" not in importlib.metadata.entry_points(group="torch.backends").names:
        text = "fr-otel can be imported but is not installed, so torch does not find its entry point"
        return Finding(
            "activation", Status.FAIL, text, f"install it with pip into {sys.prefix}, {_FROM_CODE}"
        )
    text = f"importing torch {version} did not load the hook"
    return Finding("activation", Status.FAIL, text, f"use torch 2.8 or later, {_FROM_CODE}")


def _recorders(torch: Any) -> Iterator[Finding]:
    from fr_otel.hook.torch import recorders

    size = recorders.ring_size()
    if size == 0:
        text = "the Flight Recorder is turned off, so no collective is seen"
        yield Finding("recorders", Status.FAIL, text, "export TORCH_FR_BUFFER_SIZE=2000")
        return
    built = [name for name in _BACKENDS if getattr(torch.distributed, f"is_{name}_available", bool)()]
    found = {name: recorders.find(name, config.load(os.environ)[0].full_dumps) for name in built}
    usable = [recorder for recorder in found.values() if recorder]
    for recorder in usable:
        if recorder.hazard:
            text = f"{recorder.hazard}, so only NCCL's counters are read and there are no spans"
            yield Finding("recorders", Status.WARN, text, "change that setting, if the job allows it")
    if usable:
        names = ", ".join(f"{r.name}{'' if r.frees_gil else ' (read with the GIL held)'}" for r in usable)
        unbuilt = "" if "nccl" in built else "; this build has no NCCL"
        yield Finding("recorders", Status.OK, f"{names}; each keeps {size:,} entries{unbuilt}")
    if lacking := [name for name in built if not found[name]] or ([] if usable else ["any back end"]):
        text = f"this torch does not record {' or '.join(lacking)}"
        yield Finding("recorders", Status.WARN if usable else Status.FAIL, text, "use torch 2.9 or later")


def _counters() -> Finding:
    from fr_otel.hook.torch import control_plane

    read = control_plane.counter_reader()
    if read is None:
        return Finding(
            "counters", Status.WARN, "this torch reports no wait counters", "use torch 2.10 or later"
        )
    read()
    return Finding("counters", Status.OK, "wait counters can be read")


def findings() -> Iterator[Finding]:
    try:
        import torch
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            fix = "install fr-otel where the job's torch is, and run the doctor there"
            yield Finding("torch", Status.FAIL, f"{sys.executable} has no torch", fix)
        else:
            text = f"importing torch fails: {type(error).__name__}: {error}"
            yield Finding("torch", Status.FAIL, text, f"repair torch in {sys.prefix}")
        return
    version = str(torch.__version__)
    if not torch.distributed.is_available():
        text = f"{version} was built without torch.distributed"
        yield Finding("torch", Status.FAIL, text, "install an official build for Linux")
        return
    yield Finding("torch", Status.OK, f"{version} on {sys.executable}")
    yield _activation(version)
    yield from _recorders(torch)
    yield _counters()
