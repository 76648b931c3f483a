"""The events of one attempt to a Job."""

import math
import signal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fr_otel.diagnosis.errors import cause_in, is_cancel
from fr_otel.diagnosis.summary_line import read_summary
from fr_otel.model.errors import InputError
from fr_otel.model.log import Quote
from fr_otel.model.snapshot import Ending, GroupView, Job, RankSnapshot, RankState, Source
from fr_otel.sources.logs import unplaced
from fr_otel.sources.logs.attribution import attribute
from fr_otel.sources.logs.blocked_calls import DEFAULT, Waits, late_for_barrier
from fr_otel.sources.logs.events import (
    Event,
    Exited,
    InGroup,
    Progress,
    Raised,
    Remark,
    Said,
    Stopped,
    Timeout,
)
from fr_otel.sources.logs.own_messages import last_told, without_summary
from fr_otel.sources.logs.tracebacks import from_a_peer, is_timeout
from fr_otel.text import MOST_RANKS

_QUOTES_FOR_EACH, _MOST_UNNAMED = 3, 6
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap", "wrapper")


def _least_world_size(events: Sequence[Event], stated: int) -> int:
    sizes = [stated, *(event.rank + 1 for event in events if event.rank is not None)]
    for event in events:
        sizes.append((event.local_rank or 0) + 1)
        if isinstance(event, InGroup):
            sizes.append((event.position or 0) + 1)
        if isinstance(event, Progress):
            sizes.append(event.reporter + 1)
        elif isinstance(event, Raised):
            sizes += [rank + 1 for rank in late_for_barrier(event)]
        elif isinstance(event, Timeout) and event.op in ("_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE"):
            part, whole = sorted(event.elements or (0, 0))
            sizes += [whole // part] if part and whole % part == 0 else []
    return max(1, *(size for size in sizes if size <= MOST_RANKS))


def _timed_out(event: Event) -> bool:
    return isinstance(event, InGroup) or (isinstance(event, Raised) and is_timeout(event.exception))


class _Attempt:
    """One attempt's events, by rank."""

    def __init__(self, events: Sequence[Event], world_size: int) -> None:
        self.waits = Waits(events, world_size)
        self.of: dict[int, list[Event]] = defaultdict(list)
        self._first_timeout: dict[str, int] = {}
        self._order = {id(event): number for number, event in enumerate(events)}
        for event in events:
            if event.rank is not None:
                self.of[event.rank].append(event)
            if _timed_out(event):
                self._first_timeout.setdefault(event.file, event.line)
        # Where srun says that each task ran. A range of tasks is known by its first.
        self._hosts = {e.of_task: e.host for e in events if isinstance(e, Exited) and e.of_task is not None}
        self.on_nccl = any(isinstance(event, InGroup) for event in events)
        self._lost_peers = any(isinstance(e, Raised) and from_a_peer(e.exception) for e in events)
        self._lacked_memory = unplaced.reports_a_kill_for_memory(events)
        self._began_ns = int(min((event.at_s for event in events if event.at_s), default=0) * 1e9)

    def after_a_timeout(self, event: Event) -> bool:
        return self._first_timeout.get(event.file, event.line) < event.line

    def _ending(self, event: Event, exited: Exited | None, raised: Raised | None) -> Ending:
        code = exited.code if exited else 0
        killed = code < 0 and raised is None and -code in signal.valid_signals()
        # Tracebacks have no time, so only the order of the lines is kept.
        return Ending(
            self._began_ns + self._order[id(event)],
            code if code > 0 else None,
            exited.signal if exited and killed else None,
            raised.exception if raised else None,
            raised.stack if raised else (),
            # A log that is silent on memory does not rule it out.
            out_of_memory=(killed and code == -signal.SIGKILL and self._lacked_memory) or None,
        )

    def snapshot(self, rank: int) -> RankSnapshot | None:
        """None for a rank of which nothing but its end is known."""
        events = self.of[rank]
        exits = [event for event in events if isinstance(event, Exited)]
        exited = exits[-1] if exits else None
        raised = _fatal(events, exited)
        own = raised and not from_a_peer(raised.exception) and not is_cancel(raised.exception)
        timed_out = any(map(_timed_out, events))
        ending, stack = None, raised.stack if raised else ()

        if raised and own and not self.after_a_timeout(raised):
            ending = self._ending(raised, exited, raised)
        elif raised and from_a_peer(raised.exception):
            self.waits.failed_in_an_op(rank, raised)
            if not self._first_timeout:
                ending = replace(self._ending(raised, exited, raised), from_op=True)
        elif exited and not raised and not timed_out and not self.after_a_timeout(exits[0]):
            # Status 1 is any exception, and this one's traceback is missing.
            if exited.killed_on_its_own or (exited.code > 1 and self._lost_peers and exited.of_task is None):
                ending = self._ending(exits[0], exited, None)
            elif exited.code == -signal.SIGABRT and self._lost_peers and not self._first_timeout:
                ending = replace(self._ending(exits[0], exited, None), from_op=True)

        records, views = self.waits.records.get(rank, []), self.waits.views.get(rank, {})
        if not (raised or records or ending) and self._first_timeout and (logged := _telling(events)):
            raised, own, stack = logged, True, logged.stack
        # On gloo a rank that waits fails as soon as a peer has, so one that had to be ended was not waiting.
        ended_idle = exited and exited.code in (0, -signal.SIGTERM) and self._first_timeout
        if not (ending or records or views or stack or (ended_idle and not self.on_nccl)):
            return None
        if self.on_nccl:
            views.setdefault(DEFAULT, GroupView(DEFAULT, "default_pg", "nccl"))
        stack = stack or next((event.stack for event in events if isinstance(event, Timeout)), ())
        return RankSnapshot(
            rank,
            RankState.CRASHED if ending else RankState.DUMPED,
            host=(exited and exited.host)
            or next((self._hosts[e.task] for e in events if e.task in self._hosts), None),
            pid=exited.pid if exited else None,
            node=events[0].file if events else None,
            groups=tuple(views.values()),
            records=tuple(records),
            stack=() if ending else stack,
            stack_source="log" if stack and not ending else None,
            ending=ending,
            # Such as a DataLoader's own timeout, which shows what had held the rank up.
            handling=self._ending(raised, None, raised)
            if raised and own and not ending and not records
            else None,
        )


def _looks_caught(raised: Raised) -> bool:
    """A traceback begins where the exception was caught. A logger can give it torch's prefix too."""
    outermost = raised.stack[-1].function if raised.stack else "<module>"
    return outermost not in _ENTRY_POINTS and not (
        from_a_peer(raised.exception) or cause_in(raised.exception)
    )


def _fatal(events: Sequence[Event], exited: Exited | None) -> Raised | None:
    """A traceback that a rank has only logged proves nothing, unless its launcher then saw it fail."""
    waited = max((event.line for event in events if isinstance(event, Timeout)), default=-math.inf)
    raised = [e for e in events if isinstance(e, Raised) and not (e.line < waited and _looks_caught(e))]
    ending = (e for e in raised if e.fatal or from_a_peer(e.exception) or is_cancel(e.exception))
    return next(ending, raised[-1] if raised and exited and exited.code > 0 else None)


def _telling(events: Sequence[Event]) -> Raised | None:
    """An error that a rank has only logged, as a server's worker does, but that few ranks outlive."""
    last = next((event for event in reversed(events) if isinstance(event, Raised)), None)
    return last if last and cause_in(last.exception) else None


def _quotes(events: Sequence[Event], attempt: _Attempt) -> list[Quote]:
    """For each rank the lines that say most, and then those that name no rank."""

    def worth(event: Event) -> int:
        if isinstance(event, Raised):
            return 3 if from_a_peer(event.exception) else 0
        return (
            1 + 4 * event.repeated if isinstance(event, Timeout) else 2 if isinstance(event, Progress) else 4
        )

    chosen: list[Event] = []
    for own in filter(None, attempt.of.values()):
        best, *more = sorted(own, key=worth)[:_QUOTES_FOR_EACH]
        chosen += [best, *(event for event in more if worth(event) < 4)]
    unnamed = {e.text: e for e in events if e.rank is None and not isinstance(e, Said)}
    chosen += sorted(unnamed.values(), key=worth)[:_MOST_UNNAMED]
    return [Quote(event.rank, event.file, abs(event.line), event.text) for event in chosen]


def _without_teardown(events: Sequence[Event], stops: Sequence[Stopped]) -> Sequence[Event]:
    """A job that is being killed fails in many ways. Only the signal's own tracebacks say anything."""
    first = {stop.file: stop.line for stop in reversed(stops)}

    def follows(event: Event) -> bool:
        if event.file in first:
            return event.line > first[event.file]
        # Slurm says it in one node's file only.
        return any(stop.why for stop in stops) and isinstance(event, Exited) and event.code < 0

    def is_failure(event: Event) -> bool:
        return isinstance(event, Exited) or (isinstance(event, Raised) and not is_cancel(event.exception))

    return [event for event in events if not (is_failure(event) and follows(event))] if stops else events


def build_job(events: Sequence[Event], stated_ranks: int, world_size: int | None) -> Job | None:
    """None where no line is about a distributed job."""
    stops = [event for event in events if isinstance(event, Stopped)]
    stop = max(stops, key=lambda stop: (bool(stop.host), bool(stop.why)), default=None)
    events = _without_teardown(events, stops)
    notes = attribute(events)
    if stop and stop.why:
        notes.append(
            f"Slurm ended the job ({stop.why.lower()}); the kills and errors after that blame nobody"
        )
    events = [event for event in events if (event.rank or 0) < MOST_RANKS]
    told = last_told(event for event in events if isinstance(event, Said))
    if not told and (lines := without_summary(event for event in events if isinstance(event, Said))):
        notes.append(f"fr-otel wrote at line {abs(lines[0].line)}: {'; '.join(e.text for e in lines)}")
    if not (told or stated_ranks or any(map(_is_about_a_job, events))):
        return None
    verdict = told and read_summary(told.summary)
    named = (*verdict.culprits, *verdict.waiting, *verdict.awaited) if verdict else ()
    size = _least_world_size(events, max((0 if world_size else stated_ranks), max(named, default=0) + 1))
    if world_size and world_size < size:
        raise InputError(f"the world size is given as {world_size}, but the log shows at least {size} ranks")
    size = world_size or size
    attempt = _Attempt(events, size)
    # Rank 0 comes first, since its monitored barrier names other ranks.
    ranks = {rank: attempt.snapshot(rank) for rank in sorted(attempt.of)}
    ranks |= {rank: attempt.snapshot(rank) for rank in list(attempt.waits.views) if rank not in ranks}
    ranks |= {rank: RankSnapshot(rank, RankState.DUMPED) for rank in named if not ranks.get(rank)}
    seen = tuple(snapshot for _, snapshot in sorted(ranks.items()) if snapshot)
    ended = any(isinstance(event, Exited) for event in events)
    sure_of_size = bool(world_size) or stated_ranks == size
    if not sure_of_size and not told and any(rank.records and not rank.ending for rank in seen):
        notes.append(f"the log does not state the world size; if it is more than {size}, give --world-size")
    return Job(
        seen,
        size,
        # Two ranks that happen to be the first of many are no rare excerpt.
        partial=len(seen) < size or not (sure_of_size or ended or size > 2),
        notes=tuple(notes),
        source=Source.LOG,
        quotes=tuple(_quotes(events, attempt)),
        told=told,
        failure=unplaced.first_cause([e for e in events if not attempt.after_a_timeout(e)], stop)
        or (None if any(rank.records or rank.ending for rank in seen) else unplaced.effect(events, stop)),
    )


def _is_about_a_job(event: Event) -> bool:
    if isinstance(event, Raised):
        return event.rank is not None or event.fatal or from_a_peer(event.exception)
    return not isinstance(event, Remark) or "NCCL" in event.text
