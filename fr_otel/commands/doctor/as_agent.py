"""Checks what the agent needs. It runs in a child process, on the agent's Python."""

import importlib
import importlib.metadata
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fr_otel import config
from fr_otel.commands.doctor.finding import Finding, Status

if TYPE_CHECKING:
    from fr_otel.export.otlp.destination import Destination
    from fr_otel.export.otlp.replies import Result

_SERVICE = "fr-otel-doctor"
_LONGEST_S = 5.0
_PACKAGES = ("opentelemetry-proto", "prometheus-client")
_ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
_START = f"start an OTLP receiver there, or set {_ENDPOINT} to one"
_PROTOCOLS = "HTTP is usually on port 4318 and gRPC on 4317; OTEL_EXPORTER_OTLP_PROTOCOL chooses"


def _install(packages: str) -> str:
    return (
        f"`{sys.executable} -m pip install {packages}`; where that clashes, install them in "
        "another venv and set FR_OTEL_AGENT_PYTHON to its python"
    )


def _advice(to: "Destination", result: "Result") -> str:
    """What to do about a receiver that did not take the test span."""
    from fr_otel.export.otlp.replies import Outcome

    outcome, cause = result.outcome, result.code
    if not cause:
        return _START
    if outcome is Outcome.REJECTED:
        return "the receiver is reached but throws spans away, so see its own log and its limits"
    if cause[:1] == "3":
        return f"set {_ENDPOINT} to the receiver's final address; a redirect is never followed"
    if cause == "not OTLP":
        return f"set {_ENDPOINT} to the receiver itself, not to its web page or a login page. {_PROTOCOLS}"
    if cause in ("401", "403", "UNAUTHENTICATED", "PERMISSION_DENIED"):
        return "put valid credentials in OTEL_EXPORTER_OTLP_HEADERS"
    if cause == "SSL":
        return "set OTEL_EXPORTER_OTLP_CERTIFICATE to its authority's file, or use http:// if it has no TLS"
    if outcome is Outcome.UNSUPPORTED:
        return f"set {_ENDPOINT} to a receiver of traces, without /v1/traces; only ..._TRACES_ENDPOINT has it"
    if cause[:1] == "5" or cause == "429" or outcome is Outcome.REFUSED or result.wait_s:
        return "the receiver is reached but refuses, so see its own log"
    if to.grpc and "://" not in to.url:
        return f"write http://{to.shown} if the receiver has no TLS. {_PROTOCOLS}"
    return f"check that this host can reach it, and by that protocol. {_PROTOCOLS}"


def _endpoint(settings: config.Settings) -> Finding:
    from fr_otel.export.otlp import encode
    from fr_otel.export.otlp.destination import Sender, destination
    from fr_otel.export.otlp.replies import Outcome
    from fr_otel.export.otlp.signals import make_resource
    from fr_otel.export.traces import spans
    from fr_otel.model.record import Record

    to = destination(settings, "traces")
    if to is None or settings.sdk_disabled:
        return Finding(
            "endpoint",
            Status.SKIP,
            f"{'OTEL_SDK_DISABLED' if to else settings.traces_switch} turns traces off",
        )
    where = f"{to.shown} over {'gRPC' if to.grpc else 'HTTP'}"
    sender = Sender(to, min(_LONGEST_S, settings.export_timeout_s))
    try:
        sender.load()
    except ImportError as error:
        text = f"the exporter for {where} cannot be loaded: {error}"
        return Finding("endpoint", Status.FAIL, text, _install("grpcio" if to.grpc else "httpx"))
    except Exception as error:
        # Its message may quote a header.
        text = f"the exporter for {where} rejects its settings ({type(error).__name__})"
        return Finding(
            "endpoint", Status.FAIL, text, "check the OTEL_EXPORTER_OTLP_* variables and their files"
        )
    trace_id, now_ns = int.from_bytes(os.urandom(16), "big"), time.time_ns()
    span = spans.Span(
        trace_id, trace_id >> 64 | 1, None, now_ns - 10**6, now_ns, None, Record("0", "test", 1)
    )
    resource = make_resource(_SERVICE, "1", {"service.name": _SERVICE, "host.name": socket.gethostname()})
    result = sender.send(lambda: encode.traces([span], resource))
    if result.outcome is Outcome.SENT:
        return Finding("endpoint", Status.OK, f"{where} accepted a test span, in trace {trace_id:032x}")
    text = f"{where} did not take a test span ({result.cause})"
    if not to.chosen:
        return Finding("endpoint", Status.WARN, f"{text}, so there are no traces", _START)
    return Finding("endpoint", Status.FAIL, text, _advice(to, result))


def _stacks() -> Finding:
    from fr_otel.hook import ptracer
    from fr_otel.sources.stacks.spy import find_py_spy, spy_on

    lacking = "a rank that holds the GIL or is stopped is named without its stack"
    if find_py_spy() is None:
        fix = f"`{sys.executable} -m pip install py-spy`"
        return Finding("py-spy", Status.WARN, f"not installed: {lacking}", fix)
    # As a rank does. py-spy is this process's child, as it is the agent's.
    ptracer.allow(os.getpid())
    if isinstance(spy_on(os.getpid()), str):
        fix = "give the container CAP_SYS_PTRACE, or set the sysctl kernel.yama.ptrace_scope to 1"
        return Finding("py-spy", Status.WARN, f"it cannot read a process: {lacking}", fix)
    return Finding("py-spy", Status.OK, "it can read the stack of a rank that holds the GIL")


def findings() -> Iterator[Finding]:
    logging.root.addHandler(logging.NullHandler())
    try:
        importlib.import_module("fr_otel.agent.main")
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    except Exception as error:
        text = f"it cannot run on {sys.executable}: {type(error).__name__}: {str(error)[:200]}"
        yield Finding("agent", Status.FAIL, text, _install(" ".join((*_PACKAGES, "grpcio", "httpx"))))
        return
    yield Finding("agent", Status.OK, f"{sys.executable} has {versions}")
    yield _endpoint(config.load(os.environ)[0])
    yield _stacks()
