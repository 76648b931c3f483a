"""What is read back from a real Prometheus is the verdict that the job's agents told its log."""

from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.model.errors import InputError
from fr_otel.model.verdict import Cause, Domain, Verdict, VerdictKind
from fr_otel.sources.prometheus.live_runs import live_runs
from fr_otel.sources.prometheus.reader import read_prometheus
from fr_otel.views.overview import Overview
from fr_otel.views.rates import Rates
from fr_otel.views.run_list import run_list
from fr_otel.views.top import frame
from tests.alerts.scenes import END_S, PLACE
from tests.harness.delivery import EPOCH_S, Node, Pushed, Scraped, history
from tests.harness.prometheus import prometheus
from tests.harness.sim.hook import pid_of

HOSTILE = 'a"} or vector(1) # \\ é'
INCIDENTS = (
    *("hang", "stopped", "hung_then_killed", "mismatch", "network", "node_lost"),
    *("dies_of_a_mismatch", "crash", "gpu_error", "slow"),
)
CALM = {
    **dict.fromkeys(("healthy", "ended", "cancelled", "clears"), "healthy"),
    **dict.fromkeys(("declared", "apart"), "paused"),
    **dict.fromkeys(("all_killed", "pod_killed"), "unknown"),
}
ALERTS = ('alertname="TrainingMachineFault",attempt="before"', 'alertname="TrainingJobCrashLooping"')


def serve(folder, deliveries, edit=lambda text: text):
    path = history(folder / "history", deliveries, END_S)
    path.write_text(edit(path.read_text()))
    return prometheus(folder, rules=(), history=path)


def read(server, run=None, at_s=END_S):
    return read_prometheus(server.url, run=run, now_s=EPOCH_S + at_s)


def said(server, run=None, at_s=END_S):
    job = read(server, run, at_s)
    return as_json(job, diagnose(job))


@pytest.fixture(scope="module", params=["scraped", pytest.param("pushed", marks=pytest.mark.extended)])
def server(request, scene, tmp_path_factory):
    healthy = scene("healthy", "half_scraped")
    jobs = [
        *map(scene, (*INCIDENTS, *CALM, "works")),
        scene("hang", HOSTILE),
        scene("crash", "restarted"),
        scene("healthy", "restarted").later(1, 60),
        replace(healthy, nodes=(healthy.nodes[0], Node({0: {}}, False))),
    ]
    way = Scraped(30, pods=True) if request.param == "scraped" else Pushed(30)
    firing = "".join(
        f'ALERTS{{alertstate="firing",run="restarted",{a}}} 1 {EPOCH_S + END_S}\n' for a in ALERTS
    )
    with serve(
        tmp_path_factory.mktemp("read"), [(job, way) for job in jobs], lambda text: firing + text
    ) as running:
        yield running


@pytest.mark.parametrize("name", INCIDENTS)
def test_an_incident_is_as_the_log_has_it(server, scene, name):
    def gist(verdict):
        return verdict.kind, verdict.culprits, verdict.awaited, verdict.waiting, verdict.cause.name

    told, verdict = scene(name).told[-1].verdict, diagnose(read(server, name))
    assert gist(verdict) == gist(told)
    assert (verdict.proof, verdict.activity, verdict.cause.advice) == (
        told.proof,
        told.activity,
        told.cause.advice[:300],
    )


def test_a_job_with_no_incident_is_healthy_only_if_it_is_seen_to_be(server):
    assert {name: said(server, name)["verdict"] for name in CALM} == CALM
    assert said(server, "healthy", 3600)["verdict"] == "unknown"
    assert "the job was cancelled" in said(server, "cancelled")["message"]
    assert "cannot reach each other" in said(server, "apart")["message"]


def test_the_words_name_the_rank_its_host_its_line_and_the_op(server):
    text = said(server, "hang")["message"]
    assert f"rank 2 (node-1, pid {pid_of(2)}) is alive but never entered all_reduce #21 on default_pg" in text
    assert PLACE in text and "the timeout comes in" in text
    assert "nothing that is awaited moves; it may yet end" in text
    assert f"4 of 4 ranks reporting; read from {server.url}" in text
    assert "rank 3 costs 2" in said(server, "slow")["message"]


def test_a_pause_says_who_is_awaited_and_where(server, scene, tmp_path):
    with serve(tmp_path, [(scene("works"), Scraped(30))], lambda text: _until(text, 180)) as early:
        found = said(early, at_s=182)
    assert (found["verdict"], found["culprits"], found["awaited"]) == ("paused", [], [2])
    assert (found["proof"], found["activity"], found["evidence"]["severity"]) == (None, "moving", "warning")
    assert found["message"].startswith("PAUSED") and PLACE in found["message"]


def test_a_job_that_is_out_of_step_says_so(scene, tmp_path):
    with serve(tmp_path, [(scene("slips"), Scraped(15))], lambda text: _until(text, 60)) as early:
        found = said(early, at_s=60)
    assert found["out_of_step"]["ranks"] == [2] and found["message"].startswith("DESYNC")


def _until(text, at_s):
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if line[0] == "#" or int(line.split()[-1]) <= EPOCH_S + at_s)


def test_only_a_job_that_hung_first_was_hung_and_then_killed(server):
    assert said(server, "hung_then_killed")["message"].startswith("STALL  hung_then_killed, attempt 0")
    aftermaths = {
        name: read(server, name).aftermath for name in ("hung_then_killed", "dies_of_a_mismatch", "hang")
    }
    assert aftermaths == {"hung_then_killed": "killed", "dies_of_a_mismatch": None, "hang": None}
    assert said(server, "dies_of_a_mismatch")["message"].startswith("CRASH")


def test_the_newest_attempt_counts_and_alerts_that_fire_are_noted(server):
    job = read(server, "restarted")
    assert (job.attempt[0], diagnose(job).kind) == ("1", VerdictKind.HEALTHY)
    assert job.notes == (
        "the alert TrainingJobCrashLooping is firing",
        "the alert TrainingMachineFault is firing for attempt before",
    )


def test_a_runs_name_is_only_text_and_a_run_that_ended_hours_ago_is_still_read(server):
    assert said(server, HOSTILE)["culprits"] == said(server, "crash", 5 * 3600)["culprits"] == [2]


def test_nodes_that_were_never_scraped_are_missing_and_noted(server):
    job = read(server, "half_scraped")
    assert diagnose(job).missing == (2, 3) and "never reported" in job.notes[0]


@pytest.mark.parametrize("name", ["healthy", "ended", "hang", "mismatch", "crash", "all_killed"])
def test_any_reported_verdict_can_be_shown_whatever_the_ranks_show(server, name):
    """Nodes are scraped at different moments, so their ranks need not fit the verdict."""
    job = read(server, name)
    for kind in VerdictKind:
        for named, waiting in (((), ()), ((1,), ()), ((), (0, 1)), ((0, 3), (1, 2))):
            cause = Cause("lock", Domain.CODE)
            reported = Verdict(kind, culprits=named, awaited=named, waiting=waiting, cause=cause)
            view = Overview(replace(job, reported=reported))
            assert as_json(view.job, view.verdict)["message"] and frame(view, Rates({}), 80, None, False, "")


def test_of_several_live_runs_none_is_guessed_and_top_lists_them_the_worst_first(server):
    with pytest.raises(InputError, match=r"several live runs; choose one with --run: "):
        read(server)
    runs = live_runs(server.url, EPOCH_S + END_S)
    assert [(run.run, run.state, run.culprits) for run in runs if run.run != HOSTILE] == [
        *(("hang", "stalled", "2"), ("mismatch", "stalled", "1"), ("network", "stalled", "")),
        *(("node_lost", "stalled", "2,3"), ("apart", "paused", ""), ("declared", "paused", "")),
        ("slow", "slow", "3"),
        *((name, "running", "") for name in ("half_scraped", "healthy", "restarted", "works")),
    ]
    assert len(run_list(runs, 80, None, False, "")) == 2 + len(runs)
    lines = run_list(runs, 80, 8, False, "")
    assert (len(lines), lines[-1], max(map(len, lines)) <= 80) == (8, f"and {len(runs) - 5} more", True)


def test_an_unknown_run_is_an_error_that_lists_the_known(server):
    with pytest.raises(InputError, match=r"has no run 'nope'; it has: \S"):
        read(server, "nope")


def test_a_day_without_metrics_is_an_error(server):
    with pytest.raises(InputError, match="no metrics from fr-otel in the last 24 hours"):
        read(server, at_s=3 * 86400)


def test_the_one_live_run_is_chosen_over_one_that_has_just_ended(scene, tmp_path):
    deliveries = [(scene("healthy"), Scraped(60)), (scene("cancelled").later(0, END_S - 45), Pushed())]
    with serve(tmp_path, deliveries) as running:
        assert (read(running).run, read(running).owner) == ("healthy", None)


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('state="cancelled"', 'state="dancing"', "did not write.*dancing"),
        ("fr_job_state", "fr_other", "from fr-otel 0.2.0 on"),
    ],
)
def test_metrics_that_no_agent_of_this_release_wrote_are_an_error(scene, tmp_path, old, new, error):
    with (
        serve(tmp_path, [(scene("cancelled"), Scraped(60))], lambda text: text.replace(old, new)) as running,
        pytest.raises(InputError, match=error),
    ):
        read(running)
