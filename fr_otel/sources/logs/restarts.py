"""Tells a log's last failed attempt from those before it.

A launcher's start or end does not settle that, since nodes' logs are interleaved or joined end to end. A new
attempt has begun when something happens that cannot happen twice in one.
"""

from collections.abc import Hashable

from fr_otel.sources.logs.events import (
    Event,
    Exited,
    InGroup,
    Progress,
    Raised,
    Remark,
    Started,
    Stopped,
    Timeout,
)

MOST_EVENTS = 60_000
_MOST_REMARKS = 20
# Some stamps have whole seconds, and hosts' clocks differ a little.
_MARGIN_S = 3.0
_TOGETHER_S = 5.0
# A scheduler has killed what is left of a job by then.
_GRACE_S = 180.0


def _once(event: Event) -> Hashable | None:
    """A key that one attempt has only once."""
    if isinstance(event, Exited):
        if event.launcher is None:
            return None if event.rank is None else ("exited", event.rank)
        return ("failed", event.file, event.writer, event.launcher) if event.launcher else None
    if event.rank is None:
        return None
    if isinstance(event, Timeout) and not event.repeated:
        return "timeout", event.rank, event.guid or event.local_id
    if isinstance(event, Progress) and event.failed is None:
        return "signal", event.rank
    return ("raised", event.rank) if isinstance(event, Raised) and event.uncaught else None


class LastAttempt:
    """Holds the events of the attempt that is being read. `add` drops them when the next has begun."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        # How many attempts were dropped, and whether events were, for want of room.
        self.earlier = 0
        self.overflowed = False
        # The most ranks that any line has stated.
        self.stated_ranks = 0
        # Each host with an address of its own, from any attempt.
        self.addresses: set[tuple[str, str]] = set()
        # The text is a job's log, whether or not it shows trouble.
        self.is_of_a_job = False
        self._restart_at(0)

    def _restart_at(self, start: int) -> None:
        events, self.events = self.events[start:], []
        self._seen: dict[Hashable, int] = {}
        # Where the next attempt would begin: after the latest start or end of a launcher.
        self._boundary = 0
        self._timed_out_s: float | None = None
        self._remarks = 0
        self._stopped: int | None = None
        # Whether a launcher has started since the last of these events.
        self.launched_since = False
        for event in events:
            self._append(event)

    def mark_boundary(self) -> None:
        self._boundary = len(self.events)

    def add(self, event: Event) -> None:
        if isinstance(event, Started):
            self.stated_ranks = max(self.stated_ranks, event.ranks)
            if not event.ranks:
                self.mark_boundary()
                self.launched_since = any(isinstance(e, Exited | Stopped) for e in self.events[-20:])
            return
        earlier = self._seen.get(_once(event))
        if earlier is not None and self._is_copy(self.events[earlier], event):
            return
        if (start := self._new_attempt(event, earlier)) is not None:
            self.earlier += 1
            self._restart_at(start)
        if len(self.events) >= MOST_EVENTS:
            self.overflowed = True
            self._restart_at(MOST_EVENTS // 2)
        self._append(event)

    def _append(self, event: Event) -> None:
        if type(event) is Remark:
            self._remarks += 1
            if self._remarks > _MOST_REMARKS:
                return
        if (key := _once(event)) is not None:
            self._seen.setdefault(key, len(self.events))
        self.events.append(event)
        if not isinstance(event, Remark):
            self.launched_since = False
        if isinstance(event, Stopped) and self._stopped is None:
            self._stopped = len(self.events) - 1
        if isinstance(event, Exited | Stopped):
            self.mark_boundary()
        if isinstance(event, Timeout) and self._timed_out_s is None:
            self._timed_out_s = event.at_s

    @staticmethod
    def _is_copy(earlier: Event, event: Event) -> bool:
        """The same line in two files, or twice in one."""
        return earlier.text == event.text and (event.at_s is not None or isinstance(event, Exited))

    def _new_attempt(self, event: Event, earlier: int | None) -> int | None:
        """Where in the events it begins."""
        if self._stopped is not None and not isinstance(event, Remark):
            stop = self.events[self._stopped]
            later = event.at_s and stop.at_s and event.at_s > stop.at_s + _GRACE_S
            if event.file == stop.file and (self.launched_since or later):
                return self._boundary
        if isinstance(event, Exited):
            if earlier is None:
                return None
            # The launchers of two pods have the same pid, and fail together.
            then_s = self.events[earlier].at_s
            together = then_s and event.at_s and abs(event.at_s - then_s) <= _TOGETHER_S
            return None if together else self._after_summary(earlier)
        if isinstance(event, Timeout) and event.repeated:
            return None
        if isinstance(event, Timeout) and event.at_s and self._timed_out_s:
            if event.at_s - event.ran_s <= self._timed_out_s + _MARGIN_S:
                return None
            # Its op began after another had timed out. Without a launcher's word, it may only have come late.
            return self._boundary or (None if earlier is None else len(self.events))
        if earlier is None and isinstance(event, InGroup):
            # A rank that has raised can still time out, but not once its launcher has seen it end.
            earlier = self._seen.get(("raised", event.rank))
            if earlier is not None and not isinstance(self.events[self._boundary - 1], Exited):
                return None
        return self._boundary if earlier is not None and earlier < self._boundary else None

    def _after_summary(self, index: int) -> int:
        """The first event after the launcher's report that this one is part of."""
        first = self.events[index]
        for later in range(index + 1, len(self.events)):
            event = self.events[later]
            if not isinstance(event, Exited) or event.file != first.file or event.launcher is not None:
                return later
        return len(self.events)
