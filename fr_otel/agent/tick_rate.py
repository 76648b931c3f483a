"""How long the agent waits between two ticks. Pure."""

from fr_otel.diagnosis.indexed_job import is_starting
from fr_otel.model.record import Status
from fr_otel.model.snapshot import Job

CALM_TICK_S = 0.5
# While a verdict is about to be told.
ALERT_TICK_S = 0.25
# While a rank waits for the agent, to leave or to be ended.
LEAVING_TICK_S = 0.05
_BEFORE_S, _AFTER_S = 2.5, 6.0


def is_near_threshold(job: Job) -> bool:
    stall_s, init_s = job.limits.stall_s, job.limits.init_s
    live = [rank for rank in job.ranks if not rank.ending]
    marks = [(r.age_s or 0.0, stall_s) for rank in live for r in rank.records if r.status is Status.OPEN]
    marks += ((rank.quiet_s or 0, init_s if is_starting(rank) else stall_s) for rank in live)
    return any(max(limit - _BEFORE_S, limit / 2) <= age <= limit + _AFTER_S for age, limit in marks)
