"""Parses dumps in child processes whose memory and time are limited.

Forbidding globals keeps a pickle from running code, but a few bytes can still make the C unpickler fill
gigabytes, hash for years or overflow its stack. Checking every opcode first would take ten times as long as
loading, so the loading happens where it can do no harm. It also spreads the work over a few cores.
"""

import contextlib
import gc
import os
import pickle
import resource
import signal
import struct
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from fr_otel.model.errors import InputError
from fr_otel.sources.dumps.groups import ranks_in
from fr_otel.sources.dumps.parse import Dump, parse_dump

Tag = TypeVar("Tag")

_HEADER = struct.Struct("?QQ")
_MOST_WORKERS = 4
_BYTES_PER_WORKER = 16 << 20
_MOST_DEATHS = 4
_TOO_COSTLY = "takes far more time or memory to load than a dump of its size can, or is nested too deeply"


def _limit(size: int) -> None:
    """Limits this process to about 20 times the time and 3 times the memory of the densest real dump."""
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    wanted = (384 << 20) + 64 * size
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (wanted if hard < 0 else min(wanted, hard), hard))
    # The signal's default action ends the process, even inside C code.
    signal.setitimer(signal.ITIMER_PROF, 1 + 4 * size / 1e6)


def serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # Collecting while a dump is loaded would take a third of the time, and find nothing.
    gc.disable()
    gc.freeze()
    while header := sys.stdin.buffer.read(_HEADER.size):
        history, latest, size = _HEADER.unpack(header)
        _limit(size)
        answer: Dump | str
        try:
            answer = parse_dump(sys.stdin.buffer.read(size), history, latest)
        except InputError as error:
            answer = str(error)
        except MemoryError:
            answer = _TOO_COSTLY
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        gc.collect(0)


def _with_checked_ranks(dump: Dump) -> Dump | str:
    """Returns the dump, or what is wrong with its lists of ranks. Each list is parsed and held only once."""
    try:
        for _, ranks in dump.groups.values():
            ranks_in(ranks)
    except InputError as error:
        return str(error)
    return replace(
        dump, groups={key: (desc, sys.intern(ranks)) for key, (desc, ranks) in dump.groups.items()}
    )


class _Worker:
    """Holds one child process, which parses one dump at a time."""

    def __init__(self) -> None:
        # Isolated, because the current folder may well be the one with the untrusted files.
        start = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve()"
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", start, str(Path(__file__).parents[3])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def send(self, data: bytes, history: bool, latest: int | None) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(_HEADER.pack(history, latest or 0, len(data)))
            self.process.stdin.write(data)
            self.process.stdin.flush()

    def receive(self) -> Dump | str | None:
        """Waits for the dump, or for what is wrong with it. None if the process has died."""
        assert self.process.stdout and self.process.stderr
        try:
            answer: Dump | str = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            last_words = self.process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            if self.process.wait() > 0 and "MemoryError" not in last_words:
                raise InputError(f"the process that reads dumps failed: {last_words}") from None
            return None
        return answer if isinstance(answer, str) else _with_checked_ranks(answer)

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.process:
            pass


def parse_all(
    files: Iterable[tuple[Tag, bytes]], history: bool, latest: int | None = None
) -> Iterator[tuple[Tag, Dump | str]]:
    """Yields each file's dump, or the end of a sentence that says why it has none."""
    most = min(_MOST_WORKERS, os.cpu_count() or 1)
    busy: deque[tuple[Tag, _Worker]] = deque()
    total = deaths = 0
    with contextlib.ExitStack() as workers:

        def collect() -> tuple[Tag, Dump | str, _Worker | None]:
            nonlocal deaths
            tag, worker = busy.popleft()
            answer = worker.receive()
            deaths += answer is None
            if deaths > _MOST_DEATHS:
                raise InputError(f"gave up after {deaths} files, each of which {_TOO_COSTLY}")
            return (tag, _TOO_COSTLY, None) if answer is None else (tag, answer, worker)

        for tag, data in files:
            total += len(data)
            worker = None
            if len(busy) >= min(most, 1 + total // _BYTES_PER_WORKER):
                done, answer, worker = collect()
                yield done, answer
            if worker is None:
                worker = _Worker()
                workers.callback(worker.close)
            worker.send(data, history, latest)
            busy.append((tag, worker))
        while busy:
            yield collect()[:2]
