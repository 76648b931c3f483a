"""What the ranks' stacks show of their waits. A stack gives an op's call, but no group and no number."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fr_otel.diagnosis.blocked_on import what_holds
from fr_otel.diagnosis.branches import singles_out
from fr_otel.diagnosis.stacks import (
    blocking_call,
    in_distributed,
    is_leaving,
    place_in_code,
    users_frames,
    without_ours,
)
from fr_otel.model.record import UNKNOWN_GROUP, Record, Status
from fr_otel.model.snapshot import Job, RankSnapshot, RankState

# Calls with no frame in torch.distributed that wait for an op, or for the GPU that runs it.
_WAITS_FOR_OPS = re.compile(
    r"torch/autograd/\w+\.py:(_engine_run_backward|backward)$|torch/cuda/\w+\.py:synchronize$"
    r"|torch/nn/parallel/distributed\.py:|torch/futures/"
)
_IN_PYTHON_ITSELF = re.compile(r"/lib/python3[.\dt]*/(?!site-packages|dist-packages)")


def waits_for_others(rank: RankSnapshot) -> bool | None:
    """Returns whether it waits for other ranks. On a GPU any line can, so a user's line does not tell."""
    stack = without_ours(rank.stack)
    if not stack:
        return None
    if what_holds(rank) or is_leaving(rank) or rank.state is RankState.STOPPED:
        return False
    if in_distributed(stack) or _WAITS_FOR_OPS.search(f"{stack[0].file}:{stack[0].function}"):
        return True
    if rank.in_distributed is not None:
        return rank.in_distributed
    on_gloo = rank.groups and all(view.backend == "gloo" for view in rank.groups)
    return False if on_gloo or _IN_PYTHON_ITSELF.search(stack[0].file) else None


def with_waits(job: Job) -> Job:
    """Gives each rank that waits an open op. It needs all the ranks that were read, of every node."""
    read = [rank for rank in job.ranks if without_ours(rank.stack)]
    waits = {rank.rank: waits_for_others(rank) for rank in read}
    moved = {rank.rank for rank in read if rank.stack_unchanged_s == 0}
    # A rank that is awaited may loop where it is stuck, but then those that wait for it stand still.
    if (
        any(rank.quiet_s == 0 for rank in job.ranks)
        or any(map(waits.get, moved))
        or moved == set(waits) != set()
    ):
        return replace(job, ranks=tuple(replace(rank, records=(), quiet_s=0.0) for rank in job.ranks))
    # Ranks are not stuck in their own code at one line all at once, so there they wait for their GPUs.
    for place, count in Counter(place_in_code(rank.stack) for rank in read).most_common(1):
        usual = {rank.rank for rank in read if place_in_code(rank.stack) == place}
        if count > max(1, len(read) / 2) and not usual & moved and waits[min(usual)] is None:
            waits |= dict.fromkeys(usual, True)
    ranks = _with_credible_counts(job.ranks, job.world_size or 0)
    behind = _behind(ranks)
    return replace(job, ranks=tuple(_observed(r, waits.get(r.rank), r.rank in behind) for r in ranks))


def _behind(ranks: Sequence[RankSnapshot]) -> set[int]:
    """Returns the ranks that have launched fewer of a group's ops than another member, by NCCL's counts."""
    counts = [
        (r.rank, v.key, v.entered) for r in ranks for v in r.groups if v.counted and v.entered is not None
    ]
    most = {key: entered for _, key, entered in sorted(counts, key=lambda count: count[2])}
    return {rank for rank, key, entered in counts if entered < most[key]}


def _with_credible_counts(ranks: Sequence[RankSnapshot], world_size: int) -> Sequence[RankSnapshot]:
    """Drops NCCL's counts where they would blame all the others for one rank's lone op."""
    behind = _behind(ranks)
    ahead = (rank for rank in ranks if rank.rank not in behind)
    under_a_test = any(singles_out(branch, [rank.rank]) for rank in ahead for branch in rank.branches)
    if 2 * len(behind) < world_size + (not under_a_test):
        return ranks
    return [replace(r, groups=tuple(replace(view, entered=None) for view in r.groups)) for r in ranks]


def _observed(rank: RankSnapshot, waits: bool | None, is_behind: bool) -> RankSnapshot:
    still_s = rank.stack_unchanged_s
    if rank.idle_s is None and still_s is not None:
        # Only its stack shows whether it moves.
        rank = replace(rank, working=still_s == 0, idle_s=still_s)
    if not waits:
        return replace(rank, records=(), in_distributed=waits)
    start_ns = rank.records[0].start_ns if rank.records else time.time_ns() - int((still_s or 0.0) * 1e9)
    op = Record(
        UNKNOWN_GROUP,
        blocking_call(rank.stack) or "",
        0,
        status=Status.OPEN,
        start_ns=start_ns,
        site=next(iter(users_frames(rank.stack)), None),
        age_s=still_s,
    )
    # It spins while it waits, which is no movement.
    return replace(
        rank, records=() if is_behind else (op,), in_distributed=True, working=False, work="", idle_s=still_s
    )
