"""The settings in force, fit to be pasted into a bug report, and what is wrong with them."""

import dataclasses
import re
from collections.abc import Iterator, Mapping

from fr_otel import config
from fr_otel.commands.doctor.finding import Finding, Status
from fr_otel.config import HIDDEN
from fr_otel.text import printable

_ALWAYS_SHOWN = ("on", "dir", "stall_seconds", "prometheus_host", "prometheus_port")
# Variables that the SDK or torch reads. The value of any other OTEL_* one may be a secret.
_HARMLESS = re.compile(
    r"OTEL_SERVICE_NAME|OTEL_EXPORTER_OTLP_(\w+_)?(COMPRESSION|INSECURE|TIMEOUT|CERTIFICATE)"
    r"|TORCH_(FR_BUFFER_SIZE|DEVICE_BACKEND_AUTOLOAD)"
    r"|TORCH_NCCL_(TRACE_BUFFER_SIZE|ENABLE_TIMING|BLOCKING_WAIT|CUDA_EVENT_CACHE)"
)


def _shown(name: str, value: object) -> str:
    if name.endswith("ENDPOINT"):
        return config.without_credentials(str(value))
    if isinstance(value, tuple):
        return ",".join(value)
    return f"{value:g}" if isinstance(value, float | bool) else str(value)


def in_force(settings: config.Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that are set, with secrets hidden, and the few defaults that matter most."""
    found = {}
    known = set()
    for item in dataclasses.fields(settings):
        name = item.metadata["name"]
        known.add(name)
        value = settings.evidence_dir if item.name == "dir" else getattr(settings, item.name)
        if value is not None and (item.name in _ALWAYS_SHOWN or environ.get(name, "").strip()):
            found[name] = HIDDEN if item.metadata["secret"] else _shown(name, value)
    for name in sorted(set(environ) - known):
        if _HARMLESS.fullmatch(name):
            found[name] = environ[name]
        elif name == "OTEL_RESOURCE_ATTRIBUTES":
            keys = re.findall(r"(?:^|,)\s*([\w.-]+)=", environ[name])
            found[name] = ",".join(f"{key}={HIDDEN}" for key in keys)
        elif name.startswith("OTEL_"):
            found[name] = HIDDEN
    return {printable(name, 100): printable(value) for name, value in found.items()}


def check_settings(problems: list[str], environ: Mapping[str, str]) -> Iterator[Finding]:
    misspelt = config.unknown_names(environ)
    for problem in problems:
        yield Finding("settings", Status.FAIL, problem, "correct it or unset it; a job would use the default")
    for problem in misspelt:
        yield Finding("settings", Status.FAIL, problem, "rename it; a job would ignore it")
    warnings = config.warnings(environ)
    for warning in warnings:
        yield Finding("settings", Status.WARN, warning, "leave the path off")
    if not (problems or misspelt or warnings):
        yield Finding("settings", Status.OK, "all are valid")
