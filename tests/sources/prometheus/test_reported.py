"""The agents' own verdict, and firing alerts, outweigh what the ranks' gauges alone would say."""

from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.messages.verdict_words import explain
from fr_otel.model.snapshot import Reported
from fr_otel.model.verdict import Cause, Verdict, VerdictKind
from fr_otel.sources.prometheus.reader import read_prometheus
from tests.alerts.matrix import CASES, DDP, DDP_NCCL
from tests.harness import stories as s
from tests.harness.prometheus import prometheus
from tests.harness.replay import Pushed, Scraped, history
from tests.harness.simulated import EPOCH_S, PLACE

END_S = 150
HANG = s.sleep(DDP, 2)
# Each run's story, and the verdict and culprits that are read.
RUNS = {
    "hang": (s.joined(HANG), "absent", (2,)),
    "hung_then_cancelled": (s.joined(s.cancelled(HANG, 90)), "absent", (2,)),
    "all_waited_then_cancelled": (s.joined(s.cancelled(s.network(DDP), 90)), "all_waiting", ()),
    "hung_then_killed_outright": (s.killed_with_agents(s.joined(HANG), 95), "absent", (2,)),
    "lone_call": (s.joined(HANG, verdict=Verdict(VerdictKind.MISMATCH, culprits=(0,))), "mismatch", (0,)),
    "working": (s.joined(HANG, verdict=Verdict(VerdictKind.PAUSED)), "paused", ()),
    "all_stuck": (s.joined(s.checkpoint(DDP), verdict=Verdict(VerdictKind.ALL_STUCK)), "all_stuck", ()),
    "slow": (
        s.joined(s.healthy(DDP), Cause(), Verdict(VerdictKind.STRAGGLER, culprits=(3,))),
        "straggler",
        (3,),
    ),
    "cleared": (s.joined(s.sleep(DDP, 2, until_s=100)), "healthy", ()),
    "pod_killed": (s.joined(s.pod_killed(DDP_NCCL, "node-1")), "unknown", ()),
    "straggler_alert": (s.healthy(DDP), "straggler", (1,)),
    "other_alert": (s.healthy(DDP), "unknown", ()),
    "earlier_alert": (s.healthy(DDP), "healthy", ()),
}
ALERTS = (
    f'alertname="TrainingStraggler",run="straggler_alert",attempt="{HANG.attempt}",rank="1"',
    'alertname="TrainingJobCrashLooping",run="other_alert"',
    'alertname="TrainingMachineFault",run="earlier_alert",attempt="before"',
)
WAYS = {"scraped": Scraped(15), "pushed": Pushed(15)}


@pytest.fixture(scope="module", params=["scraped", pytest.param("pushed", marks=pytest.mark.extended)])
def read(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reported")
    deliveries = [(replace(story, run=run), WAYS[request.param]) for run, (story, _, _) in RUNS.items()]
    path = history(folder / "history", deliveries, END_S)
    firing = "".join(f'ALERTS{{alertstate="firing",{labels}}} 1 {EPOCH_S + END_S}\n' for labels in ALERTS)
    path.write_text(firing + path.read_text())
    with prometheus(folder, rules=(), history=path) as server:
        yield lambda run: read_prometheus(server.url, run=run, now_s=EPOCH_S + END_S)


@pytest.mark.parametrize("run", RUNS)
def test_the_verdict_is_the_agents_and_never_healthy_while_an_alert_fires(read, run):
    job = read(run)
    verdict = diagnose(job)
    assert (verdict.kind.value, verdict.culprits) == RUNS[run][1:]


def test_a_job_that_was_killed_while_it_hung_keeps_its_stall_and_cause(read):
    job = read("hung_then_cancelled")
    verdict = diagnose(job)
    assert verdict.cause == replace(s.LOADING, evidence=f"rank 2 is in {PLACE}")
    assert verdict.waiting == (0, 1, 3)
    assert explain(job, verdict).text().startswith("STALL  hung_then_cancelled, attempt 0: hung, then killed")


def test_an_alert_on_another_attempt_is_noted(read):
    assert read("earlier_alert").notes == ("the alert TrainingMachineFault is firing for attempt before",)


@pytest.mark.parametrize(
    "name", ["healthy", "clean_end", "sleep", "wrong_shape", "raises", "all_agents_lost"]
)
def test_any_reported_verdict_can_be_put_into_words_whatever_the_ranks_show(name):
    job = CASES[name].story.job(END_S)
    for kind in VerdictKind:
        for culprits in ((), (1,), (0, 99)):
            told = replace(
                job, reported=Reported(kind.value, "certain", culprits, cause="lock", domain="code")
            )
            assert as_json(told, diagnose(told))["message"]
