"""OTLP over gRPC. The official exporter has no argument through which its reply could be read."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.duration_pb2 import Duration
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from fr_otel.export.otlp.replies import REPLIES, Outcome, Result, accepted, busy
from fr_otel.export.otlp.variables import headers, variable

_SERVICES = {
    "traces": "trace.v1.TraceService",
    "metrics": "metrics.v1.MetricsService",
    "logs": "logs.v1.LogsService",
}
# The numbers of `google.rpc.Status.details` and of `google.rpc.RetryInfo.retry_delay`.
_DETAILS, _RETRY_DELAY = 3, 1
_COMPRESSIONS = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
_TO_SEND_AGAIN = ("UNAVAILABLE", "ABORTED", "CANCELLED", "OUT_OF_RANGE", "DATA_LOSS")
_OUTCOMES = {
    "UNIMPLEMENTED": Outcome.UNSUPPORTED,
    "INVALID_ARGUMENT": Outcome.REFUSED,
    "FAILED_PRECONDITION": Outcome.REFUSED,
    "RESOURCE_EXHAUSTED": Outcome.REFUSED,
}


def _field(message: bytes, number: int) -> list[bytes]:
    """Returns a field's values. The classes of `google.rpc` would demand a very new protobuf."""
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number and type(field.data) is bytes]


def _retry_delay_s(error: grpc.RpcError) -> float | None:
    """Returns the delay that the server asks for. Go's put it in the status, and Python's in a trailer."""
    trailers: dict[str, Any] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
    try:
        details = map(Packed.FromString, _field(trailers.get("grpc-status-details-bin", b""), _DETAILS))
        infos = (detail.value for detail in details if detail.TypeName() == "google.rpc.RetryInfo")
        if (info := trailers.get("google.rpc.retryinfo-bin", next(infos, None))) is None:
            return None
        return Duration.FromString(b"".join(_field(info, _RETRY_DELAY))).ToNanoseconds() / 1e9
    except DecodeError:
        return None


def _from_error(error: grpc.RpcError) -> Result:
    code, wait_s = error.code().name, _retry_delay_s(error)
    if code in _TO_SEND_AGAIN or (code == "RESOURCE_EXHAUSTED" and wait_s is not None):
        return busy(code, wait_s or 0)
    return Result(_OUTCOMES.get(code, Outcome.FAILED), code)


class Client:
    def __init__(self, signal: str, url: str, timeout_s: float) -> None:
        self._signal = signal
        self._timeout_s = timeout_s
        self._headers = tuple(headers(signal).items())
        self._compression = _COMPRESSIONS.get(variable(signal, "COMPRESSION").lower())
        parts = urlsplit(url if "://" in url else f"//{url}")
        self._target = parts.netloc.rpartition("@")[2]
        insecure = variable(signal, "INSECURE").lower()
        self._credentials = None
        if parts.scheme == "https" or not (insecure == "true" if insecure else parts.scheme == "http"):
            paths = (variable(signal, name) for name in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"))
            self._credentials = grpc.ssl_channel_credentials(
                *(Path(path).read_bytes() if path else None for path in paths)
            )
        self._channel: grpc.Channel | None = None

    def _connect(self) -> grpc.Channel:
        # Channels that share their connections would also share the wait after a failure.
        options = [("grpc.use_local_subchannel_pool", 1)]
        if self._credentials:
            return grpc.secure_channel(self._target, self._credentials, options, self._compression)
        return grpc.insecure_channel(self._target, options, self._compression)

    def export(self, request: Any) -> Result:
        channel = self._channel = self._channel or self._connect()
        method = f"/opentelemetry.proto.collector.{_SERVICES[self._signal]}/Export"
        call = channel.unary_unary(
            method, type(request).SerializeToString, REPLIES[self._signal][0].FromString
        )
        try:
            reply = call(request, metadata=self._headers, timeout=self._timeout_s)
        except grpc.RpcError as error:
            # A channel that has failed waits up to two minutes before it connects again; a new one does not.
            channel.close()
            self._channel = None
            return _from_error(error)
        return accepted(self._signal, reply)
