"""Pure: whether what a rank has used in its recent wait amounts to work, and the words for that work.

The training thread's own work always counts. A helper is any other thread or child process. Its work counts
unless it is background, which is what went on just the same while the job trained.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fr_otel.host.system_calls import Call
from fr_otel.host.usage import ENDED, Counts, Task, Usage
from fr_otel.scrub import scrubbed

# Waking up, checking something and sleeping again takes about this long. That much is not computing.
_WAKE_S = 0.0002
# Shares of a core: the least that counts for the training thread or what it evidently waits for, the least
# for a helper that was there before, and the most that a logger or a monitor uses.
_LEAST_CPU, _LEAST_HELPER_CPU, _MOST_LIGHT_CPU = 0.01, 0.05, 0.2
# Bytes a second: more than the lines of a retry loop, and more than a logger sends.
_LEAST_BYTES, _MOST_LIGHT_BYTES = 4e3, 64e3
# Background may run at this many times its earlier average.
_USUAL_FACTOR = 2.0


class Used(NamedTuple):
    """Amounts, or amounts a second: by a task's id, and sent and received by a connection's name."""

    tasks: Mapping[int, Counts]
    connections: Mapping[str, tuple[float, float]]


class Recent(NamedTuple):
    # The latest sample, and what was used in the `seconds` before it.
    usage: Usage
    used: Used
    seconds: float
    # The stall threshold. Rates are averages over all of it, so that one burst is not taken for work.
    window_s: float
    # The average rates until the job stopped training. What began later is not in here.
    usual: Used
    # The averages also cover the wait's first seconds. At least this share of a connection's is from before
    # it, and by a task's id, this share of the time is not.
    trained_share: float
    waited_shares: Mapping[int, float]
    trainer: Task
    # The training thread may be waiting for any helper, and not only for those that its call shows.
    waits_for_helpers: bool
    # The helpers that have read or written in each of the last two intervals.
    steady: frozenset[int]
    # The connections that a library's own threads serve. Light traffic there may be its heartbeat.
    of_libraries: frozenset[str] = frozenset()


class _Deed(NamedTuple):
    """One kind of work: its amount, three of the rates above, and its words."""

    amount: float
    least: float
    least_of_helper: float
    most_light: float
    words: str


def _rate(amount: float, seconds: float) -> str:
    rate = amount / seconds
    return f"{rate / 1e6:.0f} MB/s" if rate >= 1e6 else f"{rate / 1e3:.0f} kB/s" if rate >= 1e3 else "data"


def _cpu_s(counts: Counts, seconds: float) -> float:
    """Returns the time that counts as computing.

    On a busy host a thread may want a core all the time, and get little of one.
    """
    computed_s, wanted_s = max(0.0, counts.ran_s - _WAKE_S * counts.wakes), counts.ran_s + counts.queued_s
    return wanted_s if wanted_s > 0.8 * seconds and computed_s > 0.8 * counts.ran_s else computed_s


def _deeds(counts: Counts, seconds: float) -> list[_Deed]:
    written, read = counts.written_bytes, max(counts.read_bytes, counts.fetched_bytes)
    return [
        _Deed(written, _LEAST_BYTES, _LEAST_BYTES, _MOST_LIGHT_BYTES, f"writes {_rate(written, seconds)}"),
        _Deed(_cpu_s(counts, seconds), _LEAST_CPU, _LEAST_HELPER_CPU, _MOST_LIGHT_CPU, "computes"),
        _Deed(read, _LEAST_BYTES, _LEAST_BYTES, _MOST_LIGHT_BYTES, f"reads {_rate(read, seconds)}"),
    ]


def awaited_work(task: Task, recent: Recent, counts_cpu: bool = True) -> str | None:
    """What the training thread does, or a helper that has no background to allow for."""
    counts = recent.used.tasks.get(task.id, Counts())
    deeds = _deeds(counts if counts_cpu else counts._replace(ran_s=0.0, queued_s=0.0), recent.seconds)
    enough = [deed for deed in deeds if deed.amount >= deed.least * recent.window_s]
    heavy = [deed for deed in enough if deed.amount >= deed.most_light * recent.seconds]
    return next((deed.words for deed in heavy or enough), None)


def _is_background(amount: float, usual: float, least: float, most_light: float, recent: Recent) -> bool:
    """Whether this much work is background.

    Heavy work is never background for a thread that waits for a helper: a busy loader looks just so.
    """
    is_heavy = recent.waits_for_helpers and amount >= most_light * recent.window_s
    return not is_heavy and amount <= (_USUAL_FACTOR * usual + least) * recent.window_s


def _helpers_work(task: Task, recent: Recent) -> str | None:
    usual = recent.usual.tasks.get(task.id)
    if usual is None or not set(task.holds).isdisjoint(recent.trainer.waits_on):
        return awaited_work(task, recent)
    counts = recent.used.tasks.get(task.id, Counts())
    is_steady = task.id in recent.steady
    # Reads that fetch nothing and do not block may be those of a monitor, which reads /proc in bursts.
    is_more = counts.read_bytes > _USUAL_FACTOR * usual.read_bytes * recent.window_s
    if not (counts.fetched_bytes or task.call is Call.TRANSFER or (is_more and is_steady)):
        counts = counts._replace(read_bytes=0.0)
    # This is a difference between totals that were read a moment apart, so one jump means nothing.
    if task.id == ENDED and not is_steady:
        counts = Counts(counts.ran_s)
    waited = recent.waited_shares[task.id]
    for deed, average in zip(_deeds(counts, recent.seconds), _deeds(usual, 1.0), strict=True):
        # What it does now, it has done since the wait began.
        before = max(0.0, average.amount - waited * deed.amount / recent.window_s) / (1 - waited)
        if not _is_background(deed.amount, before, deed.least_of_helper, deed.most_light, recent):
            return deed.words
    return None


def _who(task: Task) -> str:
    if task.id == ENDED:
        return "a short-lived thread or process of its"
    return (
        "another of its threads" if task.name is None else f"its child {task.id} ({scrubbed(task.name, 20)})"
    )


def work_of_helpers(helpers: list[Task], recent: Recent) -> Iterator[str]:
    trainer = recent.trainer
    # A thread that reads a pipe waits for whoever has that pipe open.
    reads_a_pipe = trainer.call is Call.TRANSFER and any(
        name.startswith("pipe:") for name in trainer.waits_on
    )
    shared = any(name in task.holds for task in helpers for name in trainer.waits_on)
    for task in helpers:
        if task.name is not None and reads_a_pipe and not shared:
            continue
        if words := _helpers_work(task, recent):
            yield f"{_who(task)} {words}"


def transfers(helpers: list[Task], recent: Recent) -> Iterator[str]:
    """The connections that move. Any byte counts on one that the wait is seen to lead to."""
    usage, trainer = recent.usage, recent.trainer
    waiters = [task for task in helpers if task.name is None or len(task.waits_on) == 1]
    awaited = {
        name for task in (trainer, *(waiters if recent.waits_for_helpers else ())) for name in task.waits_on
    }
    new = [task for task in helpers if task.id not in recent.usual.tasks]
    near = {*usage.holds, *(name for task in new for name in task.holds)}
    # The kernel does not say how old a connection is, and whatever is newly awake may have opened it.
    is_awake = any(task.id in recent.used.tasks for task in (trainer, *new))
    share = recent.trained_share if is_awake else 1.0
    by_amount = sorted(recent.used.connections.items(), key=lambda item: -sum(item[1]))
    for name, (sent, received) in by_amount:
        connection = (usage.connections or {}).get(name)
        is_awaited = name in awaited and (name in trainer.waits_on or name not in recent.of_libraries)
        usual = 0.0 if is_awaited else share * sum(recent.usual.connections.get(name, ()))
        least = 0.0 if is_awaited or (name in near and name not in recent.of_libraries) else _LEAST_BYTES
        if connection and not _is_background(sent + received, usual, least, _MOST_LIGHT_BYTES, recent):
            if sent > received:
                yield f"it sends {_rate(sent, recent.seconds)} to {connection.peer}"
            else:
                yield f"it receives {_rate(received, recent.seconds)} from {connection.peer}"
