"""A job read back from a real Prometheus gets the verdict that its snapshots get."""

from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.verdict_words import explain
from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Limits
from fr_otel.sources.prometheus.reader import read_prometheus
from tests.alerts.drawn import drawn
from tests.alerts.matrix import CASES, DDP, END_S, SPREAD, THREE_D
from tests.harness import stories as s
from tests.harness.prometheus import prometheus
from tests.harness.replay import Pushed, Scraped, history
from tests.harness.simulated import EPOCH_S

HOSTILE = 'a"} or vector(1) # \\ \x1b[2J é'
WAYS = {"scraped": [Scraped(15)], "pushed": [Pushed(10)], "both": [Scraped(30), Pushed(20)]}
STORIES = {name: case.story for name, case in CASES.items()}


def delivered(name, transports, *stories):
    return [(replace(story, run=name), transport) for story in stories for transport in transports]


def serve(tmp_path, deliveries, end_s=END_S):
    return prometheus(tmp_path, rules=(), history=history(tmp_path / "history", deliveries, end_s))


def read(server, run=None, at_s=END_S):
    return read_prometheus(server.url, run=run, now_s=EPOCH_S + at_s)


def gist(job):
    verdict = diagnose(job)
    return verdict.kind.value, verdict.culprits, verdict.confidence, verdict.waiting, verdict.missing


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scraped, pushed = WAYS["scraped"], WAYS["pushed"]
    deliveries = [
        *(d for name in STORIES for d in delivered(f"{name}-scraped", [Scraped(60)], STORIES[name])),
        *(d for name in ("clean_end", "healthy") for d in delivered(f"{name}-pushed", pushed, STORIES[name])),
        *delivered("restarted", scraped, s.crash(DDP, 2), s.next_attempt(DDP, 60)),
        *delivered("cleared", pushed, s.sleep(SPREAD, 3, until_s=150)),
        *delivered("catching_up", scraped, s.catching_up(SPREAD, 158)),
        *delivered("ahead", [Pushed(ahead_s={"node-2": 100})], s.sleep(SPREAD, 3)),
        *delivered("straggler", [Pushed()], s.straggling(THREE_D, 5)),
        *delivered("even_pace", [Pushed()], s.straggling(THREE_D, 5, share=0.0)),
        *delivered("half_scraped", scraped, replace(s.healthy(DDP), agent_killed_s={"node-1": 0})),
        *delivered(HOSTILE, scraped, s.sleep(DDP, 2)),
    ]
    with serve(tmp_path_factory.mktemp("prometheus"), deliveries) as running:
        yield running


def test_the_fault_matrix_gets_the_same_verdicts_from_metrics(server):
    got = {name: gist(read(server, f"{name}-scraped")) for name in STORIES}
    assert got == {name: gist(story.job(END_S)) for name, story in STORIES.items()}


@pytest.mark.extended
@pytest.mark.parametrize("way", WAYS)
def test_it_does_so_however_the_metrics_arrive(tmp_path, way):
    with serve(tmp_path, [(story, one) for story in STORIES.values() for one in WAYS[way]]) as server:
        got = {name: gist(read(server, name)) for name in STORIES}
    assert got == {name: gist(story.job(END_S)) for name, story in STORIES.items()}


@pytest.mark.extended
def test_random_faults_get_the_same_verdicts_from_metrics(tmp_path):
    faults = [drawn(seed)[0] for seed in (*range(20), 47, 90)]
    with serve(tmp_path, [(story, Scraped(60)) for story in faults]) as server:
        assert {d.run: gist(read(server, d.run)) for d in faults} == {
            d.run: gist(d.job(END_S)) for d in faults
        }


def test_the_words_name_the_rank_its_host_and_the_op(server):
    job = read(server, "sleep_across_groups-scraped")
    text = explain(job, diagnose(job)).text()
    assert "rank 3 (node-3, pid 4003) is alive but never entered all_reduce #163 on dp [1, 3]" in text
    assert "the timeout comes in 8 min" in text
    assert f"4 of 4 ranks reporting; read from {server.url}" in text


@pytest.mark.parametrize(
    ("run", "kind", "culprits"),
    [
        ("restarted", "healthy", ()),
        ("cleared", "healthy", ()),
        ("ahead", "absent", (3,)),
        ("straggler", "straggler", (5,)),
        ("even_pace", "healthy", ()),
        (HOSTILE, "absent", (2,)),
    ],
)
def test_only_the_last_report_of_the_newest_attempt_counts(server, run, kind, culprits):
    assert gist(read(server, run))[:2] == (kind, culprits)


def test_a_rank_that_has_just_come_out_of_a_long_wait_is_not_blamed(server):
    assert not diagnose(read(server, "catching_up")).alarming


def test_a_run_that_ended_hours_ago_is_still_read(server):
    assert gist(read(server, "raises-scraped", 5 * 3600))[:2] == ("crashed", (2,))
    assert gist(read(server, "clean_end-pushed", 5 * 3600))[:2] == ("healthy", ())


def test_a_run_whose_agents_are_long_gone_does_not_look_healthy(server):
    assert gist(read(server, "healthy-pushed", 3600))[0] == "unknown"


def test_nodes_that_were_never_scraped_are_missing_and_noted(server):
    job = read(server, "half_scraped")
    assert diagnose(job).missing == (2, 3)
    assert "never reported" in job.notes[0]


def test_of_several_live_runs_none_is_guessed(server):
    with pytest.raises(InputError, match=r"several live runs; choose one with --run: .* more") as error:
        read(server)
    assert "\x1b" not in str(error.value)


def test_an_unknown_run_is_an_error_that_lists_the_known(server):
    with pytest.raises(InputError, match=r"has no run 'nope'; it has: \S"):
        read(server, "nope")


def test_a_day_without_metrics_is_an_error(server):
    with pytest.raises(InputError, match="no metrics from fr-otel in the last 24 hours"):
        read(server, at_s=3 * 86400)


def test_the_one_live_run_is_chosen_over_one_that_has_just_ended(tmp_path):
    ended = s.cancelled(s.healthy(DDP), 98)
    deliveries = delivered("live", [Scraped(15)], s.healthy(DDP)) + delivered("over", [Pushed()], ended)
    with serve(tmp_path, deliveries, 100) as running:
        assert read(running, at_s=100).run == "live"
        assert read(running, at_s=3600).run == "over"


def test_a_node_whose_report_is_older_than_the_stall_is_not_blamed(tmp_path):
    """Node 0 is read in a checkpoint. It then waits too, for rank 3, as the other nodes' reports show."""
    paused, hung = s.checkpoint(SPREAD), s.sleep(SPREAD, 3)

    def ranks_at(at_s):
        return paused.ranks_at(at_s + 10) if at_s < s.ONSET_S else hung.ranks_at(at_s)

    story = replace(hung, ranks_at=ranks_at, limits=Limits(stall_s=5))
    with serve(tmp_path, [(story, Scraped(35))], 60) as running:
        assert 0 not in diagnose(read(running, at_s=60)).culprits


def test_metrics_that_no_agent_wrote_are_an_error(tmp_path):
    path = history(tmp_path / "history", [(s.healthy(DDP), Scraped(15))], 30)
    path.write_text(path.read_text().replace('state="running"', 'state="dancing"'))
    with prometheus(tmp_path, rules=(), history=path) as running, pytest.raises(InputError, match="dancing"):
        read(running, at_s=30)
