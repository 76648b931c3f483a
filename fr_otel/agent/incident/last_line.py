"""The one line at the end of a run that has lost time."""

from fr_otel import stderr
from fr_otel.messages.verdict_words import lost_at_the_end
from fr_otel.model.lost_time import NOTABLE_SHARE, LostTime
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import Verdict


class LastLine:
    """Holds the latest lost time, since the last verdict on a job that is cancelled has none."""

    def __init__(self) -> None:
        self.lost: LostTime | None = None
        self._over = False

    def consider(self, own: Job, verdict: Verdict, last: bool) -> None:
        """The node of rank 0 says it, unless a hang or a crash is the news."""
        if verdict.lost_time and verdict.lost_time.slowdown:
            self.lost = verdict.lost_time
        if last and not self._over:
            self._over = True
            calm = bool(verdict.lags) or not verdict.alarming
            if calm and self.lost and self.lost.share > NOTABLE_SHARE and any(r.rank == 0 for r in own.ranks):
                stderr.say(*lost_at_the_end(own, self.lost).lines())
