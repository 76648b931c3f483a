"""Says what the processes of other worlds do. Such a process is never called by a bare rank."""

from collections.abc import Iterator

from fr_otel.diagnosis import roles
from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob
from fr_otel.diagnosis.ops import NEW_GROUP
from fr_otel.messages import wording
from fr_otel.messages.culprits import how_it_ended
from fr_otel.model.record import UNKNOWN_OP, Record
from fr_otel.model.snapshot import Job, RankSnapshot, RankState, World
from fr_otel.model.verdict import Outsider, Part, Verdict, VerdictKind
from fr_otel.text import duration, printable

_MOST_SHOWN = 4
_MOST_PLACES = 12
_STATES = {RankState.SILENT: "holds the GIL", RankState.STOPPED: "is stopped (SIGSTOP or a debugger)"}


def find(job: Job, outsider: Outsider) -> tuple[World, RankSnapshot] | None:
    worlds = (w for w in job.others if (w.run, w.attempt) == (outsider.run, outsider.attempt))
    return next(((w, rank) for w in worlds for rank in w.ranks if rank.rank == outsider.rank), None)


def _name(job: Job, world: World) -> str:
    known_by = f"attempt {world.attempt}" if world.run == job.run else world.run
    return printable(f"{world.program or 'a job'} ({known_by})", 200)


def _process(rank: RankSnapshot) -> str:
    return f"pid {rank.pid} on {printable(rank.host or 'its host', 80)}"


def _who(job: Job, outsider: Outsider) -> str:
    if found := find(job, outsider):
        return (
            f"{_process(found[1])}, which is rank {found[1].rank} of another world, {_name(job, found[0])},"
        )
    if outsider.rank is not None:
        return f"a process of the run {printable(outsider.run or '', 100)}"
    where = "which is not seen from this node" if job.partial else "outside this job"
    # A process of a world that is heard becomes known as a member only once it begins to make the group.
    if outsider.absent_from and outsider.absent_from.op == NEW_GROUP and roles.live_worlds(job):
        where = "which has not come yet and may be in another world of the run"
    return f"member {outsider.member} of this group, {where},"


def short_name(job: Job, outsider: Outsider) -> str:
    """Names a process of another world in a few words."""
    if found := find(job, outsider):
        return _process(found[1])
    return "another world" if outsider.member is None else f"member {outsider.member} of a shared group"


def whereabouts(indexed: IndexedJob, outsider: Outsider) -> list[str]:
    """Says in two short lines which world a process is of, and where it is."""
    if (found := find(indexed.job, outsider)) is None:
        return ["not seen from here"]
    world, rank = found
    place = _op(indexed, outsider.waits_in) if outsider.waits_in else wording.stack(rank.stack, callers=0)
    return [f"rank {rank.rank} of {_name(indexed.job, world)}", place and f"in {place}"]


def _op(indexed: IndexedJob, record: Record) -> str:
    if record.group not in indexed.views:
        return f"{printable(record.name, 60)} in its own world"
    if record.op == UNKNOWN_OP:
        return f"the next op on {wording.group(indexed, record.group)}"
    return wording.op(indexed, record._replace(peer_member=None))


def _helpers(rank: RankSnapshot) -> list[str]:
    places = dict.fromkeys(wording.stack(stack, callers=1) for stack in rank.helpers)
    return [f"another of its threads is in {place}" for place in places]


def _lines(indexed: IndexedJob, outsider: Outsider, with_tensors: bool) -> Iterator[str]:
    who, found = _who(indexed.job, outsider), find(indexed.job, outsider)
    if found is None or found[0].unheard:
        where = f" in {_op(indexed, outsider.absent_from)}" if outsider.absent_from else ""
        yield f"{who} is awaited{where}; whether it moves cannot be seen"
        return
    rank, missed, record = found[1], outsider.absent_from, outsider.waits_in
    is_gone = rank.state in DEAD and not rank.exiting
    ending = how_it_ended(rank.ending) if rank.state is RankState.CRASHED else "has ended"
    deeds = [ending if is_gone else _STATES.get(rank.state, "")]
    deeds.append(f"has not entered {_op(indexed, missed)}" if missed and not record else "")
    tensors = f" with {wording.tensors(record)}" if record and with_tensors else ""
    deeds.append(f"waits in {_op(indexed, record)}{tensors}" if record else "")
    yield f"{who} {' and '.join(filter(None, deeds)) or 'is awaited'}"
    if rank.stack:
        yield f"it {'was' if is_gone else 'is'} in {wording.stack(rank.stack)}"
    if not (is_gone or record):
        yield from () if rank.working else _helpers(rank)
        doing = "it moves" if rank.working else f"still for {duration(rank.idle_s or 0.0)}"
        yield ": ".join(filter(None, (doing, printable(rank.work, 200))))


def awaited(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    """Returns a few lines for each process that is at fault or awaited."""
    found = [one for one in verdict.outsiders if one.part is not Part.WAITING]
    is_mismatch = verdict.kind is VerdictKind.MISMATCH
    lines = [line for one in found[:_MOST_SHOWN] for line in _lines(indexed, one, is_mismatch)]
    return lines + ["more processes of other worlds are awaited"] * (len(found) > _MOST_SHOWN)


def as_judged(indexed: IndexedJob, verdict: Verdict) -> IndexedJob:
    """Returns the job with the movement that the verdict has allowed for: that of other roles."""
    if verdict.kind is not VerdictKind.PAUSED or verdict.outsiders:
        return indexed
    job = roles.with_roles(indexed.job)
    return indexed if job is indexed.job else IndexedJob(job)


def has_culprit(verdict: Verdict) -> bool:
    return any(one.part is Part.CULPRIT for one in verdict.outsiders)


def summary(job: Job, verdict: Verdict) -> str:
    """Returns who is awaited, for the headline of a pause. Empty if that is no process of another world."""
    found = [(one, find(job, one)) for one in verdict.outsiders if one.part is not Part.WAITING]
    if not found:
        return ""
    known = [pair[1] for _, pair in found if pair and not pair[0].unheard]
    if not known:
        return "members of a group that cannot be seen" if found[1:] else _who(job, found[0][0]).rstrip(",")
    return "another world" + ", which is moving" * any(rank.working for rank in known)


def where_they_are(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    """Returns the stacks of the other worlds, grouped. A world that moves gets one line."""
    job = indexed.job
    if verdict.kind in (VerdictKind.HEALTHY, VerdictKind.CRASHED, VerdictKind.STRAGGLER):
        return []
    waits = (one for one in verdict.outsiders if one.part is Part.WAITING)
    waiting = [one for one in waits if one.waits_in and one.waits_in.group in indexed.views]
    is_mismatch = verdict.kind is VerdictKind.MISMATCH
    lines = [next(_lines(indexed, one, is_mismatch)) for one in waiting[:_MOST_SHOWN]]
    own = wording.grouped(job.ranks if roles.all_stand_still(job) else (), lambda r: "; ".join(_helpers(r)))
    own.pop("", None)
    for place, ranks in list(own.items())[:_MOST_SHOWN]:
        lines.append(f"this world's {wording.ranks([rank.rank for rank in ranks])}: {place}")

    def place_of(rank: RankSnapshot) -> str:
        place = f"in {wording.stack(rank.stack, callers=1)}" if rank.stack else "where no stack shows"
        return "moving" if rank.working else "; ".join((place, *_helpers(rank)))

    places: dict[str, list[tuple[World, list[RankSnapshot]]]] = {}
    for world in roles.live_worlds(job):
        for place, ranks in wording.grouped(roles.live(world.ranks), place_of).items():
            places.setdefault(place, []).append((world, ranks))
    # A place that few processes share says the most.
    order = sorted(places.items(), key=lambda item: sum(len(ranks) for _, ranks in item[1]))
    for place, found in order[:_MOST_PLACES]:
        world, ranks = found[0]
        count = sum(len(ranks) for _, ranks in found)
        who = f"its {wording.ranks([rank.rank for rank in ranks])}"
        who += f" ({_process(ranks[0])})" if len(ranks) == 1 else ""
        who += f", and {count - len(ranks)} more of other worlds," * (len(found) > 1)
        lines.append(f"{_name(job, world)}: {who} {'is' if count == 1 else 'are'} {place}")
    return lines + [f"the rest are in {len(order) - _MOST_PLACES} other places"] * (len(order) > _MOST_PLACES)
