"""The calm line for a wait that is no fault yet. It goes to the log alone, and once for each place."""

from fr_otel import stderr
from fr_otel.agent.cluster.other_nodes import is_among_first_nodes
from fr_otel.agent.incident.findings import Findings
from fr_otel.diagnosis.stacks import users_frames, waits_for_commands
from fr_otel.diagnosis.summary_line import summary_line
from fr_otel.messages.verdict_words import explain
from fr_otel.model.snapshot import UNDECLARED, Job
from fr_otel.model.verdict import VerdictKind

_STEADY_S = 1.0
_MOST = 20


class Notices:
    """Holds since when the job has paused, and the places of the pauses that have been said."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._said_this_one = False
        self._places: set[object] = set()

    def consider(self, own: Job, findings: Findings, now: float) -> None:
        job, verdict = findings.job, findings.verdict
        if verdict.kind is not VerdictKind.PAUSED or not findings.speaks:
            self._since, self._said_this_one = None, False
            return
        self._since = self._since or now
        if self._said_this_one or now - self._since < _STEADY_S or len(self._places) >= _MOST:
            return
        ranks = [rank for rank in job.ranks if rank.exiting or not rank.ending]
        declared = verdict.excuse.kind not in UNDECLARED if verdict.excuse else any(r.excuse for r in ranks)
        if declared or not ranks or any(map(waits_for_commands, ranks)) or job.world_size == 1:
            return
        self._said_this_one = True
        awaited = next(
            (rank for rank in ranks if verdict.excuse and rank.rank == verdict.excuse.rank), ranks[0]
        )
        # A rank that works is seen at many lines, all called from the same outer ones.
        place = tuple(users_frames(awaited.stack)[-2:])
        if place not in self._places and (not job.partial or is_among_first_nodes(own)):
            self._places.add(place)
            message = explain(job, verdict)
            stderr.say(
                *message._replace(rows=tuple(r for r in message.rows if r.label != "evidence")).lines(),
                summary_line(verdict),
            )
