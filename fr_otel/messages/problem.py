"""Makes a message's first row, which says who is at fault or awaited, or else what does not finish."""

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.ops import INIT
from fr_otel.messages import (
    culprits,
    from_logs_and_stacks,
    other_worlds,
    sides,
    straggler_words,
    waits,
    wording,
)
from fr_otel.model.record import REPLAY, Kind, Stage
from fr_otel.model.snapshot import RankState, Source
from fr_otel.model.verdict import Verdict, VerdictKind

_MOST_SHOWN = 4


def describe(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    kind = verdict.kind
    if kind is VerdictKind.PAUSED:
        return waits.awaited(indexed, verdict)
    if kind is VerdictKind.DEADLOCK and verdict.outsiders:
        return ["the worlds wait for each other: they issued ops in different orders, or one skipped an op"]
    if kind is VerdictKind.MISMATCH and not (verdict.stalls or verdict.mismatch):
        return (
            from_logs_and_stacks.other_call(indexed, verdict)
            if indexed.job.source is not Source.RECORDS
            else []
        )
    if kind in (VerdictKind.MISMATCH, VerdictKind.DEADLOCK):
        return sides.describe(indexed, verdict)
    if kind is VerdictKind.ALL_STUCK:
        return [] if verdict.stalls else ["no rank is in an op, and none moves or works"]
    is_a_link = verdict.cause is not None and verdict.cause.name == "link"
    if verdict.culprits and (verdict.links or (is_a_link and kind is VerdictKind.ALL_WAITING)):
        return [f"{wording.who_all(indexed, verdict.culprits)}: the host is cut off from the others"]
    if kind is VerdictKind.ALL_WAITING and verdict.culprits:
        return [f"{wording.who_all(indexed, verdict.culprits)}: the host reports a fault while all wait"]
    if kind is VerdictKind.ALL_WAITING:
        return [_all_waiting(indexed, verdict)] if verdict.stalls else []
    if kind is VerdictKind.STRAGGLER:
        return straggler_words.describe(indexed, verdict)
    if verdict.failed_alike:
        return culprits.failed_alike(indexed, verdict)
    lines = culprits.describe(indexed, verdict)
    crashed = (rank for rank in indexed.ranks.values() if rank.state is RankState.CRASHED)
    ends = {rank.rank: rank.ending for rank in crashed if rank.ending}
    if kind is VerdictKind.CRASHED and ends and verdict.stalls and not lines:
        first = min(ends, key=lambda rank: ends[rank].at_ns)
        lines.append(f"{wording.who(indexed, first)} {culprits.how_it_ended(ends[first])}")
    if not (verdict.culprits or other_worlds.has_culprit(verdict)) and verdict.stalls:
        inside: dict[str, set[int]] = {}
        for stall in verdict.stalls:
            inside.setdefault(wording.op(indexed, stall.record), set()).update(stall.waiting)
        shown = list(inside.items())[: 1 if indexed.on_record else _MOST_SHOWN]
        lines += [f"{op} does not finish on {wording.ranks(ranks)}" for op, ranks in shown]
    return lines


def _all_waiting(indexed: IndexedJob, verdict: Verdict) -> str:
    """Describes an op that all are in. It suspects the network only if all are known to have started it."""
    stall = verdict.stalls[0]
    op = wording.op(indexed, stall.record)
    everyone = "every member" if stall.record.kind is Kind.COLLECTIVE else "both ends"
    some_have_finished = verdict.suspects and len(stall.waiting) < len(stall.members)
    end = "not all have finished" if some_have_finished else "none has finished"
    heads = [indexed.head(rank) for rank in stall.waiting]
    stages = {head and head.stage for head in heads}
    if verdict.links and stall.absent:
        return f"{op} waits for {wording.ranks(stall.absent)}, where an earlier op has not finished"
    if verdict.links or (verdict.cause and verdict.cause.name not in ("unknown", "link")):
        return f"{everyone} entered {op} and {end}"
    if stages == {Stage.CONNECTING}:
        return f"{everyone} came to {op}, but they cannot connect: suspect the network or its settings"
    if indexed.backend(stall.record) == "gloo" or stall.record.op == INIT:
        return f"{everyone} entered {op} and {end}: suspect the network or a device"
    if stages == {Stage.STARTED} and stall.record.op == REPLAY:
        return f"every GPU is inside {op}: any kernel of the graph may be stuck, on any GPU, or the network"
    if stages == {Stage.STARTED}:
        return f"every GPU has reached {op} and {end}: suspect the network or a device"
    if stages == {Stage.QUEUED}:
        return f"{everyone} queued {op}, but no GPU has reached it: all are still computing"
    hint = "; TORCH_NCCL_ENABLE_TIMING=1 would show it" if indexed.from_files else ""
    return f"{everyone} queued {op} and {end}; whether every GPU has reached it is not known{hint}"
