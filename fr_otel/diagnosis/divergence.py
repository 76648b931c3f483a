"""Where ranks have taken different paths through the code: the place, and the side that left the common one.

The chains of waits end at whoever is not in the op. That is the wrong side when the op should never have been
issued, and in a cycle most ranks only wait. So the culprit is, by the first of these that holds:

1. the ranks that have an exception in hand, where the others have none;
2. the side that took a shortcut past an op that all had issued there time after time;
3. the minority, since a call that is new, or the end of a loop, comes in every healthy job too;
4. the side whose own earlier steps did not foretell its call, where the other's did;
5. the one rank whose number stands in the condition that let it make a call of its own.

With none of these, both sides are shown and nobody is named.
"""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from fr_otel.diagnosis.branches import Guard, SourceOrder, is_under, shared_depth, singles_out
from fr_otel.diagnosis.contention import contention_in
from fr_otel.diagnosis.endings import is_from_a_peer
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.mismatch import with_new_tensors
from fr_otel.diagnosis.ops import INIT
from fr_otel.diagnosis.sides import Party, parties_of
from fr_otel.diagnosis.stacks import site_in, users_frames
from fr_otel.model.history import BranchKind
from fr_otel.model.record import CONNECT
from fr_otel.model.snapshot import Source
from fr_otel.model.verdict import Confidence, Parting, Turn, Verdict, VerdictKind, Way

_KINDS = (VerdictKind.ABSENT, VerdictKind.MISMATCH, VerdictKind.DEADLOCK, VerdictKind.PAUSED)
_MOST_WAYS = 4


class _Place(NamedTuple):
    # The side whose call the other has passed by, and what decided that.
    caller: Party | None = None
    guards: tuple[Guard, ...] = ()
    passes: int | None = None
    # Each side is in one arm of the same `if`.
    has_two_arms: bool = False


class _Choice(NamedTuple):
    culprits: set[int]
    sure: bool = False


def with_divergence(indexed: IndexedJob, verdict: Verdict) -> Verdict:
    """Adds the place where the ranks parted. It may also change the kind, the culprits and the suspects."""
    if not (verdict.stalls or verdict.mismatch):
        return verdict
    if verdict.alarming and (found := contention_in(indexed, verdict)):
        blamed = verdict if found.culprits and found.culprits == verdict.culprits else None
        blamed = blamed or _blamed(verdict, _Choice(set(found.culprits), found.sure), VerdictKind.MISMATCH)
        return replace(blamed, cause=found.cause)
    readable = indexed.job.source is Source.RECORDS and not indexed.job.estimated
    parties = parties_of(indexed, verdict) if readable and verdict.kind in _KINDS else []
    if parties and not any(party.op and party.op.op in (INIT, CONNECT) for party in parties):
        verdict = _parted(indexed, verdict, parties)
    elif verdict.mismatch and not verdict.culprits and (odd := with_new_tensors(indexed, verdict.mismatch)):
        verdict = _blamed(verdict, _Choice(set(odd)), verdict.kind)
    if verdict.kind is VerdictKind.DEADLOCK and not (verdict.parting and verdict.parting.has_odd_side):
        return _blamed(verdict, _Choice(set(), verdict.confidence is Confidence.CERTAIN), verdict.kind)
    return verdict


def _parted(indexed: IndexedJob, verdict: Verdict, parties: list[Party]) -> Verdict:
    if any(party.turn is Turn.NONE_YET for party in parties):
        return _with_ranks_in_no_op(indexed, verdict, parties)
    choice = _by_firm_signs(indexed, parties)
    # Sizes change in healthy jobs too, and a rank that is stuck in its own code needs no other explanation.
    if choice is None and not all(party.is_committed and party.history.knows_calls for party in parties):
        return verdict
    choice = choice or _by_numbers(verdict, parties)
    # A rank that died in the op has left only its line, and must not pass for a side of its own.
    if choice and verdict.mismatch and set() < set(verdict.culprits) < choice.culprits:
        return verdict
    if choice is None and verdict.mismatch and verdict.culprits:
        choice = _Choice(set(verdict.culprits))
    if choice is None and not all(party.is_shared_code for party in parties):
        return verdict
    parties.sort(key=lambda party: not (choice and choice.culprits & party.ranks))
    place = _place(parties[0], parties[-1])
    if choice is None and len(parties) == 2 and place.caller and _is_singled_out(place):
        choice = _Choice(place.caller.ranks, sure=True)
        parties.sort(key=lambda party: party is not place.caller)
    # A rank that has ended was needed in a call that stands under no condition of its own.
    is_optional = any(guard.branch.kind in (BranchKind.IF, BranchKind.ELSE) for guard in place.guards)
    all_seen = not any(stall.unseen for stall in verdict.stalls)
    if choice is None and verdict.kind is VerdictKind.ABSENT and all_seen and not is_optional:
        return verdict
    verdict = replace(verdict, parting=_parting(parties, place, has_odd_side=choice is not None))
    if not verdict.alarming or (choice and choice.culprits == set(verdict.culprits)):
        return verdict
    # The same call in another group is a matter of order.
    calls = {party.op and party.history.calls[party.at] for party in parties}
    is_cycle = verdict.kind is VerdictKind.DEADLOCK and (choice is None or len(calls) == 1)
    kind = VerdictKind.DEADLOCK if is_cycle else VerdictKind.MISMATCH
    return _blamed(verdict, choice or _Choice(set(), sure=True), kind)


def _with_turn(parties: list[Party], turn: Turn) -> set[int]:
    return {rank for party in parties if party.turn is turn for rank in party.ranks}


def _by_firm_signs(indexed: IndexedJob, parties: list[Party]) -> _Choice | None:
    every = {rank for party in parties for rank in party.ranks}
    usual, shortcut = _with_turn(parties, Turn.USUAL), _with_turn(parties, Turn.SHORTCUT)
    raised = {r for r in every if (held := indexed.ranks[r].handling) and not is_from_a_peer(held)}
    if raised and raised != every and not raised & usual:
        return _Choice(raised, sure=True)
    return _Choice(shortcut, sure=len(shortcut) <= len(usual)) if shortcut and usual else None


def _by_numbers(verdict: Verdict, parties: list[Party]) -> _Choice | None:
    *few, most = parties
    # The stages of a pipeline make different calls by design, so only those that agree can be counted.
    sends = most.op and most.op.is_message and most.turn is not Turn.USUAL
    outvotes = len(most.ranks) > len(few[-1].ranks)
    if not all(party.is_shared_code for party in parties) and (len(few) > 1 or (sends and outvotes)):
        return None
    unseen = len({rank for stall in verdict.stalls for rank in stall.unseen})
    if len(most.ranks) > len(few[-1].ranks) + unseen:
        return _Choice({rank for party in few for rank in party.ranks}, sure=most.turn is Turn.USUAL)
    # After a few steps a history may foretell neither call. Then one that is new is the less usual.
    is_odd = [party.turn is not Turn.USUAL for party in parties]
    if {party.turn for party in parties} == {Turn.NEW, Turn.UNUSUAL}:
        is_odd = [party.turn is Turn.NEW for party in parties]
    others = list(compress(parties, is_odd))
    return _Choice(others[0].ranks) if len(few) == len(others) == 1 and not unseen else None


def _with_ranks_in_no_op(indexed: IndexedJob, verdict: Verdict, parties: list[Party]) -> Verdict:
    """Adds the parting where one side is in its own code, and so may yet come to the op that waits."""
    rest = next(party for party in parties if party.turn is Turn.NONE_YET)
    caller = next((party for party in reversed(parties) if party.op), None)
    if caller is None or caller.op is None or not caller.is_shared_code or not rest.path:
        return verdict
    place = _place(caller, rest)
    has_passed = place.caller is caller and bool(place.guards)
    # The others have joined a usual call time after time, so no condition around it keeps them out.
    if not has_passed and caller.turn is not Turn.USUAL:
        guards = SourceOrder(caller.history.branches).guards(caller.path)
        own = [g for g in guards if singles_out(g.branch, sorted(caller.ranks))]
        place = _Place(caller, tuple(g for g in own if not is_under(rest.path, g, caller.path))[:1])
    if not place.guards:
        return verdict
    goes_on = all(indexed.ranks[rank].working for rank in rest.ranks)
    signs = _is_singled_out(place), has_passed, goes_on
    is_alone = sum(signs) >= 2 and (signs[0] or len(caller.ranks) < len(rest.ranks))
    if is_alone and len(parties) == 2 and caller.turn is Turn.NEW and not place.has_two_arms:
        verdict = replace(verdict, parting=_parting([caller, rest], place, has_odd_side=True))
        return _blamed(verdict, _Choice(caller.ranks), VerdictKind.MISMATCH) if verdict.alarming else verdict
    has_left = has_passed and caller.turn is Turn.USUAL
    return replace(verdict, parting=_parting([rest, caller], place, has_odd_side=has_left))


def _is_singled_out(place: _Place) -> bool:
    ranks = sorted(place.caller.ranks) if place.caller and not place.has_two_arms else []
    return any(singles_out(guard.branch, ranks) for guard in place.guards)


def _place(one: Party, other: Party) -> _Place:
    source = SourceOrder(
        (*one.history.branches, *other.history.branches),
        one.latest_paths or other.latest_paths,
        [party.path for party in (one, other) if party.history.follows_a_step(party.at)],
    )
    if one.is_shared_code and len(one.path) == 1 < len(other.path) and not shared_depth(one.path, other.path):
        # Only its line is known, as of a rank that died in the op, and that gives no order.
        guards = [guard for guard in source.guards(one.path) if guard.branch.kind is BranchKind.IF]
        return _Place(one, tuple(guards[-1:])) if one.turn is Turn.NEW else _Place()
    pair = next(
        ((a, b) for a, b in ((one, other), (other, one)) if source.comes_before(a.path, b.path)), None
    )
    if not (one.is_shared_code and other.is_shared_code):
        pair = _past_its_own_call(one, source)
    if pair is None or pair[0].op is None or not (pair[1].path or pair[1].turn is Turn.ENDED):
        return _Place()
    caller, passer = pair
    guards = source.deciders(caller.path, passer.path)
    if (
        guards
        and guards[0].branch.kind is BranchKind.LOOP
        and source.leads_back_through(caller.path, passer.path)
    ):
        # Which loop the caller went round is not seen. If it was an outer one, nobody left a loop early.
        if passer.op is None:
            return _Place()
        own = [g for g in source.deciders(passer.path, caller.path) if g.branch.kind is not BranchKind.LOOP]
        if own:
            caller, passer, guards = passer, caller, own + guards[:1] * _may_have_repeated(caller, source)
    conditions = {guard.branch.frame for guard in guards if guard.branch.kind is BranchKind.IF}
    arms = (guard.branch for guard in source.guards(passer.path) if guard.branch.kind is BranchKind.ELSE)
    has_two_arms = any(arm.frame in conditions for arm in arms)
    passes = _passes(caller, guards[0], source) if guards else None
    return _Place(caller if caller.ranks else other, tuple(guards), passes, has_two_arms)


def _may_have_repeated(party: Party, source: SourceOrder) -> bool:
    """Whether its op can be one more pass of the innermost loop, to judge by that loop's earlier passes."""
    history, at = party.history, party.at
    is_third = at > 1 and len(set(history.calls[at - 2 : at + 1])) == 1
    if is_third and history.follows_a_step(at) and history.follows_a_step(at - 1) is False:
        return False
    return not source.sequels or party.path in source.sequels


def _past_its_own_call(party: Party, source: SourceOrder) -> tuple[Party, Party] | None:
    """Where ranks run different code, a side's way is set against the call that was due on that side."""
    due = party.history.due(party.at)
    usual = None if due is None else Party(set(), party.history, due, False)
    orders = ((usual, party), (party, usual)) if usual else ()
    return next(((a, b) for a, b in orders if source.comes_before(a.path, b.path)), None)


def _passes(caller: Party, loop: Guard, source: SourceOrder) -> int | None:
    """How many passes of the loop both sides had made. The caller's op is the first of one more."""
    history, path, op = caller.history, caller.path, caller.op
    loops = [guard for guard in source.guards(path) if guard.branch.kind is BranchKind.LOOP]
    if op is None or loop not in loops or not caller.ranks:
        return None
    start = caller.at
    while start and is_under(history.ops[start - 1].path, loop, path):
        start -= 1
    count = history.calls[start : caller.at].count(history.calls[caller.at])
    # An inner loop repeats the call within one pass, and so do DDP's buckets and FSDP's modules of one size.
    one_a_step = history.follows_a_step(caller.at) and history.follows_a_step(caller.at - 1)
    is_once = loop == loops[-1] and (one_a_step or not (op.site and op.site.phase == "backward"))
    is_countable = (is_once or op.modules > 1) and count % op.modules == 0
    return (
        count // op.modules if start == caller.at or (is_countable and (start or history.is_whole)) else None
    )


def _parting(parties: list[Party], place: _Place, has_odd_side: bool) -> Parting:
    shown = [*parties[:-1][: _MOST_WAYS - 1], parties[-1]]

    def way(party: Party) -> Way:
        path, op, history = party.path, party.op, party.history
        theirs = (shown[-1] if party is shown[0] else shown[0]).path
        depth = shared_depth(path, theirs or path)
        frame = path[min(depth, len(path) - 1)] if path else None
        return Way(
            tuple(sorted(party.ranks)),
            party.turn,
            frame if frame in users_frames(path) else None,
            op.site if op else site_in(path[::-1]),
            (op.called or op.op) if op else "",
            op.channel if op and not op.is_message else "",
            op.seq if op else 0,
            op.module if op else "",
            history.times_before(party.at) if op else 0,
            is_caller=party is place.caller,
            ops_since=sum(not later.is_open for later in history.ops[party.at :]),
        )

    branches = tuple(guard.branch for guard in place.guards)
    return Parting(tuple(map(way, shown)), has_odd_side, branches, place.passes, place.has_two_arms)


def _blamed(verdict: Verdict, choice: _Choice, kind: VerdictKind) -> Verdict:
    waiting = {*verdict.waiting, *(rank for stall in verdict.stalls for rank in stall.waiting)}
    sides = {rank for way in (verdict.parting.ways if verdict.parting else ()) for rank in way.ranks}
    suspects = sides or {*verdict.suspects, *verdict.culprits} or waiting
    return replace(
        verdict,
        kind=kind,
        confidence=Confidence.CERTAIN if choice.sure else Confidence.INFERRED,
        culprits=tuple(sorted(choice.culprits)),
        waiting=tuple(sorted(waiting - choice.culprits)),
        suspects=() if choice.culprits else tuple(sorted(suspects)),
        waits_for=verdict.waits_for if kind is VerdictKind.DEADLOCK else (),
        reason="",
    )
