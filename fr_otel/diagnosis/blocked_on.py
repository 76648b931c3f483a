"""What holds up one rank that stands still: read from its stack, its children and the kernel's view."""

import re
from collections.abc import Sequence

from fr_otel.diagnosis.causes import cause
from fr_otel.diagnosis.stacks import is_in_a_socket, users_frames, without_ours
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import BlockKind, Child, KernelView, RankSnapshot
from fr_otel.model.verdict import Cause
from fr_otel.text import duration

_DEBUGGER = re.compile(r"/(i?pdb|bdb|pudb/\w+|debugpy/.*|pydevd\w*)\.py$")
_LOADER = re.compile(r"(^|/)torch/utils/data/|-packages/(torchdata|webdataset|streaming|litdata)/")
_LOCK = re.compile(r"/(file_baton|(filelock|fasteners|portalocker)/[\w/]+)\.py$")
_STORAGE = re.compile(
    r"torch/serialization\.py$|/checkpoint/filesystem\.py$|/(shutil|safetensors/\w+)\.py$"
    r"|/(fsspec|s3fs|gcsfs|botocore|s3transfer|google/cloud/storage)/"
)
# A loader's worker with only these above its loop has nothing to do.
_PLUMBING = re.compile(r"/(multiprocessing/\w+|selectors|_utils/worker)\.py$")
_NOT_STORAGE = ("/dev/", "/proc/", "/sys/")


def _in(stack: Sequence[Frame], files: re.Pattern[str]) -> Frame | None:
    return next((frame for frame in stack if files.search(frame.file)), None)


def _place(stack: Sequence[Frame]) -> str:
    return (users_frames(stack) or stack)[0].short


def _file_wait(kernel: KernelView | None) -> str | None:
    if kernel and kernel.file.startswith("/") and not kernel.file.startswith(_NOT_STORAGE):
        return f"in {kernel.waits_in} on {kernel.file}"
    if (
        kernel
        and kernel.state == "D"
        and re.search(r"nfs|rpc|fuse|lustre|cl_|io_sched|folio|page|gpfs|ceph", kernel.waits_in)
    ):
        return f"in the kernel's {kernel.waits_in}, where no signal reaches it"
    return None


def _is_idle(child: Child) -> bool:
    busy = next((frame for frame in child.stack if not _PLUMBING.search(frame.file)), None)
    loop = next((frame for frame in child.stack if frame.function in ("_worker_loop", "worker")), None)
    if loop is None:
        return any("resource_tracker" in frame.file for frame in child.stack)
    return busy is None or child.stack.index(loop) < child.stack.index(busy)


def _waits_for_child(rank: RankSnapshot, noun: str) -> tuple[Child, str] | None:
    busy = [child for child in rank.children if not _is_idle(child)]
    child = max(busy, key=lambda one: (bool(one.stack), one.stack_unchanged_s or 0.0), default=None)
    if child is None:
        return None
    if not child.stack and len(busy) > 1:
        return child, f"it waits for one of its {noun}s {', '.join(str(one.pid) for one in busy)}"
    unchanged_s = child.stack_unchanged_s or 0.0
    parts = [f"in {_place(child.stack)}" if child.stack else None, _file_wait(child.kernel)]
    where = ", ".join(filter(None, parts)) + (
        f", as it was {duration(unchanged_s)} ago" if unchanged_s >= 1 else ""
    )
    return child, f"it waits for {noun} {child.pid}" + (f", which is {where}" if any(parts) else "")


def _debugger(rank: RankSnapshot) -> Cause | None:
    if any(_in(stack, _DEBUGGER) for stack in (rank.stack, *(child.stack for child in rank.children))):
        # `python -m pdb` has such frames at the bottom of every stack.
        inner = rank.stack[
            : next((i for i, f in enumerate(rank.stack) if f in users_frames(rank.stack)[:1]), None)
        ]
        if _in(inner, _DEBUGGER):
            return cause("debugger", f"it is at a debugger's prompt, in {_place(rank.stack)}")
    return (
        cause("debugger", "a debugger has stopped it") if rank.kernel and rank.kernel.state == "t" else None
    )


def in_a_loader(rank: RankSnapshot) -> Cause | None:
    frame = _in(rank.stack, _LOADER)
    if frame is None:
        return None
    if found := _waits_for_child(rank, "DataLoader worker"):
        return cause("data_loading", found[1])
    inner = users_frames(rank.stack[: rank.stack.index(frame)])
    parts = (f"its DataLoader is in {(inner or [frame])[0].short}", _file_wait(rank.kernel))
    return cause("data_loading", ", ".join(filter(None, parts)))


def _is_in_logging(frame: Frame) -> bool:
    """Whether the frame waits for a log handler's lock. From Python 3.13 `handle` takes the lock itself."""
    return frame.file.endswith("/logging/__init__.py") and frame.function in ("acquire", "handle")


def _lock(rank: RankSnapshot) -> Cause | None:
    kernel = rank.kernel
    if kernel and (kernel.waits_in in ("flock", "fcntl") or "lock_inode_wait" in kernel.waits_in):
        holder = f", which process {kernel.holder} holds" if kernel.holder else ""
        return cause("lock", f"it waits for a lock on {kernel.file or 'a file'}{holder}")
    if frame := _in(rank.stack[:4], _LOCK):
        return cause("lock", f"it waits for a lock file, in {frame.short}")
    if rank.stack and not rank.working and _is_in_logging(rank.stack[0]):
        return cause("lock", f"it waits for a log handler that another thread holds, in {_place(rank.stack)}")
    locks = (block.frame for block in rank.blocks if block.kind is BlockKind.LOCK and not _file_wait(kernel))
    return next((cause("lock", f"it waits for the lock that {frame.short} takes") for frame in locks), None)


def _storage(rank: RankSnapshot) -> Cause | None:
    if where := _file_wait(rank.kernel):
        return cause("storage", f"it waits {where}")
    stack = without_ours(rank.stack)
    inner = stack[: stack.index(own[0])] if (own := users_frames(stack)) else stack
    if frame := _in(inner, _STORAGE):
        if is_in_a_socket(stack):
            advice = "check that server, and the way to it from the culprit's host"
            return cause(
                "storage",
                f"it waits for a server{rank.peer and f' at {rank.peer}'}, in {frame.short}",
                advice=advice,
            )
        return cause("storage", f"it reads or writes a file, in {frame.short}")
    found = _waits_for_child(rank, "process")
    return cause("storage", found[1]) if found and _file_wait(found[0].kernel) else None


def what_holds(rank: RankSnapshot) -> Cause | None:
    """Returns what holds the rank up, or None where nothing shows more than its stack does."""
    return _debugger(rank) or in_a_loader(rank) or _lock(rank) or _storage(rank)


def child_awaited(rank: RankSnapshot) -> str:
    found = _waits_for_child(rank, "child process")
    return found[1] if found else ""
