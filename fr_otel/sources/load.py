"""The one way in for every command: from whatever the user names to a Job."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job
from fr_otel.sources.inputs import Inputs, Request
from fr_otel.sources.routing import read_inputs
from fr_otel.text import printable


def is_url(target: str) -> bool:
    return target.lower().startswith(("http://", "https://"))


def is_prometheus(target: str) -> bool:
    """Returns whether it is the address of any server but torch's debug server."""
    if not is_url(target):
        return False
    # Imported late: HTTP and TLS would double the time that reading files takes to start.
    from fr_otel.sources.debug_server.api import is_debug_server

    return not is_debug_server(target)


def load_job(
    target: str | Sequence[str],
    *,
    world_size: int | None = None,
    run: str | None = None,
    attempt: str | None = None,
    history: bool = False,
    most_records: int | None = None,
) -> Job:
    """Reads a server's address, or paths of runs, dumps and logs, which may be packed or `-`.

    With `history` the ranks hold all their records, and not only those that a diagnosis needs. Beyond
    about `most_records` in all, the older ones of files are only summed up, in `Job.earlier`.
    """
    targets = [target] if isinstance(target, str) else list(target)
    request = Request(world_size, run, attempt, history, most_records)
    if any(map(is_url, targets)):
        if len(targets) > 1:
            raise InputError("give a server's address alone, without other paths")
        return _from_server(targets[0], request)
    if "" in targets:
        raise InputError("the empty path does not exist")
    try:
        with contextlib.ExitStack() as stack:
            return read_inputs(Inputs(targets, stack), request)
    except OSError as error:
        name = printable(str(error.filename or targets[0]))
        raise InputError(f"{name} cannot be read: {error.strerror}") from None


def _from_server(url: str, request: Request) -> Job:
    if is_prometheus(url):
        from fr_otel.sources.prometheus.reader import read_prometheus

        return read_prometheus(url, run=request.run, attempt=request.attempt)
    if request.attempt is not None:
        raise InputError(f"--attempt is for a run's folder or Prometheus, and {printable(url)} is neither")
    from fr_otel.sources.debug_server.reader import read_debug_server

    job = read_debug_server(url, world_size=request.world_size, history=request.history)
    return replace(job, run=request.run)
