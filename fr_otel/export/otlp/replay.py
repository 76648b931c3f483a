"""Sends a replay over OTLP, batch by batch. Unlike the agent it drops nothing: it waits, or it fails."""

import time
from collections.abc import Callable
from typing import NamedTuple

from fr_otel.catalog import attributes as names
from fr_otel.config import Settings
from fr_otel.export.otlp import encode
from fr_otel.export.otlp.channel import BATCH
from fr_otel.export.otlp.destination import Destination, Sender
from fr_otel.export.otlp.replies import Outcome, Result
from fr_otel.export.otlp.signals import make_resource
from fr_otel.export.traces import spans
from fr_otel.export.traces.ids import Ids
from fr_otel.export.traces.replay import Replay, attempt_of
from fr_otel.model.errors import InputError


class Sent(NamedTuple):
    traces: int
    spans: int
    # The trace of the stalled op nearest to the cause.
    stuck_trace_id: int | None


def _failure(to: Destination, result: Result, sent: int) -> InputError:
    advice = ""
    if result.outcome is Outcome.UNSUPPORTED:
        advice = "; is that the address of an OTLP receiver for traces?"
    elif not to.chosen:
        advice = "; give --endpoint, or set OTEL_EXPORTER_OTLP_ENDPOINT"
    so_far = f"{sent:,} spans had been sent" if sent else "nothing was sent"
    return InputError(f"cannot send to {to.shown} ({result.cause}){advice}\n{so_far}")


def send(
    replay: Replay,
    run: str,
    to: Destination,
    settings: Settings,
    shift_to_now: bool,
    progress: Callable[[int], None],
) -> Sent:
    """Sends all of the replay's traces. `progress` is given the number of ops dealt with so far."""
    attempt = attempt_of(replay.job)
    shift_ns = time.time_ns() - replay.end_ns if shift_to_now else 0
    # A shifted copy must not join the trace that a store may already hold.
    seed = f"{attempt} {shift_ns}" if shift_ns else attempt
    ids = Ids(run, seed, 1.0 if settings.trace_ratio is None else settings.trace_ratio)
    resource = make_resource(run, attempt, {names.WORLD_SIZE: replay.job.world_size})
    sender = Sender(to, settings.export_timeout_s)
    waiting: list[spans.Span] = []
    traces = sent = 0
    stuck_trace_id = None

    def flush(least: int) -> None:
        nonlocal sent
        while len(waiting) >= least:
            batch = waiting[:BATCH]
            result = sender.send_patiently(encode.traces(batch, resource))
            if result.outcome in (Outcome.SENT, Outcome.REJECTED):
                sent += max(0, len(batch) - result.rejected)
            if result.outcome is not Outcome.SENT:
                raise _failure(to, result, sent)
            del waiting[:BATCH]

    for done, trace in enumerate(replay.traces(ids, shift_ns)):
        if not done and any(span.state is not spans.State.DONE for span in trace):
            stuck_trace_id = trace[0].trace_id
        traces += bool(trace)
        waiting += trace
        flush(BATCH)
        progress(done)
    flush(1)
    progress(len(replay))
    return Sent(traces, sent, stuck_trace_id)
