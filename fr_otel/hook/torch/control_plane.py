"""torch's control plane: its wait counters, and the server that answers while the GIL is held."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable, Iterator

from fr_otel.hook.torch.state import c10d
from fr_otel.runtime import anonymous_file

_COUNTER_HANDLER = "wait_counter_values"


def counter_reader() -> Callable[[], str] | None:
    """Returns a function that returns every wait counter as JSON, or None before torch 2.10."""
    native = c10d()
    if _COUNTER_HANDLER not in getattr(native, "_get_handler_names", tuple)():
        return None

    class Response(native._Response):  # type: ignore[misc,name-defined]
        content = "{}"

        def set_content(self, content: str | bytes, _content_type: str) -> None:
            self.content = content.decode(errors="replace") if isinstance(content, bytes) else content

        def set_status(self, _status: int) -> None:
            pass

    handler, request, response = native._get_handler(_COUNTER_HANDLER), native._Request(), Response()

    def read() -> str:
        handler(request, response)
        return response.content

    return read


@contextlib.contextmanager
def _keeping_sigpipe() -> Iterator[None]:
    """The server makes the whole process ignore SIGPIPE. Its own threads are born with it blocked instead."""
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
    sigaction(int(signal.SIGPIPE), None, action)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
    try:
        yield
    finally:
        sigaction(int(signal.SIGPIPE), action, None)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_worker_server(path: str) -> bool:
    """Serves torch's handlers on a socket until the process ends. The caller keeps the folder private."""
    server_type = getattr(c10d(), "_WorkerServer", None)
    if server_type is None:
        return False
    # It logs a warning as it starts. Whatever else is written in that millisecond is passed on.
    with anonymous_file() as captured, _keeping_sigpipe():
        stderr = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            server = server_type(path)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            captured.seek(0)
            if others := b"".join(line for line in captured if b"WorkerServer.cpp" not in line):
                os.write(2, others)
    # Its destructor, run in a forked child, aborts the parent. So it is never destroyed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))
    return True
