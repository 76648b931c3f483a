"""Draws the verdict's dead or slow links, each between its two ends, and the sides of a split network."""

from fr_otel.diagnosis.link_cause import hosts_of_ranks
from fr_otel.messages import wording
from fr_otel.model.network import BadLinks, End
from fr_otel.text import duration, listed, printable
from fr_otel.views.overview import Overview
from fr_otel.views.report.markup import Markup, hint, join, tag


def _end(end: End, is_at_fault: bool) -> Markup:
    details = ", ".join(filter(None, (end.interface, end.address, "down" * end.is_down)))
    host = tag("b", printable(end.host, 80))
    return tag("span", host, " ", printable(details, 120), class_="end" + " culprit" * is_at_fault)


def _side(view: Overview, ranks: tuple[int, ...]) -> Markup:
    hosts = printable(listed(hosts_of_ranks(view.indexed, ranks)))
    return tag("span", tag("b", hosts), " ", wording.ranks(ranks), class_="end")


def _between(one: Markup, word: str, other: Markup) -> Markup:
    return tag("p", one, tag("span", word, class_="wire"), other, class_="link")


def _bad_links(view: Overview) -> BadLinks | None:
    """Returns the links that the verdict calls dead, or else those that it has lost time to."""
    parts = view.verdict.lost_time.parts if view.verdict.lost_time else ()
    return view.verdict.links or next((part.links for part in parts if part.links), None)


def section(view: Overview) -> Markup | None:
    if (links := _bad_links(view)) is None:
        return None
    word = "dead" if view.verdict.links else "slow"
    word += f" for {duration(links.dead_s)}" if links.dead_s else ""
    sides = [_side(view, side) for side in links.sides]
    # With a host at fault, it is the first end of each pair.
    pairs = (_between(_end(one, bool(links.host)), word, _end(other, False)) for one, other in links.pairs)
    more = links.count - len(links.pairs)
    return join(
        [
            _between(sides[0], "split", sides[1]) if len(sides) == 2 else None,
            *pairs,
            hint(f"And {more:,} more.") if more > 0 else None,
            None if links.host else hint("Nothing shows which end is at fault."),
        ]
    )
