"""A replay as a file for Perfetto, in the JSON trace event format.

Each rank is a process, with a track for each of its groups. Slices on a track must nest, so ops that overlap
get further tracks.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fr_otel.export.traces.ids import Ids
from fr_otel.export.traces.replay import UNDATED, Replay, attempt_of
from fr_otel.export.traces.spans import Span, State, render
from fr_otel.text import printable

Event = dict[str, Any]

# Perfetto gives process and thread 0 a meaning of their own, and wants thread ids unique among processes.
_FIRST_PID = 1
_FIRST_TID = 1 << 21
_PREFIXES = {State.DONE: "", State.STUCK: "STUCK in ", State.FAILED: "FAILED ", State.ABSENT: "ABSENT from "}


def _slice(span: Span, origin_ns: int) -> Event:
    assert span.record
    name, arguments = _PREFIXES[span.state] + printable(span.record.name, 60), render(span).attributes
    if span.message:
        arguments["message"] = printable(span.message, 400)
    event = {"name": name, "cat": span.state.value, "ts": (span.start_ns - origin_ns) / 1000}
    if _endless(span):
        return {**event, "ph": "B", "args": arguments}
    return {**event, "ph": "X", "dur": (span.end_ns - span.start_ns) / 1000, "args": arguments}


def _endless(span: Span) -> bool:
    """Returns whether the wait's length is unknown. Perfetto draws such a slice to the trace's end."""
    return span.message.endswith(UNDATED)


def _tracks(spans: list[Span]) -> list[tuple[str, list[Span]]]:
    lanes: dict[str, list[list[Span]]] = {}
    # Slices with no end nest, so they can share a track.
    for span in sorted(spans, key=lambda span: span.start_ns):
        assert span.record
        desc = span.group_desc if span.group_desc not in ("", "undefined") else "group"
        own = lanes.setdefault(printable(f"{desc} ({span.record.group})", 120), [])
        for lane in own:
            if _endless(span) if _endless(lane[-1]) else lane[-1].end_ns <= span.start_ns:
                lane.append(span)
                break
        else:
            own.append([span])
    return [(name, lane) for name, own in lanes.items() for lane in own]


def _events(
    replay: Replay, culprits: Sequence[int], verdict: Sequence[str], progress: Callable[[int], None]
) -> Iterator[Event]:
    by_rank: dict[int, list[Span]] = {}
    for trace in replay.traces(Ids(replay.job.run or "", attempt_of(replay.job), 1.0)):
        for span in trace[1:]:
            assert span.member
            by_rank.setdefault(span.member.rank, []).append(span)
    origin_ns = min((span.start_ns for spans in by_rank.values() for span in spans), default=replay.end_ns)
    tid = _FIRST_TID
    for done, (rank, spans) in enumerate(sorted(by_rank.items()), 1):
        host = spans[0].member and spans[0].member.host
        name = f"rank {rank}" + (f" on {printable(host, 80)}" if host else "")
        name += ", AT FAULT" if rank in culprits else ""
        pid = rank + _FIRST_PID
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
        yield {"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": rank}}
        for track, lane in _tracks(spans):
            tid += 1
            yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": track}}
            yield from ({**_slice(span, origin_ns), "pid": pid, "tid": tid} for span in lane)
        progress(len(replay) * done // len(by_rank))
    # A little after the last op, so that slices with no end can be seen.
    at_us = max((replay.end_ns - origin_ns) * 1.05 / 1000, 1)
    arguments = {"verdict": "\n".join(verdict), "time_zero_unix_ns": str(origin_ns)}
    yield {"ph": "i", "s": "g", "name": verdict[0], "cat": "verdict", "ts": at_us, "args": arguments}


def trace_file(
    replay: Replay, culprits: Sequence[int], verdict: Sequence[str], progress: Callable[[int], None]
) -> Iterator[str]:
    """Yields the file's text, in parts. `verdict` is its lines."""
    yield '{"traceEvents":[\n'
    for index, event in enumerate(_events(replay, culprits, verdict, progress)):
        yield (",\n" if index else "") + json.dumps(event, separators=(",", ":"))
    yield "\n]}\n"
