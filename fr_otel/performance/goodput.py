"""Divides an attempt's wall clock into parts. Pure: every time is an argument.

The job's steps cut the time into pieces. Looks at the ranks say what else a piece held, and by how much it
exceeds a usual step says for how long.

The time before an agent was restarted is `other`, and so is all after the first op of a job without steps.
"""

import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import median

from fr_otel.model.goodput import Account, Part, Stretch
from fr_otel.model.record import Frame
from fr_otel.phases import phase_of

# After a longer gap the job has waited in a queue, or for a person, and has held no GPU.
LONGEST_GAP_S = 15 * 60
MOST_STRETCHES = 1000
# Looks at a stack are up to 1.2 s apart, so they time a phase no better than this.
_LOOKS_ERROR_S = 1.5
# Steps differ in length. One holds something else if it exceeds the usual by this many steps, and seconds.
_UNUSUAL_STEPS, _UNUSUAL_S = 2, 1.0
# A job that shows no step for this long does not keep its time off the books.
_LONGEST_OPEN_S = 3600.0
_SAVES = re.compile(
    r"/torch/distributed/checkpoint/state_dict_(saver|loader)\.py:|/torch/serialization\.py:save$"
)
_REASONS = {
    Part.CHECKPOINT: re.compile(r"(?i)checkpoint|ckpt"),
    Part.EVALUATION: re.compile(r"(?i)(?<![a-z])(eval|validat)"),
}


def part_of(stack: Sequence[Frame], declared: str | None) -> Part | None:
    """Returns what a rank is seen to do beside its steps. `declared` is a declared wait's reason."""
    phase = phase_of(frame.function for frame in stack)
    if phase in (Part.CHECKPOINT, Part.EVALUATION):
        return Part(phase)
    if any(_SAVES.search(f"{frame.file}:{frame.function}") for frame in stack):
        return Part.CHECKPOINT
    if declared is None:
        return None
    return next((part for part, words in _REASONS.items() if words.search(declared)), Part.WAIT)


class Ledger:
    """Holds the seconds that are booked, which only grow, and what was seen of the open piece."""

    def __init__(self, started_at: float) -> None:
        self.seconds: defaultdict[Part, float] = defaultdict(float)
        # The first that were booked, in order, and how many came after those.
        self.stretches: list[Stretch] = []
        self.omitted = 0
        self.first_step: int | None = None
        self.last_step: int | None = None
        self.steps_rise = True
        # Until then a job is known to be starting, even if it never shows a step.
        self.first_op_at: float | None = None
        self._started_at = self._booked_until = started_at
        self._last_part: Part | None = None
        # From when on the ranks were seen in each part, or in none.
        self._looks: list[tuple[float, Part | None]] = []
        self._waited_s = 0.0
        self._lengths: deque[float] = deque(maxlen=31)
        # The open piece began with a step.
        self._is_whole = False

    def see(self, part: Part | None, at: float) -> None:
        last_at, last = self._looks[-1] if self._looks else (at, None)
        if part is not last:
            self._looks.append((max(at, last_at), part))

    def see_wait(self, waited_s: float, now: float) -> None:
        """Notes that some rank has stood in an op for this long."""
        self._waited_s = max(self._waited_s, min(waited_s, now - self._booked_until))

    def begin_step(self, number: int, at: float) -> None:
        # A process that begins another attempt tells of the last one's final step again.
        if at < self._started_at:
            return
        if self.last_step is None:
            self._close(at, self._divide(at, Part.STARTUP))
            self.first_step = number
        else:
            self._close(at, self._divide_step(at))
            self.steps_rise &= number >= self.last_step
        self.last_step, self._is_whole = number, True

    def hang(self, since: float, until: float) -> None:
        self.settle(since)
        self._close(until, [Stretch(Part.HANG, self._booked_until, until)])

    def pass_time(self, now: float) -> None:
        if now - self._booked_until > max(_LONGEST_OPEN_S, 10 * (self._usual_s() or 0.0)):
            self.settle(now)

    def settle(self, at: float) -> None:
        """Books the open piece, which no step has ended."""
        self._close(at, self._unfinished(at))

    def seconds_at(self, now: float) -> dict[Part, float]:
        """Returns each part's seconds, as they would be booked if the attempt ended now."""
        seconds = self.seconds.copy()
        for part, since, until in self._unfinished(now):
            seconds[part] += until - since
        return seconds

    def _usual_s(self) -> float | None:
        return median(self._lengths) if self._lengths else None

    def _unfinished(self, at: float) -> list[Stretch]:
        if self.last_step is not None:
            usual_s = self._usual_s() or 0.0
            is_wait = self._waited_s > max(
                _UNUSUAL_STEPS * usual_s, _UNUSUAL_S, (at - self._booked_until) / 2
            )
            return self._divide(at, Part.WAIT if is_wait else Part.OTHER)
        started_at = min(at, at if self.first_op_at is None else self.first_op_at)
        return [*self._divide(started_at, Part.STARTUP), *self._divide(at, Part.OTHER, started_at)]

    def _divide(self, until: float, rest: Part, since: float | None = None) -> list[Stretch]:
        """Divides the open piece by the looks alone. What they did not see goes to `rest`."""
        since = self._booked_until if since is None else max(since, self._booked_until)
        looks = [(since, None), *self._looks]
        ends = [*(at for at, _ in self._looks), until]
        found = (
            Stretch(part or rest, max(at, since), min(end, until))
            for (at, part), end in zip(looks, ends, strict=True)
        )
        return [stretch for stretch in found if stretch.until > stretch.since]

    def _divide_step(self, until: float) -> list[Stretch]:
        since, usual_s = self._booked_until, self._usual_s()
        looked = self._divide(until, Part.STEPS)
        seen = [stretch for stretch in looked if stretch.part is not Part.STEPS]
        if self._is_whole and looked and not seen:
            self._lengths.append(until - since)
        if usual_s is None:
            return looked
        extra_s, seen_s = until - since - usual_s, sum(one.until - one.since for one in seen)
        if seen and abs(extra_s - seen_s) <= _LOOKS_ERROR_S:
            # The last look stands until the next, and so may reach into steps that are as long as ever.
            scale = extra_s / seen_s if extra_s > usual_s / 4 else 0.0
            lengths = [(one.part, scale * (one.until - one.since)) for one in seen]
        elif (unseen_s := extra_s - seen_s) > max(_UNUSUAL_STEPS * usual_s, _UNUSUAL_S):
            lengths = [(one.part, one.until - one.since) for one in seen]
            lengths.append((Part.WAIT if 2 * self._waited_s > unseen_s else Part.OTHER, unseen_s))
        else:
            return looked
        at = min(seen[0].since if seen else since, until - sum(length for _, length in lengths))
        found = [Stretch(Part.STEPS, since, at)]
        for part, length_s in lengths:
            found.append(Stretch(part, at, at := at + length_s))
        return [*found, Stretch(Part.STEPS, at, until)]

    def _close(self, at: float, stretches: list[Stretch]) -> None:
        if at <= self._booked_until:
            return
        for stretch in stretches:
            if stretch.until - stretch.since > 1e-6:
                self._book(stretch)
        past = sum(since <= at for since, _ in self._looks)
        del self._looks[: max(past - 1, 0)]
        self._booked_until, self._waited_s, self._is_whole = at, 0.0, False

    def _book(self, stretch: Stretch) -> None:
        self.seconds[stretch.part] += stretch.until - stretch.since
        goes_on, self._last_part = stretch.part is self._last_part, stretch.part
        if goes_on and not self.omitted:
            self.stretches[-1] = self.stretches[-1]._replace(until=stretch.until)
        elif len(self.stretches) < MOST_STRETCHES:
            self.stretches.append(stretch)
        else:
            self.omitted += not goes_on


def share_of_steps(account: Account, since: int, until: int) -> float:
    """Returns the share of an attempt's steps that lie between these two numbers."""
    first, last = account.first_step, account.last_step
    if first is None or last is None or last <= first:
        return 0.0
    return max(0, min(last, until) - max(first, since)) / (last - first)


def gap_s(ended_s: float, next_started_s: float) -> float:
    """Returns the time between two attempts for which the job is taken to have held its GPUs."""
    return next_started_s - ended_s if 0 < next_started_s - ended_s <= LONGEST_GAP_S else 0.0


def parts_of(account: Account, ended_s: float) -> dict[Part, float]:
    """Returns every part's seconds. Time until `ended_s` that the account lacks is `other`."""
    stored = dict(account.seconds)
    parts = {part: max(0.0, stored.get(part.value, 0.0)) for part in Part}
    parts[Part.OTHER] += max(0.0, ended_s - account.started_ns / 1e9 - sum(parts.values()))
    return parts


def goodput(parts: Mapping[Part, float]) -> float | None:
    """Returns the share of the time that went to steps which were kept. None without a step."""
    return (
        parts[Part.STEPS] / sum(parts.values()) if parts.get(Part.STEPS) or parts.get(Part.REPEATED) else None
    )
