"""Posts this node's beat, and its report when that is worth sending.

A report is large and costs the leader time. In a hang nothing changes but the ages, so a node reports once,
at half the stall threshold, and from then on its beat says that the report still holds. What moves
in a rank is not worth a report: it goes into each beat.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fr_otel.agent.cluster import reduce
from fr_otel.agent.cluster.boards import Board
from fr_otel.agent.cluster.posts import Beat, Head, Periods, beat_key, pack, report_key
from fr_otel.model.network import Network
from fr_otel.model.record import Frame, Record, Status
from fr_otel.model.snapshot import Job, RankSnapshot, RankState, sharing_calls
from fr_otel.runfolder.layout import Motion, NodeReport
from fr_otel.runfolder.peers import aged

# Ages lag behind the clock by up to a hook's heartbeat.
_SAME_AGE_S = 1.0
_STILL_S = 1.0
# This many changes in a row are reported at once, however large the job.
_BURST = 4


class Update(NamedTuple):
    """The node at one tick."""

    report: NodeReport
    # The latest stack of each rank, also of those that move.
    stacks: Mapping[int, tuple[Frame, ...]]
    # Its own ranks show an incident.
    alarmed: bool = False
    settled: bool = True
    # No later verdict is expected.
    last: bool = False
    # The ranks have agreed on the attempt's id.
    agreed: bool = True
    # The nodes may count restarts differently, and so have different provisional ids.
    is_restart: bool = False

    @property
    def troubled(self) -> bool:
        job = self.report.job
        failed = any(rank.state in (RankState.CRASHED, RankState.CANCELLED) for rank in job.ranks)
        waits = (rank.longest_wait_s >= job.limits.stall_s / 2 for rank in job.ranks if not rank.ending)
        return self.alarmed or failed or not self.settled or any(waits)

    @property
    def quiet(self) -> bool:
        job = self.report.job
        return any((rank.quiet_s or 0) >= job.limits.stall_s / 2 for rank in job.ranks if not rank.ending)


def _open(rank: RankSnapshot) -> list[Record]:
    return [record for record in rank.records if record.status is Status.OPEN]


def _facts(rank: RankSnapshot) -> object:
    ops = [(record.start_ns, record.stage) for record in _open(rank)]
    return (
        rank.rank,
        rank.state,
        rank.ending,
        rank.records_current,
        ops,
        [view.entered for view in rank.groups],
    )


def _are_close(ages: Iterable[float | None], others: Iterable[float | None]) -> bool:
    return all(abs((a or 0.0) - (b or 0.0)) < _SAME_AGE_S for a, b in zip(ages, others, strict=True))


def _still_holds(sent: Job, age_s: float, job: Job) -> bool:
    """Whether the ranks are in the same ops as when the report was sent, and have waited that much longer."""
    return len(sent.ranks) == len(job.ranks) and all(
        _facts(then) == _facts(rank)
        and (rank.ending or (rank.quiet_s or 0.0) >= _STILL_S)
        and _are_close((r.age_s for r in _open(aged(then, age_s))), (r.age_s for r in _open(rank)))
        for then, rank in zip(sent.ranks, job.ranks, strict=True)
    )


def _motion(rank: RankSnapshot) -> Motion:
    return Motion(*(getattr(rank, name) for name in Motion._fields))


def _motions(sent: Job, age_s: float, job: Job) -> tuple[Motion, ...]:
    """Returns how each rank moves that is not as the leader would take it from a report of that age."""

    def parts(motion: Motion) -> tuple[object, list[float | None]]:
        excuse = motion.excuse
        rest = motion._replace(quiet_s=None, idle_s=None, excuse=excuse and replace(excuse, remaining_s=0.0))
        return rest, [motion.quiet_s, motion.idle_s, excuse.remaining_s if excuse else None]

    def is_expected(motion: Motion) -> bool:
        (rest, ages), (its_rest, its_ages) = parts(motion), parts(expected.get(motion.rank, Motion(-1)))
        return rest == its_rest and _are_close(ages, its_ages) and not motion.working

    expected = {rank.rank: _motion(aged(rank, age_s)) for rank in sent.ranks}
    return tuple(motion for motion in map(_motion, job.ranks) if not is_expected(motion))


def may_be_awaited(rank: RankSnapshot) -> bool:
    """Whether it is in no op, so that it matters for how long nothing has moved in it."""
    return not rank.ending and not any(record.status is Status.OPEN for record in rank.records)


def _pulse(job: Job) -> object:
    """Returns a key for how the ranks move. In trouble, a change of it is worth a beat at once."""
    limit_s = job.limits.still_limit_s
    return [
        (r.working, bool(r.excuse), may_be_awaited(r) and (r.idle_s or 0.0) >= limit_s) for r in job.ranks
    ]


def _link_details(network: Network) -> object:
    """Which routes are silent and since when, and which ports count. The traffic of the others may change."""
    silent = [route for route in network.routes if route.tries]
    ports = [(port.name, bool(port.timeouts), bool(port.errors)) for port in network.ports]
    return silent, ports, [(address.ip, address.is_down) for address in network.addresses]


def _details(job: Job) -> object:
    return [
        (
            r.stack,
            r.notes,
            r.threads,
            r.handling,
            r.blocks,
            r.calls,
            r.branches,
            r.kernel,
            r.health,
            r.network and _link_details(r.network),
            [c.stack for c in r.children],
        )
        for r in job.ranks
    ]


def _trimmed(update: Update, full: bool, stacks: bool) -> NodeReport:
    """A stall needs the latest records, and a straggler the paces."""
    report = update.report

    def trim(rank: RankSnapshot) -> RankSnapshot:
        rank = reduce.with_stack(rank, update.stacks.get(rank.rank, ())) if stacks else rank
        rank = (
            rank if reduce.is_sent_whole(rank.rank, report.job.world_size or 0) else reduce.to_its_wait(rank)
        )
        return replace(
            rank if full else reduce.for_calm(rank),
            counters=tuple(counter for counter in rank.counters if stacks or counter.active),
            pace=None if update.troubled else rank.pace,
            samples=() if update.troubled else rank.samples,
        )

    return replace(report, job=replace(report.job, ranks=sharing_calls(map(trim, report.job.ranks))))


class Publisher:
    """Holds what this node last posted on one board."""

    def __init__(self, board: Board, node: int, has_store: bool) -> None:
        self._board = board
        self._node = node
        self._beat = Beat(0, 0.0, 0.0, has_store=has_store)
        self._sent: Job | None = None
        self._sent_at = self._beat_at = self._spent_until = 0.0
        self._round: object = None
        self._mood: object = None
        self._pulse: object = None

    def is_urgent(self, update: Update) -> bool:
        return _mood(update) != self._mood or (self._beat.full and _pulse(update.report.job) != self._pulse)

    def post(
        self, update: Update, head: Head | None, periods: Periods, period_s: float, watching: bool, now: float
    ) -> None:
        job, beat = update.report.job, self._beat
        full = update.troubled or update.quiet or update.report.finished or bool(head and head.attentive)
        still = self._sent is not None and _still_holds(self._sent, now - self._sent_at, job)
        changed = not (still and self._sent and _details(self._sent) == _details(job))
        asked = head and (head.leader, head.round)
        urgent = _mood(update) != self._mood or (full and not beat.full)
        may_report = now - self._sent_at >= 0.2 and self._spent_until - now <= (_BURST - 1) * periods.report_s
        if urgent or asked != self._round or (changed and (full or beat.full) and may_report):
            stacks = bool(head and head.watched)
            self._board.put(report_key(self._node), pack(_trimmed(update, full, stacks), compressed=True))
            if self._sent is None or (asked != self._round and head and head.lacks_nodes):
                self._board.enrol(self._node)
            self._spent_until = max(now, self._spent_until) + periods.report_s * (not urgent)
            self._sent, self._sent_at, self._round, self._mood = job, now, asked, _mood(update)
            beat = replace(beat, report_ns=update.report.written_ns, full=full, stacks=stacks)
            still = _still_holds(job, 0.0, job)
        beat = replace(
            beat,
            still=still,
            period_s=period_s,
            troubled=update.troubled,
            unsettled=not update.settled,
            watching=watching,
            left=update.last,
        )
        if beat != self._beat or now - self._beat_at >= 0.7 * period_s or self.is_urgent(update):
            self._beat, self._beat_at, self._pulse = beat, now, _pulse(job)
            age_s = round(now - self._sent_at, 3)
            motions = _motions(self._sent, age_s * still, job) if self._sent and beat.full else ()
            self._board.put(beat_key(self._node), pack(replace(beat, age_s=age_s, motions=motions)))


def _mood(update: Update) -> object:
    """A change of this is reported at once."""
    ends = [(rank.rank, rank.ending, rank.ending and rank.state) for rank in update.report.job.ranks]
    return ends, update.settled, update.last
