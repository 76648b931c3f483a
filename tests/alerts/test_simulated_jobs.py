"""The shipped alerts on what real agents export of simulated jobs: firing, silent, and on look-alikes."""

from dataclasses import replace

import pytest

from tests.alerts.paging import pages_for
from tests.alerts.scenes import (
    CRASHED,
    END_S,
    HUNG,
    LOOPING,
    MACHINE,
    ONSET_S,
    OUT_OF_STEP,
    PAUSE_S,
    SILENT,
    SLOW,
    SLOWED_DOWN,
    WAITING,
)
from tests.harness.delivery import Pushed, Scraped, alerts_by_run, named, record
from tests.harness.prometheus import ALERTS, RULES
from tests.harness.sim import draw
from tests.harness.sim.live import Live

NOTHING = ([], [])
# For each scene: every default alert that ever fires, and those that still do at the end.
ROWS = {
    **dict.fromkeys(("healthy", "ended", "cancelled", "declared"), NOTHING),
    "works": ([(WAITING, None)], []),
    "apart": ([(WAITING, None)], [(WAITING, None)]),
    "hang": ([(HUNG, 2), (WAITING, 2)], [(HUNG, 2)]),
    "stopped": ([(HUNG, 1), (WAITING, 1)], [(HUNG, 1)]),
    "network": ([(HUNG, None), (WAITING, None)], [(HUNG, None)]),
    "clears": ([(WAITING, 2)], []),
    "mismatch": ([(HUNG, 1)], [(HUNG, 1)]),
    "node_lost": ([(HUNG, 2), (HUNG, 3), (SILENT, None)], [(HUNG, 2), (HUNG, 3), (SILENT, None)]),
    "dies_of_a_mismatch": ([(CRASHED, 2)], [(CRASHED, 2)]),
    "crash": ([(CRASHED, 2)], [(CRASHED, 2)]),
    "gpu_error": ([(MACHINE, 2)], [(MACHINE, 2)]),
    "slow": ([(SLOW, 3)], [(SLOW, 3)]),
    "slips": ([(OUT_OF_STEP, None)], [(OUT_OF_STEP, None)]),
    "slowed_down": ([(SLOWED_DOWN, None)], [(SLOWED_DOWN, None)]),
    "all_killed": ([(SILENT, None)], [(SILENT, None)]),
    "pod_killed": ([(SILENT, None)], [(SILENT, None)]),
}
# The same for runs of several attempts, each of which begins 45 s after the one before.
RESTARTS = {
    ("crash", "healthy"): NOTHING,
    ("all_killed", "healthy"): NOTHING,
    ("gpu_error", "healthy"): ([(MACHINE, 2)], [(MACHINE, 2)]),
    ("ended",) * 5: NOTHING,
    ("cancelled",) * 5: NOTHING,
    ("crash", *("cancelled",) * 4): NOTHING,
}
WAYS = {
    "pods_60s": [Scraped(60, pods=True)],
    "pushed": [Pushed()],
    "pods_15s": [Scraped(15, pods=True)],
    "twice": [Scraped(15, pods=True), Pushed(pods=True)],
}


def attempts(scene, names, run=None):
    return [scene(name, run or "+".join(names)).later(n, 45 * n) for n, name in enumerate(names)]


def listed(alerts):
    return sorted(map(named, alerts), key=str)


@pytest.fixture(
    scope="module",
    params=["pods_60s", "pushed", *(pytest.param(way, marks=pytest.mark.extended) for way in list(WAYS)[2:])],
)
def way(request):
    return request.param


@pytest.fixture(scope="module")
def fired(scene, way, tmp_path_factory):
    jobs = [*map(scene, (*ROWS, "hung_then_killed")), *attempts(scene, ["crash"] * 5, "loop")]
    jobs += (job for names in RESTARTS for job in attempts(scene, names))
    deliveries = [(job, one) for job in jobs for one in WAYS[way]]
    return alerts_by_run(tmp_path_factory.mktemp("alerts"), deliveries, END_S)


def test_what_fires_fires_once_and_ends_with_its_cause(fired):
    rows = ROWS | {"+".join(names): row for names, row in RESTARTS.items()}
    assert {run: listed(fired[run]) for run in rows} == {run: row[0] for run, row in rows.items()}
    lasting = {run: listed(alert for alert in fired[run] if alert.last_s == END_S) for run in rows}
    assert lasting == {run: row[1] for run, row in rows.items()}
    assert [run for run in rows for alert in fired[run] if not alert.unbroken] == []


def test_a_still_wait_is_a_warning_until_the_pause_limit_and_a_proven_one_is_critical_at_once(fired):
    hung, waiting = sorted(fired["hang"], key=named)
    assert waiting.first_s <= waiting.last_s < hung.first_s and hung.first_s >= ONSET_S + PAUSE_S
    assert fired["mismatch"][0].first_s == waiting.first_s
    assert fired["works"][0].first_s >= ONSET_S + PAUSE_S


def test_a_hang_that_is_killed_between_two_scrapes_fires_long_enough_to_page(fired):
    assert listed(fired["hung_then_killed"]) == [(WAITING, 1), (WAITING, 2)]
    assert all(alert.last_s - alert.first_s >= 120 for alert in fired["hung_then_killed"])


def test_a_crash_loop_is_critical_and_one_exception_is_not(fired):
    severities = {(a.labels["alertname"], a.labels["severity"]) for a in fired["loop"] + fired["crash"]}
    assert severities == {(LOOPING, "critical"), (CRASHED, "warning")}


def test_alerts_have_the_cause_and_what_they_are_routed_by(fired, scene, way):
    routed = {} if way == "pushed" else {"namespace": "team", "owner": "ada"}
    assert fired["mismatch"][0].labels == {
        **{
            "alertname": HUNG,
            "severity": "critical",
            "run": "mismatch",
            "attempt": scene("mismatch").attempt,
        },
        **{"verdict": "mismatch", "cause": "lone_call", "domain": "code"},
        **{"rank": "1", "host": "node-0", **routed},
    }
    assert all(routed.items() <= alert.labels.items() for alerts in fired.values() for alert in alerts)
    assert fired["pod_killed"][0].labels.get("pod") == ("pod-1" if routed else None)


def test_a_failed_scrape_neither_starts_nor_ends_an_alert(scene, tmp_path):
    way = Scraped(60, failures=(180,))
    fired = alerts_by_run(tmp_path, [(scene("mismatch"), way), (scene("healthy"), way)], END_S)
    assert [(named(a), a.unbroken, a.last_s) for a in fired["mismatch"]] == [((HUNG, 1), True, END_S)]
    assert fired["healthy"] == []


def test_a_pod_that_kubernetes_saw_complete_is_not_silent(scene, tmp_path):
    series = 'kube_pod_container_status_terminated_reason{{namespace="team",pod="pod-{}",reason="Completed"}}'
    also = {series.format(node): {90: 1} for node in (0, 1)}
    deliveries = [(scene("all_killed"), Scraped(60, pods=True))]
    assert alerts_by_run(tmp_path, deliveries, END_S, also=also) == {"all_killed": []}


STUCK = ("CollectiveStuck", None)
# For each scene: what rules.yml raises, and the names in its one page when both files are loaded.
MORE = {
    **dict.fromkeys(("healthy", "ended", "cancelled", "declared"), ([], None)),
    "clears": ([STUCK], {WAITING}),
    "works": ([STUCK], {WAITING}),
    "hang": ([STUCK, ("RankBlocking", 2)], {HUNG}),
    "stopped": ([STUCK, ("RankBlocking", 1), ("RankUnresponsive", 1)], {HUNG}),
    "mismatch": ([("CollectiveMismatch", 1), STUCK], {HUNG}),
    "node_lost": ([STUCK, ("RankBlocking", 2), ("RankBlocking", 3), ("RanksMissing", None)], {HUNG}),
    "dies_of_a_mismatch": ([("CollectiveMismatch", 2)], {CRASHED}),
    "crash": ([("RankCrashed", 2)], {CRASHED}),
    "slow": ([("Straggler", 3)], {SLOW}),
    "all_killed": ([("ExporterStale", None)], {SILENT}),
}


def test_the_other_alerts_fire_too_and_an_incident_is_still_one_page(scene, tmp_path):
    deliveries = [(scene(name), Scraped(15, pods=True)) for name in MORE]
    fired = alerts_by_run(tmp_path, deliveries, END_S, rules=(ALERTS, RULES))
    others = {
        run: [(name.removeprefix("Training"), rank) for name, rank in listed(alerts) if "Job" not in name]
        for run, alerts in fired.items()
    }
    assert others == {run: row[0] for run, row in MORE.items()}
    # The last that were firing together.
    together = {
        run: [a for a in own if a.last_s >= max(b.first_s for b in own)] for run, own in fired.items()
    }
    assert pages_for(tmp_path, together) == sorted((run, row[1]) for run, row in MORE.items() if row[1])


DRAWN_S = 90


@pytest.mark.extended
@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(n, n + len(draw.EVENTS)), id=f"from-{n}")
        for n in range(0, 10 * len(draw.EVENTS), len(draw.EVENTS))
    ],
)
def test_for_any_program_the_alerts_agree_with_the_log(seeds, tmp_path):
    jobs = []
    for case in (draw.draw(seed, most_ranks=4) for seed in seeds):
        limits = {"stall_seconds": draw.STALL_S, "pause_seconds": draw.PAUSE_S, "idle_groups": ("control",)}
        live = Live(case.trace(tmp_path), case.per_node, late_s=case.late_s, seed=case.seed, **limits)
        jobs.append(replace(record(live, DRAWN_S), run=f"{case.seed}-{case.event}"))
    fired = alerts_by_run(tmp_path, [(job, Scraped(5)) for job in jobs], DRAWN_S)
    for job in jobs:
        alerts, words = fired[job.run], {message.word for message in job.told}
        assert {rank for _, rank in map(named, alerts)} <= {
            None,
            *(rank for message in job.told for rank in message.verdict.culprits),
        }, job.run
        allowed = {
            "STALL": {WAITING, HUNG},
            "PAUSED": {WAITING},
            "CRASH": {CRASHED, MACHINE},
            "SLOW": {SLOW},
            "DESYNC": {OUT_OF_STEP},
        }
        assert {a.labels["alertname"] for a in alerts} <= {n for w in words for n in allowed.get(w, ())}, (
            job.run
        )
        lasting = {named(alert) for alert in alerts if alert.last_s == DRAWN_S} - {(OUT_OF_STEP, None)}
        last = next((message for message in job.told[::-1] if message.word != "DESYNC"), None)
        culprits = (last and last.verdict.culprits[:4]) or [None]
        if last and last.word == "STALL":
            # By now every stall has passed the pause limit.
            assert lasting == {(HUNG, rank) for rank in culprits}, job.run
            assert not last.verdict.proof or WAITING not in dict(map(named, alerts)), job.run
        elif last and last.word == "CRASH":
            # Nodes that the crash has parted may each have told their own log.
            assert lasting >= {(CRASHED, rank) for rank in culprits}, job.run
        else:
            goes_on = not all(node.finished for node in job.nodes)
            assert lasting == ({(WAITING, None)} if last and last.word == "PAUSED" and goes_on else set()), (
                job.run
            )
