"""What became of one export, as the OTLP specification reads the receiver's reply."""

from enum import Enum
from typing import Any, NamedTuple

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from fr_otel.text import duration

# For each signal: the reply's class, and what it counts.
REPLIES: dict[str, tuple[Any, str]] = {
    "traces": (ExportTraceServiceResponse, "spans"),
    "metrics": (ExportMetricsServiceResponse, "data_points"),
    "logs": (ExportLogsServiceResponse, "log_records"),
}
_LONGEST_WAIT_S = 3600.0


class Outcome(Enum):
    SENT = "sent"
    REJECTED = "the receiver took the request and rejected items of it"  # They must not be sent again.
    NOBODY = "nothing is listening"  # No receiver was reached, so it can be sent again.
    BUSY = "the receiver cannot take it now"  # It is to be sent again later.
    UNSUPPORTED = "the receiver does not take this signal"
    REFUSED = "the receiver will not take this batch"  # Unlike an outage, waiting does not help.
    FAILED = "failed"  # It may have arrived all the same.


class Result(NamedTuple):
    outcome: Outcome
    # The status, such as `429` or `UNAVAILABLE`, or a few words where there was none.
    code: str = ""
    # What the receiver added. `Sender` makes it fit to be shown.
    detail: str = ""
    rejected: int = 0
    wait_s: float = 0.0
    # By how much the receiver's clock is ahead of this host's, if its reply has a date.
    ahead_s: float | None = None

    @property
    def cause(self) -> str:
        asked = f"it asks to wait {duration(self.wait_s)}" if self.wait_s else ""
        return ": ".join(filter(None, (self.code or self.outcome.value, self.detail or asked)))


def accepted(signal: str, reply: Any) -> Result:
    """Reads a reply that has the status of success, which may still reject every item."""
    items = REPLIES[signal][1]
    count = getattr(reply.partial_success, f"rejected_{items}")
    if count <= 0:
        return Result(Outcome.SENT)
    name = items.replace("_", " ").removesuffix("s" if count == 1 else "")
    return Result(
        Outcome.REJECTED, f"it rejected {count:,} {name}", reply.partial_success.error_message, count
    )


def busy(code: str, wait_s: float) -> Result:
    return Result(Outcome.BUSY, code, wait_s=min(wait_s, _LONGEST_WAIT_S) if wait_s > 0 else 0.0)
