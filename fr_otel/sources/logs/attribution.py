"""Works out which rank a line is from, where it lacks torch's own prefix."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from fr_otel.diagnosis.errors import is_cancel
from fr_otel.sources.logs.blocked_calls import late_for_barrier
from fr_otel.sources.logs.events import Event, Exited, InGroup, Raised, Timeout
from fr_otel.sources.logs.tracebacks import from_a_peer

# torchrun's --log-dir.
_LOCAL_RANK_IN_PATH = re.compile(r"attempt_\d+/(\d{1,4})/std(?:out|err)\.log")
_RANK_IN_PATH = re.compile(r"(?<!local[-_])(?<!node[-_])rank[-_]?(\d{1,7})(?!.*rank[-_]?\d)")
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


def _tasks_are_ranks(events: Sequence[Event]) -> bool:
    """Slurm's tasks are either the ranks, or one launcher for each node. The first needs a sign."""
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
    for event in events:
        if event.rank is not None:
            continue
        local_rank, in_path = _local_rank(event), _RANK_IN_PATH.search(event.file)
        if isinstance(event, InGroup) and event.is_default and event.position is not None:
            event.rank = event.position
        elif isinstance(event, Raised) and late_for_barrier(event):
            event.rank = 0
        elif isinstance(event, Exited) and event.of_task is not None:
            event.rank = event.of_task if tasks_are_ranks and not event.with_others else None
        elif isinstance(event, Exited) and (event.file, event.pid) in by_pid:
            event.rank = by_pid[event.file, event.pid]
        elif local_rank is not None:
            alone = one_node and (not isinstance(event, Exited) or event.launcher is None)
            event.rank = by_local_rank.get(local_rank, local_rank if alone else None)
        elif event.task is not None and tasks_are_ranks:
            event.rank = event.task
        elif in_path:
            event.rank = int(in_path[1])
    _only_failure(events)
    return _by_position(events)


def _only_failure(events: Sequence[Event]) -> None:
    """Before it has joined the job, and on old releases, a rank's traceback has no prefix."""
    raised = [e for e in events if isinstance(e, Raised)]
    unnamed = [e for e in raised if e.rank is None and not is_cancel(e.exception)]
    named = {e.rank for e in raised if e.fatal}
    failed = {e.rank for e in events if isinstance(e, Exited) and e.code > 0} - named
    if len(unnamed) == len(failed) == 1 and not from_a_peer(unnamed[0].exception):
        unnamed[0].rank = failed.pop()


def _by_position(events: Sequence[Event]) -> list[str]:
    """torch 2.1 has no prefix. Two timeouts with one position show that positions are not global ranks."""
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
