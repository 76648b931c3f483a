"""The demo from beginning to end. All that it shows was sent, served or printed by the job."""

import contextlib
import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from fr_otel import config
from fr_otel.catalog import activity, state
from fr_otel.catalog import attributes as names
from fr_otel.commands.demo.job import RANKS, DemoJob
from fr_otel.commands.demo.receiver import Receiver, Span
from fr_otel.commands.demo.waterfall import seconds, waterfall
from fr_otel.commands.history.run_time import time_of_attempts
from fr_otel.export.otlp.destination import Sender, destination
from fr_otel.export.otlp.replies import Outcome
from fr_otel.messages.message import LABEL_WIDTH
from fr_otel.runfolder import retention
from fr_otel.sources.load import load_job
from fr_otel.text import printable
from fr_otel.views.overview import Overview
from fr_otel.views.report.page import render
from fr_otel.views.terminal import BOLD, FAINT, RED, painter, wrap

_RUN = "demo"
_STALL_S, _ABORT_S = 4, 10
_WIDTH = 80
# Enough for one of them to be typical.
_TRACES_SEEN = 9

Trace = list[Span]


def _job_settings(user: config.Settings, folder: Path, receiver: Receiver) -> dict[str, str]:
    """The job's variables. Its traces come to the demo, and its metrics and logs to the user's endpoint."""

    def wanted(signal: str) -> bool:
        to = destination(user, signal)
        return bool(to and to.chosen and not user.sdk_disabled)

    return {
        "FR_OTEL": "1",
        "FR_OTEL_RUN": _RUN,
        "FR_OTEL_DIR": str(folder.absolute()),
        "FR_OTEL_STALL_SECONDS": str(_STALL_S),
        "FR_OTEL_ABORT_SECONDS": str(_ABORT_S),
        "OTEL_SDK_DISABLED": "false",
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_TRACES_SAMPLER": "",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": receiver.url,
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION": "none",
        "OTEL_METRICS_EXPORTER": "otlp,prometheus" if wanted("metrics") else "prometheus",
        "OTEL_LOGS_EXPORTER": "otlp" if wanted("logs") else "none",
        "OTEL_EXPORTER_PROMETHEUS_HOST": "127.0.0.1",
        "OTEL_EXPORTER_PROMETHEUS_PORT": "0",
    }


def _complete_traces(receiver: Receiver, root_state: str) -> list[Trace]:
    """The traces that have a span for every rank, and whose root is in this state."""
    return [
        trace
        for trace in receiver.traces()
        if len(trace) == 1 + RANKS
        and any(not span.is_child and span.attributes.get(names.STATE) == root_state for span in trace)
    ]


def _typical_trace(receiver: Receiver) -> Trace | None:
    """The finished collective of median length, once enough have arrived."""
    traces = sorted(_complete_traces(receiver, "done"), key=lambda trace: max(map(seconds, trace)))
    return traces[len(traces) // 2] if len(traces) >= _TRACES_SEEN else None


def _metric_lines(job: DemoJob, name: str) -> list[str]:
    """Returns one line for each rank, without the labels that all have in common."""
    families = text_string_to_metric_families(job.scrape())
    found = {s.labels["rank"]: s.value for family in families for s in family.samples if s.name == name}
    lines = [f'{name}{{rank="{rank}"}} {value:.2f}' for rank, value in sorted(found.items())]
    return lines if len(lines) == RANKS else []


def _forward_spans(user: config.Settings, receiver: Receiver) -> str:
    """Sends the spans to the user's endpoint, and says how that went."""
    to = destination(user, "traces")
    if to is None or not to.chosen or user.sdk_disabled:
        return "To see the traces in your own Jaeger or Tempo, set OTEL_EXPORTER_OTLP_ENDPOINT."
    sender = Sender(to, user.export_timeout_s)
    for request in receiver.requests:
        result = sender.send_patiently(request)
        if result.outcome is not Outcome.SENT:
            return f"The traces could not be sent to {to.shown} ({result.cause})."
    return f"The {len(receiver.spans)} spans were also sent to {to.shown}."


class Story:
    """Runs the job, and prints each of the demo's four parts as soon as the job gets there."""

    def __init__(self, folder: Path, colour: bool) -> None:
        self._folder = folder
        self._paint = painter(colour)

    def _heading(self, text: str) -> None:
        print(f"\n{self._paint(text, BOLD)}", flush=True)

    def _show(self, caption: str, lines: Iterable[str]) -> None:
        print(f"\n{caption}", *(f"  {line}" for line in lines), sep="\n", flush=True)

    def _wrapped(self, lines: Sequence[str]) -> Iterable[str]:
        """A message's lines, fitted to the terminal, with the first two in red."""
        for index, line in enumerate(lines):
            indent = LABEL_WIDTH if index else 2
            yield from (
                self._paint(part, RED if index < 2 else "") for part in wrap(line, _WIDTH - 2, indent)
            )

    def _watch(self, job: DemoJob, receiver: Receiver) -> None:
        paint = self._paint
        trace = job.wait_for("traces", lambda: _typical_trace(receiver))
        self._heading("1. One rank is late")
        self._show(
            "Each collective is one trace. The others wait in it for the rank that comes last:",
            waterfall(trace, paint),
        )
        waits = job.wait_for("metrics", lambda: _metric_lines(job, activity.WAIT.name))
        self._show("On /metrics, the late rank is the one that waits least:", waits)

        self._heading("2. Another rank hangs")
        usual_s = config.Settings().stall_seconds
        print(
            paint(f"A stall is a wait of {_STALL_S} s here; the default is {usual_s:g}.", FAINT), flush=True
        )
        verdict = job.wait_for("verdict", lambda: job.message("STALL"))
        stuck = job.wait_for("trace of the hang", lambda: _complete_traces(receiver, "stuck"))
        self._show("The stuck collective is sent while the job still hangs:", waterfall(stuck[0], paint))
        pending = job.wait_for("metrics", lambda: _metric_lines(job, state.PENDING.name))
        self._show("On /metrics, the wait of the other ranks keeps growing:", pending)
        self._show("And the job's own log names the rank, and what it is doing:", self._wrapped(verdict))

        self._heading("3. fr-otel ends the job, and torchrun starts it again")
        ending = job.wait_for("end of the hang", lambda: job.first_line_with("fr-otel: ABORT"))
        self._show("With one more variable, the hang does not last until the timeout:", self._wrapped(ending))
        self._show(
            "The job is training again:", job.wait_for("restart", lambda: job.first_line_with("resumed from"))
        )
        job.wait_for("clean end", lambda: job.has_succeeded)

    def tell(self) -> None:
        user, folder = config.load(os.environ)[0], self._folder
        for _, earlier in retention.attempts_of(folder / _RUN):
            retention.remove_attempt(earlier)
        variables = f"FR_OTEL=1 FR_OTEL_ABORT_SECONDS={_ABORT_S}"
        print(f"Starting a real {RANKS}-rank job on the CPU. Its script knows nothing of fr-otel:")
        print(
            self._paint(f"  {variables} torchrun --nproc-per-node {RANKS} --max-restarts 1 train.py", BOLD),
            flush=True,
        )
        with (
            contextlib.closing(Receiver()) as receiver,
            contextlib.closing(DemoJob(folder, _job_settings(user, folder, receiver))) as job,
        ):
            self._watch(job, receiver)
        report = folder / "report.html"
        hung = load_job(str(folder / _RUN), attempt="1", history=True)
        report.write_text(render(Overview(hung), time_of_attempts(hung)), encoding="utf-8")
        shown = printable(shlex.quote(str(folder)))
        self._heading("4. The evidence of the hang is kept")
        print(f"\nOpen the report: {self._paint(printable(str(report)), BOLD)}")
        print(f"Or try `fr-otel diagnose {shown} --attempt 1` and `fr-otel runs {shown}`.")
        print(_forward_spans(user, receiver))
