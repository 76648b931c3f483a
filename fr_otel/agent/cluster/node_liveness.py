"""Reads every node's posts, and decides which reports hold and which nodes are lost.

No two clocks are compared: a node is silent for as long as this one has read the same beat.
It is lost only if the board has answered all that time, and most other nodes are heard on it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from fr_otel.agent.cluster.boards import Board
from fr_otel.agent.cluster.posts import Beat, Periods, beat_key, report_key, unpack
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.runfolder.layout import NodeReport, Peer
from fr_otel.runfolder.peers import as_seen, lost_after_s

# One turn decodes reports for this long at most, so that the leader's own posts go on.
_DECODING_S = 0.5
_REPORTS_AT_ONCE = 32
# From a rank's move until its node's beat shows it.
_REPORT_LAG_S = 1.5


@dataclass(slots=True)
class _Node:
    data: bytes | None = None
    beat: Beat | None = None
    report: NodeReport | None = None
    report_data: bytes = b""
    fetched_ns: int = -1
    # When its beat was last seen to change, and for how long it has been read unchanged since.
    changed_at: float = 0.0
    silent_s: float = 0.0
    # Its beat has changed while this node watched, so it was alive then.
    alive: bool = False
    # It posts on the board that is in use.
    present: bool = True

    @property
    def grace_s(self) -> float:
        """How late its next beat may be."""
        return 2 * self.beat.period_s + 0.4 if self.beat else 0.0

    @property
    def is_overdue(self) -> bool:
        return self.present and self.silent_s > self.grace_s and not (self.report and self.report.finished)


class Sighting(NamedTuple):
    peer: Peer
    report: NodeReport
    data: bytes


def _least_quiet_s(job: Job) -> float:
    return min((rank.quiet_s or 0.0 for rank in job.ranks), default=0.0)


class NodeLiveness:
    """Holds the other nodes' latest beats and reports. It outlives a change of board."""

    def __init__(self, node: int, on_garbage: Callable[[], None], clock: Callable[[], float]) -> None:
        self._node = node
        self._clock = clock
        self._on_garbage = on_garbage
        self._nodes: dict[int, _Node] = {}
        self._read_at: float | None = None
        self.due_at = 0.0

    @property
    def beats(self) -> list[Beat]:
        """The latest beat of each node that is on the board."""
        return [node.beat for node in self._nodes.values() if node.beat and node.present]

    @property
    def has_backlog(self) -> bool:
        return bool(self._unfetched())

    def change_board(self) -> None:
        self._read_at, self.due_at = None, 0.0
        for node in self._nodes.values():
            node.present = False

    def read(self, board: Board, own: Job, period_s: float, now: float) -> None:
        if now >= self.due_at:
            self._read_beats(board, own, period_s, now)
        until, wanted = self._clock() + _DECODING_S, self._unfetched()
        while wanted and self._clock() < until:
            batch, wanted = wanted[:_REPORTS_AT_ONCE], wanted[_REPORTS_AT_ONCE:]
            for number, data in zip(batch, board.get(list(map(report_key, batch))), strict=True):
                self._take_report(self._nodes[number], data, own)

    def _unfetched(self) -> list[int]:
        return [
            number
            for number, node in self._nodes.items()
            if node.present and node.beat and node.beat.report_ns != node.fetched_ns
        ]

    def _read_beats(self, board: Board, own: Job, period_s: float, now: float) -> None:
        world_size = own.world_size or 0
        present = (node.report for node in self._nodes.values() if node.present and node.report)
        if len(own.ranks) + sum(len(report.job.ranks) for report in present) < world_size:
            for number in board.nodes() - {self._node}:
                if number < world_size:
                    self._nodes.setdefault(number, _Node()).present = True
        # While this agent or the board stood still, nobody could have been heard.
        passed_s = min(now - (self._read_at or now), period_s + 1)
        self._read_at, self.due_at = now, now + 0.7 * period_s
        nodes = {number: node for number, node in self._nodes.items() if node.present}
        for node, data in zip(nodes.values(), board.get(list(map(beat_key, nodes))), strict=True):
            if data in (None, node.data):
                node.silent_s += passed_s
                continue
            node.alive |= node.data is not None
            node.data, node.changed_at, node.silent_s = data, now, 0.0
            try:
                node.beat = unpack(data, Beat)
            except ValueError:
                node.beat = None
                self._on_garbage()

    def _take_report(self, node: _Node, data: bytes | None, own: Job) -> None:
        node.fetched_ns = node.beat.report_ns if node.beat else -1
        try:
            if report := unpack(data, NodeReport, compressed=True):
                if not all(0 <= rank.rank < (own.world_size or 0) for rank in report.job.ranks):
                    raise ValueError("a rank is out of range")
                node.report, node.report_data, node.fetched_ns = report, data or b"", report.written_ns
        except ValueError:
            self._on_garbage()

    def look(
        self, own: Job, troubled: bool, periods: Periods, trusted_s: float, now: float
    ) -> tuple[list[Sighting], bool]:
        """The reports that can be used, and whether a live node's is still awaited.

        In trouble an old report could make its ranks look absent, so it is left out. `trusted_s` is for how
        long all nodes have been able to post.
        """
        # Once ranks here have failed, the launcher is about to end the job, and the store with it.
        failed = any(rank.state is RankState.CRASHED for rank in own.ranks)
        ended = any(rank.ending for rank in own.ranks)
        present = [node for node in self._nodes.values() if node.present]
        few_are_silent = 2 * sum(node.is_overdue for node in present) <= len(present) + 1
        recent_s, lost_s = max(2.5, periods.report_s + 2 * periods.alert_s + 1), lost_after_s(own.limits)
        found, awaited = [], False
        for number, node in self._nodes.items():
            beat, report = node.beat, node.report
            if beat is None or report is None:
                awaited |= node.present and node.silent_s < lost_s
                continue
            # The node may have sent a newer report between the two readings.
            fits = report.written_ns == beat.report_ns
            age_s, unheard_s = beat.age_s * fits, now - node.changed_at
            still_s, motions = age_s * (beat.still and beat.full), beat.motions if fits else ()
            peer = Peer(number, report.written_ns, still_s, age_s - still_s + unheard_s, False, motions)
            limit_s = max(1.4, node.grace_s if failed else max(lost_s, 1.5 * node.grace_s))
            if node.silent_s > limit_s and not report.finished:
                # Its agent may be all that has stopped, so a wait that it has declared runs on.
                left_s = (rank.excuse.remaining_s for rank in as_seen(report, peer) if rank.excuse)
                if few_are_silent and trusted_s > limit_s and (failed or max(left_s, default=0) < unheard_s):
                    found.append(Sighting(replace(peer, lost=True), report, node.report_data))
                continue
            holds = beat.full and node.alive and report.written_ns >= beat.report_ns
            current = report.finished or (holds and (beat.still or age_s + unheard_s < recent_s))
            if report.finished or ((current or not troubled) if node.present else current and ended):
                found.append(Sighting(peer, report, node.report_data))
            awaited |= node.present and troubled and (beat.unsettled or node.is_overdue or not current)
        return found, awaited

    def may_be_behind(self, own: Job, now: float) -> bool:
        """Whether some rank has moved since shortly before the oldest beat of a node that runs."""
        live = [node for node in self._nodes.values() if node.present and node.beat and node.report]
        moves = [now - _least_quiet_s(own)]
        moves += (
            n.changed_at - n.beat.age_s - _least_quiet_s(n.report.job) for n in live if n.beat and n.report
        )
        beats = [n.changed_at for n in live if n.report and not n.report.finished and n.silent_s < 2]
        return max(moves) > min(beats, default=math.inf) - _REPORT_LAG_S

    def store_ranks(self, own: Job, has_store: bool) -> tuple[RankSnapshot, ...]:
        """Returns the ranks of the first node on the store's host, as they would be if it were lost."""
        nodes = [(n.report.job.ranks, n.beat.has_store) for n in self._nodes.values() if n.beat and n.report]
        nodes.append((own.ranks, has_store))
        there = (ranks for ranks, is_there in nodes if is_there and ranks)
        ranks = min(there, key=lambda ranks: ranks[0].rank, default=())
        seen = {rank.rank for known, _ in nodes for rank in known}
        # An earlier node that is not yet seen may be on that host too.
        # After a rank's end, its launcher is expected to leave.
        if not ranks or not seen.issuperset(range(ranks[0].rank)) or any(rank.ending for rank in ranks):
            return ()
        return tuple(RankSnapshot(r.rank, RankState.LOST, r.host, r.pid, r.node, pod=r.pod) for r in ranks)
