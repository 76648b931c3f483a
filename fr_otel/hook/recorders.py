"""The Flight Recorders of this process, found by probing. Every call into one is made here."""

import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from fr_otel.hook import native

DEFAULT_RING_SIZE = 2000
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


@dataclass(frozen=True, slots=True)
class Recorder:
    name: str
    # A pickle or JSON: the ring without stacks, or with False only the groups' counters.
    dump: Callable[[bool], bytes]
    frees_gil: bool
    # The _WorkerServer request that returns the whole ring, where that is possible and safe.
    rescue_handler: str | None = None


def c10d() -> Any:
    return sys.modules["torch"]._C._distributed_c10d


def ring_size() -> int:
    for name in _SIZE_VARIABLES:
        if text := os.environ.get(name):
            try:
                return max(0, int(text))
            except ValueError:
                break
    return DEFAULT_RING_SIZE


def turn_on() -> bool:
    """Give the ring a size, unless the user has. Returns whether it did.

    Before 2.11 torch leaves the recorder off. It reads the size when the recorder is first touched.
    """
    if any(os.environ.get(name) for name in _SIZE_VARIABLES):
        return False
    # Only releases with the generic recorder know the new name; the old one makes those warn.
    os.environ[_SIZE_VARIABLES[0 if hasattr(c10d(), "_dump_fr_trace") else 1]] = str(DEFAULT_RING_SIZE)
    return True


def has_recorder_per_backend() -> bool:
    """From 2.16, where gloo's ends, sends and recvs are recorded too."""
    return hasattr(c10d(), "_dump_fr_trace_file")


def _recorder(
    name: str, library: str, function: str, backend: str | None = None, rescue_handler: str | None = None
) -> Recorder | None:
    binding = getattr(c10d(), f"_{function}", None)
    if binding is None:
        return None
    if dump := native.pickle_dump(library, function, backend):
        return Recorder(name, dump, True, rescue_handler)
    extra = () if backend is None else (backend,)
    return Recorder(name, lambda entries: binding(entries, False, False, *extra), False, rescue_handler)


def find(backends: Iterable[str]) -> list[Recorder]:
    """The recorders that groups with these back ends write to."""
    found = []
    for backend in backends:
        if backend == "xccl":
            found.append(_recorder(backend, "libtorch_xpu.so", "dump_xccl_trace"))
        elif has_recorder_per_backend():
            name = "nccl2" if backend == "nccl" else backend
            found.append(_recorder(name, "libtorch_cpu.so", "dump_fr_trace", name))
        elif backend == "nccl":
            found.append(_recorder(backend, "libtorch_cuda.so", "dump_nccl_trace"))
        elif backend == "gloo":
            found.append(_recorder(backend, "libtorch_cpu.so", "dump_fr_trace", None, "fr_trace_json"))
    return [recorder for recorder in found if recorder]
