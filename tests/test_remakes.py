"""A default group that is destroyed and made again: one attempt, one agent, and hangs between and within."""

import re
import sys
import textwrap

import pytest

from fr_otel.runfolder.reader import read_run
from tests.harness.jobs import JOBS
from tests.harness.matrix import HEADLINE, alarm_of, verdict_of
from tests.harness.waiting import free_port

pytestmark = pytest.mark.release

# gloo would find the last world's addresses in torchrun's store.
REMAKES = """
store, *_ = next(dist.rendezvous("env://"))
def init(number):
    dist.init_process_group("gloo", store=dist.PrefixStore(str(number), store), rank=rank, world_size=world)
def offload():
    show("offloading"); wait_for("release")
"""


def remaking(launch, code, env=(), **how):
    code, env = REMAKES + textwrap.dedent(code), {"FR_OTEL_INIT_SECONDS": 120, **dict(env)}
    return launch(script="script.py", args=[code], ranks=2, env=env, **how)


def attempts(job):
    return sorted(int(path.name.split("-")[1]) for path in job.dir.glob("*/attempt-*"))


def series(job):
    lasting = ("fr_collective", "fr_group", "fr_rank_state", "fr_pending")
    return {(s.name, *sorted(s.labels.items())) for s in job.metrics() if s.name.startswith(lasting)}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("cycles", [30, pytest.param(1000, marks=pytest.mark.extended)])
def test_remakes_are_one_attempt_whose_counters_continue_and_whose_traces_stay_apart(
    launch, receiver, cycles
):
    code = f"""
        import threading
        used = lambda: len(os.listdir("/proc/self/fd")) + threading.active_count()
        for number in range({cycles}):
            init(number)
            dist.all_reduce(torch.ones(1))
            dist.broadcast(torch.ones(1), 0, group=dist.new_group())
            if number in (2, {cycles} - 1):
                wait_for(f"seen-{{number}}")
                show("rank", rank, "uses", used(), "keys", rank or sum("fr_otel" in key for key in keys()))
            dist.destroy_process_group()
    """
    code = "keys = getattr(store, 'list_keys', list)\n" + textwrap.dedent(code)
    env = {**receiver.env, "OTEL_METRICS_EXPORTER": "prometheus", "FR_OTEL_SAMPLE_RATIO": 1}
    job, seen = remaking(launch, code, {**env, "FR_OTEL_STALL_SECONDS": 120}), []
    for number in (2, cycles - 1):
        ops = 4 * (number + 1)
        job.until(
            lambda ops=ops: job.metrics().total("fr_collectives_total") == ops, f"{ops} ops", 120 + cycles / 2
        )
        seen.append((job.agent(), {labels for labels in series(job) if "source" not in dict(labels[1:])}))
        job.tell(f"seen-{number}")
    job.succeeds().until(lambda: len(receiver.traces()) == 2 * cycles, "every trace")

    # What it says of its speed depends on the host, and what it says of wait counters on the release.
    said = [line for line in job.said if re.match("run |STALL|PAUSED|CRASH|UNKNOWN|new attempts", line)]
    assert seen[0] == seen[1] and attempts(job) == [1] and len(said) == 1, job.output
    (used, keys), (used_later, keys_later) = re.findall(r"rank 0 uses (\d+) keys (\d+)", job.output)
    assert int(used_later) <= int(used) + 2 and keys_later == keys
    job.until(lambda: {len(spans) for spans in receiver.traces().values()} == {3}, "whole traces")
    assert verdict_of(job.dir).kind.value in ("healthy", "straggler")


@pytest.mark.parametrize(
    ("world", "place", "nodes", "missed"),
    [
        (0, "between", 1, "init_process_group"),
        pytest.param(3, "between", 2, "init_process_group", marks=pytest.mark.extended),
        pytest.param(3, "before destroy", 1, "init_process_group", marks=pytest.mark.extended),
        pytest.param(3, "before an op", 2, "all_reduce #1", marks=pytest.mark.extended),
    ],
)
def test_a_hang_in_a_job_that_remakes_its_world_is_named_and_clears(launch, world, place, nodes, missed):
    code = f"""
        for number in range(6):
            at = lambda place: (rank, number, place) == (1, {world}, {place!r}) and offload()
            init(number)
            at("before an op")
            dist.all_reduce(torch.ones(1))
            at("before destroy")
            dist.destroy_process_group()
            at("between")
    """
    job = remaking(launch, code, nodes=nodes, shared=False)
    job.wait_for(rf"rank 1 \(.*\) is alive but never entered {missed}")
    verdict = alarm_of(job)
    job.tell("release")
    job.succeeds()

    assert (verdict.culprits, verdict.proof) == ((1,), None) and "offload (job.py" in job.output
    assert attempts(job) == [1] and verdict_of(job.dir).kind.value == "healthy", job.output


@pytest.mark.extended
def test_nodes_meet_again_in_a_store_that_rank_0_serves_anew_for_each_world(launch):
    code = f"""
        for number, port in enumerate({[free_port() for _ in range(3)]}):
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{{port}}", rank=rank, world_size=2)
            dist.barrier()
            number or wait_for("met")
            (rank, number) == (1, 2) and wait_for("release")
            dist.all_reduce(torch.ones(1))
            dist.destroy_process_group()
    """
    job = launch.prepare({"FR_OTEL_INIT_SECONDS": 120, "FR_OTEL_STALL_SECONDS": 6, "WORLD_SIZE": 2})
    for rank in "01":
        own = {"RANK": rank, "NODE_RANK": rank, "FR_OTEL_DIR": f"{job.dir}{rank}"}
        job.run([sys.executable, JOBS / "script.py", code], job.env | own)
    job.until(lambda: len(list(job.folder.glob("evidence?/*/*/nodes/*.gz"))) == 2, "both nodes")
    job.tell("met")
    job.wait_for(r"rank 1 \(.*\) is alive but never entered all_reduce")
    job.tell("release")
    assert "stopped reporting" not in job.succeeds().output and "does not answer" not in job.output, (
        job.output
    )


@pytest.mark.extended
@pytest.mark.parametrize("worlds", [1, 3])
def test_a_rank_that_goes_on_alone_after_the_last_destroy_is_no_stall(launch, aborts, worlds):
    code = f"""
        for number in range({worlds}):
            init(number)
            dist.barrier()
            dist.destroy_process_group()
        rank or time.sleep(12)
    """
    job = remaking(launch, code).succeeds()

    assert "STALL" not in job.output and verdict_of(job.dir).kind.value == "healthy", job.output


def test_when_one_rank_restarts_after_an_exception_all_begin_a_new_attempt(launch, receiver):
    code = """
        for number in range(4):
            init(number)
            try:
                dist.all_reduce(torch.ones(1))
                if (rank, number) == (1, 1):
                    raise ValueError("bad batch")
                dist.destroy_process_group()
            except ValueError:
                dist.destroy_process_group()
    """
    job = remaking(launch, code, {**receiver.env, "FR_OTEL_STALL_SECONDS": 120}).succeeds()

    numbers = [[span.resource["fr.attempt"][0] for span in spans] for spans in receiver.traces().values()]
    assert sorted(numbers) == [["1"] * 3] * 2 + [["2"] * 3] * 2
    assert attempts(job) == [1, 2] and not re.search(HEADLINE, job.output), job.output


def test_two_launches_under_one_name_are_numbered_in_turn(launch):
    first = launch(steps=2, ranks=2, env={"FR_OTEL_RUN": "llama"}).succeeds()
    launch(steps=2, ranks=2, env={"FR_OTEL_RUN": "llama", "FR_OTEL_DIR": first.dir}).succeeds()

    assert attempts(first) == [1, 2] and read_run(first.dir).attempt.startswith("2-")
