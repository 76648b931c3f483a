"""Draws who waits for whom: as SVG with the cause on the left, and as a list for a narrow screen."""

import textwrap

from fr_otel.messages import wording
from fr_otel.text import printable
from fr_otel.views.overview import Overview
from fr_otel.views.report.markup import Markup, hint, join, tag
from fr_otel.views.wait_tree import Box, wait_tree, walk

# A box's size in pixels, and the distance from one box to the next.
_WIDTH, _HEIGHT, _ACROSS, _DOWN = 264, 78, 304, 90
_LINES, _CHARACTERS = 3, 34

_Point = tuple[float, float]


def _class_of(box: Box) -> str:
    return box.role.name.lower() if box.role else "op"


def _as_list(boxes: list[Box]) -> Markup:
    def item(box: Box) -> Markup:
        card = tag("p", tag("b", box.name), " ", ", ".join(box.lines), class_=_class_of(box))
        return tag("li", card, _as_list(box.behind) if box.behind else None)

    return tag("ul", *map(item, boxes))


def _lay_out(boxes: list[Box], row: int, row_of: dict[Box, float]) -> int:
    """Gives each leaf a row, centres each box on what is behind it, and returns the next free row."""
    for box in boxes:
        after = max(_lay_out(box.behind, row, row_of), row + 1)
        row_of[box] = (row + after - 1) / 2
        row = after
    return row


def _shape(box: Box, at: _Point) -> Markup:
    *lines, last = box.lines
    lines += textwrap.wrap(last, _CHARACTERS, max_lines=max(1, _LINES - len(lines)), placeholder="…")
    return tag(
        "g",
        tag("title", "\n".join((box.name, *box.lines))),
        tag("rect", width=_WIDTH, height=_HEIGHT, rx=6),
        tag("text", printable(box.name, _CHARACTERS - 4), x=10, y=20, class_="name"),
        *(tag("text", printable(line, _CHARACTERS), x=10, y=36 + 16 * i) for i, line in enumerate(lines)),
        transform=f"translate({at[0]:g} {at[1]:g})",
        class_=f"box {_class_of(box)}",
    )


def _path(source: _Point, target: _Point, is_parent: bool) -> str | None:
    """Routes an arrow between two boxes. None where it would cross others, so that the box's text must do."""
    (x, y), (to_x, to_y) = source, target
    if x == to_x:
        # The arrows up and down between two boxes must not lie on each other.
        bulge, y, to_y = x - (44 if to_y > y else 24), y + 0.27 * _HEIGHT, to_y + 0.73 * _HEIGHT
        return f"M{x:g} {y:g}C{bulge:g} {y:g} {bulge:g} {to_y:g} {x - 2:g} {to_y:g}"
    if to_x - x == _ACROSS:
        return f"M{x + _WIDTH:g} {y + 0.8 * _HEIGHT:g}L{to_x - 2:g} {to_y + 0.8 * _HEIGHT:g}"
    if x - to_x != _ACROSS:
        return None
    y, to_x, to_y = y + _HEIGHT / 2, to_x + _WIDTH + 2, to_y + _HEIGHT / 2
    bend = f"H{to_x + 22:g}V{to_y:g}" if is_parent else f"L{to_x + 10:g} {to_y:g}"
    return f"M{x:g} {y:g}{bend}H{to_x:g}"


def _picture(roots: list[Box]) -> Markup:
    row_of: dict[Box, float] = {}
    rows = _lay_out(roots, 0, row_of)
    left = 40 if any(target in roots for root in roots for target in root.targets) else 2
    at = {box: (left + depth * _ACROSS, 2 + row_of[box] * _DOWN) for box, depth in walk(roots)}
    arrows = (
        tag("path", d=path, class_="arrow" + " inferred" * box.is_inferred, marker_end="url(#head)")
        for box in at
        for target in box.targets
        if (path := _path(at[box], at[target], box in target.behind))
    )
    head = tag("path", d="M0 0L8 4L0 8z")
    width, height = max(x for x, _ in at.values()) + _WIDTH + 2, (rows - 1) * _DOWN + _HEIGHT + 4
    return tag(
        "svg",
        tag("marker", head, id="head", refX=8, refY=4, markerWidth=8, markerHeight=8, orient="auto"),
        *arrows,
        *(_shape(box, point) for box, point in at.items()),
        viewBox=f"0 0 {width} {height}",
        width=width,
        style=f"min-width:{0.75 * width:.0f}px",
        role="img",
        aria_label="Who waits for whom",
    )


def section(view: Overview) -> Markup | None:
    roots, left = wait_tree(view)
    if not roots:
        return hint("No rank is seen to wait for another.") if view.verdict.alarming else None
    legend = "An arrow points from ranks that wait to what they wait for."
    if any(box.is_inferred and box.targets for box, _ in walk(roots)):
        legend += " A dashed one is inferred: the data does not show it, and it may pass through other ranks."
    return join(
        [
            tag("div", hint(legend), tag("div", _picture(roots), class_="wide"), class_="picture"),
            tag("div", _as_list(roots), class_="outline"),
            hint(f"Also waiting: {wording.ranks(left)}.") if left else None,
        ]
    )
