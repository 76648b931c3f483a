"""A look at a process through py-spy, which only reads its memory and never stops it."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from fr_otel.host import proc
from fr_otel.model.record import Frame
from fr_otel.recorder.context import frames
from fr_otel.scrub import scrubbed

_TIMEOUT_S = 10.0
_TRIES = 3
_MOST_FRAMES = 100
# The outermost frame of a script, of `python -m`, and of a process that was forked from a thread.
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap")
_NO_PY_SPY = "its stack needs py-spy: pip install py-spy"
_FAILED = "py-spy could not read its stack; that needs the right to ptrace (CAP_SYS_PTRACE)"
_DENIED = re.compile(r"Permission [Dd]enied|not permitted|os error (1|13)\)")


class Look(NamedTuple):
    # Of the thread that trains, innermost first.
    stack: tuple[Frame, ...] = ()
    thread: int = 0
    # Differs where any local variable does, such as a step's number. Their values are not kept.
    variables: int = 0
    # How often the thread has gone to sleep.
    sleeps: int = 0
    # The script's own variables `rank` and `world_size`, and its index from torch.multiprocessing.spawn.
    rank: int | None = None
    world_size: int | None = None
    spawn_index: int | None = None
    # The script has ended: the main thread is in a hook that runs at exit.
    exiting: bool = False
    # Why there is no stack.
    error: str | None = None

    @property
    def denied(self) -> bool:
        return bool(self.error and _DENIED.search(self.error))


def _trains(thread: Any) -> tuple[bool, int]:
    """Scores how likely a thread is to be the one that trains. Under Ray that is not the main one."""
    files = [frame["filename"] for frame in thread["frames"]]
    is_main = thread.get("thread_name") == "MainThread" or thread.get("os_thread_id") == thread.get("pid")
    only_serves = bool(files) and "/ray/_private/" in files[0]
    return is_main and not only_serves, sum("/torch/" in file for file in files) * 1000 + len(files)


def _number(stack: list[Any], *names: str) -> int | None:
    """Returns a variable from the outermost frame that has it. Further in, `rank` may be a group's."""
    for frame in reversed(stack):
        found = {one["name"]: one.get("repr") or "" for one in frame.get("locals") or ()}
        for text in (found.get(name, "") for name in names):
            if re.fullmatch(r"[0-9]{1,6}", text):
                return int(text)
    return None


def _holds_the_gil(thread: Any) -> tuple[bool, int]:
    return thread["owns_gil"], thread.get("thread_name") == "MainThread"


def _parse(pid: int, output: bytes, best: Callable[[Any], tuple[bool, int]]) -> Look:
    threads = (one for one in json.loads(output) if not (one.get("thread_name") or "").startswith("fr-otel"))
    thread = max((one for one in threads if one["frames"]), key=best)
    stack = thread["frames"]
    # In another pid namespace, the thread's number is not the one that /proc has here.
    number = thread.get("os_thread_id")
    number = number if number in proc.numbers(pid, "task") else pid
    spawn = [frame for frame in stack if frame["filename"].endswith("torch/multiprocessing/spawn.py")]
    return Look(
        frames((one["name"], one["filename"], one["line"]) for one in stack[:_MOST_FRAMES]),
        number,
        hash(json.dumps([frame.get("locals") for frame in stack])),
        proc.sleeps(pid, number),
        _number(stack, "global_rank", "world_rank", "rank"),
        _number(stack, "world_size"),
        _number(spawn, "i"),
        number == pid and stack[-1]["name"] not in _ENTRY_POINTS,
    )


def find_py_spy() -> str | None:
    return shutil.which("py-spy", path=os.path.dirname(sys.executable)) or shutil.which("py-spy")


def spy_on(pid: int) -> tuple[Frame, ...] | str:
    """Returns the stack of the thread that holds the GIL, or else of the main one; or why there is none."""
    program = find_py_spy()
    return (look_at(program, pid, trains=False).stack or _FAILED) if program else _NO_PY_SPY


def look_at(program: str, pid: int, trains: bool = True) -> Look:
    """Reads the thread that trains, with its variables, or else the one that holds the GIL.

    A process that runs can change under the reader, so a failure is tried again.
    """
    error = ""
    for attempt in range(_TRIES):
        command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
        command += ["--locals"] if trains and attempt < _TRIES - 1 else []
        try:
            done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S, check=False)
        except subprocess.TimeoutExpired:
            return Look(error=f"py-spy did not answer in {_TIMEOUT_S:g} s")
        except OSError as failure:
            return Look(error=f"py-spy did not start (error {failure.errno})")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return _parse(pid, done.stdout, _trains if trains else _holds_the_gil)
        error = " ".join(done.stderr.decode(errors="replace").split()) or "it runs no Python code"
        if _DENIED.search(error):
            break
    return Look(error=scrubbed(error, 300))


def how_to_get_ptrace(program: str, pid: int, uid: int) -> str:
    """Returns advice on getting the right to ptrace, for the causes that this host shows."""
    lines = [f"py-spy may not read pid {pid}: that needs the right to ptrace it"]
    scope = proc.text("sys/kernel/yama/ptrace_scope") or "0"
    if scope == "3":
        return f"{lines[0]}\nkernel.yama.ptrace_scope is 3, which forbids it to everyone until the next boot"
    if os.getuid():
        whose = f"the job belongs to user {uid}, so run this as that user, or " if uid != os.getuid() else ""
        lines.append(f'{whose}as root: sudo env "PATH=$PATH" fr-otel attach {pid}')
    if scope != "0":
        lines.append(
            f"kernel.yama.ptrace_scope is {scope}; to lift it: sudo sysctl kernel.yama.ptrace_scope=0"
        )
        lines.append(
            f"or allow py-spy alone, for all who can run it: sudo setcap cap_sys_ptrace=ep {program}"
        )
    lines += [
        "in Docker: docker exec --privileged CONTAINER fr-otel attach, or start it with --cap-add SYS_PTRACE",
        "in Kubernetes: kubectl debug -it POD --image IMAGE --target CONTAINER --profile general; "
        "or add SYS_PTRACE to the container's securityContext.capabilities",
    ]
    return "\n".join(lines)
