"""Dead and slow links in words and as plain data."""

from typing import Any

from fr_otel.diagnosis.link_cause import end_in_words, pairs_in_words
from fr_otel.model.network import BadLinks, End
from fr_otel.model.snapshot import Job
from fr_otel.text import printable, ranks_in_words


def slow_links(links: BadLinks, ranks: tuple[int, ...]) -> str:
    where = f"of {end_in_words(links.pairs[0][0])}" if links.host else pairs_in_words(links)
    return printable(f"the slow or lossy link {where}, with {ranks_in_words(ranks)}")


def hosts_at(links: BadLinks) -> list[str]:
    """The host at fault, or else both ends of each pair."""
    return [links.host] if links.host else sorted({end.host for pair in links.pairs for end in pair})


def _end(end: End) -> dict[str, Any]:
    return {
        "host": end.host,
        "address": end.address or None,
        "interface": end.interface or None,
        "down": end.is_down,
    }


def links_as_json(job: Job, links: BadLinks) -> dict[str, Any]:
    hosts = {rank.rank: rank.host for rank in job.ranks}
    return {
        "shape": links.shape.value,
        "pairs": [list(map(_end, pair)) for pair in links.pairs],
        "pair_count": links.count,
        "sides": [
            {"hosts": sorted(filter(None, set(map(hosts.get, side)))), "ranks": list(side)}
            for side in links.sides
        ],
        "dead_seconds": links.dead_s,
    }
