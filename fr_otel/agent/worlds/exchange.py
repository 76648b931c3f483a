"""One world's turns at the places where worlds meet: it reads the others' posts, and posts its own.

In a group's store it always posts. In a folder it posts only while some world stands still and asks.
"""

import contextlib
import os
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

from fr_otel.agent.cluster.boards import Board
from fr_otel.agent.cluster.posts import beat_key
from fr_otel.agent.outside import Outside
from fr_otel.agent.ranks.movement import sample_after_s
from fr_otel.agent.worlds import posts
from fr_otel.agent.worlds.places import Address, Stores, folders_of_worlds
from fr_otel.agent.worlds.posts import MOST_TAGS, Post
from fr_otel.diagnosis import roles
from fr_otel.diagnosis.indexed_job import DEAD
from fr_otel.host.ports import Ports, ports_of
from fr_otel.launchers import find_allocation
from fr_otel.model.snapshot import Job, World

_MOST_WORLDS = 64
# A post that has not changed for this many of its periods, or at least this long, no longer holds.
_MISSED, _LEAST_UNHEARD_S, _LONGEST_PERIOD_S = 4, 10.0, 60.0
# After this long a post is forgotten, and removed.
_FORGET_S = 3600.0
_PORTS_EVERY = 3


class Turn(NamedTuple):
    # As much of the job as this node sees.
    job: Job
    # Whether this node speaks for its world. If not, it only needs the groups' tokens.
    speaks: bool
    # This node's ranks, and the process that has started them.
    pids: tuple[int, ...]
    launcher_pid: int
    program: str
    period_s: float
    last: bool


@dataclass(slots=True)
class _Heard:
    post: Post
    data: bytes
    changed_at: float
    is_on_this_host: bool = False
    # It has been found to belong to this run, which then holds for good.
    is_kin: bool = False

    def holds(self, now: float) -> bool:
        period_s = min(self.post.period_s, _LONGEST_PERIOD_S)
        return now - self.changed_at < max(_LEAST_UNHEARD_S, _MISSED * period_s)

    @property
    def has_ended(self) -> bool:
        return all(rank.state in DEAD and not rank.exiting for rank in self.post.world.ranks)


def number_of(job: Job) -> int:
    """Returns what a world is known by on a board."""
    return zlib.crc32(ascii((job.run, job.attempt)).encode()) % 10_000_000


class WorldExchange:
    """Holds the places, and the latest post of each other world. Only one thread at a time calls it."""

    def __init__(self, evidence_dir: str, uses_stores: bool, outside: Outside) -> None:
        self.others: tuple[World, ...] = ()
        # By a shared group's key: its token, or None where there is none to be had.
        self.tokens: dict[str, str | None] = {}
        self._evidence_dir = evidence_dir
        self._uses_stores = uses_stores
        self._outside = outside
        self._stores = Stores(outside)
        self._folders: tuple[tuple[str, ...], list[Board]] | None = None
        self._heard: dict[int, _Heard] = {}
        self._groups: dict[str, None] = {}
        # The numbers under which this world has posted, and the folders that have its post.
        self._numbers: set[int] = set()
        self._posted: set[Board] = set()
        self._ports, self._turns = Ports(), 0

    def turn(self, turn: Turn) -> None:
        job, number = turn.job, number_of(turn.job)
        self._follow_groups(job)
        if not turn.speaks:
            self.others = ()
            return
        self._numbers.add(number)
        self._turns += 1
        names = tuple(filter(None, (None if (job.run or "run-").startswith("run-") else job.run,)))
        shared_name, local_name = find_allocation(os.environ)
        folders = self._folders_for((*names, *filter(None, [shared_name])))
        for address, board in self._stores.boards():
            try:
                self._read(board, False)
            except (OSError, ValueError) as error:
                self._stores.note_failure(address, error)
        for board in folders:
            with contextlib.suppress(OSError):
                self._read(board, board is folders[0])
        after_s = sample_after_s(job.limits.stall_s)
        asks = any((rank.idle_s or 0.0) >= after_s for rank in roles.live(job.ranks))
        tags = (*names, *filter(None, (shared_name, local_name)), *list(self._groups)[-MOST_TAGS // 2 :])
        is_asked = self._find_kin(turn, number, {*tags, str(number)}, asks)
        self._post(turn, number, tags, asks, folders if asks or is_asked else [])

    def _follow_groups(self, job: Job) -> None:
        tokens = {}
        for rank in job.ranks:
            for view in rank.groups:
                if view.shared is None or view.key in tokens:
                    continue
                self._groups[view.shared.id] = None
                address, is_new = _address(view.shared.host, view.shared.port, rank.host, job), False
                if self._uses_stores and view.shared.port and not view.shared.destroyed:
                    is_new = view.key not in self.tokens
                    self._stores.connect(address, is_new)
                known = self.tokens.get(view.key)
                tokens[view.key] = self._stores.token(address, view.shared.id) if is_new else known
        self.tokens = tokens
        self._groups = dict.fromkeys(list(self._groups)[-MOST_TAGS:])

    def _folders_for(self, names: tuple[str, ...]) -> list[Board]:
        if self._folders is None or self._folders[0] != names:
            self._folders = names, []
            with contextlib.suppress(OSError):
                self._folders = names, self._outside.call(folders_of_worlds, self._evidence_dir, names)
        return self._folders[1]

    def _read(self, board: Board, is_on_this_host: bool) -> None:
        """The worlds of this run come first, where there are too many."""
        listed = board.nodes() - self._numbers
        numbers = sorted(listed, key=lambda n: not (n in self._heard and self._heard[n].is_kin))[
            :_MOST_WORLDS
        ]
        now, now_ns = self._outside.now(), self._outside.now_ns()
        for number, data in zip(numbers, board.get(list(map(beat_key, numbers))), strict=True):
            heard = self._heard.get(number)
            if data and not (heard and heard.data == data):
                with contextlib.suppress(ValueError):
                    post = posts.unpack(data)
                    if heard is None:
                        # Until a post is seen to change, only the clocks tell its age.
                        age_s = abs(now_ns - post.written_ns) / 1e9
                        heard = self._heard[number] = _Heard(post, data, now - age_s)
                    elif post.written_ns > heard.post.written_ns:
                        heard.post, heard.data, heard.changed_at = post, data, now
            if heard and data:
                heard.is_on_this_host |= is_on_this_host
                if now - heard.changed_at > _FORGET_S:
                    board.remove([beat_key(number)])

    def _find_kin(self, turn: Turn, number: int, tags: set[str], asks: bool) -> bool:
        """Sets `others`. Returns whether a world asks that is, or may be, of this run."""
        now = self._outside.now()
        newest = sorted(self._heard.items(), key=lambda item: (item[1].is_kin, item[1].changed_at))
        self._heard = {n: h for n, h in newest[-2 * _MOST_WORLDS :] if now - h.changed_at < 2 * _FORGET_S}
        fresh = [heard for heard in self._heard.values() if heard.holds(now)]
        asking = [heard for heard in fresh if heard.post.asks]
        if fresh and (asks or asking) and (self._turns % _PORTS_EVERY == 0 or not self._ports.listening):
            self._ports = self._outside.call(ports_of, turn.pids, turn.launcher_pid)
        for heard in self._heard.values():
            post = heard.post
            is_connected = set(post.connected) & set(self._ports.listening)
            is_connected |= set(post.world.ports) & set(self._ports.connected)
            is_near = heard.is_on_this_host and heard.holds(now)
            heard.is_kin |= not tags.isdisjoint(post.tags) or (is_near and bool(is_connected))
        self.others = tuple(
            replace(
                heard.post.world,
                sees_movement=any(other != number for other in heard.post.moving),
                unheard=not (heard.holds(now) or heard.has_ended),
            )
            for _, heard in sorted(self._heard.items())
            if heard.is_kin
        )[:_MOST_WORLDS]
        return any(heard.is_kin or heard.is_on_this_host for heard in asking)

    def _post(self, turn: Turn, number: int, tags: tuple[str, ...], asks: bool, folders: list[Board]) -> None:
        job, now, key = turn.job, self._outside.now(), beat_key(number)
        kin = {n: heard for n, heard in self._heard.items() if heard.is_kin and heard.holds(now)}
        # Its end must be found by those that have yet to miss it, also where the store goes with it.
        if turn.last:
            folders = self._folders[1] if self._folders and any(not h.has_ended for h in kin.values()) else []
        for board in self._posted.difference(folders):
            self._withdraw_from(board)
        stores = list(self._stores.boards())
        if not (stores or folders):
            return
        aborts = job.limits.abort_s is not None
        world = World(
            job.run or "", job.attempt or "", turn.program, job.ranks, self._ports.listening, aborts
        )
        data = posts.pack(
            Post(
                posts.small(world),
                self._outside.now_ns(),
                (*tags, *map(str, kin))[:MOST_TAGS],
                self._ports.connected,
                tuple(
                    n for n, heard in kin.items() if roles.moves(heard.post.world.ranks, job.limits.stall_s)
                ),
                asks and not turn.last,
                turn.period_s,
            )
        )
        for address, board in stores:
            try:
                board.put(key, data)
                board.enrol(number)
            except (OSError, ValueError) as error:
                self._stores.note_failure(address, error)
        for board in folders:
            with contextlib.suppress(OSError):
                self._posted.add(board)
                board.put(key, data)

    def _withdraw_from(self, board: Board) -> None:
        """It takes the last posts of the run's worlds that have ended along."""
        self._posted.discard(board)
        ended = [number for number, heard in self._heard.items() if heard.is_kin and heard.has_ended]
        with contextlib.suppress(OSError):
            board.remove(list(map(beat_key, (*self._numbers, *ended))))

    def close(self) -> None:
        self._stores.close()


def _address(host: str, port: int, member_host: str | None, job: Job) -> Address:
    """A member on another node may know the store by a name that means that node."""
    means_itself = host in ("", "localhost", "0.0.0.0", "::", "::1") or host.startswith("127.")
    is_elsewhere = member_host and len({rank.host for rank in job.ranks}) > 1
    return (member_host or "") if means_itself and is_elsewhere else host or "localhost", port
