"""What a log's lines say of the job as a whole, for when they single out no rank."""

import re
from collections.abc import Sequence

from fr_otel.diagnosis.error_causes import cause_in
from fr_otel.diagnosis.errors import first_line, is_cancel, kind_of
from fr_otel.diagnosis.stacks import users_frames
from fr_otel.model.log import Failure
from fr_otel.sources.logs.events import Event, Exited, Raised, Remark, Stopped, Timeout
from fr_otel.text import ranks_in_words

_NOT_WHOSE = "the log does not say which rank this was"
_MAYBE_LOGGED = "the log ends with this error, which may only have been logged"
_JOINED = re.compile(
    r"(?P<came>\d{1,7})/(?P<of>\d{1,7}) clients joined"
    r"|world_size=(?P<size>\d{1,7}), (?:worker_count|num_workers_joined)=(?P<count>\d{1,7})"
)
_OUT_OF_MEMORY = re.compile(r"Out Of Memory|oom[-_]kill event")


def kill_for_memory(events: Sequence[Event]) -> str:
    """The line in which Slurm reports one, if there is any."""
    return next((event.text for event in events if _OUT_OF_MEMORY.search(event.text)), "")


def _exit(event: Exited, events: Sequence[Event], reason: str = _NOT_WHOSE) -> Failure:
    who = "a process" if event.local_rank is None else f"the process of local rank {event.local_rank}"
    same = {e.rank for e in events if isinstance(e, Exited) and e.code == event.code and e.rank is not None}
    who, host = (who, event.host) if event.rank is None else (ranks_in_words(same), None)
    how = f"died of {event.signal}" if event.code < 0 else f"exited with status {event.code}"
    seen = f"{who}{f' on {host}' if host else ''} {how}"
    if event.signal == "SIGKILL" and (line := kill_for_memory(events)):
        return Failure(reason, f"{seen}, for lack of memory", line)
    words = next((e.last_words.text for e in events if isinstance(e, Exited) and e.last_words), "")
    seen += f", after the line: {words}" if words else ""
    return Failure(reason, seen, words, signal=event.signal if event.code < 0 else None)


def _raised(last: Raised, own: Sequence[Raised], reason: str, crashed: bool = True) -> Failure:
    """A driver's or an engine's error comes last, and often only says that a worker has failed before it."""

    def worth(event: Raised) -> tuple[bool, bool]:
        found = cause_in(event.exception)
        ended = event.fatal or event.at_top or event.writer != last.writer or event is last
        return ended and found is not None and found.name != "unknown", ended

    chosen = max((event for event in own if event.near_the_end or event is last), key=worth)
    same = [event for event in own if kind_of(event.exception) == kind_of(chosen.exception)]
    who = next((event.who for event in same if event.who), None)
    if who is None:
        who = "a process" if len(same) == 1 else f"{len(same)} processes"
        reason = reason if len(same) == 1 else "several raised the same error, and the log does not say which"
    where = "".join(f", at {frame.short}" for frame in users_frames(chosen.stack)[:1])
    seen = f"{who} raised {first_line(chosen.exception)}{where}"
    return Failure(reason, seen, chosen.exception, raised=crashed, crashed=crashed)


def first_cause(events: Sequence[Event], stop: Stopped | None, timeouts_follow: bool) -> Failure | None:
    """A failure that others follow from. `events` are those from before any timeout."""
    if stop and stop.why == "NODE FAILURE":
        seen = f"Slurm reports that {stop.host or 'a node'} has failed"
        return Failure("the log does not say which ranks ran there", seen, stop.text)
    exits = [event for event in events if isinstance(event, Exited)]
    if killed := next((e for e in exits if e.rank is None and e.killed_on_its_own), None):
        return _exit(killed, events)
    raised = [event for event in events if isinstance(event, Raised) and not is_cancel(event.exception)]
    own = [event for event in raised if not event.from_op]
    failed = any(event.code > 0 for event in exits)
    for event in reversed(own):
        ended = event.fatal or failed or (event.at_top and (event.near_the_end or timeouts_follow))
        if event.rank is None and ended:
            return _raised(event, own, _NOT_WHOSE)
    if (
        own
        and own[-1] is events[-1]
        and (own[-1].near_the_end or timeouts_follow)
        and cause_in(own[-1].exception)
    ):
        return _raised(own[-1], own, _MAYBE_LOGGED)
    for event in raised:
        if joined := _JOINED.search(event.exception):
            seen = (
                f"{joined['came'] or joined['count']} processes joined where {joined['of'] or joined['size']}"
            )
            reason = "the store counts those that came, and does not say who they are"
            return Failure(reason, f"at start-up {seen} were due", event.exception)
    # The watchdog's error leaves out what NCCL has just warned of.
    if len(raised) > len(own):
        warnings = (e.text for e in events if isinstance(e, Remark) and "NCCL WARN" in e.text)
        if warning := next(filter(cause_in, warnings), None):
            return Failure("NCCL's warning does not say which end is at fault", warning, warning)
    return None


def effect(events: Sequence[Event], stop: Stopped | None) -> Failure | None:
    """For a log that shows no rank's wait or end."""
    raised = [event for event in events if isinstance(event, Raised) and not is_cancel(event.exception)]
    errors = [event for event in raised if event.from_op]
    if errors and not any(event.timed_out and not cause_in(event.exception) for event in errors):
        text = errors[0].exception
        return Failure(
            "this error may follow from another rank's failure or the network's", first_line(text), text
        )
    if errors or any(isinstance(event, Timeout) for event in events):
        return Failure("ops have timed out, but the lines do not say on which ranks", crashed=False)
    if any(isinstance(event, Remark) and event.stuck_watchdog for event in events):
        reason = "NCCL's watchdog got stuck. That names no rank: it also happens on ranks that only wait"
        return Failure(reason, crashed=False)
    exits = [event for event in events if isinstance(event, Exited) and event.failed]
    if exits:
        aborted = "NCCL's watchdog also aborts a rank that only waited, and no line says why this one was"
        reason = _NOT_WHOSE if exits[0].rank is None else "the log lacks the lines that say why they failed"
        return _exit(exits[0], events, aborted if exits[0].signal == "SIGABRT" else reason)
    if raised and raised[-1].near_the_end:
        return _raised(raised[-1], raised, _MAYBE_LOGGED, crashed=False)
    if stop and stop.signal:
        reason = "the launcher was told to stop before any rank had timed out or failed"
        return Failure(reason, f"the launcher got {stop.signal}", signal=stop.signal, crashed=False)
    if stop:
        return Failure("the scheduler ended the job before any rank had timed out or failed", crashed=False)
    return None
