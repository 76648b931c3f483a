"""The whole fault matrix on real jobs: the rules, and the diagnosis from metrics, name the rank at fault."""

import signal

import pytest

from tests.alerts.matrix import BLOCKING, CRASHED, MISMATCH, STUCK
from tests.alerts.stack import Watched
from tests.harness.jobs import launcher
from tests.harness.matrix import KINDS, WORKLOADS
from tests.harness.prometheus import prometheus

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

ALERT_OF = {"absent": BLOCKING, "unresponsive": BLOCKING, "crashed": CRASHED, "mismatch": MISMATCH}
FAULTS = [fault for fault in KINDS if fault != "no_init"]


def culprit_of(workload, fault):
    return (WORKLOADS.index(workload) + FAULTS.index(fault)) % 4


@pytest.fixture
def watched(tmp_path):
    with prometheus(tmp_path) as server, launcher(tmp_path) as launch:
        yield Watched(launch, server)


@pytest.fixture(scope="module", params=WORKLOADS)
def struck(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with prometheus(folder) as server, launcher(folder) as launch:
        watched = Watched(launch, server)
        # The job's first steps are slow enough for Prometheus to find it before a crash.
        args = ["--timeout=1800", "--step-seconds=1", "--at=15"]
        for fault in FAULTS:
            culprit = culprit_of(request.param, fault)
            job = watched.start(fault, request.param, fault=fault, culprit=culprit, steps=20, args=args)
            job.wait_for("is training")
        yield watched, request.param


@pytest.mark.parametrize("fault", FAULTS)
def test_the_rules_and_diagnose_name_the_same_rank(struck, fault):
    watched, workload = struck
    culprit = culprit_of(workload, fault)
    watched.until(fault, 'ALERTS{RUN, alertstate="firing"}')
    verdict = watched.diagnose(fault)[1]
    assert verdict["verdict"] in KINDS[fault], verdict
    if verdict["verdict"] == "deadlock":
        assert culprit in verdict["culprits"]
        assert watched.ever_fired(fault) == {(STUCK, None)}
        return
    assert verdict["culprits"] == [culprit]
    watched.until(fault, f'ALERTS{{RUN, alertstate="firing", alertname="{ALERT_OF[verdict["verdict"]]}"}}')
    assert {rank for _, rank in watched.ever_fired(fault)} - {None} == {culprit}


def test_a_rank_that_never_calls_init_is_named(watched):
    watched.start("init", fault="no_init", culprit=3, env={"FR_OTEL_INIT_SECONDS": 20}, cold=True)
    watched.until("init", f'ALERTS{{RUN, alertstate="firing", alertname="{BLOCKING}"}}')
    assert watched.ever_fired("init") == {(BLOCKING, 3), (STUCK, None)}
    assert watched.diagnose("init")[1]["culprits"] == [3]


def test_the_culprit_is_still_named_after_the_timeout(watched):
    job = watched.start("timeout", "tp_dp", fault="sleep", culprit=1, args=["--timeout=30"])
    job.wait()
    watched.until("timeout", "max(agent:fr_overdue_time_seconds{RUN}) < time() - 30")
    assert {(a["alertname"], a.get("rank")) for a in watched.server.firing()} == {(BLOCKING, "1")}
    assert watched.ever_fired("timeout") == {(BLOCKING, 1), (STUCK, None)}
    assert watched.diagnose("timeout")[1]["culprits"] == [1]


def test_a_cancel_an_expected_wait_and_a_checkpoint_raise_nothing(watched):
    job = watched.start("cancelled", steps=10**6, args=["--step-seconds=0.1"])
    for fault in ("expected_wait", "checkpoint"):
        watched.start(fault, "tp_dp", fault=fault, culprit=0, args=["--timeout=1800"])
    watched.until("cancelled", 'attempt:fr_state{RUN, state="running"}')
    for node in job.launchers:
        node.send_signal(signal.SIGTERM)
    for run in ("expected_wait", "checkpoint"):
        watched.until(run, "min(fr_rank_quiet_seconds{RUN}) > 40")
        assert watched.diagnose(run)[1]["verdict"] == "paused"
    watched.until("cancelled", 'attempt:fr_state{RUN, state="cancelled"}')
    assert not watched.server.query("last_over_time(ALERTS[1h])")


def test_a_straggler_is_named_across_nodes(watched):
    args = ["--step-seconds=0.3", "--delay=0.1"]
    watched.start("late", "tp_dp", fault="late", culprit=2, steps=10**6, args=args)
    watched.until("late", 'ALERTS{RUN, alertstate="firing"}')
    assert watched.ever_fired("late") == {("TrainingStraggler", 2)}
    assert {"verdict": "straggler", "culprits": [2]}.items() <= watched.diagnose("late")[1].items()
