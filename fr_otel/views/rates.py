"""Measures how fast a job goes now: from successive readings of its folder, or from Prometheus."""

from collections import deque
from statistics import median
from typing import NamedTuple

from fr_otel.catalog import activity, state
from fr_otel.model.record import Kind
from fr_otel.model.snapshot import Job, RankState

_WINDOW_S = 30.0
# A node's file may be this much behind its ranks.
_LAG_S = 4.0


class Rates(NamedTuple):
    # Collectives a second, by the group's key. A group that is not measured yet is left out.
    collectives: dict[str, float]
    step_s: float | None = None


class _Mark(NamedTuple):
    read_s: float
    seq: int
    start_ns: int


class Meter:
    """Holds the latest ops of one member of each group, so that only one host's clock is involved."""

    def __init__(self) -> None:
        self._attempt: object = None
        self._marks: dict[tuple[str, int], deque[_Mark]] = {}

    def read(self, job: Job, now_s: float) -> Rates:
        if (job.run, job.attempt) != self._attempt:
            self._attempt, self._marks = (job.run, job.attempt), {}
        running = [rank for rank in job.ranks if rank.state is RankState.RUNNING]
        latest: dict[str, tuple[int, _Mark]] = {}
        for rank in running:
            for record in reversed(rank.records):
                if record.kind is Kind.COLLECTIVE and record.seq and record.group not in latest:
                    latest[record.group] = rank.rank, _Mark(now_s, record.seq, record.start_ns)
        self._marks = {
            (key, rank): self._marks.get((key, rank), deque()) for key, (rank, _) in latest.items()
        }
        found = {}
        for (key, _), marks in self._marks.items():
            last = latest[key][1]
            marks.append(last)
            while len(marks) > 2 and now_s - marks[1].read_s >= _WINDOW_S:
                marks.popleft()
            first = marks[0]
            # The ops' own times are exact, but leave out the time since the last of them.
            elapsed_s = max((last.start_ns - first.start_ns) / 1e9, now_s - first.read_s - _LAG_S)
            if elapsed_s > 0:
                found[key] = max(last.seq - first.seq, 0) / elapsed_s
        steps = [rank.pace.step_s for rank in running if rank.pace and rank.pace.step_s]
        return Rates(found, median(steps) if steps else None)


def from_prometheus(url: str, job: Job) -> Rates:
    """Asks Prometheus for the rates between its last two scrapes."""
    from fr_otel.sources.prometheus.api import Prometheus, quoted

    if not any(rank.state is RankState.RUNNING for rank in job.ranks):
        return Rates({})
    server = Prometheus(url)
    scope = f"{{run={quoted(job.run or '')},attempt={quoted(job.attempt or '')}}}[3m]"
    groups = server.vector(f"max by (group) (irate({state.SEQUENCE.name}{scope}))")
    step = server.vector(
        f"avg(irate({activity.STEP_TIME.name}{scope}) / (irate({activity.STEPS.name}{scope}) > 0))"
    )
    return Rates({labels.get("group", ""): rate for labels, rate in groups}, step[0][1] if step else None)
