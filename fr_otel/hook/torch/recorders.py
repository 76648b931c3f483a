"""The Flight Recorders of this process, found by probing. Every call into one is made here."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from fr_otel import config
from fr_otel.hook.torch import cuda, native, new_groups, ring_stacks
from fr_otel.hook.torch.state import c10d, python_side
from fr_otel.wire import TORCHCOMMS

DEFAULT_RING_SIZE = 2000
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


@dataclass(frozen=True, slots=True)
class Recorder:
    name: str
    # Each gives a pickle or JSON: the groups' counters, and the ring without stacks (None: not just now).
    status: Callable[[], bytes] | None
    ring: Callable[[], bytes | None] | None
    frees_gil: bool
    # Why it lacks one of those.
    hazard: str = ""
    # An op can end with no change in the status: only a dump asks the device.
    ends_unannounced: bool = False
    # How long after its end an op may be retired.
    lag_s: float = 0.2
    # The _WorkerServer request for a rank that holds the GIL, and whether that gives more than the status.
    server_request: str | None = None
    server_gives_ring: bool = False
    # The ring with each op's Python stack, which costs too much for anything but a stall.
    stacks: Callable[[], bytes | None] | None = None


def ring_size() -> int:
    for name in _SIZE_VARIABLES:
        if text := os.environ.get(name):
            try:
                return max(0, int(text))
            except ValueError:
                break
    return DEFAULT_RING_SIZE


def turn_on() -> bool:
    """Gives the ring a size, unless the user has. Returns whether it did.

    Before 2.11 torch leaves the recorder off. It reads the size when the recorder is first touched.
    """
    if any(os.environ.get(name) for name in _SIZE_VARIABLES):
        return False
    # Only releases with the generic recorder know the new name; the old one makes those warn.
    os.environ[_SIZE_VARIABLES[0 if has_gloo_recorder() else 1]] = str(DEFAULT_RING_SIZE)
    return True


def has_gloo_recorder() -> bool:
    return hasattr(c10d(), "_dump_fr_trace")


def has_recorder_per_backend() -> bool:
    """Whether each back end has a recorder, as from 2.16. gloo's ends, sends and recvs are then recorded."""
    return hasattr(c10d(), "_dump_fr_trace_file")


def runs_on_torchcomms() -> bool:
    return bool(getattr(python_side(), "_use_torchcomms_enabled", bool)())


def is_legacy_nccl(backend: str) -> bool:
    if backend != "nccl":
        return backend == "nccl-legacy"
    if has_recorder_per_backend():
        return backend in getattr(python_side(), "_FR_SELF_RECORDING_BACKENDS", ())
    return not (hasattr(c10d(), "ProcessGroupNCCL2") and os.environ.get("TORCH_DIST_USE_NCCL2") == "1")


def _is_on(name: str, default: bool = False) -> bool:
    return config.torch_switch(os.environ, name, default)


def hazard(full_dumps: bool | None) -> tuple[str, bool] | None:
    """Why the legacy NCCL ring must not be dumped, and whether its status may be."""
    torch = sys.modules["torch"]
    if _is_on("TORCH_NCCL_BLOCKING_WAIT", _is_on("NCCL_BLOCKING_WAIT")):
        # Without a watchdog nothing retires, and the entries keep pointers to freed events.
        return "TORCH_NCCL_BLOCKING_WAIT is on", False
    if full_dumps is not None:
        return None if full_dumps else ("FR_OTEL_FULL_DUMPS is off", not torch.version.hip)
    if torch.version.hip:
        # Even its status may call ncclCommDump, which can hang.
        return "this is ROCm (FR_OTEL_FULL_DUMPS=1 takes the risk)", False
    # An entry can outlive its op's events, which only the cache keeps from being freed.
    if not _is_on("TORCH_NCCL_CUDA_EVENT_CACHE", True):
        return "TORCH_NCCL_CUDA_EVENT_CACHE is off", True
    if cuda.events_may_be_freed():
        return "a thread that issued ops has ended, and some ops were captured, raised or were aborted", True
    return None


def measures_durations() -> bool:
    return _is_on("TORCH_NCCL_ENABLE_TIMING", _is_on("NCCL_ENABLE_TIMING"))


def times_ops() -> bool:
    """Whether the legacy recorder shows by itself when the GPU has reached an op."""
    return measures_durations() and is_legacy_nccl("nccl")


def _recorder(name: str, library: str, function: str, backend: str | None = None) -> Recorder | None:
    binding = getattr(c10d(), f"_{function}", None)
    if binding is None:
        return None
    extra = () if backend is None else (backend,)
    native_dump = native.pickle_dump(library, function, backend)
    dump = native_dump or (lambda entries, stacks=False: bytes(binding(entries, stacks, False, *extra)))
    status, ring = (functools.partial(dump, with_entries) for with_entries in (False, True))

    def stacks() -> bytes:
        return new_groups.apart(lambda: ring_stacks.without_imports(lambda: dump(True, True)))

    return Recorder(
        name,
        lambda: new_groups.apart(status),
        lambda: new_groups.apart(ring),
        frees_gil=native_dump is not None,
        stacks=None if ring_stacks.has_cpp_frames() else stacks,
    )


def _legacy_nccl(full_dumps: bool | None) -> Recorder | None:
    library = "libtorch_hip.so" if sys.modules["torch"].version.hip else "libtorch_cuda.so"
    found = _recorder("nccl", library, "dump_nccl_trace")
    if found is None:
        return None
    if why := hazard(full_dumps):
        return replace(found, status=found.status if why[1] else None, ring=None, stacks=None, hazard=why[0])

    def guarded(dump: Any) -> Callable[[], bytes | None]:
        return lambda: cuda.safely(lambda: None if cuda.events_may_be_freed() else dump())

    # The server's threads can be given no CUDA context or capture mode, so they are asked for no entries.
    server_request = "dump_nccl_trace_json?includecollectives=false"
    return replace(
        found,
        ring=guarded(found.ring),
        stacks=found.stacks and guarded(found.stacks),
        server_request=server_request,
        ends_unannounced=True,
    )


@functools.cache
def legacy_status() -> Callable[[], bytes] | None:
    found = _legacy_nccl(None) if ring_size() and not runs_on_torchcomms() else None
    return found.status if found else None


def _of_backend(backend: str, full_dumps: bool | None) -> Recorder | None:
    if is_legacy_nccl(backend):
        return _legacy_nccl(full_dumps)
    if backend == "xccl":
        found = _recorder(backend, "libtorch_xpu.so", "dump_xccl_trace")
        return found and replace(found, ends_unannounced=True)
    if has_recorder_per_backend():
        name = "nccl2" if backend == "nccl" else backend
        found = _recorder(name, "libtorch_cpu.so", "dump_fr_trace", name)
        # This handler leaves out what has finished, so only its status is of use.
        found = found and replace(found, server_request=f"fr_trace_json?backend={quote(name)}")
        return replace(found, lag_s=1.1) if found and name.startswith("nccl") else found
    found = _recorder(backend, "libtorch_cpu.so", "dump_fr_trace") if backend == "gloo" else None
    return found and replace(found, server_request="fr_trace_json", server_gives_ring=True)


def torchcomms() -> Recorder | None:
    """Hooks that are not isolated share one recorder, so one that is registered with nothing reads it."""
    hook_type = getattr(sys.modules.get("torchcomms.hooks"), "FlightRecorderHook", None)
    if hook_type is None:
        return None
    hook = hook_type()

    def status() -> bytes:
        return b'{"pg_status":{"all":{"last_enqueued_collective":%d}}}' % hook.size()

    return Recorder(
        TORCHCOMMS,
        status,
        lambda: cuda.safely(lambda: hook.dump_json().encode()),
        frees_gil=True,
        ends_unannounced=True,
    )


def find(backend: str, full_dumps: bool | None = None) -> Recorder | None:
    """The recorder that groups with this back end write to."""
    return torchcomms() if runs_on_torchcomms() else _of_backend(backend, full_dumps)
