"""The three OTLP signals of one node, each on its own thread so that a slow receiver holds up nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from fr_otel import __version__, stderr
from fr_otel.catalog import attributes as names
from fr_otel.catalog.metric import Sample
from fr_otel.config import Settings
from fr_otel.export.otlp import encode
from fr_otel.export.otlp import metrics as otlp_metrics
from fr_otel.export.otlp.channel import Channel
from fr_otel.export.otlp.destination import Destination, Sender, destination
from fr_otel.export.otlp.encode import Resource
from fr_otel.export.otlp.replies import Outcome, Result
from fr_otel.export.otlp.variables import resource_attributes
from fr_otel.export.traces import spans
from fr_otel.text import duration

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_MOST_SPANS = 50_000
_POINTS_A_REQUEST = 2000
# A smaller difference from the receiver's clock does not disturb the alerts, and may be a slow reply.
_CLOCKS_APART_S = 30.0
# A larger one means that the receiver does not know the date.
_CLOCKS_UNRELATED_S = 86400.0


def make_resource(run: str, attempt: str, attributes: Mapping[str, Any]) -> Resource:
    """Returns the resource's attributes, in which the user's own variables outrank what we know."""
    own = {
        names.SERVICE: "pytorch",
        names.RUN: run,
        names.ATTEMPT: attempt,
        "telemetry.sdk.language": "python",
        "telemetry.distro.name": "fr-otel",
        "telemetry.distro.version": __version__,
        **{name: value for name, value in attributes.items() if value is not None},
    }
    return own | resource_attributes()


def _is_absence(item: object) -> bool:
    """Returns whether it is an absent rank's span, which must go before a store's limit is reached."""
    return isinstance(item, spans.Span) and item.state is spans.State.ABSENT


def _complain(to: Destination, result: Result) -> None:
    """Says once for each receiver what has gone wrong."""
    outcome, cause, about = result.outcome, result.cause, "failed"
    if outcome is Outcome.UNSUPPORTED and to.signal != "traces":
        about = "unsupported"
        text = f"{to.shown} takes no {to.signal}, as is usual for a trace store; it gets the rest"
    elif outcome is Outcome.REJECTED:
        about = f"rejected {to.signal}"
        text = f"{to.shown} does not keep all {to.signal} ({cause}); the fr_export_ metrics count that"
    elif not to.chosen:
        why = "" if cause == outcome.value else f" ({cause})"
        text = f"no OTLP receiver at {to.shown}{why}; set OTEL_EXPORTER_OTLP_ENDPOINT to get traces"
    else:
        text = f"cannot send to {to.shown} ({cause}); it keeps trying, and counts what is lost"
    stderr.say_once(text, key=(to.address, about))


class Otlp:
    """Holds a channel for each signal that is on, the gauges that are owed a zero, and the clock's shift."""

    def __init__(
        self,
        settings: Settings,
        resource: Resource,
        on_error: Callable[[Exception], None],
        span_exporter: "SpanExporter | None" = None,
        only_chosen: bool = False,
    ) -> None:
        """Opens the channels. With `only_chosen`, a signal that has no endpoint does not try localhost."""
        self.resource = resource
        self._settings = settings
        self._on_error = on_error
        self._only_chosen = only_chosen
        self._vanished: dict[str, otlp_metrics.Vanished] = {}
        self._clock_shift_s = 0.0
        self.traces: Channel[spans.Span] | None
        if span_exporter is None or settings.sampler == "always_off":
            self.traces = self._open("traces", self._send_spans, _MOST_SPANS)
            to = destination(settings, "traces") if self.traces else None
            self.traces_go = f"to {to.shown}" if to else "off"
        else:
            self.traces = self._open_own(span_exporter)
            self.traces_go = f"to your {type(span_exporter).__name__}"
        self.metrics: Channel[otlp_metrics.Reading] | None = self._open("metrics", self._send_metrics, 1)
        self.logs: Channel[encode.Log] | None = self._open("logs", self._send_logs, 100)
        self._channels: list[Channel[Any]] = [c for c in (self.traces, self.metrics, self.logs) if c]

    def _open(
        self, signal: str, send: Callable[[Sender, Sequence[Any]], Result], capacity: int
    ) -> Channel[Any] | None:
        to = destination(self._settings, signal)
        if to is None or (self._only_chosen and not to.chosen):
            return None
        deliver = partial(send, Sender(to, self._settings.export_timeout_s))
        complain = partial(_complain, to)
        return Channel(signal, deliver, complain, capacity, to.chosen, self._on_error, _is_absence)

    def _open_own(self, exporter: "SpanExporter") -> Channel[spans.Span]:
        from fr_otel.export.traces.sdk_spans import readable

        def send(batch: Sequence[spans.Span]) -> Result:
            is_sent = exporter.export(readable(batch, self.resource)).name == "SUCCESS"
            return Result(Outcome.SENT) if is_sent else Result(Outcome.REFUSED, "it said FAILURE")

        def complain(result: Result) -> None:
            stderr.say_once(
                f"your span exporter failed ({result.cause}); lost spans are counted", key="own exporter"
            )

        return Channel("traces", send, complain, _MOST_SPANS, goes_first=_is_absence)

    def _send_spans(self, sender: Sender, batch: Sequence[spans.Span]) -> Result:
        return sender.send(lambda: encode.traces(batch, self.resource))

    def _send_logs(self, sender: Sender, batch: Sequence[encode.Log]) -> Result:
        return sender.send(lambda: encode.logs(batch, self.resource))

    def _send_metrics(self, sender: Sender, batch: Sequence[otlp_metrics.Reading]) -> Result:
        result = Result(Outcome.SENT)
        for reading in batch:
            vanished = self._vanished.setdefault(reading.attempt, otlp_metrics.Vanished())
            samples, shift_ns = vanished.fill(reading).samples, int(self._clock_shift_s * 1e9)
            shifted = reading._replace(
                start_ns=reading.start_ns + shift_ns, time_ns=reading.time_ns + shift_ns
            )
            for index in range(0, len(samples), _POINTS_A_REQUEST):
                some = samples[index : index + _POINTS_A_REQUEST]
                part = sender.send(partial(encode.metrics, shifted, some, self.resource))
                self._follow_clock(part.ahead_s)
                if part.outcome is Outcome.REJECTED:
                    result = part
                elif part.outcome is not Outcome.SENT:
                    if index or part.outcome not in (Outcome.NOBODY, Outcome.UNSUPPORTED):
                        vanished.note(reading, delivered=False)
                    return part
            vanished.note(reading, delivered=result.outcome is Outcome.SENT)
        return result

    def _follow_clock(self, ahead_s: float | None) -> None:
        """Dates later pushes by the receiver's clock. By a slow one, a live node would seem to be silent."""
        if ahead_s is not None and _CLOCKS_APART_S < abs(ahead_s - self._clock_shift_s) < _CLOCKS_UNRELATED_S:
            self._clock_shift_s = ahead_s
            differs = (
                f"this host's clock is {duration(abs(ahead_s))} {'behind' if ahead_s > 0 else 'ahead of'}"
            )
            stderr.say_once(f"{differs} the receiver's, so metrics get the receiver's time", key="clock")

    @property
    def drained(self) -> bool:
        """Returns whether all has been sent that can be."""
        return all(channel.failing or not channel.waiting for channel in self._channels)

    def hurry(self) -> None:
        for channel in self._channels:
            channel.hurry()

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def samples(self, agent: str) -> Iterator[Sample]:
        for channel in self._channels:
            yield from channel.samples(agent)
