"""OpenTelemetry's variables for a connection and for the resource."""

import os
from urllib.parse import unquote


def variable(signal: str, name: str) -> str:
    """Returns the signal's own variable, or else the general one."""
    own, general = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return (os.environ.get(own) or os.environ.get(general, "")).strip()


def _pairs(text: str) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in text.split(","))
    return {name.strip(): unquote(value.strip()) for name, sign, value in pairs if sign and name.strip()}


def headers(signal: str) -> dict[str, str]:
    found = _pairs(variable(signal, "HEADERS"))
    return {unquote(name).lower(): value.strip() for name, value in found.items() if " " not in name}


def resource_attributes() -> dict[str, str]:
    found = _pairs(os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""))
    if service := os.environ.get("OTEL_SERVICE_NAME"):
        found["service.name"] = service
    return found
