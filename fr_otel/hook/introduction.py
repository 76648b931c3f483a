"""Who this rank is, which node it belongs to, and what its torch cannot tell."""

import contextlib
import hashlib
import importlib
import os
import socket
import sys
from typing import Any
from urllib.parse import urlsplit

from fr_otel.hook.torch import recorders
from fr_otel.hook.torch.state import without_prefix
from fr_otel.launchers import Place
from fr_otel.text import printable, rank_ranges
from fr_otel.wire import Message

# What Slurm calls a job that was given no name.
_NO_NAMES = ("", "bash", "sh", "zsh", "wrap", "sbatch", "interactive", "python", "python3", "torchrun")


def meeting_point(init_method: str | None, store: Any = None) -> str:
    """Where the ranks find each other: the same on all of them, and on no other job at this time."""
    if store is not None:
        store = without_prefix(store)
        if hasattr(store, "port"):
            return f"tcp://{store.host}:{store.port}"
        return f"file://{store.path}" if hasattr(store, "path") else f"parent://{os.getppid()}"
    if init_method is None or init_method.startswith("env:"):
        host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
        return f"tcp://{host}:{port}" if host and port else ""
    return init_method.partition("?")[0]


def _host_of(point: str) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(point).hostname or ""
    return ""


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _service(place: Place) -> str:
    """A name that the job's runs share, since a trace store keeps a list of all services."""
    if (job := place.attributes.get("slurm.job.name", "")) not in _NO_NAMES:
        return job
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix("__main__").rstrip(".")
    return printable(module or os.path.basename(getattr(main, "__file__", None) or "") or "pytorch", 100)


def _nccl_version() -> str:
    """Returns NCCL's version. Asking for it does not start CUDA."""
    if not sys.modules["torch"].distributed.is_nccl_available():
        return ""
    return ".".join(map(str, importlib.import_module("torch.cuda.nccl").version()))


def introduce(place: Place, point: str, run: str | None, generation: int) -> Message:
    """The hello, with only the hash of its provisional attempt. The attempt and the session add to it."""
    host = socket.gethostname()
    one_host = _host_of(point) in ("localhost", "::1") or _host_of(point).startswith("127.")
    # Slurm and Open MPI give each rank the node's number or none; containers can share /tmp and a name.
    network = os.stat("/proc/self/ns/net").st_ino if os.path.exists("/proc/self/ns/net") else 0
    where = point.replace("localhost", "127.0.0.1") if place.world_size != 1 else os.getpid()
    # Until the script says where they meet, only a scheduler's id or a common parent joins the ranks.
    where = where or place.job_id or os.getppid()
    job = digest(where, run, place.world_size, generation, place.restarts, place.job_id)
    local_ranks = place.local_ranks
    if local_ranks is None and one_host and place.node_rank is None:
        local_ranks = range(place.world_size or 0)
    return {
        "rank": place.rank,
        "world_size": place.world_size,
        "local_rank": place.local_rank,
        "local_ranks": rank_ranges(local_ranks or ()),
        "node_rank": place.node_rank,
        "node_key": digest(job, host, network, place.node_rank)[:16],
        "point": point,
        "error_file": os.environ.get("TORCHELASTIC_ERROR_FILE"),
        "one_host": one_host,
        "host": host,
        "pid": os.getpid(),
        "launcher_pid": os.getppid(),
        "attributes": {**place.attributes, "service.name": _service(place)},
        "torch": str(sys.modules["torch"].__version__),
        "nccl": _nccl_version(),
        "run": run or f"run-{job[:8]}",
        "attempt": job[8:16],
        "is_named": run is not None,
        "is_restart": bool(place.restarts or generation),
        "records_p2p": recorders.has_recorder_per_backend(),
        "ring_size": recorders.ring_size(),
    }


def shortcomings(has_counters: bool, late: bool) -> list[str]:
    """Returns a note on each thing that this torch cannot tell.

    `late` says that the recorder was first touched before fr-otel could turn it on.
    """
    version = sys.modules["torch"].__version__
    notes = []
    if recorders.ring_size() == 0:
        notes.append("the Flight Recorder is off, so no collective is seen: set TORCH_FR_BUFFER_SIZE=2000")
    elif late and version < "2.11":
        notes.append(
            f"torch {version} left the Flight Recorder off before fr_otel.start(), so no collective is seen: "
            "start before init_process_group, or set TORCH_FR_BUFFER_SIZE=2000"
        )
    if not has_counters:
        notes.append(f"torch {version} does not report wait counters; 2.10 and later do")
    return notes
