"""Says what each side did, where ranks disagree or wait for each other."""

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.messages import others, wording
from fr_otel.model.record import Kind
from fr_otel.model.verdict import Verdict, VerdictKind
from fr_otel.text import printable

_MOST_SHOWN = 4


def describe(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    if verdict.mismatch:
        return _mismatch(indexed, verdict)
    if verdict.kind is VerdictKind.DEADLOCK:
        return _deadlock(indexed, verdict)
    named = set(verdict.culprits)
    stalls = [stall for stall in verdict.stalls if named.intersection(stall.waiting)]
    if verdict.parting and verdict.parting.ways[-1].is_caller:
        collectives = (stall for stall in verdict.stalls if stall.record.kind is Kind.COLLECTIVE)
        stalls = [stall for stall in collectives if named.intersection(stall.absent)] or stalls
    stall = (stalls or verdict.stalls)[0]
    call = wording.op(indexed, stall.record) + wording.from_site(others.site_of(indexed, stall))
    if not verdict.culprits:
        return [f"ranks disagree on {call}"]
    who = wording.who_all(indexed, verdict.culprits)
    if verdict.parting and named.isdisjoint(stall.waiting):
        return [f"{who} never entered {call}"]
    return [f"{who} {'alone ' * (set(stall.waiting) <= set(verdict.culprits))}called {call}"]


def _mismatch(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    assert verdict.mismatch
    sides = verdict.mismatch.sides
    record = sides[0].record
    place = f"#{record.seq}" if record.kind is Kind.COLLECTIVE else "a message"
    about = f"the {verdict.mismatch.differs_in} of {place} on {wording.group(indexed, record.group)}"
    culprits, lines = verdict.culprits, [f"ranks disagree on {about}"]
    if not set(culprits) <= {rank for side in sides for rank in side.ranks}:
        lines.insert(0, f"{wording.who_all(indexed, culprits)} went another way")
    elif len(culprits) == 1:
        lines = [f"{wording.who(indexed, culprits[0])} disagrees with the others on {about}"]
    elif culprits:
        lines = [f"{wording.ranks(culprits)} disagree with the others on {about}"]
    for side in (*sides[:-1][: _MOST_SHOWN - 1], sides[-1]):
        call = " ".join(filter(None, (printable(side.record.name, 60), wording.tensors(side.record))))
        lines.append(f"{wording.ranks(side.ranks)}: {call}{wording.from_site(side.record.site)}")
    return lines + ([f"and {len(sides) - _MOST_SHOWN} more sides"] if len(sides) > _MOST_SHOWN else [])


def _deadlock(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    cycle = set(verdict.awaited or verdict.suspects or verdict.culprits)
    parts = [(inside, s) for s in verdict.stalls if (inside := [rank for rank in s.waiting if rank in cycle])]
    parts.sort(key=lambda part: len(part[0]))
    lines = [f"{wording.ranks(cycle)} are in a deadlock: each waits for another of them"]
    if verdict.culprits and set(verdict.culprits) < cycle:
        lines.insert(0, f"{wording.who_all(indexed, verdict.culprits)} left the order that the others keep")
    for inside, stall in parts[:_MOST_SHOWN]:
        needs = f", waiting for {wording.ranks(stall.absent)}" if stall.absent else ""
        site = others.site_of(indexed, stall)
        place = f"; from {wording.frame(site)}" if site else ""
        lines.append(f"{wording.ranks(inside)}: {wording.op(indexed, stall.record)}{needs}{place}")
    return lines
