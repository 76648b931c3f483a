"""Every panel, on a real Prometheus that scrapes a real job on two launchers.

Rank 2 is slow from the start. Once that shows, rank 1 is stopped, and the job hangs.
"""

import os
import signal
import socket
from types import SimpleNamespace

import pytest

from tests.harness.grafana import View
from tests.harness.jobs import launcher
from tests.harness.otlp import Receiver
from tests.harness.prometheus import prometheus

RUN = "real"
HOST = socket.gethostname()
STEP_S, DELAY_S, TIMEOUT_S = 0.05, 0.15, 600
# DDP's one bucket, and the job's two all_reduces of its own.
OPS_A_STEP = 3


def everything(view):
    """What each panel shows now."""
    readers = {"stat": view.figure, "table": view.rows}
    panels = (panel for panel in view.board["panels"] if panel["type"] != "row")
    return {panel["title"]: readers.get(panel["type"], view.lines)(panel["title"]) for panel in panels}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    receiver = Receiver()
    env = {**receiver.env, "FR_OTEL_RUN": RUN, "FR_OTEL_STALL_SECONDS": 5}
    args = [f"--step-seconds={STEP_S}", f"--delay={DELAY_S}", f"--timeout={TIMEOUT_S}", "--at=0"]
    with launcher(folder) as launch:
        job = launch("ddp", fault="late", culprit=2, steps=10**6, nodes=2, args=args, env=env)
        with prometheus(folder, job.metrics_urls, rules=()) as server:

            def once(state):
                held = f'min_over_time(count(fr_job_state{{state="{state}"}} > 0)[5s:1s] offset 5s)'
                job.until(lambda: server.query(held), f"the state {state}")

            once("slow")
            job.until(lambda: View(server, RUN).figure("State") == ["slow"], "the straggler")
            job.until(lambda: View(server, RUN).lines("Who makes others wait"), "its cost")
            slow = everything(View(server, RUN)) | everything(View(server))
            os.kill(job.pid_of(1), signal.SIGSTOP)
            once("stalled")
            view = View(server, RUN)
            hung = everything(view) | everything(View(server))
            yield SimpleNamespace(slow=slow, hung=hung, view=view, job=job, receiver=receiver)
    receiver.close()


def last(lines):
    return {legend: values[-1] for legend, values in lines.items()}


def test_every_query_runs_and_only_those_that_need_what_this_job_lacks_are_empty(seen):
    views = (seen.view, View(seen.view.server))
    sent = [((q.panel, q.legend), view.send(q)) for view in views for q in view.queries()]
    empty = {name for name, _ in sent} - {name for name, result in sent if result}
    assert empty == {
        ("Bus bandwidth", "{{op}} on {{name}}"),
        ("The culprits' GPUs", ""),
        ("Active now, on any node", ""),
        ("Lost and failed", "{{signal}} dropped"),
        ("Lost and failed", "{{signal}} exports failed"),
    }


def test_the_variables_offer_the_run_its_nodes_and_the_chosen_nodes_ranks(seen):
    offered = seen.view.offered
    assert (offered["run"], len(offered["attempt"]), offered["digits"]) == ([RUN], 1, ["0"])
    assert (offered["agent"], offered["ranks"]) == ([f"{HOST}/0", f"{HOST}/1"], ["0", "1"])
    assert View(seen.view.server, RUN, agent=f"{HOST}/1").offered["ranks"] == ["2", "3"]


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
    (query,) = (query for query in seen.view.queries() if query.exemplars)
    found = seen.view.server.exemplars(query.expr)
    linked = {exemplar["labels"]["trace_id"] for series in found for exemplar in series["exemplars"]}
    assert linked
    linked.add(seen.hung["Unfinished ops"][0]["Trace"])
    seen.job.until(lambda: linked <= set(seen.receiver.traces()), "the linked traces")


def test_wait_counters_and_the_exporters_health_show(seen):
    hung = seen.hung
    assert any("TCPStore" in counter for counter in hung["Time in wait counters on $agent"])
    assert last(hung["Agents reporting"]) == {"agents": 2}
    assert last(hung["Age of the data"])["oldest"] > 5
    assert max(hung["Exported"]["traces"]) > 0
    assert set(hung["Lost and failed"]["records lost"]) == {0}
