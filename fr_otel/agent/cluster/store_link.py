"""This node's one connection to the job's store: making it, losing it, and finding the attempt's board."""

import hashlib
import math
import zlib
from urllib.parse import urlsplit

from fr_otel.agent.cluster.boards import StoreBoard, clear
from fr_otel.agent.cluster.posts import HEAD, periods_of
from fr_otel.agent.cluster.tcp_store import TcpStore
from fr_otel.agent.outside import Outside
from fr_otel.diagnosis.indexed_job import last_state
from fr_otel.model.snapshot import Job, RankState
from fr_otel.text import printable

_LONGEST_PAUSE_S = 60.0
_RETRY_REFUSED_S = 1.0
# The job has stopped with the store if it last moved within this long before the store's last answer,
# or this long after its next was due.
_BEFORE_S, _AFTER_S = 1.0, 2.0
# An answer that takes longer shows that the store has stood still.
_SLOW_S = 1.0
# After a broken network has healed, TCP can pause for as long as it was broken, up to this.
_LONGEST_RESEND_S = 120.0


def timeout_s(stall_s: float) -> float:
    """A new connection can hold torch's server for 5 s, which by default must not count as its loss."""
    return min(10.0, max(3.0, stall_s / 3))


class StoreLink:
    """Holds the connection, or why there is none and when to try again."""

    def __init__(self, point: str, timeout_s: float, outside: Outside) -> None:
        """`point` is where the ranks meet, such as tcp://host:port, with #ID for a job that has a prefix."""
        self.address = urlsplit(point).netloc
        self.store: TcpStore | None = None
        self.problem: str | None = None
        # Silence is no proof: before this time, a node may be unheard only because the store was.
        self.trusted_from = -math.inf
        # When it last answered, if its next word was to close the connection.
        self._closed_at: float | None = None
        self._asked_at: float | None = None
        self._point = point
        self._outside = outside
        self._timeout_s = timeout_s
        self._answered_at: float | None = None
        self._retry_at = 0.0
        self._pause_s = 1.0
        self._board: StoreBoard | None = None
        self._pointed_at: str | None = None

    def follow(self, point: str) -> None:
        """The job has remade its default group, and may have closed its store or moved it for that."""
        if point != self._point:
            self.close()
            self._point, self.address = point, urlsplit(point).netloc
        self._retry_at, self._pause_s, self._closed_at, self._pointed_at = 0.0, 0.5, None, None

    def board(self, job: Job, agreed: bool, node: int, now: float) -> StoreBoard | None:
        """The same object for as long as neither the connection nor the attempt changes."""
        self._asked_at = now if self._asked_at is None else self._asked_at
        if self.store is None and now >= self._retry_at:
            where = urlsplit(self._point)
            self.store = self._outside.call(TcpStore, where.hostname or "", where.port or 0, self._timeout_s)
        if self.store is None or self.store.is_silent():
            return None
        # Each node numbers a provisional id by its own folder.
        attempt = job.attempt or "" if agreed else f"0-{(job.attempt or '').partition('-')[2]}"
        # A rank can be held in init_process_group while others are through it, and have agreed on an id.
        if not agreed and (current := self._current(job)):
            theirs = StoreBoard(self.store, current)
            joined = self._board is not None and self._board.attempt == current
            if joined or (theirs.get([HEAD])[0] and node not in theirs.nodes()):
                attempt = current
        if self._board is None or self._board.attempt != attempt:
            self._board = StoreBoard(self.store, attempt)
        return self._board

    def _pointer(self, job: Job) -> str:
        """Returns the key under which this job's nodes find each other.

        Several jobs can share one store. A run's name is provisional too, unless the user gave one.
        """
        run = "" if (job.run or "").startswith("run-") else job.run
        name = ascii((run, urlsplit(self._point).fragment))
        return f"fr_otel/board/{hashlib.sha256(name.encode()).hexdigest()[:8]}"

    def _current(self, job: Job) -> str | None:
        value = self.store.get([self._pointer(job)])[0] if self.store else None
        return printable(value.decode(errors="replace"), 40) if value else None

    def point_to(self, job: Job) -> None:
        """For the leader: make this the current attempt, and remove what an earlier one has left."""
        attempt = job.attempt or ""
        if self.store and self._pointed_at != attempt:
            self._pointed_at, earlier = attempt, self._current(job)
            self.store.set(self._pointer(job), attempt.encode())
            if earlier and earlier.partition("-")[0] != attempt.partition("-")[0]:
                clear(StoreBoard(self.store, earlier))

    def remove_pointer(self, job: Job) -> None:
        if self.store and self._current(job) == job.attempt:
            self.store.delete([self._pointer(job)])

    def note_answer(self, now: float) -> None:
        """The store has answered the first request since `board` was called."""
        waited_s = now - (now if self._asked_at is None else self._asked_at)
        if self._answered_at is not None and (waited_s > _SLOW_S or self.problem):
            self.trusted_from = now + min(waited_s, _LONGEST_RESEND_S)
        self._answered_at, self._asked_at, self._closed_at, self.problem = now, None, None, None

    def note_failure(self, error: OSError | ValueError, node: int, now: float) -> None:
        if self._asked_at is None:
            self._asked_at = self._answered_at
        if self.problem is None and isinstance(error, ConnectionError):
            self._closed_at = self._answered_at
        if self._answered_at is not None:
            self.trusted_from = -math.inf if isinstance(error, ConnectionError) else math.inf
        self.problem = printable(getattr(error, "strerror", None) or str(error), 100)
        # With a number, it is the kernel that has given the connection up.
        if self.store and isinstance(error, TimeoutError) and error.errno is None:
            return
        self.close()
        if isinstance(error, ConnectionRefusedError):
            self._retry_at = now + _RETRY_REFUSED_S
        else:
            # New connections are what costs the store most, so the nodes do not all come back at once.
            self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
            self._retry_at = now + self._pause_s * (1 + zlib.crc32(b"%d" % node) / 2**33)

    def closed_as_the_job_stopped(self, own: Job, now: float, now_ns: int) -> bool:
        """Whether the store's process ended just as this node's ranks stopped or crashed.

        Its node is then the likely cause. Not if they were waiting already, went on, or had ended before.
        """
        closed_at = self._closed_at
        if closed_at is None or any(r.ending and r.state is not RankState.CRASHED for r in own.ranks):
            return False
        # Between two default groups, a job closes the store itself.
        if any(rank.inits > 1 and last_state(rank) is RankState.INITIALIZING for rank in own.ranks):
            return False
        crashed_at = [now - (now_ns - rank.ending.at_ns) / 1e9 for rank in own.ranks if rank.ending]
        moved_at = max(crashed_at or [now - (rank.quiet_s or 0.0) for rank in own.ranks])
        latest = closed_at + periods_of(own, StoreBoard.least_periods_s).calm_s + _AFTER_S
        return closed_at - _BEFORE_S <= moved_at <= latest and min(crashed_at, default=now) >= closed_at

    def close(self) -> None:
        if self.store:
            self.store.close()
        self.store = self._board = None
