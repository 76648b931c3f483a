"""Every panel, run by Grafana's front end on a real Prometheus that scrapes a real job on two launchers.

Rank 2 is slow from the start. Once that shows, rank 1 is stopped, and the job hangs.
"""

import os
import signal
import socket
from functools import partial
from types import SimpleNamespace

import pytest

from tests.harness.grafana import grafana
from tests.harness.jobs import launcher
from tests.harness.otlp import Receiver
from tests.harness.prometheus import prometheus

pytestmark = pytest.mark.extended

RUN = "a+b & c #1"
HOST = socket.gethostname()
STEP_S, DELAY_S, TIMEOUT_S = 0.05, 0.15, 600
# DDP's one bucket, and the job's two all_reduces of its own.
OPS_A_STEP = 3
# test_simulated_fleet.py gives these data.
EMPTY_HERE = {"Bus bandwidth", "The culprits' GPUs", "Active now, on any node"}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    receiver = Receiver()
    env = {**receiver.env, "FR_OTEL_RUN": RUN, "FR_OTEL_STALL_SECONDS": 5}
    args = [f"--step-seconds={STEP_S}", f"--delay={DELAY_S}", f"--timeout={TIMEOUT_S}", "--at=0"]
    with grafana() as front, launcher(folder) as launch:
        job = launch("ddp", fault="late", culprit=2, steps=10**6, nodes=2, args=args, env=env)
        with prometheus(folder, job.metrics_urls, rules=()) as server:
            view = partial(front.view, server, scrape_s=1)

            def once(state):
                held = f'min_over_time(count(fr_job_state{{state="{state}"}} > 0)[5s:1s] offset 5s)'
                job.until(lambda: server.query(held), f"the state {state}")

            once("slow")
            job.until(lambda: view(RUN).lines("Who makes others wait"), "the straggler's cost")
            slow = view(RUN), view()
            os.kill(job.pid_of(1), signal.SIGSTOP)
            once("stalled")
            one, every = view(RUN), view()
            yield SimpleNamespace(
                slow=slow[0].everything() | slow[1].everything(),
                hung=one.everything() | every.everything(),
                slow_run=slow[0],
                one=one,
                every=every,
                job=job,
                receiver=receiver,
            )
    receiver.close()


def last(lines):
    return {legend: values[-1] for legend, values in lines.items()}


def test_every_panel_has_data_but_those_that_need_what_this_job_lacks(seen):
    assert {title for title in seen.hung if not (seen.hung[title] or seen.slow[title])} <= EMPTY_HERE


def test_the_variables_offer_the_run_its_nodes_and_the_chosen_nodes_ranks(seen):
    offered = seen.one.offered
    assert (offered["run"], len(offered["attempt"]), offered["digits"]) == ([RUN], 1, ["0"])
    assert (offered["agent"], offered["ranks"]) == ([f"{HOST}/0", f"{HOST}/1"], ["0", "1"])


def test_links_lead_from_all_runs_to_the_run_to_the_stragglers_node_and_back(seen):
    (row,) = seen.every.cells("Runs, worst first")
    one = seen.every.follow(*row["Run"]["links"])
    assert (one.chosen["run"], one.figure("State")) == (RUN, ["blocked by a rank"])
    (row,) = (row for row in seen.slow_run.cells("Ranks that stand out") if row["Rank"]["value"] == "2")
    node = one.follow(*row["Host"]["links"])
    assert (node.chosen["run"], node.chosen["agent"], node.offered["ranks"]) == (RUN, f"{HOST}/1", ["2", "3"])
    every = one.follow(one.top_links["Training: all runs"])
    assert [row["Run"] for row in every.rows("Runs, worst first")] == [RUN]
    assert every.follow(every.top_links["Training: one run"]).chosen["run"] == RUN


def test_a_slow_run_names_the_straggler_and_its_cost(seen):
    slow, who = seen.slow, f"rank 2 on {HOST}"
    assert (slow["State"], slow["At fault"], slow["Time to timeout"]) == (["slow"], [who], [])
    assert (slow["Slow"], slow["Stuck or crashed"], slow["Running"]) == ([1], [0], [0])
    assert [row["Culprit"] for row in slow["Runs, worst first"]] == [f"{who}: straggler"]
    assert [(row["Rank"], row["Status"]) for row in slow["Ranks that stand out"]] == [("2", "slow")]
    ((named, cost),) = last(slow["Who makes others wait"]).items()
    assert named == who and 0.05 < cost < 1
    shares = last(slow["Time in collectives"])
    assert 0 < shares["rank that waits least"] < shares["median rank"] <= 1.1


def test_steps_and_traffic_are_those_of_the_job(seen):
    slow, op = (
        {title: last(lines) for title, lines in seen.slow.items() if isinstance(lines, dict)},
        "all_reduce on default_pg",
    )
    assert slow["Step"]["step"] > 1
    assert slow["Step time"]["median rank"] > STEP_S + DELAY_S / 2
    assert 0 < slow["Share of a step in collectives"]["median rank"] < 1.5
    # A step reduces 1,072 parameters, 5 floats and one long.
    size = slow["Bytes a second"][op] / slow["Ops a second"][op]
    assert size == pytest.approx((4 * 1072 + 4 * 5 + 8) / OPS_A_STEP, rel=0.2)
    median, tail = (slow[title][f"{op} (host)"] for title in ("Latency, median", "Latency, 99th percentile"))
    assert 0 < median < tail and tail > DELAY_S / 2


def test_a_hung_run_names_the_rank_its_host_and_the_op(seen):
    hung, who = seen.hung, f"rank 1 on {HOST}"
    assert (hung["State"], hung["At fault"], hung["Awaited"]) == (["blocked by a rank"], [who], ["rank 1"])
    assert (hung["Ranks reporting"], hung["Stuck or crashed"], hung["State not known"]) == (
        ["4 of 4"],
        [1],
        [0],
    )
    assert hung["Since progress"][0] + hung["Time to timeout"][0] == pytest.approx(TIMEOUT_S, abs=10)
    assert {"slow", "blocked by a rank"} <= set(hung["State over time"][RUN])
    assert list(last(hung["Attempts that had trouble"]).values()) == ["blocked by a rank"]
    grid = last(hung["Ranks over time"])
    assert [grid[f"rank {rank}"] for rank in (0, 1, 3)] == ["waiting", "at fault", "waiting"]
    assert grid[who] == "at fault"
    culprit = hung["Ranks that stand out"][0]
    assert (culprit["Rank"], culprit["PID"], culprit["Detail"]) == ("1", str(seen.job.pid_of(1)), "stopped")
    (op,) = hung["Unfinished ops"]
    assert (op["Op"], op["Group"], op["Members"], op["Involves culprit"]) == (
        "all_reduce",
        "default_pg",
        "0-3",
        "rank 1",
    )


def test_a_hung_run_says_why_and_counts_what_it_has_cost(seen):
    (why,) = seen.hung["Why, and what to do"]
    assert (why["Verdict"], why["Rank"], why["Host"]) == ("unresponsive", "1", HOST) and why["What to do"]
    assert seen.hung["Incidents"] == [1] and seen.hung["GPU-hours lost to hangs"][0] > 4 * 5 / 3600


def test_the_stuck_op_and_the_exemplars_lead_to_traces_that_were_sent(seen):
    dots, (op,) = seen.slow_run.exemplar_links("Latency, 99th percentile"), seen.one.cells("Unfinished ops")
    traces = [seen.one.follow(link) for link in (dots[0], dots[-1], *op["Trace"]["links"])]
    linked = {trace.chosen["trace_id"] for trace in traces}
    assert (
        op["Trace"]["value"] in linked
        and op["Trace"]["value"] in traces[-1].top_links["Open this trace in Explore"]
    )
    seen.job.until(lambda: linked <= set(seen.receiver.traces()), "the linked traces")


def test_wait_counters_and_the_exporters_health_show(seen):
    hung = seen.hung
    assert any("TCPStore" in counter for counter in hung["Time in wait counters on $agent"])
    assert last(hung["Agents reporting"]) == {"agents": 2}
    assert last(hung["Age of the data"])["oldest"] > 5
    assert max(hung["Exported"]["traces"]) > 0
    assert set(hung["Lost and failed"]["records lost"]) == {0}
