"""A real node with a simulated hang, in which one part of the agent raises."""

import contextlib
import time
import types

import pytest
from opentelemetry.sdk.trace.export import SpanExportResult

from fr_otel import stderr
from fr_otel.agent.failures import Failures
from fr_otel.agent.hosting import Hosting
from fr_otel.agent.loop import Loop
from fr_otel.agent.node import Node
from fr_otel.agent.ranks.hello import read_hello
from fr_otel.config import Settings
from fr_otel.export.metrics.scrape import Collector
from fr_otel.export.otlp.channel import Channel
from tests.harness.feed import SimulatedHook
from tests.harness.waiting import wait_until

PARTS = {
    "agent.span_builder.Tracer.add": "spans",
    "agent.span_builder.Tracer.stuck": "spans",
    "agent.span_builder.Tracer.trace_id": "spans",
    "agent.telemetry.Totals.add": "metrics",
    "agent.telemetry.rank_samples": "metrics",
    "agent.incident.reporter.explain": "tell",
    "agent.cluster.other_nodes.OtherNodes.update": "other_nodes",
    "agent.inspector.Inspector.announce": "other",
    "runfolder.kept_dumps.keep": "save",
}


def broken(*_, **__):
    raise ZeroDivisionError("injected")


@pytest.fixture
def hang(tmp_path, monkeypatch):
    """`hang(part)` gives what was said, and the samples, once the traceback is in the run's folder."""

    def play(part):
        said, collector = [], Collector()
        monkeypatch.setattr(stderr, "say", lambda *lines: said.extend(lines))
        monkeypatch.setattr(f"fr_otel.{part}", broken)
        exporter = types.SimpleNamespace(export=lambda _: SpanExportResult.SUCCESS)
        settings = Settings(dir=str(tmp_path), stall_seconds=0.5)
        hooks = [SimulatedHook(rank, 2, 2, "gloo", groups=1) for rank in (0, 1)]
        hellos = [read_hello({**hook.hello()[0][0], "since_ns": 0}) for hook in hooks]
        with contextlib.closing(Loop(Failures())) as loop:
            node = Node(loop, Hosting(settings, span_exporter=exporter, collector=collector), hellos[0], 0.0)
            trackers = [node.join(hello, lambda _: None, None) for hello in hellos]
            for hook, tracker in zip(hooks, trackers, strict=True):
                frames = [*hook.hello()[1:], *hook.issue(3, 0.001)]
                frames += hook.issue(1, 0.001, done=False) if hook.rank == 0 else ()
                for frame in (*frames, *hook.dump()):
                    node.receive(tracker, *frame)

            def is_saved():
                for hook, tracker in zip(hooks, trackers, strict=True):
                    ((report, _),) = hook.report()
                    node.receive(tracker, {**report, "progress_at": 0}, b"")
                node.tick(time.monotonic())
                verdicts = "diagnose" in part or list(tmp_path.glob("*/*/verdicts/*.json"))
                return verdicts and any(
                    "injected" in log.read_text() for log in tmp_path.glob("*/*/errors/*.log")
                )

            wait_until(is_saved, "the verdict and the traceback")
            node.close()
        return said, [sample for family in collector.collect() for sample in family.samples if sample.value]

    return play


def labels(samples, name, label):
    return {sample.labels[label] for sample in samples if sample.name == name}


@pytest.mark.parametrize(("part", "stage"), PARTS.items())
def test_the_verdict_is_told_saved_and_served_and_the_failure_is_counted(hang, part, stage):
    said, samples = hang(part)
    assert sum(line.startswith("STALL") for line in said) == 1
    assert any(line.startswith("culprit    rank 1") for line in said)
    assert labels(samples, "fr_verdict", "verdict") == {"absent"}
    assert stage in labels(samples, "fr_agent_failures_total", "stage")


def test_a_diagnosis_that_fails_is_unknown_and_never_healthy(hang):
    _, samples = hang("agent.incident.findings.diagnose")
    assert labels(samples, "fr_verdict", "verdict") == {"unknown"}


def test_background_work_that_raises_is_counted_and_its_caller_is_told():
    results = []
    with contextlib.closing(Loop(Failures())) as loop:
        loop.in_background(broken, results.append)
        wait_until(lambda: loop.turn(0.1) or results, "the result")
    assert results == [None] and "injected" in loop.failures.log()


def test_an_error_on_an_exporters_thread_is_passed_on():
    errors = []
    channel = Channel("traces", broken, lambda *_: None, 10, on_error=errors.append)
    channel.put("span", urgent=True)
    assert isinstance(wait_until(lambda: errors, "the error")[0], ZeroDivisionError)
    channel.close()
