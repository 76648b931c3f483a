"""What `import fr_otel` offers."""

import contextlib
import dataclasses
import functools
import math
import operator
import os
from typing import TYPE_CHECKING, Any

from fr_otel import config
from fr_otel.config import SettingError
from fr_otel.hook import expected, lifecycle, steps
from fr_otel.text import printable

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from prometheus_client import CollectorRegistry

__all__ = ["SettingError", "expected_wait", "start", "step", "stop"]


def _as_variables(settings: dict[str, Any]) -> dict[str, str]:
    known = {item.name for item in dataclasses.fields(config.Settings)} - {"on"}
    variables = {}
    for name, value in settings.items():
        if name not in known:
            raise SettingError(f"{name} is not a setting; they are {', '.join(sorted(known))}")
        if value is not None:
            text = ",".join(value) if isinstance(value, list | tuple) else str(value)
            variables[config.variable_of(name)] = text
    return variables


def start(
    *,
    in_process: bool = False,
    span_exporter: "SpanExporter | None" = None,
    registry: "CollectorRegistry | None" = None,
    **settings: Any,
) -> None:
    """Do what `FR_OTEL=1` does, before or after `init_process_group`. Call it on every rank.

    Keywords such as `run` or `stall_seconds` are settings, and outrank the environment. One that cannot be
    used raises `SettingError`.

    With `in_process=True`, all of fr-otel runs on threads of this rank, and no agent process starts. Spans
    then go to your `span_exporter` and metrics to your prometheus-client `registry`. For one that you leave
    out, the `OTEL_*` variables apply. Global providers and Python's `random` generator are left alone.

    That has a price. Parsing takes the rank's GIL, a rank that holds the GIL or is killed cannot report it,
    verdicts need a `FR_OTEL_DIR` that all ranks share, and the goodput begins at `init_process_group`.
    """
    if not in_process and (span_exporter is not None or registry is not None):
        raise SettingError("span_exporter and registry need in_process=True: the agent is another process")
    overrides = {**_as_variables(settings), "FR_OTEL": "1"}
    if problems := config.load({**os.environ, **overrides})[1]:
        raise SettingError("; ".join(problems))
    import torch.distributed  # noqa: F401

    pipeline = None
    if in_process:
        from fr_otel.agent.in_process import connector

        pipeline = functools.partial(connector, span_exporter=span_exporter, registry=registry)
    lifecycle.start(lifecycle.Options(overrides, pipeline))


def stop() -> None:
    """Send what is left, mark this rank as ended, and stop. It waits 3 s at most."""
    lifecycle.stop()


def expected_wait(reason: str, seconds: float | None = None) -> "contextlib._GeneratorContextManager[None]":
    """A block, or decorator, in which this rank may keep the others waiting without an alarm.

    After `seconds`, by default `FR_OTEL_EXPECTED_SECONDS`, the wait is judged like any other. When the
    block ends, the rank has one more stall threshold to reach the op. The reasons "checkpoint" and
    "evaluation" also name that part of the goodput.
    """
    if seconds is not None and not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a positive number, not {seconds!r}")
    return expected.block(printable(str(reason), 100), None if seconds is None else float(seconds))


def step(number: int | None = None) -> None:
    """Say that step `number` begins; without a number, that one step has ended and the next begins.

    From the first call on, the optimizer's steps are not counted.
    """
    if number is not None and abs(number := operator.index(number)) >= 1 << 63:
        raise ValueError(f"a step's number must fit in 64 bits, which {number} does not")
    steps.step(number)
