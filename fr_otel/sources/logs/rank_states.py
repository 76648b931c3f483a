"""One rank's events to its state: what it waited in, how it ended, and what the log leaves open."""

import math
import signal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fr_otel.diagnosis.error_causes import cause_in
from fr_otel.diagnosis.errors import is_cancel
from fr_otel.model.record import UNKNOWN_GROUP, Record, Status
from fr_otel.model.snapshot import Ending, GroupView, RankSnapshot, RankState
from fr_otel.sources.logs.blocked_calls import DEFAULT, Waits
from fr_otel.sources.logs.events import Event, Exited, InGroup, Raised, Timeout
from fr_otel.sources.logs.unplaced import kill_for_memory


def _timed_out(event: Event) -> bool:
    return isinstance(event, InGroup) or (isinstance(event, Raised) and event.timed_out)


class Attempt:
    """One attempt's events, by rank."""

    def __init__(self, events: Sequence[Event], world_size: int) -> None:
        self.waits = Waits(events, world_size)
        self.of: dict[int, list[Event]] = defaultdict(list)
        self._world_size = world_size
        # The line of each file's first timeout.
        self.first_timeout: dict[str, int] = {}
        self._order = {id(event): number for number, event in enumerate(events)}
        for event in events:
            if event.rank is not None:
                self.of[event.rank].append(event)
            if _timed_out(event):
                self.first_timeout.setdefault(event.file, event.line)
        # Where srun says that each task ran. A range of tasks is known by its first.
        self._hosts = {e.of_task: e.host for e in events if isinstance(e, Exited) and e.of_task is not None}
        self._on_nccl = any(isinstance(event, InGroup) for event in events)
        raised = [event for event in events if isinstance(event, Raised) and not is_cancel(event.exception)]
        self._lost_peers = any(event.from_op for event in raised)
        # Any rank that failed without a traceback of its own may have written these.
        self._unclaimed = any(event.rank is None or event.relayed for event in raised)
        self._with_a_summary = {e.file for e in events if isinstance(e, Exited) and e.launcher is not None}
        self._lacked_memory = bool(kill_for_memory(events))
        self._began_ns = int(min((event.at_s for event in events if event.at_s), default=0) * 1e9)
        # torchrun's --local-ranks-filter lets the lines of only some ranks through.
        self._filtered = len({e.local_rank for e in events if _timed_out(e)} - {None}) == 1

    def after_a_timeout(self, event: Event) -> bool:
        return self.first_timeout.get(event.file, event.line) < event.line

    def snapshots(self) -> list[RankSnapshot]:
        # Rank 0 comes first, since its monitored barrier names other ranks.
        ranks = {rank: self._snapshot(rank) for rank in sorted(self.of)}
        ranks |= {rank: self._snapshot(rank) for rank in list(self.waits.views) if rank not in ranks}
        seen = [snapshot for _, snapshot in sorted(ranks.items()) if snapshot]
        return _with_the_silent_one(seen) if len(seen) == self._world_size else seen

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
            from_op=bool(raised and raised.from_op),
            # A log that is silent on memory does not rule it out.
            out_of_memory=(killed and code == -signal.SIGKILL and self._lacked_memory) or None,
            text_missing=code > 0 and raised is None,
        )

    def _without_a_traceback(self, rank: int, exits: Sequence[Exited]) -> Ending | None:
        """The end of a rank of which only its launcher speaks."""
        exited = exits[-1]
        aborted = exited.code == -signal.SIGABRT
        if self.after_a_timeout(exits[0]):
            if aborted and self._on_nccl and not self.waits.records[rank]:
                # That is how the watchdog ends a rank whose op has timed out.
                self.waits.records[rank].append(
                    Record(UNKNOWN_GROUP, "", 0, status=Status.OPEN, backend="nccl")
                )
            return None
        if aborted and self._lost_peers and not self.first_timeout:
            return replace(self._ending(exits[0], exited, None), from_op=True)
        # Status 1 is also what an op's error gives, and a summary that has lost its start may hide a peer.
        whole = exited.of_task is None and (not exited.in_summary or exited.file in self._with_a_summary)
        own = whole and not (self._lost_peers or self._unclaimed or self.first_timeout)
        if exited.killed_on_its_own or (exited.code > 0 and own):
            return self._ending(exits[0], exited, None)
        if exited.code > 1 and self._lost_peers and exited.of_task is None:
            return self._ending(exits[0], exited, None)
        return None

    def _snapshot(self, rank: int) -> RankSnapshot | None:
        """Returns the rank's snapshot, or None if the log shows nothing of it that bears on the trouble."""
        events = self.of[rank]
        exits = [event for event in events if isinstance(event, Exited)]
        exited = exits[-1] if exits else None
        raised = _fatal(events, exited)
        own = raised and not raised.from_op and not is_cancel(raised.exception)
        ending = None

        if raised and own and not self.after_a_timeout(raised):
            ending = self._ending(raised, exited, raised)
        elif raised and raised.from_op:
            self.waits.failed_in_an_op(rank, raised)
            ending = None if self.first_timeout else self._ending(raised, exited, raised)
        elif exits and not raised and not any(map(_timed_out, events)):
            ending = self._without_a_traceback(rank, exits)

        records, views = self.waits.records.get(rank, []), self.waits.views.get(rank, {})
        if not (raised or records or ending) and self.first_timeout and (logged := _telling(events)):
            raised, own = logged, True
        # After its op has timed out a rank can run on, and raise far from where it had waited.
        stack = raised.stack if raised and not (own and records) else ()
        # A rank that waits times out with the others, so one that ended well or had to be ended did not wait.
        idle = exited and not exited.failed and self.after_a_timeout(exited) and not self._filtered
        if not (ending or records or views or stack or idle):
            return None
        if self._on_nccl:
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
            if raised and own and not (ending or records)
            else None,
        )


def _with_the_silent_one(ranks: list[RankSnapshot]) -> list[RankSnapshot]:
    """The only rank that has not timed out is taken not to have entered the default group's op."""
    silent = [rank for rank in ranks if not rank.records]
    seqs = {record.seq for rank in ranks for record in rank.records if record.group == DEFAULT} - {0}
    if len(silent) != 1 or len(seqs) != 1 or any(view.entered is not None for view in silent[0].groups):
        return ranks
    view = GroupView(DEFAULT, "default_pg", "nccl", entered=min(seqs) - 1, inferred=True)
    note = "no line of its own says where it was; every other rank timed out, and it did not"
    placed = replace(silent[0], groups=(view,), notes=() if silent[0].stack or silent[0].ending else (note,))
    return [placed if rank is silent[0] else rank for rank in ranks]


def _fatal(events: Sequence[Event], exited: Exited | None) -> Raised | None:
    """A traceback that a rank has only logged proves nothing, unless its launcher then saw it fail."""
    waited = max((event.line for event in events if isinstance(event, Timeout)), default=-math.inf)
    raised = [
        event
        for event in events
        if isinstance(event, Raised)
        # A logger can give a traceback torch's prefix too.
        if event.line >= waited or event.at_top or event.from_op or cause_in(event.exception)
    ]
    for event in raised:
        if (
            event.fatal
            or event.from_op
            or is_cancel(event.exception)
            or (event.at_top and event.near_the_end)
        ):
            return event
    return raised[-1] if raised and exited and exited.code > 0 else None


def _telling(events: Sequence[Event]) -> Raised | None:
    """An error that a rank has only logged, as a server's worker does, but that few ranks outlive."""
    last = next((event for event in reversed(events) if isinstance(event, Raised)), None)
    return last if last and cause_in(last.exception) else None
