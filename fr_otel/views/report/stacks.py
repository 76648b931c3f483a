"""Shows each distinct stack once, with the ranks that have it."""

from collections.abc import Iterator

from fr_otel.diagnosis.stacks import users_frames, without_ours
from fr_otel.messages import other_worlds, wording
from fr_otel.model.record import Frame
from fr_otel.text import printable
from fr_otel.views.overview import ROLE_ORDER, Overview, Role
from fr_otel.views.report.markup import Markup, hint, join, tag

_MOST_STACKS = 100
_MOST_FRAMES = 200
_OPENED = 3


def _stack_of(view: Overview, rank: int) -> tuple[str, tuple[Frame, ...]]:
    snapshot = view.indexed.ranks.get(rank)
    if snapshot is None:
        return "", ()
    if snapshot.ending and snapshot.ending.traceback:
        return "raised in", snapshot.ending.traceback
    if snapshot.stack:
        return "last seen in" if snapshot.ending else "in", snapshot.stack
    if (record := view.current_op(rank)) and record.site:
        return "unfinished op issued from", (record.site,)
    if view.verdict.stalls and snapshot.records and (site := snapshot.records[-1].site):
        return "last op issued from", (site,)
    return "", ()


def _frames(stack: tuple[Frame, ...]) -> Markup:
    own = set(users_frames(stack))
    rows = [
        tag(
            "li",
            tag("b", printable(frame.function, 200)),
            f" {printable(frame.file, 300)}:{frame.line}",
            class_="own" if frame in own else None,
        )
        for frame in stack[:_MOST_FRAMES]
    ]
    rest = len(stack) - len(rows)
    return tag("ol", *rows, tag("li", f"and {rest} more") if rest else None)


def _all_stacks(view: Overview) -> Iterator[tuple[str, Role, str, tuple[Frame, ...]]]:
    """Yields each distinct stack after whose it is, their role, and how they are in it."""
    for outsider in view.verdict.outsiders:
        if found := other_worlds.find(view.job, outsider):
            name, stack = other_worlds.short_name(view.job, outsider), tuple(without_ours(found[1].stack))
            yield name, Role[outsider.part.name], "of another world, in", stack

    def key(rank: int) -> tuple[Role, str, tuple[Frame, ...]]:
        how, stack = _stack_of(view, rank)
        return view.roles[rank], how, tuple(without_ours(stack))

    for (role, how, stack), ranks in wording.grouped(view.by_interest(), key).items():
        yield wording.ranks(ranks), role, how, stack


def section(view: Overview) -> Markup | None:
    same = sorted((found for found in _all_stacks(view) if found[-1]), key=lambda found: ROLE_ORDER[found[1]])
    if not same:
        text = (
            "This data has no stacks. With FR_OTEL=1, a run's folder keeps those of ranks that stand still."
        )
        return hint(text) if view.verdict.stalls else None
    parts = [hint("Ranks with the same stack are shown together. The innermost frame comes first.")]
    for index, (who, role, how, stack) in enumerate(same[:_MOST_STACKS]):
        title = tag("span", who, class_=f"chip {role.name.lower()}")
        summary = tag("summary", title, f" {how} {wording.stack(stack, callers=0)}")
        parts.append(tag("details", summary, _frames(stack), open="" if index < _OPENED else None))
    if len(same) > _MOST_STACKS:
        parts.append(
            hint(f"And {len(same) - _MOST_STACKS:,} more; `fr-otel diagnose --json` lists them all.")
        )
    return join(parts)
