"""From real jobs through the default alerts to a webhook. All start first, so that their waits overlap."""

import contextlib
import os
import signal
import socket
from types import SimpleNamespace

import pytest

from tests.alerts.scenes import CRASHED, HUNG, LOOPING, WAITING
from tests.alerts.stack import Watched
from tests.commands.history.past import command
from tests.harness.delivery import hasty_rules
from tests.harness.jobs import launcher
from tests.harness.otlp import Receiver
from tests.harness.prometheus import ALERTS, alertmanager, otlp_store, prometheus
from tests.harness.waiting import free_port, wait_until

LONG_TIMEOUT = ["--timeout=1800"]
ENDLESS = {"steps": 10**6, "args": ["--step-seconds=0.5"], "env": {"FR_OTEL_STALL_SECONDS": 60}}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    with contextlib.ExitStack() as running:
        pager = running.enter_context(alertmanager(folder, group_wait_s=3))
        server = running.enter_context(prometheus(folder, rules=hasty_rules(folder), pager=pager))
        store = running.enter_context(otlp_store(folder, server))
        traces = running.enter_context(contextlib.closing(Receiver()))
        watched = Watched(running.enter_context(launcher(folder)), server)
        watched.start("hang", "tp_dp", fault="sleep", culprit=3, args=LONG_TIMEOUT, env=traces.env)
        pushes = {
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": store,
            "OTEL_METRICS_EXPORTER": "otlp",
            "OTEL_TRACES_EXPORTER": "none",
            "OTEL_LOGS_EXPORTER": "none",
        }
        watched.start("pushed", fault="wrong_op", culprit=1, args=LONG_TIMEOUT, env=pushes, scraped=False)
        crash = watched.start("crash", **ENDLESS)
        watched.until("crash", 'count(fr_rank_state{RUN, state="running"}) == 4')
        os.kill(crash.pid_of(3), signal.SIGKILL)
        yield SimpleNamespace(watched=watched, pager=pager, traces=traces)


def the_page(stack, run):
    """The one alert in the one page about the run."""

    def pages():
        return [page for page in stack.pager.pages if page["groupLabels"] == {"run": run}]

    [page] = wait_until(pages, f"a page about {run}", timeout=180)
    [alert] = page["alerts"]
    return alert


@pytest.mark.parametrize(
    ("run", "name", "kind", "rank"),
    [("hang", WAITING, "absent", 3), ("pushed", HUNG, "mismatch", 1), ("crash", CRASHED, "crashed", 3)],
)
def test_an_incident_on_two_launchers_is_one_page_and_diagnose_agrees_with_it(stack, run, name, kind, rank):
    alert = the_page(stack, run)
    labels = alert["labels"]
    assert (labels["alertname"], labels["verdict"], labels["rank"]) == (name, kind, str(rank))
    assert labels["host"] == socket.gethostname()
    code, verdict = stack.watched.diagnose(run)
    assert (code, verdict["verdict"], verdict["culprits"]) == (1, kind, [rank])
    assert (verdict["cause"], verdict["advice"]) == (labels["cause"], alert["annotations"]["advice"])


def test_a_hangs_page_has_the_culprits_line_and_links_to_a_trace_that_was_sent(stack):
    about = the_page(stack, "hang")["annotations"]
    assert ".py:" in about["description"]
    trace_id = about["trace_url"].partition("var-trace_id=")[2]
    wait_until(lambda: trace_id in stack.traces.traces(), "the trace that the page links to")


def test_top_lists_the_live_runs(stack, capsys):
    for run in ("hang", "pushed"):
        the_page(stack, run)
    rows = [
        line.split()
        for line in command(capsys, "top", "--prometheus", stack.watched.server.url)[0].splitlines()
    ]
    assert {(row[0], row[3]) for row in rows[2:]} >= {("stalled", "hang"), ("stalled", "pushed")}


def test_a_job_that_is_cancelled_while_it_hangs_keeps_its_alert_and_its_verdict(stack):
    the_page(stack, "hang")
    watched = stack.watched
    for node in watched.jobs["hang"].launchers:
        node.send_signal(signal.SIGTERM)
    watched.until("hang", "absent(fr_agent_heartbeat_time_seconds{RUN})")
    verdict = watched.diagnose("hang")[1]
    assert (verdict["verdict"], verdict["culprits"]) == ("absent", [3])
    assert "hung, then killed" in verdict["message"]
    assert [(a["alertname"], a["rank"]) for a in watched.server.firing() if a["run"] == "hang"] == [
        (WAITING, "3")
    ]
    alerts = (a for a in watched.server.api("alerts")["alerts"] if a["labels"]["run"] == "hang")
    assert "var-trace_id=" in next(alerts)["annotations"]["trace_url"]


@pytest.mark.extended
def test_a_job_that_crashes_again_and_again_is_a_crash_loop(tmp_path):
    with prometheus(tmp_path, rules=(ALERTS,), interval_s=15) as server, launcher(tmp_path) as launch:
        watched = Watched(launch, server)
        env = {"FR_OTEL_RUN": "loop", "OTEL_EXPORTER_PROMETHEUS_PORT": free_port()}
        slowly = {"args": ["--at=16", "--step-seconds=1"], "steps": 20, "options": ["--max-restarts=1000"]}
        job = launch("ddp", fault="exception", culprit=1, ranks=2, env=env, **slowly)
        watched.jobs["loop"] = job
        server.scrape(job.metrics_urls)
        watched.until("loop", f'ALERTS{{RUN, alertstate="firing", alertname="{LOOPING}"}}')
        assert f"the alert {LOOPING} is firing" in watched.diagnose("loop")[1]["evidence"]["notes"]


def test_no_rule_ever_failed(stack):
    server = stack.watched.server
    assert not {"Evaluating rule failed", "Expanding alert template failed"} & set(
        (server.folder / "log").read_text().split('"')
    )
    assert "{{" not in str(server.query("last_over_time(ALERTS[1h])"))
    assert {rule["health"] for group in server.rule_groups() for rule in group["rules"]} == {"ok"}
