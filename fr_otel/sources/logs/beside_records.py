"""Adds what a log shows to a job that is known from its records. Where they differ, the records count."""

from dataclasses import replace

from fr_otel.model.record import Payload, Record, Status
from fr_otel.model.snapshot import Ending, GroupView, Job, RankSnapshot, RankState

_OTHER_RUN = "the log is left out: its timeouts are at other ops than the dumps have, so it is of another run"


def _contradicts(recorded: RankSnapshot, logged: RankSnapshot) -> bool:
    """The rank has a timed-out op on record as never issued, or as far behind it."""
    entered = {view.key: view.entered for view in recorded.groups if view.entered is not None}
    open_at = {(r.group, r.seq) for r in recorded.records if r.status is not Status.DONE}
    return any(
        record.seq and record.group in entered and (record.group, record.seq) not in open_at
        for record in logged.records
        if record.timeout_s and entered.get(record.group) != record.seq
    )


def _completed(recorded: RankSnapshot, logged: RankSnapshot) -> RankSnapshot:
    if recorded.state is not RankState.DUMPED:
        return recorded
    error = next((record.error for record in logged.records if record.error), None)
    ending = logged.ending
    if error and not ending:
        # Up to torch 2.14 a dump shows gloo's failed op as finished, and only this tells the two apart.
        ending = Ending(0, exception=error, traceback=logged.stack, from_op=True)
    return replace(
        recorded,
        state=logged.state,
        host=recorded.host or logged.host,
        pid=recorded.pid or logged.pid,
        stack=logged.stack,
        stack_source=logged.stack_source,
        ending=ending,
        handling=logged.handling,
    )


def _without_dump(logged: RankSnapshot, groups: dict[str, GroupView]) -> RankSnapshot:
    def placed(record: Record) -> Record:
        # A log's count of elements cannot be compared with a dump's shapes.
        record = record._replace(payload=Payload())
        return record if record.group in groups else record._replace(group="", seq=0)

    views = (replace(groups[view.key], entered=view.entered) for view in logged.groups if view.key in groups)
    return replace(
        logged,
        groups=tuple(views),
        records=tuple(map(placed, logged.records)),
        notes=("known only from the log",),
    )


def with_log(job: Job, log: Job) -> Job:
    ranks = {rank.rank: rank for rank in job.ranks}
    both = [rank for rank in log.ranks if rank.rank in ranks]
    size = job.world_size or 0
    if not job.estimated and any(_contradicts(ranks[rank.rank], rank) for rank in both):
        return replace(job, notes=(*job.notes, _OTHER_RUN))
    if any(rank.rank >= size for rank in log.ranks):
        note = f"the log is left out: it shows {log.world_size} ranks, and the records are of {size}"
        return replace(job, notes=(*job.notes, note))
    groups = {} if job.estimated else {view.key: view for rank in job.ranks for view in rank.groups}
    for logged in log.ranks:
        if logged.rank in ranks:
            ranks[logged.rank] = _completed(ranks[logged.rank], logged)
        elif logged.ending or logged.records or any(view.entered is not None for view in logged.groups):
            ranks[logged.rank] = _without_dump(logged, groups)
    return replace(
        job,
        ranks=tuple(ranks[rank] for rank in sorted(ranks)),
        quotes=log.quotes,
        logged_hosts=log.logged_hosts,
    )
