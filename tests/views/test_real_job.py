"""top, report and export on a real job, with a real terminal and a real Prometheus."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile

import pytest

from tests.harness.jobs import clean_environ
from tests.harness.otlp import Receiver
from tests.harness.prometheus import prometheus
from tests.harness.servers import program
from tests.harness.waiting import wait_until
from tests.views.scenes import COMMAND, fr_otel


class Terminal:
    """A shell in a tmux server of its own, 80 columns by 24."""

    def __init__(self, folder):
        self._command = [program("tmux"), "-u", "-f", "/dev/null", "-S", f"{folder}/tmux"]
        self.tmux("new-session", "-d", "-x", "80", "-y", "24", "sh")

    def tmux(self, *arguments):
        options = {"capture_output": True, "text": True, "check": True, "env": clean_environ()}
        return subprocess.run([*self._command, *arguments], **options).stdout

    def top(self, *arguments):
        command = shlex.join([*COMMAND, "top", "--interval", "0.5", *map(str, arguments)])
        self.tmux("send-keys", f'{command}; echo "status $?"', "Enter")

    def shows(self, pattern):
        try:
            return wait_until(lambda: re.search(pattern, self.tmux("capture-pane", "-p"), re.M), pattern, 120)
        except (AssertionError, TimeoutError) as error:
            raise AssertionError(f"{error}\n{self.tmux('capture-pane', '-p')}") from None


@pytest.fixture
def terminal():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        started = Terminal(folder)
        yield started
        started.tmux("kill-server")


def shape(spans):
    return {(s.trace_id, s.span_id, s.parent_id, s.name, s.state) for s in spans}


def test_a_hang_is_watched_exported_and_seen_to_clear(launch, receiver, terminal):
    job = launch(fault="sleep", culprit=2, steps=10_000, args=["--step-seconds=0.1"], env=receiver.env)
    job.wait_for("STALL")
    wait_until(lambda: any(span.state == "absent" for span in receiver.spans), "the absent span")
    terminal.top(job.dir)
    terminal.shows(r"^0 wwXw$")
    terminal.shows(r"^<- ranks 0,1,3  in all_reduce")

    again = Receiver()
    try:
        assert fr_otel("export", job.dir, **again.env).returncode == 0
    finally:
        again.close()
    assert {span.state for span in again.spans} == {"done", "stuck", "absent"}
    assert shape(again.spans) == shape(receiver.spans)

    job.tell("release")
    terminal.shows(r"^(HEALTHY|SLOW)")
    terminal.shows(r"^default_pg +4 +[1-9][\d.]* +all_reduce #\d+")
    piped = fr_otel("top", job.dir)
    assert piped.returncode == 0 and "\x1b" not in piped.stdout
    assert re.search(r"^RANKS .* (running|kept waiting)", piped.stdout, re.M)

    job.kill()
    shutil.rmtree(job.dir)
    assert "running" not in terminal.shows(r"NO DATA[\s\S]*does not exist[\s\S]*").string
    terminal.tmux("send-keys", "q")
    assert "NO DATA" not in terminal.shows("^status 0").string
    terminal.tmux("send-keys", "stty -a | grep -o '.icanon'", "Enter")
    terminal.shows("^ icanon")


@pytest.mark.extended
def test_top_and_report_read_prometheus(launch, terminal, tmp_path):
    job = launch(steps=10_000, args=["--step-seconds=0.1"])
    with prometheus(tmp_path, job.metrics_urls, rules=()) as server:
        job.until(lambda: server.query("fr_group_sequence"), "the first scrape")
        terminal.top("--prometheus", server.url)
        terminal.shows(r"^default_pg +4 +[1-9][\d.]* +.*#\d+")
        os.kill(job.pid_of(1), signal.SIGSTOP)
        terminal.shows(r"^0 wXww$")
        page = fr_otel("report", "--prometheus", server.url, "-o", "-").stdout
    assert re.search(r"rank 1 \(.*\) is stopped", page)
    terminal.shows(r"NO DATA[\s\S]*cannot reach Prometheus")
