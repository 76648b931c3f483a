"""Says how much of a job's time is lost, to what, and what to do about it."""

from fr_otel.diagnosis.link_cause import end_in_words, pairs_in_words
from fr_otel.messages import wording
from fr_otel.model.lost_time import LossCause, LostTime, Part
from fr_otel.text import printable

# What each cause is, given its ranks, and what to do about it.
_WORDS = {
    LossCause.SLOW_WORKER: (
        "slow work on {}",
        "compare the host and device with those of the peers, and move the work if they are at fault",
    ),
    LossCause.SLOW_INPUT: (
        "slow input on {}",
        "add loader workers, prefetch more, or check the storage that is read",
    ),
    LossCause.SLOW_STAGE: (
        "a stage of the pipeline or ring that works longer than the others, on {}",
        "move layers or tokens from that stage to the others; if it has no more of them, check its machines",
    ),
    LossCause.UNEVEN_WORK: (
        "uneven work on {}, which differs from step to step",
        "balance the batches by packing sequences, or look for extra work on these ranks, like logging",
    ),
    LossCause.GC: (
        "Python's garbage collection on {}",
        "call gc.freeze() after the set-up, or gc.disable() and gc.collect() at the same step on all ranks",
    ),
    LossCause.SLOW_NETWORK: (
        "transfers that take longer than they did in this run, between {}",
        "check the links and switches between these ranks, and what else uses them",
    ),
}


def advice(cause: LossCause) -> str:
    return _WORDS[cause][1]


def _cause(part: Part) -> str:
    if links := part.links:
        where = f"of {end_in_words(links.pairs[0][0])}" if links.host else pairs_in_words(links)
        return printable(f"the slow or lossy link {where}, with {wording.ranks(part.ranks)}")
    return _WORDS[part.cause][0].format(wording.ranks(part.ranks))


def _part(part: Part) -> str:
    text = f"{part.share:.0%} to {_cause(part)}"
    if part.share_if_removed and part.share_if_removed >= part.share + 0.01:
        text += f" ({part.share_if_removed:.0%} if its extra work can be dropped)"
    return text


def _total(lost: LostTime) -> str:
    return f"{lost.share:.0%} of the job's time is lost, so it could run {lost.slowdown:.2f} times as fast"


def describe(lost: LostTime | None, advised: bool = False) -> list[str]:
    """Describes each loss. `advised` means that the message has advice on the largest already."""
    if lost is None:
        return []
    if lost.slowdown is None:
        return [f"cannot be told: {lost.limit}"]
    basis = f", over {lost.steps} steps" if lost.steps else ""
    lines = [(_total(lost) if lost.parts else "none found") + basis]
    for place, part in enumerate(() if advised and len(lost.parts) == 1 else lost.parts):
        lines.append(_part(part) + ("" if advised and not place else f": {advice(part.cause)}"))
    if lost.limit:
        lines.append(f"there may be more: {lost.limit}")
    return lines


def largest_part(lost: LostTime) -> str:
    """Names the largest loss, for the headline of a job that has no culprit."""
    return f"an estimated {lost.parts[0].share:.0%} of the job's time is lost to {_cause(lost.parts[0])}"


def in_one_line(lost: LostTime) -> str:
    return f"{_total(lost)}: {'; '.join(map(_part, lost.parts[:2]))}. Next, {advice(lost.parts[0].cause)}"
