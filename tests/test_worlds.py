"""Real jobs of two worlds: a trainer and a server, which share a group or only a socket."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from tests.harness.worlds import pid_of, start_worlds


def diagnosis_of(job):
    command = [sys.executable, "-m", "fr_otel", "diagnose", "--json", job.dir]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=False).stdout)


def end_well(*jobs):
    jobs[0].tell("release")
    jobs[0].tell("finish")
    for job in jobs:
        assert job.wait() == 0, job.output


@pytest.mark.parametrize("bare", [None, pytest.param(1, marks=pytest.mark.extended)], ids=["helper", "bare"])
def test_both_logs_name_the_process_that_stops_and_its_op_is_one_trace(launch, receiver, bare):
    trainer, server = start_worlds(launch, "stops", {**receiver.env, "BARE": bare})
    pid = pid_of(server, 1)
    trainer.wait_for(rf"culprit +pid {pid} on .*rank 1 of another world.*broadcast #3.*\n.*load_weights")
    server.wait_for(rf"culprit +rank 1 \(.*pid {pid}\).*\n.*load_weights")

    found = trainer.until(
        lambda: (found := diagnosis_of(trainer))["outsiders"] and found, "the saved verdict"
    )
    assert (found["verdict"], found["culprits"], found["awaited"]) == ("absent", [], [])
    named = found["outsiders"][0]
    assert (named["part"], named["member"], named["rank"], named["pid"]) == ("culprit", 2, 1, pid)

    def trace(seq):
        spans = [s for s in receiver.spans if "+" in s.attributes.get("collective.group", "")]
        return [span for span in spans if span.attributes["collective.seq"] == seq]

    trainer.until(
        lambda: {"stuck", "absent"} <= {s.state for s in trace(3) if s.parent_id}, "the stuck trace"
    )
    trainer.until(lambda: len(trace(1)) == 4, "a root, and a span of each member")
    for spans in (trace(1), trace(3)):
        assert len({span.trace_id for span in spans}) == 1
        assert len({span.resource["fr.attempt"] for span in spans}) == 2
        assert len({span.span_id for span in spans}) == len(spans)
    end_well(trainer, server)
    assert "rank 2" not in trainer.output + server.output


@pytest.mark.extended
def test_a_member_without_fr_otel_is_outside_the_job_and_nobody_is_blamed(launch):
    trainer, server = start_worlds(launch, "stops", {"FR_OTEL_ABORT_SECONDS": 3}, server={"FR_OTEL": None})
    trainer.wait_for(r"PAUSED.*\n.*\n.*member 2 of this group, outside this job")
    trainer.until(lambda: diagnosis_of(trainer)["evidence"]["waited_seconds"] > 10, "a longer wait")
    end_well(trainer, server)
    assert "STALL" not in trainer.output and "culprit" not in trainer.output, trainer.output


@pytest.mark.extended
@pytest.mark.parametrize("scene", ["works", "replies"])
def test_no_world_is_told_of_a_stall_or_ended_while_what_it_awaits_moves(launch, scene):
    limits = {"FR_OTEL_STALL_SECONDS": 8, "FR_OTEL_ABORT_SECONDS": 8}
    trainer, server = start_worlds(launch, scene, limits)
    trainer.wait_for(r"PAUSED(.*\n)+.*worlds.py .*moving")
    trainer.until(lambda: diagnosis_of(trainer)["evidence"]["waited_seconds"] > 16, "a longer wait")
    end_well(trainer, server)
    assert "STALL" not in trainer.output + server.output, trainer.output + server.output


@pytest.mark.extended
def test_a_trainer_whose_server_never_replies_shows_the_servers_stack_and_is_not_blamed(launch):
    trainer, _ = start_worlds(
        launch, "never-replies", {"FR_OTEL_STALL_SECONDS": 8}, trainer={"FR_OTEL_ABORT_SECONDS": 12}
    )
    trainer.wait_for(
        r"STALL.*\n.*rank 0 of another world.*\n.*it is in ask_the_sandbox .*\n.*threads is in run_sandbox"
    )
    assert trainer.wait() != 0 and "ABORT" in trainer.settles().output
    assert "culprit" not in trainer.output, trainer.output


@pytest.mark.extended
def test_an_idle_server_with_no_other_role_raises_no_alarm(launch):
    limits = {"FR_OTEL_STALL_SECONDS": 8, "FR_OTEL_PAUSE_SECONDS": 9, "FR_OTEL_ABORT_SECONDS": 8}
    (server,) = start_worlds(launch, "replies", limits, roles=["server"])
    server.wait_for("it waits for requests")
    found = server.until(
        lambda: ((found := diagnosis_of(server))["evidence"]["waited_seconds"] or 0) > 16 and found,
        "a longer wait",
    )
    assert (found["verdict"], found["evidence"]["severity"]) == ("paused", None)
    assert "STALL" not in server.output, server.output


@pytest.mark.extended
@pytest.mark.parametrize("bare", [None, 1], ids=["helper", "bare"])
def test_a_group_that_is_made_again_on_its_port_keeps_no_store_and_has_new_traces(launch, receiver, bare):
    jobs = start_worlds(launch, "remakes", {**receiver.env, "BARE": bare, "FR_OTEL_STALL_SECONDS": 60})

    def sizes():
        spans = (span for span in receiver.spans if "+" in span.attributes.get("collective.group", ""))
        return list(Counter(span.trace_id for span in spans).values())

    for update in range(3):
        jobs[0].until(lambda done=update + 1: sizes() == [4] * done, "one whole trace for each update")
        jobs[0].tell(f"seen-{update}")
    end_well(*jobs)
