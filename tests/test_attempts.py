"""Restarts, new process groups and neighbours: attempts and jobs never mix, and an old one raises nothing."""

import re
import sys

import pytest

from fr_otel.model.errors import InputError
from fr_otel.runfolder.reader import read_run
from fr_otel.sources.load import load_job
from tests.harness.jobs import JOBS
from tests.harness.matrix import HEADLINE, alarm_of, verdict_of
from tests.harness.servers import program
from tests.harness.waiting import free_port

pytestmark = pytest.mark.release


def by_attempt(receiver):
    """For each attempt's number: its world size, and the ranks of each of its finished traces."""
    found = {}
    for spans in receiver.traces().values():
        ((attempt, size),) = {(span.resource["fr.attempt"], span.resource["dl.world_size"]) for span in spans}
        if ranks := sorted(span.rank for span in spans if span.state == "done" and span.parent_id):
            found.setdefault((attempt, size), []).append(ranks)
    return [(int(attempt.partition("-")[0]), size, ranks) for (attempt, size), ranks in sorted(found.items())]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_restart_is_a_new_attempt_of_the_same_run(launch, receiver, nodes):
    code = """
        first = not os.path.exists("crashed")
        # gloo would find the last attempt's addresses in torchrun's store.
        store, *_ = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(str(first), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
        dist.all_reduce(torch.ones(1))
        if first:
            wait_for("crash")
            open("crashed", "w")
            if rank == 0:
                time.sleep(1)
            raise ValueError("bad batch")
        dist.all_reduce(torch.ones(1))
    """
    env = {**receiver.env, "FR_OTEL_INIT_SECONDS": 120}
    job = launch(
        script="script.py",
        args=[code],
        ranks=2,
        nodes=nodes,
        env=env,
        options=["--max-restarts=1", "--rdzv-id=llama"],
    )
    job.until(lambda: len(receiver.spans) == 3, "the first attempt's trace")
    job.tell("crash")
    job.succeeds()

    assert by_attempt(receiver) == [(1, 2, [[0, 1]]), (2, 2, [[0, 1]] * 2)]
    assert {span.resource["fr.run"] for span in receiver.spans} == {"llama"}
    assert set(re.findall(rf"{HEADLINE}.*attempt (\d)", job.output)) == {("CRASH", "1")}
    assert verdict_of(job.dir).kind.value == "healthy"


def test_a_new_init_with_a_smaller_world_is_a_new_attempt(launch, receiver):
    code = f"""
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        dist.barrier()
        dist.destroy_process_group()
        if rank < 2:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
            dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1))
            dist.destroy_process_group()
    """
    env = {**receiver.env, "FR_OTEL_INIT_SECONDS": 120}
    job = launch(script="script.py", args=[code], ranks=3, env=env).succeeds()

    assert by_attempt(receiver) == [(1, 3, [[0, 1, 2]] * 2), (2, 2, [[0, 1]])]
    assert not re.search(HEADLINE, job.output), job.output
    assert (read_run(job.dir).world_size, verdict_of(job.dir).kind.value) == (2, "healthy")


def test_two_jobs_on_one_node_stay_apart(launch):
    hung = launch(fault="sleep", culprit=1, ranks=2)
    same = {name: hung.env[name] for name in ("TMPDIR", "FR_OTEL_DIR")}
    healthy = launch(ranks=2, steps=10**6, args=["--step-seconds=0.1"], env=same)
    hung.wait_for(r"rank 1 \(.*never entered")

    runs = [{sample.labels["run"] for sample in job.metrics()} for job in (hung, healthy)]
    assert len(runs[0]) == len(runs[1]) == 1 and runs[0] != runs[1]
    folders = [hung.dir / run for (run,) in runs]
    hung.until(lambda: [verdict_of(f).kind.value for f in folders] == ["absent", "healthy"], "both verdicts")
    assert "STALL" not in healthy.output


@pytest.mark.extended
def test_under_mpirun_ranks_share_an_agent_and_know_their_place(launch, receiver):
    code = f"""
        rank, world = (int(os.environ[f"OMPI_COMM_WORLD_{{name}}"]) for name in ("RANK", "SIZE"))
        dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=world)
        dist.all_reduce(torch.ones(1))
        rank and wait_for("release")
        dist.all_reduce(torch.ones(1))
    """
    mpirun = [program("mpirun"), "--allow-run-as-root", "--oversubscribe", "--host", "localhost:2", "-n", 2]
    job = launch.prepare({**receiver.env, "FR_OTEL_INIT_SECONDS": 120, "OMPI_MCA_plm": "isolated"})
    job.run([*mpirun, sys.executable, JOBS / "script.py", code]).wait_for(r"rank 1 \(.*never entered")
    job.tell("release")
    job.succeeds()

    assert by_attempt(receiver) == [(1, 2, [[0, 1]] * 2)]
    assert {
        (s.rank, s.attributes["dl.local_rank"]) for s in receiver.spans if s.state == "done" and s.parent_id
    } == {
        (0, 0),
        (1, 1),
    }
    assert sum(line.startswith("run ") for line in job.said) == 1


@pytest.mark.extended
def test_forty_quick_attempts_stay_within_a_few_agents_and_descriptors_and_a_hang_is_still_named(launch):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        store, *_ = next(dist.rendezvous("env://"))
        counts = []
        for number in range(41):
            own = dist.PrefixStore(str(number), store)
            dist.init_process_group("gloo", store=own, rank=rank, world_size=2)
            if number == 40:
                show("descriptors", max(counts) - counts[0])
                rank and wait_for("release")
            dist.all_reduce(torch.ones(1))
            try:
                raise ValueError("bad batch")
            except ValueError:
                dist.destroy_process_group()
            counts.append(len(os.listdir("/proc/self/fd")))
    """
    job, agents = launch(script="script.py", args=[code], ranks=2, env={"FR_OTEL_INIT_SECONDS": 120}), []
    job.until(lambda: agents.append(len(job.agents())) or "never entered" in job.output, "the stall")

    # An agent is two processes for a moment as it starts.
    assert max(agents) <= 8 and int(job.wait_for(r"descriptors (\d+)")[1]) <= 30
    assert re.findall(rf"{HEADLINE}.*attempt (\d+)", job.output) == [("STALL", "41")], job.output
    assert job.output.count("short ones are skipped") == 1
    assert job.metrics().total("fr_attempts_skipped_total")


@pytest.mark.extended
@pytest.mark.parametrize("run", ["shared", None])
def test_a_subprocess_with_a_group_of_its_own_does_not_hide_its_parents_hang(launch, run):
    code = """
        import subprocess
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        if rank == 1:
            init = f"d.init_process_group('gloo', 'file://{os.getcwd()}/meeting', rank=0, world_size=1)"
            subprocess.run([sys.executable, "-c", f"import torch.distributed as d; {init}"], check=True)
            show("the child has ended"); wait_for("release")
        dist.all_reduce(torch.ones(1))
    """
    job = launch(script="script.py", args=[code], ranks=2, env={"FR_OTEL_RUN": run})
    job.wait_for("the child has ended")
    job.until(lambda: len(list(job.dir.glob("*/*/nodes/*.gz"))) == 2, "both attempts")

    assert alarm_of(job).culprits == (1,)
    (note,) = load_job(str(job.dir)).notes
    other = re.fullmatch(r"attempt .* its verdict is healthy; to see it, give .*--attempt (\S+)", note)[1]
    assert load_job(str(job.dir), attempt=other).world_size == 1
    with pytest.raises(InputError, match=f"there is no attempt '7'; give --attempt one of: .*{other}"):
        load_job(str(job.dir), attempt="7")


def test_nothing_of_torchs_is_logged_when_the_rank_that_serves_the_store_exits_first(launch):
    code = """
        dist.init_process_group("gloo", "tcp://127.0.0.1:" + os.environ["PORT"], rank=rank, world_size=2)
        dist.barrier()
        rank and time.sleep(4)
    """
    job, port = launch.prepare(), str(free_port())
    for rank in "01":
        job.run([sys.executable, JOBS / "script.py", code], {**job.env, "RANK": rank, "PORT": port})
    assert [
        line for line in job.succeeds().output.splitlines() if "TCPStore" in line or "frame #" in line
    ] == []


@pytest.mark.parametrize("late", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_two_jobs_under_different_prefixes_of_one_store_are_never_merged(launch, late):
    code = f"""
        name, rank = ("hung", "well")[rank // 2], rank % 2
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        store = dist.PrefixStore(name, next(dist.rendezvous("env://"))[0])
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        {late} and __import__("fr_otel").start()
        (name, rank) == ("hung", 1) and wait_for("release")
        flag = torch.zeros(1)
        while not flag:
            time.sleep(0.05)
            flag[0] = os.path.exists("release")
            dist.all_reduce(flag)
    """
    env = {"FR_OTEL_INIT_SECONDS": 120, "FR_OTEL": None if late else 1, "TORCH_FR_BUFFER_SIZE": 2000}
    job = launch(script="script.py", args=[code], env=env)
    hung, well = job.folder / "hung", job.folder / "well"
    job.until(lambda: hung.exists() and re.search("rank 1 .*never entered", hung.read_text()), "the stall")
    job.until(lambda: len(list(job.dir.glob("*/attempt-*/nodes/*.gz"))) == 2, "both jobs' reports")
    assert len(list(job.dir.glob("run-*"))) == len(job.agents()) == 2
    assert not re.search(HEADLINE, well.read_text())
