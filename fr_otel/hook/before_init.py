"""Whether a process that has yet to call init_process_group is a rank, and of which attempt.

A rank's children inherit its variables, and so does a launcher that a scheduler has started as a rank.
"""

import contextlib
import os
import re
import sys
import time

from fr_otel import runtime
from fr_otel.hook import guard, introduction
from fr_otel.hook.attempt import Attempt, Options, read_settings
from fr_otel.hook.torch.state import environment
from fr_otel.launchers import Place, find_place, is_batch_script

# The pid of the nearest ancestor that was taken for a rank, and its place.
_ANCESTOR = "_FR_OTEL_RANK"
_LAUNCHER = re.compile(
    r"(.*/)?(torchrun|deepspeed|accelerate(-launch)?|ft_launcher|ray|fr-otel|torch/distributed/(run|launch)\.py)"
    r"|torch\.distributed\.(run|launch)|(deepspeed\.launcher|accelerate\.commands|fr_otel\.commands)\..*"
)


def _seat(place: Place) -> str:
    return f"{place.rank}/{place.world_size}/{place.local_rank}"


def _ancestor() -> tuple[str, str]:
    pid, _, seat = os.environ.get(_ANCESTOR, "").partition(" ")
    return (pid, seat) if pid.isdecimal() and int(pid) != os.getpid() else ("", "")


def _claim_path(pid: object) -> str:
    return os.path.join(runtime.socket_folder(), f"{pid}.start")


def _is_launcher() -> bool:
    """Whether Python was given a launcher's script or module. The arguments after that are the script's."""
    programs = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return any(map(_LAUNCHER.fullmatch, programs))


def _is_child_of_python(place: Place) -> bool:
    """A wrapper in the shell passes its place on to the rank. A Python that has it is the rank itself."""
    with contextlib.suppress(OSError), open(f"/proc/{os.getppid()}/environ", errors="replace") as file:
        theirs = find_place(dict(pair.partition("=")[::2] for pair in file.read().split("\0")))
        is_python = os.path.samefile(f"/proc/{os.getppid()}/exe", "/proc/self/exe")
        return is_python and _seat(theirs) == _seat(place)
    return False


class Start:
    """Holds the attempt that is foreseen, and a file that exists for as long as the process seems a rank."""

    def __init__(self) -> None:
        self._path = _claim_path(os.getpid())
        os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))
        self._attempt: Attempt | None = None
        self._seen: object = None
        self._is_over = False

    def foresee(self, options: Options | None) -> Attempt | None:
        """Returns the attempt that init_process_group would begin now. It runs on the hook's thread."""
        last = self._attempt
        if not os.path.exists(self._path):
            return last if self._is_over else None
        if options is None or self._seen == (seen := (options, environment())):
            return last
        self._seen, (settings, _, changes) = seen, read_settings(options)
        place, point = find_place(os.environ), introduction.meeting_point(None)
        if settings.sdk_disabled or not settings.on or place.rank is None or place.world_size is None:
            self._attempt = None
        elif not last or (last.changes, last.place, last.world.point) != (changes, place, point):
            self._attempt = new = Attempt(
                options, settings, changes, place, point, settings.run or place.job_id
            )
            assert new.spawner
            new.spawner.is_early, new.world.inits, guard.strict = True, 0, settings.strict
            new.hello |= {"before_init": True, "since_ns": time.time_ns()}
        return self._attempt

    def end(self) -> None:
        self._is_over = True
        _remove(self._path)


def claim() -> Start | None:
    """Returns the process's start, if it seems to be one of several ranks."""
    place = find_place(os.environ)
    if place.rank is None or place.rank >= (place.world_size or 0) or place.world_size == 1:
        return None
    if (
        is_batch_script(os.environ)
        or _is_launcher()
        or _ancestor()[1] == _seat(place)
        or _is_child_of_python(place)
    ):
        return None
    dismiss_ancestor()
    os.environ[_ANCESTOR] = f"{os.getpid()} {_seat(place)}"
    return Start()


def _remove(claimed: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(claimed)


def dismiss_ancestor() -> None:
    """Tells an ancestor that has not called init_process_group that it is this rank's launcher."""
    if pid := _ancestor()[0]:
        _remove(_claim_path(pid))
