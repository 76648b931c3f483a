"""OpenTelemetry's variables for a connection, which apply over HTTP and gRPC alike."""

import os
from urllib.parse import unquote


def variable(signal: str, name: str) -> str:
    """A signal's own variable replaces the general one."""
    own, general = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return (os.environ.get(own) or os.environ.get(general, "")).strip()


def headers(signal: str) -> dict[str, str]:
    """The SDK's parser is not used, since it logs a header that it cannot read, with its secret."""
    pairs = (pair.partition("=") for pair in variable(signal, "HEADERS").split(","))
    found = {unquote(name).strip().lower(): unquote(value).strip() for name, sign, value in pairs if sign}
    return {name: value for name, value in found.items() if name and " " not in name}
