"""The first op at which two ranks' histories part. The hang may have come many ops later."""

from collections.abc import Hashable
from typing import NamedTuple

from fr_otel.diagnosis.histories import History, spelled
from fr_otel.model.verdict import Turn

# So many ops in a row that agree do not do so by chance.
_CONVINCING = 8
# Where ranks run different code by design: how far back each one's own history is searched for a shortcut.
_LOOK_BACK = 32


class Fork(NamedTuple):
    """For each of the two ranks, the position of its first op after they parted. It may be past its last."""

    one: int
    other: int
    # They run the same code, so that the two calls stand in each other's place.
    is_shared_code: bool = True


def _texts(one: History, other: History) -> tuple[str, str]:
    """Spells two histories with one letter for each call.

    A mesh's ranks make one call in different groups, so only a group of both tells calls apart.
    """
    shared = {op.channel for op in one.ops} & {op.channel for op in other.ops}
    waits = [{op.channel for op in history.ops if op.is_open} for history in (one, other)]
    members = {view.key for view in one.rank.groups} & {view.key for view in other.rank.groups}
    shared |= (waits[0] | waits[1]) & members
    letters: dict[Hashable, str] = {}

    def text(history: History) -> str:
        groups = (op.channel if op.channel in shared else None for op in history.ops)
        return spelled(zip(history.calls, groups, strict=True), letters)

    return text(one), text(other)


def _meetings(one: History, other: History) -> list[tuple[int, int]]:
    """The positions of the ops in which both have taken part."""
    theirs = {(op.channel, op.seq): at for at, op in enumerate(other.ops) if op.channel}
    return [
        (at, theirs[op.channel, op.seq]) for at, op in enumerate(one.ops) if (op.channel, op.seq) in theirs
    ]


def _lags(ahead: str, behind: str) -> bool:
    """Whether `behind` repeats `ahead` to the end, once some ops of its own are over."""
    for extra in range(1, len(behind)):
        overlap = min(len(ahead), len(behind) - extra)
        if overlap >= min(extra, _CONVINCING) and behind.startswith(ahead[:overlap], extra):
            return True
    return False


def _first_out_of_step(meetings: list[tuple[int, int]], a: str, b: str) -> int:
    """Which meeting first paired different calls, after which the ranks never came back into step."""
    wrong = [n for n, (i, j) in enumerate(meetings) if a[i] != b[j]]
    seen: set[tuple[str, str]] = set()
    for count, n in enumerate(wrong):
        i, j = meetings[n]
        # A pair that comes again and again is tried only at its first and its latest times.
        is_new, left = (a[i], b[j]) not in seen, len(wrong) - count
        seen.add((a[i], b[j]))
        if is_new and left == len(meetings) - n:
            return n
        if (is_new or left <= _LOOK_BACK) and (_lags(a[i:], b[j:]) or _lags(b[j:], a[i:])):
            return n
    return len(meetings)


def _own_turn(history: History, start: int | None) -> int:
    """Where a rank left its own usual order, from `start` on; failing that, the op that it waits in."""
    count = len(history.ops)
    waits_at = next((at for at in range(start or 0, count) if history.ops[at].is_open), count)
    start = waits_at if start is None else start
    turns = {at: history.turn(at) for at in range(max(0, waits_at - _LOOK_BACK), min(waits_at + 1, count))}
    shortcuts = (at for at, turn in turns.items() if turn is Turn.SHORTCUT)
    unusual = (at for at, turn in turns.items() if at >= start and turn is not Turn.USUAL)
    others = (at for at in unusual if not history.became_usual(at))
    return next(shortcuts, next(others, waits_at))


def fork_of(one: History, other: History) -> Fork | None:
    """Returns where two ranks parted, or None if both have made the same calls.

    A rank that is only behind has its position past its last op.
    """
    a, b = _texts(one, other)
    meetings = _meetings(one, other)
    # A host can queue ops far beyond the one that hangs, so only a finished op shows that two ranks have met.
    met = [(i, j) for i, j in meetings if not (one.ops[i].is_open or other.ops[j].is_open)]
    # An op that each issues from a line of its own is meant so, as under `if rank == root ... else`.
    only_a, only_b = set(a) - set(b), set(b) - set(a)
    b = b.translate({ord(b[j]): a[i] for i, j in reversed(met) if a[i] in only_a and b[j] in only_b})
    if first := _first_out_of_step(met, a, b):
        i, j = met[first - 1][0] + 1, met[first - 1][1] + 1
    elif one.is_whole and other.is_whole:
        i, j = 0, 0
    elif meetings and not met:
        i, j = meetings[0]
    else:
        return Fork(_own_turn(one, None), _own_turn(other, None), False)
    while i < len(a) and j < len(b) and a[i] == b[j]:
        i, j = i + 1, j + 1
    if i == len(a) and j == len(b):
        return None
    is_private = i < len(a) and j < len(b) and (a[i] not in b or b[j] not in a)
    both_usual = is_private and one.turn(i) is other.turn(j) is Turn.USUAL
    sends = any(op.is_message for history in (one, other) for op in history.ops[-_LOOK_BACK:])
    if both_usual or sends:
        return Fork(_own_turn(one, i), _own_turn(other, j), False)
    return Fork(i, j)
