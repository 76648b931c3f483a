"""Real jobs with a launcher and an evidence folder for each rank, as in one pod for each."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.sources.load import load_job
from tests.harness.matrix import HEADLINE, alarm_of, verdict_of
from tests.harness.waiting import free_port

APART = {"nodes": 4, "shared": False}
PATIENT = {"FR_OTEL_INIT_SECONDS": 120}
STEPS = """
    dist.init_process_group("gloo")
    show("rank", rank, "has pid", os.getpid())
    flag = torch.zeros(1)
    while not flag:
        time.sleep(0.05)
        flag[0] = os.path.exists("pause")
        dist.all_reduce(flag)
    rank == int(os.environ.get("CULPRIT", 2)) and wait_for("release")
    dist.barrier()
"""


def command(*arguments):
    argv = [sys.executable, "-m", "fr_otel", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True).stdout


def kill_node(job, node):
    """Its launcher, rank and agent, all at one moment."""

    def is_its(pid):
        return f"GROUP_RANK={node}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")

    pids = {job.launchers[node].pid, job.pid_of(node), *filter(is_its, job.agents())}
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)


def all_have_met(job):
    job.wait_for("evidence in")
    job.until(lambda: list(job.dir.glob("*/*/nodes/*.gz")) and not verdict_of(job.dir).missing, "all nodes")
    return job


@pytest.mark.release
def test_a_hang_is_told_by_the_first_node_and_the_culprits_and_outlives_the_others(
    launch, receiver, tmp_path
):
    pod = {"KUBERNETES_SERVICE_HOST": "x", "POD_NAME": "llama-2", "NODE_NAME": "gpu-7"}
    job = launch("tp_dp", fault="sleep", culprit=2, env={**receiver.env, **PATIENT, **pod}, **APART)
    job.until(lambda: job.output.count("4 of 4 ranks reporting") == 2, "the message in two logs")
    assert (
        len(re.findall(r"rank 2 \(gpu-7, pod llama-2, pid \d+\).*\n.*it is in load_batch", job.output)) == 2
    )
    told = job.until(lambda: len(found := list(job.folder.glob("*/*/*/verdicts"))) == 2 and found, "both")
    assert {path.parts[-4] for path in told} == {"evidence", "evidence-2"}

    def named_by():
        return {(s.labels["agent"], s.labels["rank"]) for s in job.metrics().find("fr_verdict_culprit")}

    job.until(lambda: named_by() == {(f"gpu-7/{node}", "2") for node in range(4)}, "every node's metrics")
    span = job.until(lambda: [s for s in receiver.spans if s.name.startswith("ABSENT rank 2")], "the span")[0]
    assert "load_batch" in span.attributes["code.stacktrace"]
    job.until(
        lambda: verdict_of(f"{job.dir}-1").culprits == (2,), "the leader's verdict on a node that waits"
    )
    stacks = json.loads(command("inspect", "stacks", f"{job.dir}-3", "--json"))
    assert stacks["missing"] == [] and "load_batch" in json.dumps(stacks)
    assert "4 of 4 ranks reporting" in command("top", "--once", f"{job.dir}-1")

    alarm_of(job)
    job.kill()
    assert len(re.findall(HEADLINE, job.output)) == 2, job.output
    for node, folder in enumerate(sorted(job.folder.glob("evidence*"))):
        shutil.copytree(folder, tmp_path / "copies" / f"pod{node}", copy_function=shutil.copyfile)
    for path in tmp_path.glob("copies/*/*/*/peers/*"):
        path.unlink()
    for folder in (job.dir, tmp_path / "copies"):
        found = diagnose(load_job(str(folder)))
        assert (found.kind.value, found.culprits, found.waiting) == ("absent", (2,), (0, 1, 3))


@pytest.mark.extended
@pytest.mark.release
def test_each_node_has_one_connection_and_leaves_only_the_attempts_id_in_the_store(launch):
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", free_port(), is_master=True)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    job = launch.prepare({**env, **PATIENT})
    before = store.num_keys()
    for rank in range(2):
        own = {"RANK": str(rank), "WORLD_SIZE": "2", "GROUP_RANK": str(rank)}
        own["FR_OTEL_DIR"] = f"{job.dir}{'-1' * rank}"
        job.run([sys.executable, Path(__file__).parent / "jobs/script.py", STEPS], {**job.env, **own})
    all_have_met(job)
    table = Path("/proc/net/tcp").read_text() + Path("/proc/net/tcp6").read_text()
    # One for this test, and one each for the ranks and the agents.
    assert len(re.findall(rf":\w+ \w+:{store.port:04X} 01 ", table)) == 5
    assert "wait_for" not in command("inspect", "stacks", f"{job.dir}-1") and store.num_keys() > before + 8

    job.tell("pause")
    job.succeeds().until(lambda: not job.agents(), "the agents' end")
    attempt = load_job(str(job.dir)).attempt
    for key in ("head", "leader-state", "nodes", "beat-0", "beat-1", "report-0", "report-1"):
        assert not store.check([f"fr_otel/{attempt}/{key}"])
    assert not re.search(HEADLINE, job.output) and "store" not in job.output, job.output


@pytest.mark.parametrize(
    ("node", "shared"), [(2, False), (0, False), pytest.param(0, True, marks=pytest.mark.extended)]
)
def test_a_node_that_vanishes_is_named_also_if_it_had_the_store(launch, node, shared):
    # gloo notices a closed connection, which a host that has lost its power does not give.
    hold = STEPS.replace("    flag = torch", "    os.fork() or time.sleep(600)\n    flag = torch")
    job = all_have_met(launch(script="script.py", args=[hold], ranks=3, nodes=3, shared=shared, env=PATIENT))
    folder = f"{job.dir}{'' if shared else '-1'}"
    job.until(lambda: job.metrics().total("fr_verdict_whole_job") == 3, "every node to know the leader")
    kill_node(job, node)
    job.wait_for(rf"culprit    rank {node} \(.+, pid \d+\) stopped reporting")
    assert set(re.findall(r"culprit    (ranks? \S+)", job.output)) == {f"rank {node}"}
    job.until(lambda: verdict_of(folder if node == 0 else job.dir).culprits == (node,), "the folder")


@pytest.mark.extended
def test_a_node_that_dies_and_takes_the_job_along_is_named(launch):
    job = all_have_met(launch(script="script.py", args=[STEPS], env=PATIENT, **APART))
    kill_node(job, 3)
    job.wait_for(r"culprit    rank 3 \(.+\) stopped reporting")


@pytest.mark.extended
def test_a_store_that_stops_answering_is_said_once_and_blamed_for_nothing(launch):
    job = all_have_met(launch(script="script.py", args=[STEPS], ranks=3, nodes=3, shared=False, env=PATIENT))
    job.launchers[0].send_signal(signal.SIGSTOP)
    job.until(lambda: job.output.count("each node's verdict covers its own ranks") == 3, "each node's note")
    job.tell("pause")
    job.until(lambda: job.output.count("which are out of sight") == 2, "the waiting nodes' messages")
    assert not re.search(HEADLINE, job.output) and job.output.count("covers its own ranks") == 3, job.output


def test_a_store_that_is_stopped_during_a_declared_wait_ends_nothing_and_names_no_host(launch):
    code = """
        import fr_otel
        dist.init_process_group("gloo")
        for _ in range(40):
            time.sleep(0.05)
            dist.all_reduce(torch.ones(1))
        if rank == 0:
            with fr_otel.expected_wait("evaluation"):
                wait_for("release")
        dist.all_reduce(torch.ones(1))
    """
    env = {"FR_OTEL_ABORT_SECONDS": 3, **PATIENT}
    job = launch(script="script.py", args=[code], ranks=2, nodes=2, shared=False, env=env)

    def longest_wait_s():
        return max((s.value for s in job.metrics().find("fr_rank_quiet_seconds", rank=1)), default=0)

    job.until(lambda: longest_wait_s() > 5, "the wait")
    job.launchers[0].send_signal(signal.SIGSTOP)
    job.until(lambda: job.metrics().total("fr_verdict_whole_job") == 0, "both nodes to give the store up")
    since = longest_wait_s()
    job.until(lambda: longest_wait_s() > since + 8, "longer than the abort limit")
    job.launchers[0].send_signal(signal.SIGCONT)
    job.until(lambda: job.metrics().total("fr_verdict_whole_job") == 2, "the nodes to meet again")
    job.tell("release")
    job.succeeds()
    assert not re.search(HEADLINE, job.output) and not list(job.folder.glob("*/*/verdict.env")), job.output


@pytest.mark.parametrize("shared", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_with_the_store_turned_off_only_a_shared_folder_joins_the_nodes(launch, shared):
    env = {"FR_OTEL_STORE": 0, **PATIENT}
    job = launch(fault="sleep", culprit=1, ranks=2, nodes=2, shared=shared, env=env)
    job.wait_for(r"rank 1 \(.*never entered" if shared else "for rank 1, which is out of sight")


@pytest.mark.extended
def test_a_straggler_is_named_and_its_spans_are_late(launch, receiver):
    args = ["ddp", "--slow=3", "--adds=1", "--step-seconds=0.1", "--steps=100000"]
    job = launch(script="paced.py", args=args, env={**receiver.env, **PATIENT}, **APART)
    assert job.wait_for(r"SLOW .* for ranks? (\S+)")[1] == "3"
    late = job.until(lambda: [span for span in receiver.spans if span.name.startswith("LATE")], "LATE spans")
    assert {span.rank for span in late} == {3}
