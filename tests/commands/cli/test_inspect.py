"""`fr-otel inspect` on real jobs."""

import gzip
import json
import subprocess
import sys

import pytest

from tests.harness.jobs import launcher


def inspect(job, *arguments):
    command = [sys.executable, "-m", "fr_otel", "inspect", *arguments]
    return subprocess.run(command, env=job.env, cwd=job.tmp, capture_output=True, text=True)


def ranks_of(job, *arguments):
    done = inspect(job, *arguments, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return {rank["rank"]: rank for rank in json.loads(done.stdout)["ranks"]}


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    with launcher(tmp_path_factory.mktemp("hung")) as launch:
        job = launch("tp_dp", fault="sleep", culprit=3, nodes=2, env={"FR_OTEL_INIT_SECONDS": 120})
        job.wait_for("STALL")
        yield job


def test_stacks_come_from_every_agent_on_the_host_and_like_ones_are_grouped(hung):
    ranks = ranks_of(hung, "stacks")
    tops = {number: rank["threads"][0]["frames"][0]["function"] for number, rank in ranks.items()}
    assert sorted(tops) == [0, 1, 2, 3]
    assert [number for number, top in tops.items() if top == "load_batch"] == [3]
    assert inspect(hung, "stacks").stdout.count("load_batch") == 1


def test_records_show_the_open_op_of_the_rank_that_is_asked_for(hung):
    ((number, rank),) = ranks_of(hung, "records", "--rank", "2", "--last", "3").items()
    assert number == 2
    assert [record["state"] for record in rank["records"]] == ["done", "done", "done", "open"]


def test_groups_have_their_members(hung):
    groups = ranks_of(hung, "groups")[3]["groups"]
    assert {group["desc"]: group["ranks"] for group in groups} == {
        "default_pg": [0, 1, 2, 3],
        "mesh_dp": [1, 3],
        "mesh_tp": [2, 3],
    }


def test_counters_and_the_stores_keys_are_listed(hung):
    assert "c10d.init_process_group" in inspect(hung, "counters").stdout
    assert "fr_otel/run" in inspect(hung, "store").stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["stacks", "--rank", "9"], "9"), (["stacks", "--seconds", "1"], "--seconds is for `inspect profile`")],
)
def test_a_question_that_cannot_be_answered_says_why(hung, arguments, said):
    done = inspect(hung, *arguments)
    assert done.returncode == 2 and said in done.stdout + done.stderr


def test_a_rank_that_holds_the_gil_is_read_with_py_spy(launch):
    job = launch(fault="gil", culprit=1, ranks=2)
    job.wait_for("STALL")
    assert ranks_of(job, "stacks")[1]["threads"][0]["frames"][0]["function"] == "hold_the_gil"


@pytest.mark.extended
def test_a_profile_holds_the_jobs_ops_and_the_job_goes_on(launch):
    job = launch("ddp", ranks=2, steps=10**6, args=["--step-seconds=0.05"])
    job.wait_for("rank 1 is training")
    job.until(lambda: job.metrics().total("fr_collectives_total"), "the agent")
    ranks = ranks_of(job, "profile", "--rank", "1", "--seconds", "1", "-o", str(job.tmp))

    with gzip.open(ranks[1]["file"]) as file:
        names = {event.get("name") for event in json.load(file)["traceEvents"]}
    assert {"aten::linear", "c10d::allreduce_"} <= names
    job.tell("finish")
    job.succeeds()


def test_with_no_job_it_says_so(launch):
    done = inspect(launch.prepare(), "stacks")
    assert done.returncode == 2 and "no" in done.stderr and "Traceback" not in done.stderr
