"""Which agent reads all the reports and speaks for the job.

Whoever wrote the head last leads. The node that has rank 0 writes it whenever it can; any other only when
the head has stopped changing. So no lock is needed, and a folder serves as well as the store.
"""

import random
from collections.abc import Callable
from dataclasses import replace

from fr_otel.agent.cluster.boards import Board
from fr_otel.agent.cluster.posts import BULLETIN, HEAD, Bulletin, Head, Periods, pack, unpack

# Without a leader, a calm node waits this long: rank 0's is about to come, or the whole job to end.
_VACANT_S = 2.0
_BULLETIN_EVERY_S = 2.0
_HEAD_EVERY_S = 0.4


def _gist(bulletin: Bulletin) -> object:
    verdict = bulletin.verdict
    return verdict and (verdict.kind, verdict.culprits), bulletin.told, bool(bulletin.excuse)


class Leadership:
    """Holds one board's head and bulletin as this node last read or wrote them."""

    def __init__(self, board: Board, node: int, on_garbage: Callable[[], None], now: float) -> None:
        self.leading = False
        self.head: Head | None = None
        self.bulletin = Bulletin()
        self._board = board
        self._node = node
        self._on_garbage = on_garbage
        self._data: bytes | None = None
        self._changed_at = self._round_at = now
        self._bulletin_at = 0.0
        self._bulletin_read = 0

    @property
    def has_other_leader(self) -> bool:
        return self.head is not None and self.head.leader != self._node and not self.head.resigned

    def follow(self, first: bool, may_lead: bool, in_a_hurry: bool, periods: Periods, now: float) -> None:
        """Read the head, and take over or step down if it is time."""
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
            self._write_head(Head(self._node, bulletin=self._bulletin_read), now)
            self.leading, self._round_at = first, now

    def _read(self, data: bytes | None) -> None:
        try:
            self.head = head = unpack(data, Head)
            if head and head.bulletin != self._bulletin_read:
                self._bulletin_read = head.bulletin
                self.bulletin = unpack(self._board.get([BULLETIN])[0], Bulletin, True) or self.bulletin
        except ValueError:
            self.head = None
            self._on_garbage()

    def publish(self, bulletin: Bulletin, wants: Head, periods: Periods, now: float) -> None:
        """`wants` has the head's flags."""
        assert self.head
        head = replace(wants, serial=self.head.serial, round=self.head.round, bulletin=self.head.bulletin)
        attentive, watched, leaving = head.attentive, head.watched, head.resigned
        if bulletin != self.bulletin and (
            leaving or _gist(bulletin) != _gist(self.bulletin) or now - self._bulletin_at >= _BULLETIN_EVERY_S
        ):
            self._board.put(BULLETIN, pack(bulletin, compressed=True))
            self.bulletin, self._bulletin_at = bulletin, now
            self._bulletin_read = random.SystemRandom().getrandbits(30)
            head = replace(head, bulletin=self._bulletin_read)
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
