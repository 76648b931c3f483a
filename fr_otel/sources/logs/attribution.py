"""Works out which rank a line is from, where it lacks torch's own prefix."""

import re
import signal
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from fr_otel.diagnosis.errors import is_cancel
from fr_otel.sources.logs.blocked_calls import late_for_barrier
from fr_otel.sources.logs.events import Closed, Event, Exited, InGroup, Raised, Timeout

# torchrun's --log-dir.
_LOCAL_RANK_IN_PATH = re.compile(r"attempt_\d+/(\d{1,4})/std(?:out|err)\.log")
_RANK_IN_PATH = re.compile(
    r"(?<![a-z])(?<!local[-_])(?<!node[-_])(?<!lora[-_])rank[-_]?(\d{1,7})(?!.*rank[-_]?\d)"
)
_IN_STORE_BARRIER = re.compile(r"in store based barrier on rank:? (\d{1,7})")
_BY_POSITION = (
    "these lines give only a rank within its group, which is taken for the global rank; "
    "that is right for the default group"
)


def _unique(pairs: Iterable[tuple[Hashable, int]]) -> dict[Hashable, int]:
    found = defaultdict(set)
    for key, rank in pairs:
        found[key].add(rank)
    return {key: min(ranks) for key, ranks in found.items() if len(ranks) == 1}


def _local_rank(event: Event) -> int | None:
    in_path = _LOCAL_RANK_IN_PATH.search(event.file)
    return int(in_path[1]) if in_path and event.local_rank is None else event.local_rank


def _ranks_in_names(events: Sequence[Event]) -> dict[str, int]:
    """For the files that are named for a rank, and in which no line speaks against that.

    Such a number may also be a node's or an adapter's, so one file alone must have it at the end of its name.
    """
    found = {
        file: match for file in {event.file for event in events} if (match := _RANK_IN_PATH.search(file))
    }
    named = {file: int(match[1]) for file, match in found.items()}
    if len(set(named.values())) == 1:
        named = {f: rank for f, rank in named.items() if re.fullmatch(r"(\.\w+)*", f[found[f].end() :])}
    for event in events:
        stated = (event.rank, event.task, event.local_rank, getattr(event, "position", None))
        first = next((number for number in stated if number is not None), named.get(event.file))
        if isinstance(event, Exited | Closed) or first != named.get(event.file):
            named.pop(event.file, None)
    return named


def with_closed_ranks(events: Sequence[Event]) -> list[Event]:
    """Turns a launcher's lines on the processes that it ends into their exits.

    It starts its ranks in order, so their pids rise. The ranks whose pids it does give must bear that out.
    """
    waiting: dict[tuple[str, str, int | None], list[Closed]] = defaultdict(list)
    # For each `failed` line: the processes that were ended before it, and the summary that follows it.
    reports: list[tuple[Exited, list[Closed], list[Exited]]] = []
    summaries: dict[tuple[str, str], list[Exited]] = {}
    for event in events:
        if isinstance(event, Closed):
            waiting[event.file, event.writer, event.launcher].append(event)
        elif isinstance(event, Exited) and event.launcher is not None:
            summary = summaries[event.file, event.writer] = []
            reports.append((event, waiting.pop((event.file, event.writer, event.launcher), []), summary))
        elif isinstance(event, Exited) and event.pid and event.rank is not None:
            summaries.get((event.file, event.writer), []).append(event)
    # DeepSpeed's lines give no rank to check that by, so they are used only where one node has all the ranks.
    listed = [closed for (*_, launcher), closed in waiting.items() if launcher is None]
    highest = max((max(e.rank or 0, getattr(e, "position", 0) or 0) for e in events), default=0)
    exits: dict[int, Exited] = {}
    if len(listed) == 1 and highest < len(listed[0]) == len({one.pid for one in listed[0]}):
        exits = {id(one): _ended(one, rank, rank, None) for rank, one in enumerate(listed[0])}
    for failed, closed, summary in reports:
        known = {one.pid or 0: one for one in (failed, *summary)}
        places = {pid: place for place, pid in enumerate(sorted({*known, *(one.pid for one in closed)}))}
        if any(places[pid] != one.local_rank for pid, one in known.items()):
            continue
        offsets = {(one.rank or 0) - (one.local_rank or 0) for one in summary}
        for one in closed:
            if one.pid not in known and len(offsets) <= 1:
                rank = places[one.pid] + min(offsets) if offsets else None
                exits[id(one)] = _ended(one, rank, places[one.pid], summary[0].host if summary else None)
    return [exits.get(id(event), event) for event in events]


def _ended(closed: Closed, rank: int | None, local_rank: int, host: str | None) -> Exited:
    ended = Exited(line=closed.line, text=closed.text, file=closed.file, code=-signal.SIGTERM, pid=closed.pid)
    return replace(ended, rank=rank, local_rank=local_rank, host=host)


def _tasks_are_ranks(events: Sequence[Event]) -> bool:
    """Whether Slurm's tasks are seen to be the ranks, and not one launcher for each node."""
    exits = [event for event in events if isinstance(event, Exited)]
    labelled = [event for event in events if event.task is not None]
    if any(event.local_rank is not None for event in exits) or any(
        event.rank not in (None, event.task) for event in labelled
    ):
        return False
    on_hosts = {(event.host, event.of_task) for event in exits if event.of_task is not None}
    return (
        any(event.with_others for event in exits)
        or len(on_hosts) > len({host for host, _ in on_hosts})
        or any(event.rank or (event.rank is None and isinstance(event, Raised)) for event in labelled)
    )


def attribute(events: Sequence[Event]) -> list[str]:
    """Fills in the events' ranks. Returns notes."""
    known = [(event, event.rank) for event in events if event.rank is not None]
    exits = [(event, rank) for event, rank in known if isinstance(event, Exited)]
    by_pid = _unique(((event.file, event.pid), rank) for event, rank in exits)
    by_local_rank = _unique((event.local_rank, rank) for event, rank in exits)
    tasks_are_ranks = _tasks_are_ranks(events)
    one_node = all(_local_rank(event) in (None, rank) for event, rank in known) and not any(
        event.task for event in events
    )
    by_name = _ranks_in_names(events)
    for event in events:
        if event.rank is not None or (isinstance(event, Raised) and event.who):
            continue
        local_rank = _local_rank(event)
        if isinstance(event, InGroup) and event.is_default and event.position is not None:
            event.rank = event.position
        elif isinstance(event, Raised) and late_for_barrier(event):
            event.rank = 0
        elif isinstance(event, Raised) and (stated := _IN_STORE_BARRIER.search(event.exception)):
            event.rank = int(stated[1])
        elif isinstance(event, Exited) and event.of_task is not None:
            event.rank = event.of_task if tasks_are_ranks and not event.with_others else None
        elif isinstance(event, Exited) and (event.file, event.pid) in by_pid:
            event.rank = by_pid[event.file, event.pid]
        elif local_rank is not None:
            alone = one_node and (not isinstance(event, Exited) or event.launcher is None)
            event.rank = by_local_rank.get(local_rank, local_rank if alone else None)
        elif event.task is not None and tasks_are_ranks:
            event.rank = event.task
        else:
            event.rank = by_name.get(event.file)
    _only_failure(events)
    return _by_position(events)


def _only_failure(events: Sequence[Event]) -> None:
    """Gives a lone traceback to the only rank that failed.

    Before it has joined the job, and on old releases, a rank's traceback has no prefix.
    """
    raised = [e for e in events if isinstance(e, Raised)]
    unnamed = [e for e in raised if e.rank is None and not is_cancel(e.exception)]
    named = {e.rank for e in raised if e.fatal}
    exits = [e for e in events if isinstance(e, Exited) and (e.code > 0 or e.signal == "SIGABRT")]
    # Whatever has started the launcher fails with it.
    failed = {e.rank for e in exits if e.rank is not None or e.of_task is not None} - named
    if len(unnamed) == len(failed) == 1 and not (unnamed[0].from_op or unnamed[0].who):
        aborted = all(e.code < 0 for e in exits if e.rank in failed)
        if unnamed[0].fatal or not aborted:
            unnamed[0].rank = failed.pop()


def _by_position(events: Sequence[Event]) -> list[str]:
    """Takes positions in a group for ranks, where that is safe.

    torch 2.1 has no prefix. Two timeouts with one position show that positions are not global ranks.
    """
    unnamed = [e for e in events if isinstance(e, InGroup) and e.rank is None and e.position is not None]
    named = [e for e in events if isinstance(e, InGroup) and e.rank is not None]
    if named:
        # The C++ runtime repeats a timeout without the prefix.
        unnamed = [e for e in unnamed if not (isinstance(e, Timeout) and e.repeated)]
    if not unnamed or any(e.rank != e.position for e in named):
        return []
    timeouts = [e for e in unnamed if isinstance(e, Timeout)]
    if len({(e.position, e.seq, e.ran_s) for e in timeouts}) > len({e.position for e in timeouts}):
        return ["these lines give only ranks within their groups, so they cannot be told apart"]
    for event in unnamed:
        event.rank = event.position
    return [_BY_POSITION]
