"""What real jobs serve on /metrics and push over OTLP."""

import re
import socket
import subprocess

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from fr_otel.catalog import activity, goodput, state, timing
from tests.harness.jobs import launcher, scrape
from tests.harness.otlp import Receiver
from tests.harness.prometheus import prometheus
from tests.harness.servers import program

OPENMETRICS = "application/openmetrics-text; version=1.0.0"
RANKS = {"0", "1", "2", "3"}
WORK = """
    dist.init_process_group("gloo")
    with torch.monitor._WaitCounter("my.loader").guard():
        time.sleep(0.05)
    for _ in range(20):
        dist.all_reduce(torch.ones(100))
    with torch.monitor._WaitCounter("my.writer").guard():
        wait_for("finish")
"""


@pytest.fixture(scope="module")
def worked(tmp_path_factory):
    """A job that has done 20 collectives and stands still, and the receiver that it pushes to."""
    receiver = Receiver()
    with launcher(tmp_path_factory.mktemp("metrics")) as launch:
        env = {**receiver.env, "FR_OTEL_RUN": "worked", "OTEL_METRIC_EXPORT_INTERVAL": 500}
        job = launch(script="script.py", args=[WORK], env=env)
        job.until(lambda: job.metrics().total("fr_collectives_total") == 80, "all ops to be counted")
        yield job, receiver
    receiver.close()


@pytest.mark.release
def test_every_op_is_counted_by_run_and_rank(worked):
    metrics = worked[0].metrics()

    for name, value in (
        ("fr_collectives_total", 20),
        ("fr_collective_bytes_total", 8000),
        ("fr_group_sequence", 20),
    ):
        assert {s.labels["rank"]: s.value for s in metrics.find(name, run="worked")} == dict.fromkeys(
            RANKS, value
        )
    assert metrics.total("fr_collective_duration_seconds_count") == 80
    assert metrics.total("fr_collective_wait_seconds_total") == pytest.approx(
        metrics.total("fr_collective_duration_seconds_sum")
    )
    assert metrics.total("fr_world_size") == 4
    assert [sample.value for sample in metrics.find("fr_records_lost_total")] == [0] * 4


@pytest.mark.release
def test_torchs_wait_counters_and_the_users_own_are_exported(worked):
    job = worked[0]
    if any("does not report wait counters" in line for line in job.said):
        assert not job.metrics().find("fr_wait_counter_calls_total")
        return
    job.until(
        lambda: job.metrics().total("fr_wait_counter_active", counter="my.writer") == 4, "the active wait"
    )
    metrics = job.metrics()

    assert metrics.total("fr_wait_counter_calls_total", counter="my.loader", rank=1) == 1
    assert metrics.total("fr_wait_counter_seconds_total", counter="my.loader", rank=1) >= 0.05
    assert metrics.total("fr_wait_counter_max_seconds", counter="my.loader", rank=1) >= 0.05
    assert metrics.find("fr_wait_counter_calls_total", counter="pytorch.wait_counter.c10d.init_process_group")


def test_promtool_objects_to_nothing_but_the_word_counter(worked):
    text = scrape(worked[0].metrics_urls[0])

    checked = subprocess.run(
        [program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True
    )
    # Its style check takes the "counter" of torch's wait counters for the name of a metric type.
    style = r"fr_wait_counter_\w+ metric name should not include type 'counter'"
    assert [line for line in checked.stderr.splitlines() if not re.fullmatch(style, line)] == []
    assert checked.returncode in (0, 3) and "fr_collectives_total" in text


def test_exemplars_lead_to_spans_that_were_sent(worked):
    job, receiver = worked
    job.until(lambda: len(receiver.spans) == 100, "all spans")
    families = text_string_to_metric_families(scrape(job.metrics_urls[0], OPENMETRICS))
    exemplars = [
        sample.exemplar.labels for family in families for sample in family.samples if sample.exemplar
    ]

    assert exemplars
    assert {(e["trace_id"], e["span_id"]) for e in exemplars} <= {
        (s.trace_id, s.span_id) for s in receiver.spans
    }


def test_pushed_metrics_are_the_scraped_ones(worked):
    job, receiver = worked

    def agree():
        scraped = {
            (s.name, *sorted(s.labels.items()), s.value) for s in job.metrics().find("fr_collectives_total")
        }
        pushed = {
            (p.name, *sorted(p.labels.items()), p.value) for p in receiver.latest("fr_collectives_total")
        }
        names = {re.sub("_(bucket|count|sum)$", "", sample.name) for sample in job.metrics()}
        return scraped == pushed and names <= {point.name for point in receiver.points}

    job.until(agree, "both ways to agree")
    declared = {metric.name for module in (activity, goodput, state, timing) for metric in module.METRICS}
    assert {point.name for point in receiver.points} <= declared


def test_a_real_prometheus_sees_the_job(worked, tmp_path):
    job = worked[0]
    with prometheus(tmp_path, targets=[job.metrics_urls[0].split("/")[2]]) as server:
        job.until(lambda: server.query('sum(fr_collectives_total{run="worked"}) == 80'), "a scrape")


@pytest.mark.release
@pytest.mark.parametrize(("fault", "shown"), [("sleep", "running"), ("gil", "silent"), ("stop", "stopped")])
def test_pending_seconds_climb_on_the_waiting_ranks_whatever_the_culprit_does(launch, fault, shown):
    job = launch(fault=fault, culprit=0)

    def pending():
        return {s.labels["rank"]: s.value for s in job.metrics().find("fr_collective_pending_seconds")}

    for seconds in (1, 3):
        job.until(lambda: all(pending().get(rank, 0) > seconds for rank in "123"), "the waits to climb")  # noqa: B023
    job.until(lambda: job.metrics().find("fr_rank_state", rank=0, state=shown), f"rank 0 to be {shown}")
    job.until(lambda: pending().get("0", 0) == 0, "rank 0 to wait in nothing")


@pytest.mark.release
@pytest.mark.parametrize("args", [[], ["--no-destroy"]], ids=["destroyed", "just exits"])
def test_at_a_clean_exit_everything_is_out_and_the_run_has_ended(launch, receiver, args):
    launch(steps=50, args=args, env=receiver.env).succeeds()

    assert len(receiver.spans) == 500
    assert {p.labels["state"] for p in receiver.latest("fr_rank_state") if p.value} == {"ended"}
    assert [point.value for point in receiver.latest("fr_collective_pending_seconds")] == [0] * 4


def test_an_overrun_of_the_ring_is_counted_and_said_once(launch, receiver):
    job = launch(steps=200, ranks=2, env={**receiver.env, "TORCH_FR_BUFFER_SIZE": 4}).succeeds()

    (seen,), (lost,) = (
        receiver.latest(name, rank=1) for name in ("fr_collectives_total", "fr_records_lost_total")
    )
    assert lost.value > 0
    assert seen.value + lost.value == 400
    assert sum("overran" in line for line in job.said) == 1


def test_a_port_that_is_taken_gives_the_next_and_says_so(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = launch(
            steps=2000, ranks=2, args=["--step-seconds=0.1"], env={"OTEL_EXPORTER_PROMETHEUS_PORT": port}
        )
        used = int(job.wait_for(rf"127.0.0.1:(\d+)/metrics \(port {port} is taken\)")[1])

    assert used > port
    job.until(lambda: job.metrics().total("fr_world_size") == 2, "metrics")


def test_the_final_state_is_served_until_it_has_been_scraped(launch):
    job = launch(steps=2000, ranks=2, args=["--step-seconds=0.1"])
    job.metrics()
    job.tell("finish")
    job.succeeds()

    assert {sample.labels["state"] for sample in job.metrics().find("fr_rank_state")} == {"ended"}

    def gone():
        try:
            job.metrics()
        except OSError:
            return not job.agents()

    job.until(gone, "the agent to leave")


def test_a_finished_agent_hands_its_port_and_its_last_state_to_the_next_job(launch):
    first = launch(steps=2000, ranks=2, args=["--step-seconds=0.1"], env={"FR_OTEL_RUN": "first"})
    first.metrics()
    first.tell("finish")
    first.succeeds()
    port = first.metrics_urls[0].split(":")[2].split("/")[0]
    env = {"FR_OTEL_RUN": "second", "OTEL_EXPORTER_PROMETHEUS_PORT": port, "TMPDIR": first.tmp}
    second = launch(steps=2000, ranks=2, args=["--step-seconds=0.1"], env=env)

    assert second.metrics_urls == first.metrics_urls
    second.until(
        lambda: second.metrics().find("fr_rank_state", run="second", state="running"), "its own state"
    )
    assert {s.labels["state"] for s in second.metrics().find("fr_rank_state", run="first")} == {"ended"}
    first.until(lambda: not first.agents(), "the first agent to leave")


def test_a_crash_that_no_scrape_has_seen_is_served_after_the_restart(launch):
    code = """
        dist.init_process_group("gloo")
        wait_for(sys.argv[2])
        raise ValueError("bad batch")
    """
    first = launch(script="script.py", args=[code, "crash"], ranks=1, env={"FR_OTEL_RUN": "same"})
    first.metrics()
    first.tell("crash")
    first.wait()
    port = first.metrics_urls[0].split(":")[2].split("/")[0]
    env = {"FR_OTEL_RUN": "same", "OTEL_EXPORTER_PROMETHEUS_PORT": port, "TMPDIR": first.tmp}
    second = launch(script="script.py", args=[code, "never"], ranks=1, env=env)

    second.until(lambda: second.metrics().find("fr_rank_state", state="running"), "its own state")
    assert second.metrics().total("fr_verdict_cause", verdict="crashed") == 1


def test_a_discovery_entry_lasts_as_long_as_the_agent(launch, tmp_path):
    folder = tmp_path / "targets"
    job = launch(steps=2000, ranks=2, args=["--step-seconds=0.1"], env={"FR_OTEL_DISCOVERY_DIR": folder})
    (entry,) = job.until(lambda: list(folder.glob("*.json")), "an entry")

    assert entry.read_text() == f'[{{"targets": ["{job.metrics_urls[0].split("/")[2]}"]}}]'
    job.tell("finish")
    job.until(lambda: not entry.exists(), "its removal")
