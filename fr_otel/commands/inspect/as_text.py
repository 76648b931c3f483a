"""What `fr-otel inspect` prints for people. Ranks that say the same are shown once."""

import time
from collections.abc import Iterator, Mapping, Sequence

from fr_otel.commands.inspect.gather import Findings
from fr_otel.messages import wording
from fr_otel.model.inspection import Reply, Thread
from fr_otel.model.record import DurationSource, Record, Status
from fr_otel.model.snapshot import GroupView
from fr_otel.text import duration, group_name, printable
from fr_otel.views.terminal import columns

_SOURCES = {"py-spy": "read by py-spy", "agent": "as last reported", "saved": "as last saved"}


def _table(rows: Sequence[Sequence[str]], empty: str) -> list[str]:
    return [f"  {line}" for line in (columns(rows, 1000, 80) if len(rows) > 1 else [empty])]


def _heading(replies: Sequence[Reply], with_source: bool = True) -> str:
    first = replies[0]
    text = wording.ranks(reply.snapshot.rank for reply in replies)
    if len(replies) == 1:
        where = [first.snapshot.host, first.snapshot.pid and f"pid {first.snapshot.pid}"]
        text += f" ({', '.join(map(str, filter(None, where)))})" if any(where) else ""
    remarks = [first.note, _SOURCES.get(first.source) if with_source else None]
    return f"{text}: {'; '.join(filter(None, remarks))}" if any(remarks) else text


def _stacks(replies: Sequence[Reply]) -> Iterator[str]:
    alike: dict[tuple[tuple[Thread, ...], str, str | None], list[Reply]] = {}
    for reply in replies:
        alike.setdefault((reply.threads, reply.source, reply.note), []).append(reply)
    # The odd ones come last, where the eye is when the output ends.
    for same in sorted(alike.values(), key=len, reverse=True):
        yield from ("", _heading(same))
        if not same[0].threads:
            yield "  no stack is on record"
        for thread in same[0].threads:
            if thread.name:
                yield f"  {thread.name}{' (training)' * thread.training}"
            yield from (f"    {frame.function} ({frame.file}:{frame.line})" for frame in thread.frames)


def _time_of(record: Record) -> str:
    if record.status is Status.OPEN:
        return "" if record.age_s is None else f"for {duration(record.age_s)}"
    bound = "≤ " * (record.source is DurationSource.UPPER_BOUND)
    return "" if record.duration_ns is None else bound + duration(record.duration_ns / 1e9)


def _clock(time_ns: int) -> str:
    seconds, rest = divmod(time_ns, 10**9)
    return f"{time.strftime('%H:%M:%S', time.localtime(seconds))}.{rest // 10**6:03}" if time_ns > 0 else ""


def _records(replies: Sequence[Reply]) -> Iterator[str]:
    for reply in replies:
        names = {view.key: group_name(view.desc, view.key) for view in reply.snapshot.groups}
        rows = [["issued", "step", "group", "seq", "op", "peer", "tensors", "state", "time", "from", "error"]]
        rows += (
            [
                _clock(record.start_ns),
                "" if record.step is None else str(record.step),
                names.get(record.group, record.group),
                str(record.seq or ""),
                record.name,
                "" if record.peer is None else str(record.peer),
                wording.tensors(record),
                record.status.value,
                _time_of(record),
                wording.frame(record.site) if record.site else "",
                record.error or "",
            ]
            for record in reply.snapshot.records
        )
        yield from ("", _heading([reply]), *_table(rows, "no op is on record"))


def _remarks(replies: Sequence[Reply], with_source: bool = True) -> Iterator[str]:
    alike: dict[tuple[str, str | None], list[Reply]] = {}
    for reply in replies:
        if reply.note:
            alike.setdefault((reply.source, reply.note), []).append(reply)
    return (_heading(same, with_source) for same in alike.values())


def _groups(replies: Sequence[Reply]) -> Iterator[str]:
    views: dict[str, GroupView] = {}
    places: dict[str, dict[int, list[int]]] = {}
    for reply in replies:
        for view in reply.snapshot.groups:
            views.setdefault(view.key, view)
            if view.entered is not None:
                places.setdefault(view.key, {}).setdefault(view.entered, []).append(reply.snapshot.rank)
    rows = [["group", "description", "backend", "members", "last collective entered"]]
    for key, view in views.items():
        entered = sorted(places.get(key, {}).items(), reverse=True)
        where = "; ".join(
            f"{f'#{seq}' if seq else 'none'} on {wording.ranks(ranks)}" for seq, ranks in entered
        )
        rows.append([key, view.desc, view.backend, wording.numbers(view.ranks or ()), where])
    yield from ("", *_table(rows, "no process group has been made"), *_remarks(replies))


def _counters(replies: Sequence[Reply]) -> Iterator[str]:
    for reply in replies:
        rows = [["counter", "calls", "total", "longest", "active"]]
        rows += (
            [
                counter.name,
                f"{counter.calls:,}",
                duration(counter.total_s),
                duration(counter.max_s),
                f"{counter.active} for {duration(counter.active_s)}" if counter.active else "",
            ]
            for counter in sorted(reply.snapshot.counters, key=lambda c: (-c.active_s, -c.total_s))
        )
        yield from ("", _heading([reply]), *_table(rows, "no wait counter is on record"))


def _store(replies: Sequence[Reply]) -> Iterator[str]:
    for reply in replies:
        if reply.keys is not None:
            yield f"{len(reply.keys):,} keys, as seen by {_heading([reply])}"
            yield from (f"  {key}" for key in reply.keys)
    yield from _remarks([reply for reply in replies if reply.keys is None], with_source=False)


def as_text(what: str, findings: Findings, files: Mapping[int, str]) -> Iterator[str]:
    """Returns the replies as lines of text. `files` says where each rank's profile was written."""
    lines = [f"run {findings.run}, attempt {findings.attempt.partition('-')[0]}, {findings.world_size} ranks"]
    if what == "profile":
        lines += (f"rank {rank}: wrote {path}" for rank, path in sorted(files.items()))
        lines += _remarks(findings.replies, with_source=False)
    else:
        show = {"stacks": _stacks, "records": _records, "groups": _groups, "counters": _counters}
        lines += show.get(what, _store)(findings.replies)
    lines += ("", *findings.notes) if findings.notes else ()
    return (printable(line, 2000) for line in lines)
