"""Where ranks have taken different paths through the code: which side left the common one, and how.

The chains end at whoever is not in the op. That is the wrong side when the op should never have been issued.
"""

from collections.abc import Sequence
from dataclasses import replace

from fr_otel.diagnosis.blocked_on import what_holds
from fr_otel.diagnosis.causes import cause
from fr_otel.diagnosis.endings import is_from_a_peer
from fr_otel.diagnosis.explain import raised
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.ops import INIT, NEW_GROUP, WAITS_FOR_ONE
from fr_otel.diagnosis.sides import Party, parties_of
from fr_otel.diagnosis.stacks import issues_an_op, users_frames
from fr_otel.model.record import CONNECT, Frame, Kind, Status
from fr_otel.model.snapshot import RankState
from fr_otel.model.verdict import Cause, Confidence, Verdict, VerdictKind
from fr_otel.text import members_in_words, ranks_in_words

_MOST_LISTS = 4


def with_odd_one_out(indexed: IndexedJob, verdict: Verdict) -> Verdict:
    if not verdict.alarming or not (verdict.stalls or verdict.mismatch):
        return verdict
    found = _different_groups(indexed, verdict)
    if verdict.kind not in (VerdictKind.CRASHED, VerdictKind.UNRESPONSIVE):
        found = found or _exception_in_hand(indexed, verdict) or _two_threads(indexed, verdict)
        found = found or _holds_a_lock(indexed, verdict) or _different_paths(indexed, verdict)
    return found or verdict


def _blamed(verdict: Verdict, culprits: tuple[int, ...], why: Cause, sure: bool) -> Verdict:
    if culprits and culprits == verdict.culprits:
        return replace(verdict, cause=why)
    return replace(
        verdict,
        kind=VerdictKind.MISMATCH,
        confidence=Confidence.CERTAIN if sure else Confidence.INFERRED,
        culprits=culprits,
        waiting=tuple(sorted({rank for stall in verdict.stalls for rank in stall.waiting} - set(culprits))),
        suspects=() if culprits else verdict.suspects or verdict.waiting,
        waits_for=(),
        reason="",
        cause=why,
    )


def _different_groups(indexed: IndexedJob, verdict: Verdict) -> Verdict | None:
    """torch numbers groups in the order in which each rank makes them."""
    for key in dict.fromkeys(stall.record.group for stall in verdict.stalls if stall.record.seq <= 1):
        makers: dict[tuple[int, ...], list[int]] = {}
        for rank, view in indexed.views.get(key, {}).items():
            if view.ranks and not indexed.from_files:
                makers.setdefault(view.ranks, []).append(rank)
        if len(makers) > 1:
            sides = sorted(makers.items(), key=lambda side: len(side[1]))
            lists = "; ".join(
                f"{ranks_in_words(ranks)} made it of [{members_in_words(members)}]"
                for members, ranks in sides[:_MOST_LISTS]
            )
            has_majority = 2 * len(sides[-1][1]) > sum(len(ranks) for _, ranks in sides)
            odd = sorted(rank for _, ranks in sides[:-1] for rank in ranks) if has_majority else []
            why = cause("group_mismatch", f"different groups have the name {key}: {lists}")
            return _blamed(replace(verdict, culprits=()), tuple(odd), why, sure=not odd)
    return None


def _exception_in_hand(indexed: IndexedJob, verdict: Verdict) -> Verdict | None:
    """A `finally` block that waits for the others keeps the traceback from ever being printed."""
    if verdict.kind is VerdictKind.ABSENT:
        return None
    involved = [
        indexed.ranks[r] for r in sorted({*verdict.waiting, *verdict.culprits} & indexed.ranks.keys())
    ]
    holders = {r.rank: r.handling for r in involved if r.handling and not is_from_a_peer(r.handling)}
    if not 0 < len(holders) < len(involved) or (
        verdict.culprits and holders.keys().isdisjoint(verdict.culprits)
    ):
        return None
    return _blamed(
        verdict, tuple(holders), raised(next(iter(holders.values())), "is still handling"), sure=True
    )


def _holds_a_lock(indexed: IndexedJob, verdict: Verdict) -> Verdict | None:
    """A rank waits in an op while it holds the file lock that the absent ranks need to get there."""
    for absent in (indexed.ranks[rank] for rank in verdict.culprits[:1] if rank in indexed.ranks):
        for rank in map(
            indexed.ranks.__getitem__, verdict.waiting if absent.kernel and absent.kernel.holder else ()
        ):
            if absent.kernel and (rank.host, rank.pid) == (absent.host, absent.kernel.holder):
                held = f"it holds the lock on {absent.kernel.file}, which rank {absent.rank} needs first"
                return _blamed(
                    verdict,
                    (rank.rank,),
                    cause("lock", held, advice="release the lock before the op"),
                    sure=True,
                )
    return None


def _two_threads(indexed: IndexedJob, verdict: Verdict) -> Verdict | None:
    """Their ops reach the group in a different order on each rank, and no rank is more at fault."""
    if verdict.mismatch is None:
        return None
    group = verdict.mismatch.sides[0].record.group
    for rank in (indexed.ranks[number] for side in verdict.mismatch.sides for number in side.ranks[:8]):
        stacks = [
            stack for stack in (rank.stack, *(stack for _, stack in rank.threads)) if issues_an_op(stack)
        ]
        unfinished = [r for r in rank.records if r.group == group and r.status is not Status.DONE]
        if len(stacks) > 1 and len(unfinished) > 1:
            places = (f"{stack[0].function} from {_caller(stack).short}" for stack in stacks)
            why = cause(
                "op_mismatch", f"two threads of rank {rank.rank} use one group: {', and '.join(places)}"
            )
            return _blamed(replace(verdict, culprits=()), (), why, sure=True)
    return None


def _caller(stack: Sequence[Frame]) -> Frame:
    """A thread that a library has started has no line of the user's."""
    started = [frame for frame in stack if not frame.file.endswith(("/threading.py", "/futures/thread.py"))]
    return next(iter(users_frames(started)), started[-1])


def _different_paths(indexed: IndexedJob, verdict: Verdict) -> Verdict | None:
    parties = parties_of(indexed, verdict)
    if parties is None:
        return None
    both = (parties, parties[::-1])
    # In a subgroup's op, the rank that waits alone may be the only one that is right.
    skippers = [(odd, other) for one, other in both if (odd := one.that_left_out(other)).ranks]
    # The many are never blamed for what the few did otherwise.
    pairs = [(a, b) for a, b in (skippers if len(skippers) == 1 else both) if len(a.ranks) <= len(b.ranks)]
    for test in (_calls_alone, _skips_a_step, _calls_what_the_rest_never_did):
        found = [(one, other, why) for one, other in pairs if (why := test(one, other))]
        if len(found) == 1:
            odd, other, why = found[0]
            return _blamed(verdict, odd.ranks, why, sure=odd.rank_test(other) is not None)
    return None


def _calls_alone(caller: Party, rest: Party) -> Cause | None:
    record = caller.record
    if record is None or record.kind is not Kind.COLLECTIVE or record.op in (INIT, CONNECT):
        return None
    made_before, test = rest.has_called(caller), caller.rank_test(rest)
    makes_a_group = NEW_GROUP in (record.op, record.called)
    never = "only it has come to this call" if made_before else "no other rank has ever made this call"
    why = cause("lone_call", f"{never}: it is under the test of the rank at {test}" if test else never)
    few = len(caller.ranks) < len(rest.ranks)
    if rest.record:
        # `if rank != 0: barrier()` is how ranks wait for one that goes first.
        goes_second = record.op in WAITS_FOR_ONE and not few and 0 not in caller.ranks
        return why if (test and not goes_second) or (makes_a_group and few) else None
    if made_before or not (test or makes_a_group or made_before is False):
        return None
    if rest.has_ended:
        return why
    if any(
        r.state not in (RankState.RUNNING, RankState.ENDED) or r.handling or what_holds(r)
        for r in rest.snapshots
    ):
        return None
    if record.op in WAITS_FOR_ONE:
        return why if test and few else None
    return why if test or (few and rest.works_on) else None


def _skips_a_step(odd: Party, rest: Party) -> Cause | None:
    # The stack of a rank that has ended is from some moment before. Under a framework all ops have one line.
    if odd.record and (odd.place, odd.in_backward) == (rest.place, rest.in_backward) and not rest.has_ended:
        return None
    if rest.record and odd.has_called(rest) is not False:
        waits = (
            f"the others are in {'the backward pass at' if rest.in_backward else 'the op at'} {rest.place}"
        )
        if odd.has_ended and (odd.has_called(rest) or rest.in_backward):
            return cause("skipped_step", f"it has ended, as when its data runs out; {waits}")
        if (loop := odd.left_loop_of(rest)) and not any(map(what_holds, odd.snapshots[:1])):
            return cause(
                "skipped_step", f"it has left the loop at {loop}, as when its data runs out; {waits}"
            )
        if odd.record and rest.in_backward and not odd.in_backward and rest.has_called(odd) is not False:
            return cause("skipped_step", f"it skipped a backward pass, or left parameters unused; {waits}")
        few = len(odd.ranks) < len(rest.ranks) and odd.has_called(rest) and rest.has_called(odd)
        if odd.record and (few or odd.that_left_out(rest).ranks):
            return cause("skipped_step", f"it left out an op that it has issued before; {waits}")
    more = len(odd.ranks) < len(rest.ranks) and odd.record and rest.has_called(odd)
    if more and (rest.has_ended or rest.left_loop_of(odd)):
        return cause(
            "skipped_step", f"it has more steps than the others, which have left the loop around {odd.place}"
        )
    return None


def _calls_what_the_rest_never_did(caller: Party, rest: Party) -> Cause | None:
    """With no other evidence, the side whose op is new is the one that has left the common path."""
    if not (caller.record and rest.record and rest.has_called(caller) is False and caller.has_called(rest)):
        return None
    # The stages of a pipeline run different lines by design.
    if caller.record.kind is not Kind.COLLECTIVE:
        return None
    if rest.in_backward and caller.stays_in_loop_of(rest):
        return cause("lone_call", "no other rank has ever made this call")
    if rest.in_backward:
        return cause("skipped_step", f"it has gone on without the backward pass at {rest.place}")
    return cause("op_mismatch", "no other rank has ever issued an op from its line")
