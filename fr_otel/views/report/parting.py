"""Draws the place at which the ranks parted as a fork: the condition, and a card for each side."""

from fr_otel.messages import parting, wording
from fr_otel.model.verdict import Parting, Way
from fr_otel.views.overview import Overview
from fr_otel.views.report.markup import Markup, hint, join, tag


def _card(view: Overview, found: Parting, way: Way) -> Markup:
    role = view.roles[way.ranks[0]]
    chip = tag("span", wording.ranks(way.ranks), class_=f"chip {role.name.lower()}")
    is_odd = found.has_odd_side and way is found.ways[0]
    title = tag("p", chip, " left the common path" if is_odd else None)
    return tag("li", title, tag("p", parting.way_taken(found, way)))


def section(view: Overview) -> Markup | None:
    if (found := view.verdict.parting) is None:
        return None
    place = parting.place(found) or "no condition that decided it is known"
    cards = (_card(view, found, way) for way in found.ways)
    return join(
        [
            tag("p", tag("code", place), class_="condition"),
            tag("ul", *cards, class_="ways"),
            None if found.has_odd_side else hint("Nothing shows which side has left the common path."),
        ]
    )
