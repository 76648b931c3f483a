"""Which agent reads all the reports and speaks for the job.

Whoever wrote the head last leads. The node that has rank 0 writes it whenever it can; any other only when
the head has stopped changing. So no lock is needed, and a folder serves as well as the store.
"""

import zlib
from collections.abc import Callable
from dataclasses import replace

from fr_otel.agent.cluster.boards import Board
from fr_otel.agent.cluster.posts import HEAD, LEADER_STATE, Head, LeaderState, Periods, pack, unpack

# Without a leader, a calm node waits this long: rank 0's is about to come, or the whole job to end.
_VACANT_S = 2.0
_LEADER_STATE_EVERY_S = 2.0
_HEAD_EVERY_S = 0.4


def _gist(leader_state: LeaderState) -> object:
    verdict = leader_state.verdict
    judged = verdict and (verdict.awaited, verdict.proof, verdict.activity, verdict.severity)
    return (
        verdict and (verdict.kind, verdict.culprits, bool(verdict.excuse), bool(verdict.out_of_step)),
        judged,
        leader_state.told,
    )


class Leadership:
    """Holds one board's head and leader state as this node last read or wrote them."""

    def __init__(self, board: Board, node: int, on_garbage: Callable[[], None], now: float) -> None:
        self.leading = False
        self.head: Head | None = None
        self.leader_state = LeaderState()
        self._board = board
        self._node = node
        self._on_garbage = on_garbage
        self._data: bytes | None = None
        self._changed_at = self._round_at = now
        self._state_at = 0.0
        self._state_read = 0

    @property
    def has_other_leader(self) -> bool:
        return self.head is not None and self.head.leader != self._node and not self.head.resigned

    def follow(self, first: bool, may_lead: bool, in_a_hurry: bool, periods: Periods, now: float) -> None:
        """Reads the head, and take over or step down if it is time."""
        (data,) = self._board.get([HEAD])
        if data != self._data:
            self._data, self._changed_at, self.leading = data, now, False
            self._read(data)
        elif self.head and self.head.leader == self._node and not self.head.resigned:
            self.leading = may_lead or self.leading
        if self.leading or not may_lead:
            return
        vacant = self.head is None or self.head.resigned
        patience_s = (0.0 if in_a_hurry else _VACANT_S) if vacant else periods.patience_s
        if first or now - self._changed_at >= patience_s:
            # Others may claim at the same time. The one whose head is still there at its next turn leads.
            self._write_head(Head(self._node, leader_state=self._state_read), now)
            self.leading, self._round_at = first, now

    def _read(self, data: bytes | None) -> None:
        try:
            self.head = head = unpack(data, Head)
            if head and head.leader_state != self._state_read:
                self._state_read = head.leader_state
                self.leader_state = (
                    unpack(self._board.get([LEADER_STATE])[0], LeaderState, True) or self.leader_state
                )
        except ValueError:
            self.head = None
            self._on_garbage()

    def publish(self, leader_state: LeaderState, wants: Head, periods: Periods, now: float) -> None:
        """Writes the leader's state and a new head, with the flags of `wants`."""
        assert self.head
        head = replace(
            wants, serial=self.head.serial, round=self.head.round, leader_state=self.head.leader_state
        )
        attentive, watched, leaving = head.attentive, head.watched, head.resigned
        # All nodes fetch it when it changes, and in a hang its ages always do.
        is_old = now - self._state_at >= max(_LEADER_STATE_EVERY_S, periods.calm_s)
        if leader_state != self.leader_state and (
            leaving or _gist(leader_state) != _gist(self.leader_state) or is_old
        ):
            data = pack(leader_state, compressed=True)
            self._board.put(LEADER_STATE, data)
            self.leader_state, self._state_at = leader_state, now
            self._state_read = zlib.crc32(data)
            head = replace(head, leader_state=self._state_read)
        round_s = periods.watched_round_s if watched else periods.round_s
        if watched > self.head.watched or (
            now - self._round_at >= round_s and (watched or head.lacks_nodes or not attentive)
        ):
            head, self._round_at = replace(head, round=head.round + 1), now
        if head != self.head or now - self._changed_at >= _HEAD_EVERY_S:
            self._write_head(head, now)
        self.leading = not leaving

    def _write_head(self, head: Head, now: float) -> None:
        self.head = replace(head, serial=head.serial + 1)
        self._data, self._changed_at = pack(self.head), now
        self._board.put(HEAD, self._data)
