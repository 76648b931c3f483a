"""Reaching the node's agent, and starting it where there is none."""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from itertools import islice

from fr_otel import runtime, stderr
from fr_otel.text import printable

_BOOT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "agent", "boot.py")
_SLOTS = 3
_IMPORTED_AT = time.monotonic()

# The child that has forked the last agent, and the pipe whose end wakes that agent if it has been stopped.
_children: "list[subprocess.Popen[bytes]]" = []
_lifeline: list[int] = []
# A child that the job forked while an agent is being started would keep that agent's lock and pipes open.
_starting = threading.RLock()


def _after_fork() -> None:
    with contextlib.suppress(RuntimeError):
        _starting.release()


def _in_child() -> None:
    global _starting
    _starting = threading.RLock()


os.register_at_fork(
    before=lambda: _starting.acquire(timeout=1), after_in_parent=_after_fork, after_in_child=_in_child
)


class AgentUnavailable(Exception):
    """The agent has been started as often as it may be."""


def let_go() -> None:
    """Closes the lifeline, as this rank's death does too."""
    with contextlib.suppress(IndexError):
        os.close(_lifeline.pop())


def reap() -> None:
    """The child forks the real agent and ends at once, so the job has no child that it does not know."""
    _children[:] = [child for child in _children if child.poll() is None]


def _lock(path: str, held: contextlib.ExitStack) -> int | None:
    """The descriptor, unless another process holds the lock."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None
    return descriptor


def _connect(path: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    if connection.connect_ex(f"{path}.sock") == 0 and runtime.pid_of_peer(connection) is not None:
        return connection
    connection.close()
    return None


class Spawner:
    """The rank that gets the lock makes the socket and hands both to the agent.

    So every rank can connect at once, while the agent is still loading, and a dead agent frees the lock.

    A script may still change its settings before init_process_group, so an agent that starts earlier has
    them in its name. The first rank to enter that call makes it the node's, if its own are the same.
    """

    def __init__(
        self, node_key: str, early_name: str, python: str | None, settings: Mapping[str, str], slots: str = ""
    ) -> None:
        """`slots` names the lock files that bound the agents of a process that begins new attempts."""
        self.is_early = False
        self.may_start = True
        # Earlier attempts' agents hold every slot, so this one's cannot start yet.
        self.waits_for_slot = False
        folder = runtime.socket_folder()
        self._slots = slots and os.path.join(folder, slots)
        self._path = os.path.join(folder, node_key)
        self.early_path = f"{self._path}-{early_name}"
        self._python = python
        self._settings = settings
        # Other ranks may have begun a little earlier; starts by an earlier job must not count.
        self._since_s = time.monotonic() - 1

    def __call__(self) -> socket.socket | None:
        """A connection, or None while another rank is starting the agent."""
        path = self.early_path if self.is_early else self._path
        if (connection := _connect(self._path) or _connect(path)) or not self.may_start:
            self.waits_for_slot = False
            return connection
        runtime.socket_folder()  # A cleaner of temporary files may have removed it.
        with _starting, contextlib.ExitStack() as held:
            tried = (
                _lock(f"{self._slots}-{number}.lock", held) for number in range(_SLOTS if self._slots else 0)
            )
            slots = list(islice((slot for slot in tried if slot is not None), 1))
            self.waits_for_slot = bool(self._slots and not slots)
            lock = None if self.waits_for_slot else _lock(f"{path}.lock", held)
            # An agent removes the file as it leaves.
            if lock is None or os.fstat(lock).st_nlink == 0:
                return None
            if connection := _connect(path):
                return connection
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{path}.sock")
            if connection := _connect(self.early_path):
                os.symlink(f"{self.early_path}.sock", f"{path}.sock")
                runtime.note_agent_starts(lock)
                return connection
            self._start(path, lock, slots)
        return _connect(path)

    def has_other_agent(self, current: str | None) -> bool:
        """Whether the node's agent has come, and is not the one with this socket."""
        node = os.path.basename(os.path.realpath(f"{self._path}.sock"))
        if current is None or node == os.path.basename(current) or not (found := _connect(self._path)):
            return False
        found.close()
        return True

    def _has_failed_early(self) -> bool:
        with contextlib.suppress(OSError), open(f"{self.early_path}.lock", "rb") as lock:
            return runtime.agent_starts_since(lock.fileno(), _IMPORTED_AT - 1) >= runtime.MOST_AGENT_STARTS
        return False

    def _start(self, path: str, lock: int, slots: list[int]) -> None:
        """The agent inherits the locks, and so holds them until it ends."""
        starts = runtime.agent_starts_since(lock, self._since_s)
        if starts >= runtime.MOST_AGENT_STARTS or self._has_failed_early():
            raise AgentUnavailable
        runtime.note_agent_starts(lock)
        if starts:
            last = "; it will not be started again" if starts + 1 == runtime.MOST_AGENT_STARTS else ""
            stderr.say(f"the agent died, and what it had not sent is lost. Starting another{last}")
        environ = {**os.environ.copy(), **self._settings}
        if self._python:
            environ = {k: v for k, v in environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
        python = self._python or sys.executable
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{path}.sock")
            listener.listen(1024)
            reap()
            let_go()
            its_end, own_end = os.pipe()
            _lifeline.append(own_end)
            handed = listener.fileno(), lock, its_end
            try:
                # A session of its own, so that it outlives the launcher's signals to this rank's group.
                child = subprocess.Popen(
                    [python, _BOOT, path, *map(str, (*handed, os.getppid(), starts))],
                    pass_fds=(*handed, *slots),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    env=environ,
                    start_new_session=True,
                )
                _children.append(child)
            except OSError as error:
                runtime.note_agent_starts(lock, runtime.MOST_AGENT_STARTS)
                os.unlink(f"{path}.sock")
                named = " (FR_OTEL_AGENT_PYTHON)" if self._python else ""
                stderr.say(f"off: cannot run {printable(python)}{named} for the agent: {error.strerror}")
                raise AgentUnavailable from error
            finally:
                os.close(its_end)
