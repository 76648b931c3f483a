"""`fr-otel attach` on real processes, which only act as ranks."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fr_otel.commands.attach import observe
from fr_otel.commands.cli.main import main
from fr_otel.sources.stacks.spy import find_py_spy, spy_on
from tests.harness.waiting import free_port, wait_until
from tests.host.test_ras import missing, present, report

WAIT, LOAD = "wait_for_the_others", "load_batch"


@pytest.fixture
def start():
    started = []

    def start(doing, size, port, address="127.0.0.1", ras=None):
        """`doing` says what each rank of this node does."""
        ranks = {}
        for local, (rank, what) in enumerate(doing.items()):
            env = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": len(doing)}
            env |= {"MASTER_ADDR": address, "MASTER_PORT": port, "SLURM_JOB_ID": 4242}
            serves = [ras] if ras and not local else []
            env |= {"NCCL_RAS_ADDR": f"localhost:{port}"}
            command = [sys.executable, "-S", Path(__file__).with_name("rank.py"), what, *serves]
            ranks[rank] = subprocess.Popen(command, env={name: str(value) for name, value in env.items()})
            started.append(ranks[rank])
        for rank, process in ranks.items():
            wait_until(
                lambda r=rank, p=process: getattr(spy_on(p.pid)[0], "function", "") == doing[r], "a rank"
            )
        return ranks

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as leaving:
            main([*map(str, arguments), "--json", *(["--interval=0.1"] if arguments[0] == "attach" else [])])
        out, err = capsys.readouterr()
        return json.loads(out) if leaving.value.code == 1 else (leaving.value.code, err)

    return run


def test_the_rank_that_differs_is_named_and_a_stopped_one_stays_stopped(start, run):
    ranks = start({0: WAIT, 1: LOAD, 2: WAIT}, 3, free_port())
    found = run("attach", ranks[0].pid)
    assert (found["verdict"], found["culprits"], found["waiting"]) == ("absent", [1], [0, 2])
    assert found["confidence"] == "inferred" and f"pid {ranks[1].pid})" in found["message"]
    assert "it is in load_batch (rank.py" in found["message"]

    ranks[2].send_signal(signal.SIGSTOP)
    os.waitpid(ranks[2].pid, os.WUNTRACED)
    found = run("attach", ranks[0].pid)
    assert (found["verdict"], found["culprits"]) == ("unresponsive", [2])
    assert Path(f"/proc/{ranks[2].pid}/stat").read_text().rpartition(") ")[2][0] == "T"


def test_a_rank_that_computes_is_awaited_and_not_blamed(start, run):
    ranks = start({0: WAIT, 1: "compute", 2: WAIT}, 3, free_port())
    found = run("attach", ranks[0].pid)
    assert (found["verdict"], found["culprits"], found["awaited"]) == ("paused", [], [1])
    assert found["activity"] == "moving" and "it computes" in found["message"]


def test_a_rank_that_has_left_is_named(start, run):
    ranks = start({0: WAIT, 1: WAIT}, 2, free_port())
    assert run("attach", ranks[0].pid)["verdict"] == "unknown"
    ranks[1].kill()
    ranks[1].wait()
    assert run("attach", ranks[0].pid)["culprits"] == [1]


def test_the_rank_that_does_not_exit_after_the_others_is_named(start, run):
    ranks = start({6: WAIT, 7: LOAD}, 8, free_port())
    ranks[6].kill()
    ranks[6].wait()
    found = run("attach", ranks[7].pid)
    assert (found["culprits"], found["cause"]) == ([7], "exit_hang")


def test_what_each_node_saves_is_joined_and_a_node_that_was_not_asked_is_not_blamed(start, run, tmp_path):
    port = free_port()
    # Another address for the same master keeps two nodes apart on one host.
    one, two = start({0: WAIT, 1: WAIT}, 4, port), start({2: WAIT, 3: LOAD}, 4, port, "localhost")
    code, error = run("attach", os.getpid())
    assert code == 2 and "jobs run here" in error and f"pid {min(two[2].pid, two[3].pid)}, 2 ranks" in error

    alone = run("attach", one[0].pid, "--save", tmp_path / "a")
    assert (alone["verdict"], alone["culprits"]) == ("unknown", []) and "on every node" in alone["message"]
    assert run("diagnose", tmp_path / "a")["culprits"] == []
    run("attach", two[2].pid, "--save", tmp_path / "b")
    whole = run("diagnose", tmp_path)
    assert (whole["culprits"], whole["waiting"], whole["run"]) == ([3], [0, 1, 2], "4242")
    for command in (["report"], ["export", "--format=perfetto"]):
        with pytest.raises(SystemExit, match="0"):
            main([*command, str(tmp_path), "-o", str(tmp_path / "written")])
        assert "load_batch" in (tmp_path / "written").read_text()


@pytest.mark.parametrize("verdict", ["absent", "unresponsive"])
def test_nccls_counts_name_a_rank_on_another_node(start, run, tmp_path, verdict):
    ranks = start({0: WAIT, 1: WAIT}, 4, free_port(), ras=tmp_path / "ras.json")
    behind = {**present(3, "10.0.0.2", 72), "collective_counts": {"AllReduce": 6}}
    members = [present(rank, "10.0.0.1", process.pid) for rank, process in ranks.items()]
    members += [present(2, "10.0.0.2", 71), behind if verdict == "absent" else missing(3, "10.0.0.2", 72)]
    (tmp_path / "ras.json").write_bytes(report(members))
    for found in (
        run("attach", ranks[0].pid, "--save", tmp_path / "saved"),
        run("diagnose", tmp_path / "saved"),
    ):
        assert (found["verdict"], found["culprits"], found["confidence"]) == (verdict, [3], "inferred")
        assert "rank 3 (10.0.0.2, pid 72)" in found["message"]


def test_without_the_right_to_ptrace_it_says_how_to_get_it(start, run, tmp_path, monkeypatch):
    ranks = start({0: WAIT}, 2, free_port())
    refusing = tmp_path / "py-spy"
    refusing.write_text(
        "#!/bin/sh\necho 'Permission Denied: Try running again with elevated permissions' >&2\nexit 1"
    )
    refusing.chmod(0o755)
    assert find_py_spy()
    monkeypatch.setattr(observe, "find_py_spy", lambda: str(refusing))
    code, error = run("attach", ranks[0].pid)
    assert code == 2 and "right to ptrace" in error and "--cap-add SYS_PTRACE" in error
    monkeypatch.setattr(observe, "find_py_spy", lambda: None)
    assert "pip install py-spy" in run("attach", ranks[0].pid)[1]


def test_a_pid_without_ranks_is_refused(run):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert "no rank of a distributed PyTorch job runs under pid" in run("attach", other.pid)[1]
    assert "there is no process" in run("attach", 999_999_999)[1]
