"""The events of one attempt to a Job."""

from collections.abc import Sequence
from dataclasses import replace

from fr_otel.diagnosis.errors import is_cancel
from fr_otel.diagnosis.summary_line import read_summary
from fr_otel.model.errors import InputError
from fr_otel.model.log import Quote
from fr_otel.model.snapshot import Job, RankSnapshot, RankState, Source
from fr_otel.sources.logs import py_spy, unplaced
from fr_otel.sources.logs.attribution import attribute, with_closed_ranks
from fr_otel.sources.logs.blocked_calls import late_for_barrier
from fr_otel.sources.logs.events import (
    Closed,
    Dumped,
    Event,
    Exited,
    InGroup,
    Progress,
    Raised,
    Said,
    Stopped,
    Timeout,
)
from fr_otel.sources.logs.own_messages import last_told, without_summary
from fr_otel.sources.logs.rank_states import Attempt
from fr_otel.sources.stacks.waits import with_waits
from fr_otel.text import MOST_RANKS

_QUOTES_FOR_EACH, _MOST_UNNAMED = 3, 6


def _least_world_size(events: Sequence[Event], stated: int) -> int:
    sizes = [stated, *(event.rank + 1 for event in events if event.rank is not None)]
    for event in events:
        sizes.append((event.local_rank or 0) + 1)
        if isinstance(event, InGroup):
            # No rank waits for itself.
            sizes.append(max(2, (event.position or 0) + 1))
        if isinstance(event, Progress):
            sizes.append(event.reporter + 1)
        elif isinstance(event, Raised):
            sizes += [rank + 1 for rank in late_for_barrier(event)]
        elif isinstance(event, Timeout) and event.op in ("_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE"):
            part, whole = sorted(event.elements or (0, 0))
            sizes += [whole // part] if part and whole % part == 0 else []
    return max(1, *(size for size in sizes if size <= MOST_RANKS))


def _last_words(event: Event) -> Event | None:
    words = event.last_words if isinstance(event, Exited) else None
    return words and replace(words, rank=event.rank, file=event.file)


def _quotes(events: Sequence[Event], attempt: Attempt) -> list[Quote]:
    """For each rank the lines that say most, and then those that name no rank."""

    def worth(event: Event) -> int:
        if isinstance(event, Raised):
            return 3 if event.from_op else 5 if attempt.after_a_timeout(event) else 0
        return (
            1 + 4 * event.repeated if isinstance(event, Timeout) else 2 if isinstance(event, Progress) else 4
        )

    chosen: list[Event] = []
    for own in filter(None, attempt.of.values()):
        best, *more = sorted(own, key=worth)[:_QUOTES_FOR_EACH]
        chosen += [best, *(event for event in more if worth(event) < 4)]
        if isinstance(best, Exited) and (words := next(filter(None, map(_last_words, own)), None)):
            chosen.insert(-1, words)
    unnamed = {e.text: e for e in events if e.rank is None and not isinstance(e, Said | Closed)}
    chosen += sorted(unnamed.values(), key=worth)[:_MOST_UNNAMED]
    return [Quote(event.rank, event.file, abs(event.line), event.text) for event in chosen]


def _without_teardown(events: Sequence[Event], stops: Sequence[Stopped]) -> Sequence[Event]:
    """A job that is being killed fails in many ways. Only the signal's own tracebacks say anything."""
    first = {stop.file: stop.line for stop in reversed(stops)}

    def follows(event: Event) -> bool:
        if event.file in first:
            return event.line > first[event.file]
        # Slurm says it in one node's file only.
        return any(stop.why for stop in stops) and isinstance(event, Exited) and event.code < 0

    def is_failure(event: Event) -> bool:
        return isinstance(event, Exited) or (isinstance(event, Raised) and not is_cancel(event.exception))

    return [event for event in events if not (is_failure(event) and follows(event))] if stops else events


def build_job(events: Sequence[Event], stated_ranks: int, world_size: int | None) -> Job:
    stops = [event for event in events if isinstance(event, Stopped)]
    stop = max(stops, key=lambda stop: (bool(stop.host), bool(stop.why), not stop.signal), default=None)
    events = with_closed_ranks(_without_teardown(events, stops))
    notes = attribute(events)
    if stop and stop.why:
        notes.append(
            f"Slurm ended the job ({stop.why.lower()}); the kills and errors after that blame nobody"
        )
    events = [event for event in events if (event.rank or 0) < MOST_RANKS]
    said = [event for event in events if isinstance(event, Said)]
    told = last_told(said)
    if not told and (lines := without_summary(said)):
        notes.append(f"fr-otel wrote at line {abs(lines[0].line)}: {'; '.join(e.text for e in lines)}")
    dumped: list[RankSnapshot] = []
    if dumps := [event for event in events if isinstance(event, Dumped)]:
        if any(isinstance(event, Raised | InGroup) and event.rank is not None for event in events):
            events = [event for event in events if not isinstance(event, Dumped)]
        else:
            dumped, more = py_spy.ranks_in(dumps)
            notes += more
    verdict = told and read_summary(told.summary)
    named = (*verdict.culprits, *verdict.waiting, *verdict.awaited) if verdict else ()
    size = _least_world_size(events, max((0 if world_size else stated_ranks), max(named, default=0) + 1))
    if world_size and world_size < size:
        raise InputError(f"the world size is given as {world_size}, but the log shows at least {size} ranks")
    size = world_size or size
    attempt = Attempt(events, size)
    ranks = {rank: RankSnapshot(rank, RankState.DUMPED) for rank in named if rank < size}
    ranks |= {snapshot.rank: snapshot for snapshot in (*dumped, *attempt.snapshots())}
    seen = tuple(snapshot for _, snapshot in sorted(ranks.items()))
    ended = any(isinstance(event, Exited) for event in events)
    sure_of_size = bool(world_size) or stated_ranks == size
    if not sure_of_size and not told and any(rank.records and not rank.ending for rank in seen):
        notes.append(f"the log does not state the world size; if it is more than {size}, give --world-size")
    before = [event for event in events if not attempt.after_a_timeout(event)]
    failure = unplaced.first_cause(before, stop, bool(attempt.first_timeout))
    if not (failure or any(rank.records or rank.ending for rank in seen)):
        failure = unplaced.effect(events, stop)
    job = Job(
        seen,
        size,
        # Two ranks that happen to be the first of many are no rare excerpt.
        partial=len(seen) < size or not (sure_of_size or ended or size > 2),
        notes=tuple(notes),
        source=Source.LOG,
        quotes=tuple(_quotes(events, attempt)),
        told=told,
        failure=failure,
    )
    # Where nothing has failed or timed out, py-spy's text or a Ctrl-C may show where the ranks stood.
    return job if any(rank.records or rank.ending for rank in seen) else with_waits(job)
