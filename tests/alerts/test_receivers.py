"""Through the default alerts and a real Alertmanager to stand-ins for Slack and PagerDuty."""

import calendar
import contextlib
import time
import urllib.parse
from dataclasses import replace

import pytest

from tests.alerts.scenes import CRASHED, HUNG, ONSET_S, PLACE, WAITING
from tests.harness.delivery import EPOCH_S, Node, hasty_rules, serving
from tests.harness.prometheus import alertmanager, prometheus, victoria
from tests.harness.waiting import wait_until

HOSTILE = 'a <!channel> & "b"'
GRAFANA = "https://grafana.example.com"
TRACE = "5b8a" * 8


def dressed(job):
    """With what the simulator lacks: an owner, pods and a trace."""

    def edited(series):
        series = series.replace("{", '{owner="<@ada>",', 1).replace('trace_id=""', f'trace_id="{TRACE}"')
        return series.replace('pod_name=""', 'pod_name="pod-1"') if 'rank=""' not in series else series

    nodes = (
        Node({at_s: {edited(s): v for s, v in one.items()} for at_s, one in readings.items()}, finished)
        for readings, finished in job.nodes
    )
    return replace(job, nodes=tuple(nodes))


@contextlib.contextmanager
def watching(kind, folder, jobs, pager):
    rules = hasty_rules(folder)
    with serving(jobs, 165) as target:
        if kind == "vmalert":
            server = victoria(folder, [target], rules, pager, {"grafana_url": GRAFANA})
        else:
            flags = ["--enable-feature=concurrent-rule-eval"] * (kind == "prometheus3")
            how = {"name": kind, "flags": flags, "labels": {"grafana_url": GRAFANA}}
            server = prometheus(folder, [target], rules=rules, pager=pager, **how)
        with server as running:
            yield running


@pytest.fixture(
    scope="module",
    params=[
        "prometheus",
        *(pytest.param(kind, marks=pytest.mark.extended) for kind in ("prometheus3", "vmalert")),
    ],
)
def pager(request, scene, tmp_path_factory):
    folder = tmp_path_factory.mktemp("receivers")
    jobs = [dressed(scene("hang", HOSTILE)), scene("crash", "bug"), scene("healthy"), scene("works")]
    with (
        alertmanager(folder, group_wait_s=1, destinations=True) as pager,
        watching(request.param, folder, jobs, pager),
    ):
        wait_until(lambda: len(pager.slack) >= 3 and pager.pagerduty, "the incidents", 120)
        yield pager


def in_slack(pager, word):
    (message,) = (one for sent in pager.slack for one in sent["attachments"] if word in one["title"])
    return message


def test_slack_gets_the_culprit_the_cause_and_the_advice_and_the_jobs_text_stays_text(pager, scene):
    message = in_slack(pager, "hangs")
    assert message["title"] == 'a &lt;!channel&gt; &amp; "b" hangs: rank 2 on node-1 is at fault'
    what, impact, advice, pod = message["text"].splitlines()[:4]
    assert what == f"It never entered the op that others wait in. The rank is in {PLACE}."
    since, _, rest = impact.partition(" +0000 UTC, ")
    assert rest == "at step 20. The job has 4 ranks (GPUs), and 3 of them wait. Its owner is &lt;@ada&gt;."
    since_s = calendar.timegm(time.strptime(since, "Since %Y-%m-%d %H:%M:%S"))
    assert since_s == pytest.approx(EPOCH_S + ONSET_S, abs=5)
    assert (advice, pod) == (f"Next: {scene('hang').told[-1].verdict.cause.advice}", "Pod: pod-1")
    assert "<!" not in str(pager.slack)
    assert [link.partition(">")[0] for link in message["text"].split("|")[1:]] == [
        "Dashboard",
        "Trace",
        "Runbook",
    ]


def test_a_users_exception_reaches_slack_and_only_the_hang_wakes_somebody(pager):
    message = in_slack(pager, "crashed")
    assert (message["title"], message["color"]) == ("bug crashed: rank 2 on node-1 failed first", "warning")
    assert "The rank ended with ValueError." in message["text"]
    (event,) = pager.pagerduty
    assert (event["routing_key"], event["event_action"]) == ("the-key", "trigger")
    assert {
        "summary": f"{HOSTILE} hangs: rank 2 on node-1 is at fault",
        "severity": "critical",
        "class": "unknown",
        "component": "node-1",
    }.items() <= event["payload"].items()
    assert "3 of them wait" in event["payload"]["custom_details"]["impact"]
    assert sorted(alert["labels"]["alertname"] for alert in pager.alerts()) == [CRASHED, HUNG, WAITING]


def test_a_long_pause_is_a_warning_that_says_who_is_awaited_and_blames_nobody(pager):
    message = in_slack(pager, "waits")
    assert (message["title"], message["color"]) == ("works waits for rank 2", "warning")
    assert f"Rank 2 on node-1 is awaited, and is in {PLACE}." in message["text"]


def test_links_lead_to_the_sites_grafana_at_the_time_of_the_incident(pager, scene):
    dashboard, runbook = (link["href"] for link in pager.pagerduty[0]["links"])
    assert runbook.startswith(f"{GRAFANA}/d/fr-otel-runbooks?")
    assert dashboard.startswith(f"{GRAFANA}/d/fr-otel-run?")
    chosen = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(dashboard).query))
    assert (chosen["var-run"], chosen["var-attempt"]) == (HOSTILE, scene("hang", HOSTILE).attempt)
    began_s, ends_s = int(chosen["from"]) / 1000, int(chosen["to"]) / 1000
    assert time.time() - 300 < began_s + 900 <= ends_s <= time.time() + 1
    trace = pager.pagerduty[0]["payload"]["custom_details"]["trace"]
    assert trace == f"{GRAFANA}/d/fr-otel-trace?var-trace_id={TRACE}"
