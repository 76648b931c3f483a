"""Says at which line of the job's code the ranks parted, and which side went which way."""

from fr_otel.diagnosis.parting_cause import call_of
from fr_otel.messages import wording
from fr_otel.model.history import Branch, BranchKind
from fr_otel.model.verdict import Parting, Turn, Way
from fr_otel.text import printable

# What the side that came to the call did, and what the other side did.
_DEEDS = {
    BranchKind.LOOP: ("went round again", "left the loop"),
    BranchKind.IF: ("went in", "did not"),
    BranchKind.ELSE: ("took the `else`", "did not"),
    BranchKind.RETURN: ("went on", "returned"),
    BranchKind.BREAK: ("went on", "left the loop"),
    BranchKind.CONTINUE: ("went on", "left out the rest of the pass"),
}


def _quoted(branch: Branch) -> str:
    file = branch.frame.file.rpartition("/")[2]
    return printable(f"`{branch.text}` ({file[:80]}:{branch.frame.line})")


def _where_to(way: Way) -> str:
    if way.turn is Turn.ENDED:
        return "ended"
    site = way.site and wording.frame(way.site)
    if way.frame and way.site and way.frame[:3] != way.site[:3]:
        site = f"{site} < {wording.frame(way.frame)}"
    if way.turn is Turn.NONE_YET:
        return f"{'is' if len(way.ranks) == 1 else 'are'} in {site or 'other code'}"
    return f"came to {printable(call_of(way), 200)}" + (f" in {site}" if site else "")


def _deed(parting: Parting, way: Way) -> str:
    if len(parting.branches) > 1 and parting.branches[0].kind is not BranchKind.LOOP:
        return ""  # Which of the conditions it was is not known.
    if parting.passes == 0:
        return "went in" if way.is_caller else "made no pass"
    if way.turn is Turn.NONE_YET and not way.is_caller and parting.branches[0].kind is BranchKind.IF:
        return "did not so far"
    return _DEEDS[parting.branches[0].kind][not way.is_caller]


def place(parting: Parting) -> str:
    """Quotes the conditions that can have decided it. Empty where none is known."""
    if not parting.branches:
        return ""
    counts = f", with {parting.passes + 1} passes against {parting.passes}" if parting.passes else ""
    first, *others = map(_quoted, parting.branches)
    return f"at {first}{counts}" + "".join(f", or at {other}" for other in others)


def way_taken(parting: Parting, way: Way) -> str:
    """Says what one side did at the condition, and where that took it."""
    is_known = parting.branches and (len(parting.ways) == 2 or way.is_caller)
    return ", and ".join(filter(None, (_deed(parting, way) if is_known else "", _where_to(way))))


def describe(parting: Parting | None) -> list[str]:
    if parting is None:
        return []
    lines = [
        place(parting),
        *(f"{wording.ranks(way.ranks)} {way_taken(parting, way)}" for way in parting.ways),
    ]
    if (since := min((way.ops_since for way in parting.ways if way.op), default=0)) > 0:
        lines.append(f"that was {since} {'op' if since == 1 else 'ops'} before the hang")
    return lines
