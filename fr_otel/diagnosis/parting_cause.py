"""The cause of a hang in which ranks have parted, with the advice that fits what was seen of this job."""

from fr_otel.diagnosis.causes import cause
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.stacks import is_in_ddp
from fr_otel.model.history import BranchKind
from fr_otel.model.record import Record, Status
from fr_otel.model.verdict import Cause, Parting, Turn, Way
from fr_otel.text import ranks_in_words

_AGREE = "make all ranks take this branch together: agree on its condition, or run it with a dummy input"
_AS_MANY_BATCHES = "give all ranks as many batches, for example with drop_last or DDP's join"
_AS_MANY_PASSES = (
    "make the ranks agree on the number of passes, for example with an all_reduce of their counts"
)
_BRANCH_OR_LOOP = "make all ranks agree on that condition, and on the number of passes of that loop"
_SAME_GRAPH = "make the backward pass of every rank reach the same ops"
_SAME_PARAMETERS = (
    "give every rank a backward pass through the same parameters, or set find_unused_parameters"
)


def call_of(way: Way) -> str:
    number = f" #{way.seq}" if way.group and way.seq else ""
    return f"{way.op}{number}" + (f" for {way.module}" if way.module else "")


def _record(indexed: IndexedJob, way: Way) -> Record | None:
    records = indexed.ranks[way.ranks[0]].records if way.ranks else ()
    return next((r for r in records if (r.group, r.seq) == (way.group, way.seq)), None)


def _in_backward(indexed: IndexedJob, way: Way) -> bool:
    record = _record(indexed, way)
    return bool((way.site and way.site.phase == "backward") or (record and record.backward is not None))


def _received_nothing(indexed: IndexedJob, way: Way) -> str:
    """Returns words on an all_to_all just before, in which this side got no rows; or nothing."""
    done = [r for r in indexed.ranks[way.ranks[0]].records if r.status is Status.DONE]
    for record in reversed(done[-4:]):
        shapes = record.payload.output_shapes
        if record.op == "all_to_all" and shapes and all(shape[:1] == (0,) for shape in shapes):
            return f"; rank {way.ranks[0]} received 0 rows in all_to_all #{record.seq}"
    return ""


def _of_a_loop(indexed: IndexedJob, parting: Parting, caller: Way, subject: str) -> Cause:
    odd, passes = parting.ways[0], parting.passes
    if not parting.has_odd_side:
        seen = "the ranks make different numbers of passes of a loop"
    elif odd.is_caller:
        count = f"began pass {passes + 1} of a loop that the others left after {passes}" if passes else ""
        seen = f"{subject} {count or 'made more passes of a loop than the others'}"
    elif passes == 0:
        seen = f"{subject} made no pass of a loop, so what it runs over is empty there"
    else:
        seen = (
            f"{subject} left a loop"
            + (f" after {passes} passes" if passes else "")
            + " that the others are still in"
        )
    steps = {indexed.ranks[way.ranks[0]].step for way in parting.ways if way.ranks}
    # A loop that has a backward pass or takes steps runs over batches.
    trains = _in_backward(indexed, caller) or len(steps - {None}) > 1
    if passes == 0:
        advice = "give every rank some of the data" if trains and not odd.is_caller else _AS_MANY_PASSES
    elif any(branch.kind is not BranchKind.LOOP for branch in parting.branches):
        advice = "make all ranks leave the loop in the same pass"
    else:
        advice = _AS_MANY_BATCHES if trains else _AS_MANY_PASSES
    return cause("skipped_step", seen, advice=advice)


def _of_a_skip(indexed: IndexedJob, parting: Parting, rest: Way, subject: str) -> Cause:
    odd = parting.ways[0]
    usual = (
        f", which the ranks had issued from that line {rest.times_before} times before"
        if rest.times_before > 1
        else ""
    )
    ended = "has ended without" if len(odd.ranks) == 1 else "have ended without"
    seen = f"{subject} {ended if odd.turn is Turn.ENDED else 'left out'} {call_of(rest)}"
    seen += " of the backward pass" * _in_backward(indexed, rest) + usual * (rest.turn is Turn.USUAL)
    if nothing := _received_nothing(indexed, odd):
        advice = "keep an empty input in the autograd graph: compute on it, and do not return a new tensor"
        return cause("skipped_step", seen + nothing, advice=advice if _in_backward(indexed, rest) else _AGREE)
    if parting.branches:
        may_be_the_loop = parting.branches[-1].kind is BranchKind.LOOP
        return cause("skipped_step", seen, advice=_BRANCH_OR_LOOP if may_be_the_loop else _AGREE)
    if _in_backward(indexed, rest) and odd.turn is not Turn.ENDED:
        return cause(
            "skipped_step", seen, advice=_SAME_PARAMETERS if rest.op == "all_reduce" else _SAME_GRAPH
        )
    return cause("skipped_step", seen)


def cause_of(indexed: IndexedJob, parting: Parting) -> Cause | None:
    """Returns the cause of a parting, or None where the sides differ in nothing but their calls."""
    odd, rest = parting.ways[0], parting.ways[-1]
    caller = next((way for way in parting.ways if way.is_caller), None)
    subject = "it" if len(odd.ranks) == 1 else "they"
    if parting.branches and parting.branches[0].kind is BranchKind.LOOP:
        return _of_a_loop(indexed, parting, caller or rest, subject)
    if parting.has_two_arms and odd.op and rest.op:
        seen = "the two arms of one `if` issue different ops"
        return cause(
            "op_mismatch", seen, advice="make both arms issue the same ops, or all ranks take one arm"
        )
    is_same_call = (odd.op, odd.site, odd.frame) == (rest.op, rest.site, rest.frame)
    if odd.op and is_same_call and odd.group != rest.group:
        advice = "use the groups in the same order on every rank"
        return cause("op_mismatch", "the ranks use their groups in different orders", advice=advice)
    alone = caller if not parting.has_odd_side else odd if odd.is_caller or not rest.op else None
    if alone and alone.turn is Turn.NEW:
        in_ddp = is_in_ddp(indexed.ranks[alone.ranks[0]].stack)
        advice = "call model.module there, since DDP's forward pass is a collective" if in_ddp else ""
        seen = f"only {ranks_in_words(alone.ranks)} came to this call"
        return cause("lone_call", seen, advice=advice)
    if not parting.has_odd_side:
        return None
    if alone:
        seen = f"{subject} issued {call_of(odd)}, which the others have left out"
        return cause("skipped_step", seen, advice=_AGREE if parting.branches else None)
    if rest.op and (rest.is_caller or odd.turn in (Turn.SHORTCUT, Turn.ENDED, Turn.UNUSUAL)):
        return _of_a_skip(indexed, parting, rest, subject)
    return None
