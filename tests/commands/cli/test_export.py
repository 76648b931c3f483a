"""`fr-otel export` as a user runs it, against a real OTLP receiver."""

import io
import json
import re
import socket
import time

import pytest

from fr_otel.views.progress import Progress
from tests.harness.dumps import dump, entry, hang, write
from tests.views.scenes import fr_otel


@pytest.fixture
def dumps(tmp_path):
    return write(tmp_path / "job7", hang())


def long_job(folder):
    return write(folder, {rank: dump([entry(seq=n) for n in range(1, 201)], 2) for rank in range(2)})


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_dumps_arrive_as_one_trace_for_each_collective(dumps, receiver, protocol):
    env = receiver.grpc_env() if protocol == "grpc" else receiver.env
    result = fr_otel("export", dumps, OTEL_EXPORTER_OTLP_HEADERS="x-key=secret", **env)
    assert result.returncode == 0, result.stderr
    assert "sent 30 spans in 6 traces" in result.stdout
    assert "100%  6 of 6 ops" in result.stderr
    assert "add --shift-to-now" in result.stdout
    assert [[span.rank for span in trace].count(None) for trace in receiver.traces().values()] == [1] * 6
    stuck = receiver.traces()[re.search(r"stalled op is (\w+)", result.stdout)[1]]
    assert {span.rank: span.state for span in stuck if span.parent_id} == {
        0: "stuck",
        1: "stuck",
        2: "absent",
        3: "stuck",
    }
    assert (stuck[0].resource["service.name"], stuck[0].resource["fr.run"]) == ("pytorch", "job7")
    assert receiver.headers[0]["x-key"] == "secret"


def test_a_shifted_copy_ends_now_with_the_same_lengths_and_new_ids(dumps, receiver):
    fr_otel("export", dumps, "--endpoint", receiver.url)
    before_ns = time.time_ns()
    fr_otel("export", dumps, "--endpoint", receiver.url, "--shift-to-now")
    old, new = receiver.spans[:30], receiver.spans[30:]
    assert before_ns < max(span.end_ns for span in new) < time.time_ns()
    assert len({(b.start_ns - a.start_ns, b.end_ns - a.end_ns) for a, b in zip(old, new, strict=True)}) == 1
    assert len(receiver.traces()) == 12


def test_a_receiver_that_gives_up_half_way_is_an_error_that_says_how_far_it_got(tmp_path, receiver):
    receiver.answer = lambda _: 400 if receiver.spans else None
    result = fr_otel("export", long_job(tmp_path), **receiver.env)
    assert (result.returncode, result.stdout) == (2, "")
    assert f"cannot send to {receiver.url} (400)" in result.stderr
    assert f"{len(receiver.spans)} spans had been sent" in result.stderr


def test_nothing_listening_is_an_error_that_hides_the_password(dumps):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        result = fr_otel("export", dumps, "--endpoint", f"http://me:pw@127.0.0.1:{held.getsockname()[1]}")
    assert result.returncode == 2
    assert "nothing is listening" in result.stderr and "pw" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["--endpoint", "ftp://x"], {}, "--endpoint ftp://x is not valid"),
        ([], {"OTEL_TRACES_EXPORTER": "none"}, "OTEL_TRACES_EXPORTER turns traces off"),
        ([], {"OTEL_SDK_DISABLED": "true"}, "OTEL_SDK_DISABLED turns traces off"),
        (["-o", "trace.json"], {}, "--output is for --format perfetto"),
        (["--format", "perfetto", "--shift-to-now"], {}, "are for --format otlp"),
    ],
)
def test_what_cannot_work_is_refused(dumps, receiver, arguments, env, cause):
    result = fr_otel("export", dumps, *arguments, **receiver.env, **env)
    assert result.returncode == 2 and cause in result.stderr
    assert not receiver.spans


def test_dumps_with_no_op_are_an_error(tmp_path, receiver):
    result = fr_otel("export", write(tmp_path, {0: dump([], 1)}), **receiver.env)
    assert result.returncode == 2 and "holds no op to export" in result.stderr


def test_the_perfetto_file_is_named_after_the_dumps(dumps, tmp_path):
    assert fr_otel("export", dumps, "--format", "perfetto", cwd=tmp_path).returncode == 0
    events = json.loads((tmp_path / "job7-trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] in "XB" for event in events) == 24


def test_on_a_terminal_the_bar_is_redrawn_in_place():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    progress = Progress(terminal := Terminal(), 4, "ops")
    progress(2)
    progress(4)
    progress.close()
    assert (
        terminal.getvalue() == f"\r[{'#' * 15}{'-' * 15}]  50%  2 of 4 ops\r[{'#' * 30}] 100%  4 of 4 ops\n"
    )
