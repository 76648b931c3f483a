"""The roles of one run take turns, so a rank that stands still may only be waiting for its turn. Pure.

Movement follows the wait into another world, as it does into a thread or a child: a rank that may be waiting
for another role moves while that role does. A server that waits for requests needs no other role for that.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from fr_otel.diagnosis.indexed_job import DEAD
from fr_otel.diagnosis.stacks import has_no_command, waits_for_a_child, waits_for_a_thread, waits_for_commands
from fr_otel.model.record import Status
from fr_otel.model.snapshot import Job, Listening, RankSnapshot, RankState, World

_FOR_REQUESTS = "it waits for requests"


def live(ranks: Collection[RankSnapshot]) -> list[RankSnapshot]:
    """Returns the ranks whose processes live. One that is between two default groups counts as exiting."""
    return [
        rank for rank in ranks if rank.pid and (rank.exiting or rank.state not in (*DEAD, RankState.LOST))
    ]


def live_worlds(job: Job) -> list[World]:
    return [world for world in job.others if not world.unheard and live(world.ranks)]


def _still_s(ranks: Collection[RankSnapshot]) -> float:
    return min((0.0 if rank.excuse else rank.idle_s or 0.0 for rank in live(ranks)), default=math.inf)


def moves(ranks: Collection[RankSnapshot], limit_s: float) -> bool:
    return _still_s(ranks) < limit_s


def trains(ranks: Collection[RankSnapshot]) -> bool:
    return any(rank.step is not None for rank in ranks)


def is_in_no_op(rank: RankSnapshot) -> bool:
    idle = {view.key for view in rank.groups if view.idle}
    return all(record.status is not Status.OPEN or record.group in idle for record in rank.records)


def serves(rank: RankSnapshot) -> bool:
    """Whether it waits for a connection, or for its other threads while one of those does."""
    takes_from_a_thread = waits_for_a_thread(rank.stack) and not waits_for_a_child(rank.stack)
    return rank.listening is Listening.TRAINING_THREAD or bool(rank.listening and takes_from_a_thread)


def serving(ranks: Collection[RankSnapshot]) -> set[int]:
    """Returns the ranks of a world that wait for requests. In a world that trains, none does."""
    return set() if trains(ranks) else {rank.rank for rank in live(ranks) if serves(rank)}


def is_a_server(job: Job) -> bool:
    """Whether the world serves requests. Its pace is then that of its clients, and no rank is slow."""
    return any(rank.has_served for rank in job.ranks) and not trains(job.ranks)


def _has_work(ranks: Collection[RankSnapshot]) -> bool:
    """Whether a world is in the middle of something, and does not merely wait for requests or commands."""
    return not serving(ranks) and not all(has_no_command(rank.stack) for rank in live(ranks))


def all_stand_still(job: Job) -> bool:
    """Whether the run has several worlds, none of which moves, though one has work to do."""
    others = live_worlds(job)
    every = [job.ranks, *(world.ranks for world in others)]
    is_still = not any(moves(ranks, job.limits.stall_s) for ranks in every)
    is_still &= not any(world.sees_movement for world in others)
    return bool(others) and is_still and any(map(_has_work, every))


def _may_wait_for_a_role(rank: RankSnapshot) -> bool:
    """Whether the rank could be waiting for another role.

    One long sleep waits for nothing, and nor does a rank that is stopped or has an exception in hand.
    """
    is_free = rank.exiting or rank.state in (RankState.RUNNING, RankState.NOT_STARTED)
    is_free &= not (rank.sleeps_on or rank.handling or rank.dead_thread)
    return is_free and rank.idle_s is not None and not rank.working and is_in_no_op(rank)


def _moving_roles(job: Job, rank: RankSnapshot, besides: Collection[World]) -> Iterator[World]:
    """Yields the moving worlds that the rank may be waiting for.

    Two worlds that both train are replicas or separate jobs, unless the rank is seen to wait for input.
    """
    waits_for_input = rank.listening is Listening.TRAINING_THREAD or rank.peer or waits_for_commands(rank)
    for world in live_worlds(job):
        is_another_role = waits_for_input or not (trains(job.ranks) and trains(world.ranks))
        is_moving = world.sees_movement or moves(world.ranks, job.limits.stall_s)
        if is_another_role and is_moving and not any(world is other for other in besides):
            yield world


def with_roles(job: Job, in_the_wait: Collection[World] | None = None) -> Job:
    """Returns the job, in which each rank moves that may be waiting for requests or for a role that moves.

    `in_the_wait` are the worlds that wait in a shared group. They are not what anybody is waiting for, and
    while they wait, a server has something to do.
    """
    has_listeners = any(rank.listening for rank in job.ranks)
    if not (job.others or has_listeners):
        return job
    # Where every role has stopped and no op is open, the servers are part of that standstill.
    is_stuck = all_stand_still(job) and all(map(is_in_no_op, job.ranks))
    servers = set() if in_the_wait is not None or is_stuck else serving(job.ranks)

    def lent(rank: RankSnapshot) -> RankSnapshot:
        if not _may_wait_for_a_role(rank):
            return rank
        if rank.rank in servers:
            return replace(rank, idle_s=0.0, working=True, work=_FOR_REQUESTS)
        if world := next(_moving_roles(job, rank, in_the_wait or ()), None):
            work = f"it may be waiting for another world, {world.program or world.run}, which moves"
            still_s = 0.0 if world.sees_movement else _still_s(world.ranks)
            return replace(rank, idle_s=min(still_s, rank.idle_s or 0.0), working=True, work=work)
        return rank

    return replace(job, ranks=tuple(map(lent, job.ranks)))


def only_await_requests(job: Job, ranks: Collection[int]) -> bool:
    """Whether the training thread of each of these ranks is itself seen to wait for a connection."""
    seen = {rank.rank for rank in job.ranks if rank.listening is Listening.TRAINING_THREAD}
    return bool(ranks) and set(ranks) <= seen & serving(job.ranks)


def may_await_a_still_role(job: Job, ranks: Collection[int]) -> bool:
    """Whether each of these ranks may be waiting for a world that has stopped with work in hand."""
    has_stopped = all_stand_still(job) and any(_has_work(world.ranks) for world in live_worlds(job))
    return has_stopped and all(_may_wait_for_a_role(rank) for rank in job.ranks if rank.rank in ranks)


def asked_world(job: Job, rank: RankSnapshot) -> World | None:
    """Returns the world that listens on the port from which the rank's training thread awaits a reply."""
    port = rank.peer.rpartition(":")[2]
    return next((w for w in live_worlds(job) if port.isdecimal() and int(port) in w.ports), None)
