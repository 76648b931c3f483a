"""The text that `py-spy dump` prints, for one process or for several in a row."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from fr_otel.diagnosis.stacks import users_frames
from fr_otel.model.snapshot import RankSnapshot, RankState
from fr_otel.recorder.context import frames
from fr_otel.sources.logs.events import Dumped, quoted
from fr_otel.sources.logs.lines import Line

_MOST_FRAMES = 100
_PROCESS = re.compile(r"Process (\d{1,9}): (.*)")
_THREAD = re.compile(r'Thread (?:0x[\dA-Fa-f]{1,16}|(\d{1,9})) \([a-z+]{1,20}\)(?:: "(.*)")?')
_FRAME = re.compile(r"(\S{1,200}) \((\S.{0,400}\.py|<[^>]{1,100}>):(\d{1,9})\)")
_RANK = re.compile(r"--(?:local[-_])?rank[= ](\d{1,6})\b")
# Processes of a job that are no ranks: launchers, and the workers of a loader or of a pool.
_NO_RANK = re.compile(
    r"torch/distributed/(run|launch)\.py:|/launcher/(launch|runner)\.py:|accelerate/commands/"
    r"|torch/multiprocessing/spawn\.py:join|/_utils/worker\.py:|_inductor/compile_worker|resource_tracker"
    r"|multiprocess(ing)?/pool\.py:worker|concurrent/futures/process\.py:_process_worker|wandb/sdk/service"
)
_IN_ORDER = "py-spy does not give ranks, so the processes are numbered in the order of their pids"


def _path(file: str) -> str:
    """Returns a path that shows whose code it is.

    py-spy shortens a path to its part inside sys.path, which hides whose code it is.
    """
    first = file.partition("/")[0].removesuffix(".py")
    return (
        f"/lib/python3/{file}"
        if first in sys.stdlib_module_names
        else f"/{file}"
        if first == "torch"
        else file
    )


def dumped_events(lines: list[Line]) -> Iterator[Dumped]:
    """Yields an event for the main thread of each process."""
    process: re.Match[str] | None = None
    for index, line in enumerate(lines):
        text = line.text.strip()
        if text.startswith("Process "):
            process = _PROCESS.match(text) or process
        elif text.startswith("Thread ") and (thread := _THREAD.match(text)) and thread[2] == "MainThread":
            rows = list(_rows(lines[index + 1 : index + 20 * _MOST_FRAMES]))[:_MOST_FRAMES]
            pid, rank = process[1] if process else thread[1], process and _RANK.search(process[2])
            if rows and not any(_NO_RANK.search(f"{file}:{function}") for function, file, _ in rows):
                yield Dumped(
                    line=line.number,
                    text=quoted(f"{text}, in {rows[0][0]}"),
                    local_rank=int(rank[1]) if rank else None,
                    pid=int(pid) if pid else None,
                    stack=frames(rows),
                )
            process = None


def _rows(lines: Iterable[Line]) -> Iterator[tuple[str, str, str]]:
    """Yields a thread's Python frames, without native frames and the values of variables."""
    for line in lines:
        text = line.text.strip()
        if text.startswith(("Thread ", "Process ")):
            return
        if frame := _FRAME.fullmatch(text):
            yield frame[1], _path(frame[2]), frame[3]


def ranks_in(dumps: Sequence[Dumped]) -> tuple[list[RankSnapshot], list[str]]:
    """The ranks and notes on them. Of a process that was dumped again, the last dump counts."""
    latest = {(dump.file if dump.pid is None else "", dump.pid or dump.line): dump for dump in dumps}
    chosen = [latest[key] for key in sorted(latest)]
    # A helper process runs none of the user's code.
    chosen = [dump for dump in chosen if users_frames(dump.stack)] or chosen
    given = [dump.rank for dump in chosen if dump.rank is not None]
    known = len(set(given)) == len(chosen)
    for dump in dumps:
        dump.rank = None
    for number, dump in zip(given if known else range(len(chosen)), chosen, strict=True):
        dump.rank = number
    ranks = [
        RankSnapshot(number, RankState.DUMPED, pid=dump.pid, stack=dump.stack, stack_source="py-spy")
        for number, dump in zip(given if known else range(len(chosen)), chosen, strict=True)
    ]
    return sorted(ranks, key=lambda rank: rank.rank), [] if known else [_IN_ORDER]
