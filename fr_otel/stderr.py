"""Our lines in the job's log. They go straight to descriptor 2, past `sys.stderr` and the job's logging."""

import contextlib
import os
import queue
import threading

# While nobody reads the log, this many messages wait. Later ones are counted and dropped.
_MOST_WAITING = 200

dropped = 0
_said: dict[object, object] = {}
_waiting: "queue.Queue[bytes] | None" = None


def say(*lines: str) -> None:
    """Writes the lines in one piece."""
    global dropped
    data = "".join(f"fr-otel: {line}\n" for line in lines).encode(errors="replace")
    if _waiting is None:
        _write(data)
        return
    try:
        _waiting.put_nowait(data)
    except queue.Full:
        dropped += 1


def say_once(text: str, key: object = None) -> None:
    """Says the text once in this process for each `key`, which is by default the text itself."""
    mine = object()
    if _said.setdefault(text if key is None else key, mine) is mine:
        say(text)


def write_in_background() -> None:
    """Starts a thread for the writing, so that `say` never blocks, even when the pipe is full."""
    global _waiting
    if _waiting is None:
        _waiting = queue.Queue(_MOST_WAITING)
        threading.Thread(target=_write_all, args=(_waiting,), name="fr-otel-stderr", daemon=True).start()


def is_written() -> bool:
    return _waiting is None or not _waiting.unfinished_tasks


def close() -> None:
    """Lets go of stderr, since whoever reads the job's log waits until every writer has closed it."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    os.close(null)


def _write(data: bytes) -> None:
    with contextlib.suppress(OSError):
        os.write(2, data)


def _write_all(waiting: "queue.Queue[bytes]") -> None:
    while True:
        _write(waiting.get())
        waiting.task_done()


def _after_fork() -> None:
    global _waiting
    _waiting = None


os.register_at_fork(after_in_child=_after_fork)
