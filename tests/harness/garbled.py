"""A real agent's pipeline, fed by two simulated hooks of which one sends garbled messages."""

import contextlib
import copy
import random
import socket
import tempfile
import time
import types
from pathlib import Path
from unittest import mock

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export import SpanExportResult
from prometheus_client import CollectorRegistry
from prometheus_client.openmetrics.exposition import generate_latest

from fr_otel import stderr, wire
from fr_otel.agent.failures import Failures
from fr_otel.agent.hosting import Hosting
from fr_otel.agent.loop import Loop
from fr_otel.agent.server import Server
from fr_otel.config import Settings
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.export.metrics.scrape import Collector
from fr_otel.messages.verdict_words import explain
from fr_otel.runfolder.reader import read_run
from tests.harness.feed import SimulatedHook, encoded

ODD = (
    *(None, True, 0, -1, 7, 1 << 20, 1 << 31, 1 << 63, -(1 << 70), 10**400, 0.5, -1e300, 1e300),
    *(
        "",
        "0",
        "x" * 5000,
        "\x1b[31m\n",
        "\ud800",
        "../..",
        "0-1000000",
        "send",
        [],
        {},
        [[]],
        [1, "a"],
        {"a": 1},
    ),
)


def script(hook):
    """Every kind of message, in an order that a hook could send them in."""
    now, now_ns = time.monotonic(), time.time_ns()
    send = {"key": "0", "start_ns": now_ns, "tag": 0, "shape": [4], "dtype": "torch.float32", "site": 1}
    send |= {"peer": 1 - hook.rank, "seq": 1, "op": "send"}
    news = {"ops": [{**send, "duration_ns": 5, "exact": True, "error": "E: no"}], "captures": [[1, 2]]}
    news["failures"] = [[now_ns - 10**9, now_ns, now_ns, "E: no"]]
    frames = [*hook.hello(), *hook.issue(6, 0.1), *hook.dump(), ({"type": "news", **news}, b"")]
    frames += (*hook.issue(1 + hook.rank, 0.1, done=False), *hook.dump(), *hook.report())
    more = {"open_ops": [{**send, "seq": 2, "at": now - 9}], "counts": {"1": [9, 1]}, "notes": ["a note"]}
    split = {"key": "0", "lane": "split", "op": "split", "seq": 1, "stage": "connecting", "start_ns": now_ns}
    more["open_ops"].append({**split, "called": "new_group", "at": now - 9})
    more |= {"lanes": [["0", "graph", 3, None]], "marks": [[now_ns - 10**9, now_ns, False]], "timed": True}
    more |= {"replayed": [now_ns, now], "errors": {"1": "timed out"}, "keeps_gil": False}
    frames[-1][0].update(more, expected=[{"reason": "save", "seconds": 0.001, "began_at": now}])
    frames += [({"type": "answer", "id": 1}, b"")]
    return frames + hook.bye(reason="exit", exception="E: no", traceback=[["f", "train.py", 1]])


def garble(value, draw):
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    if not keys or draw.random() < 0.1:
        return copy.deepcopy(draw.choice(ODD))
    key = draw.choice(keys)
    value[key] = garble(value[key], draw)
    if draw.random() < 0.1:
        del value[key]
    return value


def flip(data, draw):
    changed = bytearray(data)
    for _ in range(draw.randint(1, 4)):
        changed[draw.randrange(len(changed))] = draw.randrange(256)
    return bytes(changed)


def garbled(frames, draw):
    pieces = [encoded([frame]) for frame in frames]
    for place in draw.sample(range(len(frames)), draw.randint(1, 3)):
        message, blob = frames[place]
        if draw.random() < 0.1:
            pieces[place] = flip(pieces[place], draw)
        elif blob and draw.random() < 0.7:
            pieces[place] = wire.encode(message, flip(blob, draw))
        else:
            pieces[place] = wire.encode(garble(copy.deepcopy(message), draw), blob)
    return pieces[: draw.choice((len(pieces), -1))]


@mock.patch("fr_otel.export.otlp.channel._GATHER_S", 0)
def run_case(number):
    """Returns what went wrong: nothing, if the garbled messages were taken or refused."""
    draw, said, collector = random.Random(number), [], Collector()
    failures = Failures()
    hooks = [SimulatedHook(rank, 2, 2, draw.choice(("nccl", "gloo")), groups=2) for rank in (0, 1)]
    sound, odd = draw.sample(hooks, 2)
    streams = [[encoded([frame]) for frame in script(sound)[:-1]], garbled(script(odd), draw)]
    exporter = types.SimpleNamespace(export=lambda spans: encode_spans(spans) and SpanExportResult.SUCCESS)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(stderr, "say", lambda *x: said.extend(x)),
    ):
        settings = Settings(dir=folder, stall_seconds=0.001, step_traces=draw.random() < 0.3)
        with contextlib.closing(Loop(failures)) as loop:
            server = Server(loop, Hosting(settings, span_exporter=exporter, collector=collector))
            try:
                _play(server, loop, streams)
            finally:
                server.node.close()
                while not server.node.leaving.drained:
                    loop.turn(0.002)
        registry = CollectorRegistry()
        registry.register(collector)
        samples = [s for family in registry.collect() for s in family.samples]
        generate_latest(registry)
        job = read_run(Path(folder), history=True)
    losses = [
        s for s in samples if s.name in ("fr_export_failures_total", "fr_export_dropped_total") and s.value
    ]
    return [
        *([failures.log()] if any(n for stage, n in failures.counts.items() if stage != "receive") else []),
        *losses,
        *(note for note in job.notes if "as it hung" not in note),
        *(line for line in (*said, *explain(job, diagnose(job)).lines()) if not line.isprintable()),
    ]


def _play(server, loop, streams):
    for pieces in streams:
        ours, theirs = socket.socketpair()
        server.add(theirs)
        with ours, contextlib.suppress(BrokenPipeError):
            for piece in pieces:
                ours.sendall(piece)
                loop.turn(0)
                server.node.tick(time.monotonic() + 1)
        loop.turn(0)
    server.node.tick(time.monotonic() + 5)
    while not server.node.leaving.drained:
        server.node.tick(time.monotonic() + 5)
        loop.turn(0.002)
