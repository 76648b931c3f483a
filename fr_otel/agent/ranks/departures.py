"""Decides when a leaving rank may go, and collects the others' records when one has failed."""

from collections.abc import Collection

from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.agent.shutdown import RELEASE_S
from fr_otel.model.snapshot import RankState

# How long the others get to send their last records after a rank has failed. The launcher will soon end them.
_REFRESH_S = 0.4


class Departures:
    """Holds which failures have been seen, and when the other ranks were last asked for their records."""

    def __init__(self, trackers: Collection[RankTracker]) -> None:
        self._trackers = trackers
        self._refreshed_at = 0.0
        self._seen: set[tuple[int, RankState]] = set()

    def refresh_after_failure(self, now: float) -> None:
        for tracker in self._trackers:
            left = tracker.departure
            failing = left and (left.state is not RankState.ENDED or left.doubt or not left.reason)
            if failing and (tracker.rank, tracker.state) not in self._seen:
                self._seen.add((tracker.rank, tracker.state))
                if now - self._refreshed_at > _REFRESH_S:
                    self._refreshed_at = now
                    for other in self._trackers:
                        if not other.departure:
                            other.send({"type": "refresh"})
                            other.ask_for_stacks()

    def is_settled(self, now: float) -> bool:
        if any(tracker.departure and tracker.departure.in_doubt(now) for tracker in self._trackers):
            return False
        staying = (tracker for tracker in self._trackers if not (tracker.departure or tracker.unheard))
        answered = all(tracker.reported_at >= self._refreshed_at for tracker in staying)
        return answered or now - self._refreshed_at > _REFRESH_S

    def release(self, now: float, flushed: bool) -> None:
        """The last rank, and one that has crashed, wait until all is told, saved and sent (`flushed`)."""
        last = all(tracker.departure for tracker in self._trackers)
        for tracker in self._trackers:
            left = tracker.departure
            if left is None or tracker.released or (left.in_doubt(now) and left.reason != "exit"):
                continue
            if flushed or now - left.at > RELEASE_S or not (last or left.state is RankState.CRASHED):
                tracker.release()

    def awaits_status(self, that_can_matter: bool) -> bool:
        """Whether a rank that has left still runs. After a clean destroy its status changes no verdict."""
        running = (tracker.departure for tracker in self._trackers if tracker.process)
        return any(
            left.reason != "stop" and not (that_can_matter and left.reason == "destroy" and not left.doubt)
            for left in running
            if left
        )
