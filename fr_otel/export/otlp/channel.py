"""A bounded queue and the thread that empties it into an exporter. Every loss is counted."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from fr_otel.catalog import activity
from fr_otel.catalog.metric import Sample
from fr_otel.export.otlp.replies import Outcome, Result

T = TypeVar("T")

# With the limits on each attribute, this many spans stay under the 4 MiB that gRPC receivers take.
BATCH = 256
_MOST_URGENT = 4096
_MOST_REFUSALS = 3
_GATHER_S = 0.5
# Long enough for the rest of a stall's spans, so that the most telling can go first.
_GATHER_URGENT_S = 0.05
_LONGEST_PAUSE_S = 5.0
_UNSUPPORTED_PAUSE_S = 300.0


class Channel(Generic[T]):
    """Urgent items, which tell of stalls and failures, go first and are the last to be given up."""

    def __init__(
        self,
        signal: str,
        send: Callable[[Sequence[T]], Result],
        complain: Callable[[Result], None],
        capacity: int,
        expected: bool = True,
        on_error: Callable[[Exception], None] = lambda _: None,
        goes_first: Callable[[T], bool] = lambda _: False,
    ) -> None:
        """Starts the thread. Unless a receiver is `expected`, what is not sent before one answers is no loss.

        `goes_first` picks the urgent items that overtake the other urgent ones.
        """
        self.signal = signal
        self.sent = self.failures = self.dropped = 0
        self.failing = False
        self._send = send
        self._complain = complain
        self._on_error = on_error
        self._goes_first = goes_first
        self._capacity = capacity
        self._expected = expected
        self._ordinary: deque[T] = deque()
        self._urgent: deque[tuple[T, int]] = deque()
        self._sending = 0
        self._closed = False
        self._hurried = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name=f"fr-otel-{signal}", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        with self._changed:
            return len(self._ordinary) + len(self._urgent) + self._sending

    def put(self, item: T, urgent: bool = False) -> None:
        with self._changed:
            if urgent and self._goes_first(item):
                self._overtake(item)
            elif urgent and len(self._urgent) < _MOST_URGENT:
                self._urgent.append((item, 0))
            else:
                self._ordinary.append(item)
                self._trim()
            if urgent or len(self._ordinary) in (1, BATCH):
                self._changed.notify()

    def _overtake(self, item: T) -> None:
        places = (i for i, (other, _) in enumerate(self._urgent) if not self._goes_first(other))
        self._urgent.insert(next(places, len(self._urgent)), (item, 0))
        if len(self._urgent) > _MOST_URGENT:
            self._ordinary.append(self._urgent.pop()[0])
            self._trim()

    def _trim(self) -> None:
        while len(self._ordinary) > self._capacity:
            self._ordinary.popleft()
            # A channel with room for one item holds the metrics, and newer ones replace them without loss.
            self.dropped += self._expected and self._capacity > 1

    def hurry(self) -> None:
        """Stops gathering items and tries once more now, since the job is ending."""
        with self._changed:
            if not self._hurried and not self._sending:
                self.failing = False
            self._hurried = True
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def samples(self, agent: str) -> Iterator[Sample]:
        yield Sample(activity.EXPORTED, (agent, self.signal), self.sent)
        yield Sample(activity.EXPORT_FAILURES, (agent, self.signal), self.failures)
        yield Sample(activity.EXPORT_DROPPED, (agent, self.signal), self.dropped)

    def _run(self) -> None:
        pause_s = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._ordinary or self._urgent)
                if self._capacity > 1:
                    self._changed.wait_for(self._has_enough, _GATHER_S)
                    if self._urgent and len(self._urgent) < BATCH:
                        self._changed.wait_for(lambda: self._closed or self._hurried, _GATHER_URGENT_S)
                if self._closed:
                    return
                urgent = [self._urgent.popleft() for _ in range(min(BATCH, len(self._urgent)))]
                room = 0 if urgent else min(BATCH, len(self._ordinary))
                ordinary = [self._ordinary.popleft() for _ in range(room)]
                self._sending = len(urgent) + len(ordinary)
            try:
                result = self._send(ordinary or [item for item, _ in urgent])
            except Exception as error:
                self._on_error(error)
                result = Result(Outcome.FAILED, type(error).__name__)
            if result.outcome is not Outcome.SENT:
                self._complain(result)
            with self._changed:
                self._account(result, urgent, ordinary)
                if not self.failing:
                    pause_s = 0.0
                    continue
                pause_s = min(_LONGEST_PAUSE_S, pause_s * 2 or 0.5)
                unsupported = result.outcome is Outcome.UNSUPPORTED
                self._pause(_UNSUPPORTED_PAUSE_S if unsupported else max(pause_s, result.wait_s))

    def _has_enough(self) -> bool:
        return self._closed or self._hurried or bool(self._urgent) or len(self._ordinary) >= BATCH

    def _pause(self, seconds: float) -> None:
        hurried = self._hurried
        self._changed.wait_for(lambda: self._closed or self._hurried != hurried, seconds)

    def _account(self, result: Result, urgent: list[tuple[T, int]], ordinary: list[T]) -> None:
        count, self._sending, outcome = self._sending, 0, result.outcome
        self.failing = outcome not in (Outcome.SENT, Outcome.REJECTED)
        if not self.failing:
            self._expected = True
            rejected = min(result.rejected, count)
            self.sent += count - rejected
            self.failures += bool(rejected)
            self.dropped += rejected if self._capacity > 1 else 0
            return
        if outcome is Outcome.UNSUPPORTED and self.signal != "traces":
            self._expected = False
            return
        self.failures += self._expected
        if outcome in (Outcome.NOBODY, Outcome.BUSY):
            self._put_back(urgent)
            self._ordinary.extendleft(reversed(ordinary))
            self._trim()
            return
        # A failed batch may have arrived all the same. A copy is worth the risk only for urgent items.
        # They outlast any outage, but one that the receiver refuses must not hold up all the others.
        refused = outcome is Outcome.REFUSED
        again = [(item, times + refused) for item, times in urgent if times + refused < _MOST_REFUSALS]
        self._put_back(again)
        if self._expected and self._capacity > 1:
            self.dropped += count - len(again)

    def _put_back(self, urgent: list[tuple[T, int]]) -> None:
        if urgent:
            self._urgent = deque(sorted([*urgent, *self._urgent], key=lambda u: not self._goes_first(u[0])))
