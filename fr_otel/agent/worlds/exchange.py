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
from fr_otel.agent.worlds.places import Stores, folders_of_worlds
from fr_otel.agent.worlds.posts import MOST_TAGS, Post
from fr_otel.diagnosis import roles
from fr_otel.diagnosis.indexed_job import DEAD
from fr_otel.host.ports import Ports, ports_of
from fr_otel.launchers import find_allocation
from fr_otel.model.snapshot import Job, RankSnapshot, World

_MOST_WORLDS = 64
# A post that has not changed for this many of its periods, or at least this long, no longer holds.
_MISSED, _LEAST_UNHEARD_S, _LONGEST_PERIOD_S = 4, 10.0, 60.0
# After this long a post is forgotten.
_FORGET_S = 3600.0
_PORTS_EVERY = 3


class Turn(NamedTuple):
    # As much of the job as this node sees.
    job: Job
    # Whether this node speaks for its world. If not, it only needs the groups' tokens.
    speaks: bool
    # This node's ranks, and the process that has started them.
    own: tuple[RankSnapshot, ...]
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


def _first_process(world: World) -> object:
    return next(((rank.host, rank.pid) for rank in world.ranks if rank.pid), (world.run, world.attempt))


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
        # Of its last post. It rises even if the clock is set back.
        self._written_ns = 0

    def turn(self, turn: Turn) -> None:
        job, number = turn.job, number_of(turn.job)
        self._follow_groups(turn)
        if not turn.speaks:
            self.others = ()
            return
        self._numbers.add(number)
        self._turns += 1
        # A name that fr-otel has made up is no other world's.
        names = (job.run,) if job.run and not job.run.startswith("run-") else ()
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
        asks = any(max(rank.idle_s or 0.0, rank.longest_wait_s) >= after_s for rank in roles.live(job.ranks))
        tags = (*names, *filter(None, (shared_name, local_name)), *self._groups)
        is_asked = self._find_kin(turn, number, {*tags, str(number)}, asks)
        self._post(turn, number, tags, asks, folders if asks or is_asked else [])

    def _follow_groups(self, turn: Turn) -> None:
        """Connects to the shared groups' stores.

        It does so only where this node's own ranks have, since other nodes' reports may be forged.
        """
        ids = (view.shared.id for rank in turn.job.ranks for view in rank.groups if view.shared)
        self._groups = dict.fromkeys(list(self._groups | dict.fromkeys(ids))[-MOST_TAGS // 2 :])
        tokens = {}
        for key, shared in {v.key: v.shared for rank in turn.own for v in rank.groups if v.shared}.items():
            tokens[key], address = self.tokens.get(key), (shared.host or "localhost", shared.port)
            if self._uses_stores and shared.port and not shared.destroyed:
                self._stores.connect(address, is_new=key not in self.tokens)
                tokens[key] = tokens[key] or self._stores.token(address, shared.id)
        self.tokens = tokens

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
        for number, data in zip(numbers, board.get(list(map(beat_key, numbers))), strict=True):
            heard = self._heard.get(number)
            if data and not (heard and heard.data == data):
                with contextlib.suppress(ValueError):
                    self._hear(number, data)
            if data and number in self._heard:
                self._heard[number].is_on_this_host |= is_on_this_host

    def _hear(self, number: int, data: bytes) -> None:
        post, heard, now = posts.unpack(data), self._heard.get(number), self._outside.now()
        # Until a post is seen to change, only the clocks tell its age.
        age_s = abs(self._outside.now_ns() - post.written_ns) / 1e9
        if heard is None:
            self._heard[number] = _Heard(post, data, now - min(age_s, _FORGET_S / 2))
        elif post.written_ns > heard.post.written_ns or (age_s < _LEAST_UNHEARD_S and not heard.holds(now)):
            heard.post, heard.data, heard.changed_at = post, data, now

    def _find_kin(self, turn: Turn, number: int, tags: set[str], asks: bool) -> bool:
        """Sets `others`. Returns whether a world asks that is, or may be, of this run."""
        now = self._outside.now()
        newest = sorted(self._heard.items(), key=lambda item: (item[1].is_kin, item[1].changed_at))
        self._heard = {n: h for n, h in newest[-2 * _MOST_WORLDS :] if now - h.changed_at < _FORGET_S}
        fresh = [heard for heard in self._heard.values() if heard.holds(now)]
        asking = [heard for heard in fresh if heard.post.asks]
        if fresh and (asks or asking) and (self._turns % _PORTS_EVERY == 0 or not self._ports.listening):
            pids = tuple(rank.pid for rank in turn.own if rank.pid)
            self._ports = self._outside.call(ports_of, pids, turn.launcher_pid)
        for heard in self._heard.values():
            post = heard.post
            is_connected = set(post.connected) & set(self._ports.listening)
            is_connected |= set(post.world.ports) & set(self._ports.connected)
            is_near = heard.is_on_this_host and heard.holds(now)
            heard.is_kin |= not tags.isdisjoint(post.tags) or (is_near and bool(is_connected))
        # A world whose ranks have since agreed on its name has posted under two.
        in_order = sorted(self._heard.values(), key=lambda heard: heard.post.written_ns)
        kin = {_first_process(heard.post.world): heard for heard in in_order if heard.is_kin}
        self.others = tuple(
            replace(
                heard.post.world,
                sees_movement=any(other != number for other in heard.post.moving),
                unheard=not (heard.holds(now) or heard.has_ended),
            )
            for heard in sorted(
                list(kin.values())[-_MOST_WORLDS:], key=lambda heard: heard.post.world.attempt
            )
        )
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
        ranks = tuple(replace(rank, exiting=False) for rank in job.ranks) if turn.last else job.ranks
        world = World(job.run or "", job.attempt or "", turn.program, ranks, self._ports.listening, aborts)
        self._written_ns = max(self._written_ns + 1, self._outside.now_ns())
        data = posts.pack(
            Post(
                posts.small(world),
                self._written_ns,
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
        """Removes this world's post, and the last posts of the run's worlds that have ended."""
        self._posted.discard(board)
        ended = [number for number, heard in self._heard.items() if heard.is_kin and heard.has_ended]
        with contextlib.suppress(OSError):
            board.remove(list(map(beat_key, (*self._numbers, *ended))))

    def close(self) -> None:
        self._stores.close()
