"""Asks NCCL's RAS about the whole job, as seldom as is of use: such a question has crashed jobs."""

from collections.abc import Collection

from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.diagnosis.indexed_job import STARTING
from fr_otel.host.ras import ras_signals
from fr_otel.model.health import HealthSignal
from fr_otel.model.record import Stage, Status
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import Verdict


def _is_starting(job: Job) -> bool:
    """Whether NCCL may be making a communicator, which is when a question is most dangerous."""
    records = [record for rank in job.ranks for record in rank.records]
    return (
        any(rank.state in STARTING for rank in job.ranks)
        or any(record.stage is Stage.CONNECTING for record in records if record.status is Status.OPEN)
        or not any(record.status is Status.DONE for record in records)
    )


class NcclStatus:
    """Holds what RAS has said of the stall that stands. Only the loop's thread calls it."""

    def __init__(self, loop: Loop, allowed: bool) -> None:
        self.signals: tuple[HealthSignal, ...] = ()
        self._loop = loop
        self._allowed = allowed
        # Stands for the question about this stall, so that a late answer about an earlier one is dropped.
        self._question: object = None

    def follow(self, told: Verdict | None, job: Job, trackers: Collection[RankTracker]) -> None:
        """Asks NCCL's status service once for each stall that is told, if this is the node of rank 0.

        `job` is all that the node sees.
        """

        def keep(found: tuple[HealthSignal, ...] | None) -> None:
            if self._question is question:
                self.signals = found or ()

        if told is None or not told.hangs:
            self.signals, self._question = (), None
        elif (
            self._allowed
            and self._question is None
            and any(tracker.rank == 0 and tracker.gpu for tracker in trackers)
            and not _is_starting(job)
        ):
            self._question = question = object()
            pids = [tracker.hello.pid for tracker in trackers if not tracker.departure]
            self._loop.in_background(lambda: self._loop.outside.call(ras_signals, pids, job.world_size), keep)
