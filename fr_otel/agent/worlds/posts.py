"""What the agents of different worlds tell each other. What is read is untrusted, and is cut down too."""

from dataclasses import dataclass, replace

from fr_otel.diagnosis.roles import is_in_no_op
from fr_otel.model.record import Kind, Record, Status
from fr_otel.model.snapshot import Ending, GroupView, RankSnapshot, RankState, World
from fr_otel.runfolder import files
from fr_otel.text import MOST_RANKS

MOST_RANKS_TOLD = 512
MOST_TAGS = 64
_MOST_BYTES = 4 << 20
_MOST_HELPERS = 3
_MOST_FRAMES, _MOST_OPEN, _MOST_GROUPS, _MOST_SHARED, _MOST_PORTS = 40, 8, 32, 16, 256


@dataclass(frozen=True, slots=True)
class Post:
    world: World
    # A post may be in several places, and an older one in some.
    written_ns: int
    # Worlds that have one of these in common belong to one run: its name, a group's id, a world's number.
    tags: tuple[str, ...] = ()
    # The ports of its own host that it is connected to.
    connected: tuple[int, ...] = ()
    # The numbers of the worlds of its run that it sees move.
    moving: tuple[int, ...] = ()
    # One of its ranks stands still, so it wants to hear from the other worlds.
    asks: bool = False
    # When its next post is due.
    period_s: float = 1.0


def _small_record(record: Record) -> Record:
    return record._replace(error=None, step=None, backward=None)


def _groups_and_records(rank: RankSnapshot) -> tuple[tuple[GroupView, ...], tuple[Record, ...]]:
    """Returns the open ops, and on each shared group the last collective and last message to each member."""
    shared = [view for view in rank.groups if view.shared][-_MOST_SHARED:]
    keys = {view.key for view in shared}
    waits = [record for record in rank.records if record.status is Status.OPEN][:_MOST_OPEN]
    ended = {
        (r.group, r.kind, r.peer, r.peer_member): r
        for r in rank.records
        if r.status is not Status.OPEN and (r.group in keys or r.kind is not Kind.COLLECTIVE)
    }
    own = [view for view in rank.groups if not view.shared]
    views = (*own[:1], *own[1:][-_MOST_GROUPS:], *shared)
    return views, tuple(map(_small_record, (*list(ended.values())[-_MOST_SHARED:], *waits)))


def _small_rank(rank: RankSnapshot) -> RankSnapshot:
    """Returns a snapshot that has, of the job's text, only names of functions, files and groups."""
    groups, records = _groups_and_records(rank)
    ending = rank.ending
    return RankSnapshot(
        rank.rank,
        RankState.RUNNING if rank.state is RankState.DUMPED else rank.state,
        rank.host,
        rank.pid,
        groups=groups,
        records=records,
        records_current=rank.records_current,
        sees_p2p=rank.sees_p2p,
        quiet_s=rank.quiet_s,
        stack=(ending.traceback if ending and ending.traceback else rank.stack)[:_MOST_FRAMES],
        stack_unchanged_s=rank.stack_unchanged_s,
        excuse=rank.excuse and replace(rank.excuse, reason=""),
        ending=ending and Ending(ending.at_ns, ending.exit_code, ending.signal),
        step=rank.step,
        exiting=rank.exiting,
        idle_s=rank.idle_s,
        working=rank.working,
        work=rank.work,
        thread_state=rank.thread_state,
        listening=rank.listening,
        helpers=tuple(stack[:_MOST_FRAMES] for stack in rank.helpers[:_MOST_HELPERS]),
    )


def small(world: World) -> World:
    """Cuts a large world down to the members of shared groups, and then the ranks that may be awaited."""
    ranks = {rank.rank: rank for rank in world.ranks if 0 <= rank.rank < MOST_RANKS}.values()
    first = sorted(ranks, key=lambda r: (not any(view.shared for view in r.groups), not is_in_no_op(r)))
    kept = sorted(first[:MOST_RANKS_TOLD], key=lambda rank: rank.rank)
    return replace(world, ranks=tuple(map(_small_rank, kept)), ports=world.ports[:_MOST_PORTS], unheard=False)


def pack(post: Post) -> bytes:
    return files.pack(post, compressed=True)


def unpack(data: bytes) -> Post:
    """Raises ValueError on garbage."""
    post = files.unpack(data, Post, True, _MOST_BYTES)
    return replace(post, world=small(post.world), tags=post.tags[:MOST_TAGS])
