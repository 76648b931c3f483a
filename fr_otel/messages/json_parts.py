"""Turns the optional parts of a verdict into plain data, for `as_json`."""

from typing import Any

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.messages.lost_time_words import advice
from fr_otel.messages.other_worlds import find
from fr_otel.model.lost_time import LostTime
from fr_otel.model.network import BadLinks, End
from fr_otel.model.pace import Lag
from fr_otel.model.recurrence import Recurrence
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import OutOfStep, Outsider, Parting, Verdict, Way
from fr_otel.text import utc


def out_of_step(found: OutOfStep) -> dict[str, Any]:
    return {
        "ranks": list(found.ranks),
        "group": found.group,
        "since_seq": found.since,
        "sides": [
            {"ranks": list(way.ranks), "seq": way.seq, "site": way.site and way.site.as_json()}
            for way in found.ways
        ],
    }


def _way(way: Way) -> dict[str, Any]:
    return {
        "ranks": list(way.ranks),
        "op": way.op or None,
        "group": way.group or None,
        "seq": way.seq or None,
        "module": way.module or None,
        "site": way.site and way.site.as_json(),
    }


def parting(found: Parting) -> dict[str, Any]:
    return {
        "conditions": [{**branch.frame.as_json(), "text": branch.text} for branch in found.branches],
        "passes": found.passes,
        "sides": [{**_way(way), "turn": way.turn.value} for way in found.ways],
    }


def straggler(indexed: IndexedJob, lag: Lag) -> dict[str, Any]:
    slot = lag.slot
    group = slot.group if slot else lag.group
    pace = indexed.ranks[lag.rank].pace
    return {
        "rank": lag.rank,
        "basis": lag.basis.value,
        "cost_ratio": round(lag.share, 4),
        "step_delay_seconds": lag.step_delay_s and round(lag.step_delay_s, 6),
        "time_goes_to": lag.place and lag.place.value,
        "throttled_by": list(pace.throttled if pace else ()),
        "since_step": lag.since_step,
        "lasted_seconds": round(lag.lasted_s, 3),
        "op": slot and slot.op,
        "group": group,
        "group_desc": indexed.view(group).desc or None,
        "site": slot.site.as_json() if slot and slot.site else None,
    }


def lost_time(lost: LostTime | None) -> dict[str, Any] | None:
    if lost is None:
        return None
    return {
        "slowdown": lost.slowdown and round(lost.slowdown, 4),
        "parts": [
            {
                "cause": part.cause.value,
                "ranks": list(part.ranks),
                "hosts": _hosts_at(part.links) if part.links else [],
                "share": round(part.share, 4),
                "share_if_removed": round(part.share_if_removed or part.share, 4),
                "advice": advice(part.cause),
            }
            for part in lost.parts
        ],
        "steps": lost.steps,
        "limit": lost.limit or None,
    }


def _hosts_at(links: BadLinks) -> list[str]:
    """Returns the host at fault, or else both ends of each pair."""
    return [links.host] if links.host else sorted({end.host for pair in links.pairs for end in pair})


def _end(end: End) -> dict[str, Any]:
    return {
        "host": end.host,
        "address": end.address or None,
        "interface": end.interface or None,
        "down": end.is_down,
    }


def bad_links(job: Job, links: BadLinks) -> dict[str, Any]:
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


def recurrence(found: Recurrence) -> dict[str, Any]:
    return {
        "points_to": found.pattern.value,
        "reason": found.reason,
        "earlier": [
            {
                "run": one.run,
                "attempt": one.attempt,
                "time": utc(one.time_ns, "%Y-%m-%dT%H:%M:%SZ"),
                "cause": one.cause,
                "culprits": list(one.culprits),
                "hosts": list(one.hosts),
                "step": one.step,
                "step_is_counted": one.step_is_counted,
            }
            for one in found.earlier
        ],
    }


def outsiders(job: Job, verdict: Verdict) -> list[dict[str, Any]]:
    def as_json(outsider: Outsider) -> dict[str, Any]:
        world, rank = find(job, outsider) or (None, None)
        return {
            "part": outsider.part.value,
            "group": outsider.group or None,
            "member": outsider.member,
            "run": outsider.run,
            "attempt": outsider.attempt,
            "rank": outsider.rank,
            "host": rank and rank.host,
            "pid": rank and rank.pid,
            "moves": None if rank is None or (world and world.unheard) else rank.working,
            "frames": [frame.as_json() for frame in rank.stack] if rank else [],
        }

    return list(map(as_json, verdict.outsiders))


def worlds(job: Job) -> list[dict[str, Any]]:
    return [
        {
            "run": world.run,
            "attempt": world.attempt,
            "program": world.program,
            "is_heard": not world.unheard,
            "ranks": [
                {
                    "rank": rank.rank,
                    "state": rank.state.value,
                    "host": rank.host,
                    "pid": rank.pid,
                    "still_seconds": rank.idle_s,
                    "frames": [frame.as_json() for frame in rank.stack],
                }
                for rank in world.ranks
            ],
        }
        for world in job.others
    ]
