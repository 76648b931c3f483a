"""Real jobs with a fault: a spread of the matrix that benchmarks/accuracy.py runs whole."""

import json
import subprocess
import sys

import pytest

from tests.harness.jobs import SPREAD as SPREAD_OUT
from tests.harness.matrix import Case, play, verdict_of

# With what the message must say.
SPREAD = {
    Case("ddp", "sleep", (0,)): (
        "rank 0 (",
        "is alive but never entered",
        "it is in load_batch (faults.py",
    ),
    Case("tp_dp", "sleep", (3,), nodes=2, end="kill"): ("on mesh_", "rank 0 waits for rank 2"),
    Case("fsdp2", "gil", (1,)): ("holds the GIL",),
    Case("pipeline", "stop", (1,), nodes=2): ("is stopped", "rank 3 waits for rank 2"),
    Case("pipeline", "sleep", (2,), end="timeout"): ("load_batch", " in train_step (workloads.py"),
    Case("moe", "kill", (0,), nodes=2): ("died of SIGKILL",),
    Case("tp_dp", "exception", (2,)): ("raised ValueError: bad batch", "_raise (faults.py"),
    Case("fsdp2", "skip", (3,)): ("rank 3: all_gather", "ranks 0-2: all_reduce"),
    Case("moe", "wrong_op", (0,), nodes=2): ("disagrees with the others on the op",),
    Case("ddp", "wrong_shape", (2,)): ("rank 2: all_reduce Float [500]",),
    Case("ddp", "opposite_order", (1,)): ("on first", "on second"),
    Case("ddp", "no_init", (3,), nodes=2): ("never entered init_process_group",),
    Case("moe", "sleep", (1, 2), nodes=2): ("ranks 1,2", "they are in load_batch"),
}
# `make test` has these from tests/test_corpus.py.
REPLAYED = ("stop", "exception", "skip", "wrong_op", "opposite_order", "no_init")


# gloo aborts ranks on a wrong shape, and only the probe, which 2.16 lacks, sees what all of them were in.
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            c,
            marks=[pytest.mark.release] * (c.fault != "wrong_shape")
            + [pytest.mark.extended] * (c.fault in REPLAYED),
        )
        for c in SPREAD
    ],
    ids=str,
)
def test_the_log_and_the_live_and_ended_folder_name_the_rank_at_fault(launch, case):
    outcome = play(launch, case)
    for verdict in (outcome.told, outcome.live, outcome.ended):
        assert case.is_right(verdict), f"{verdict}\n{outcome.text}"
    assert not outcome.innocents
    assert [words for words in SPREAD[case] if words not in outcome.text] == [], outcome.text
    assert outcome.messages == 1 or case.nodes > 1 or SPREAD_OUT, outcome.text


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_when_every_rank_raises_none_is_ever_named(launch, nodes):
    job = launch(fault="exception", culprit=list("0123"), ranks=4, nodes=nodes)
    job.wait()
    job.wait_for("fr-otel: summary ")
    assert "failed in the same way" in job.output and "fr-otel: culprit" not in job.output, job.output
    assert verdict_of(job.dir).culprits == ()


def test_a_stall_is_told_once_and_cleared_once_and_the_command_agrees(launch):
    job = launch("ddp", fault="sleep", culprit=1)

    def command():
        argv = [sys.executable, "-m", "fr_otel", "diagnose", job.dir, "--json"]
        result = subprocess.run(argv, capture_output=True, check=False)
        found = json.loads(result.stdout)
        return result.returncode, found["verdict"], found["culprits"], found["waiting"], found["confidence"]

    job.wait_for("fr-otel: evidence  ")
    job.until(lambda: verdict_of(job.dir).culprits, "the stall in the folder")
    assert command() == (1, "absent", [1], [0, 2, 3], "certain")
    job.tell("release")
    job.succeeds().until(lambda: not job.agents(), "the agent's end")
    assert [line.split()[0] for line in job.said if line.split()[0].isupper()] == ["STALL", "CLEARED"]
    assert command() == (0, "healthy", [], [], "certain")


@pytest.mark.extended
def test_a_rank_that_never_reaches_init_is_shown_with_its_stack(launch):
    job = launch(fault="no_init", culprit=1, ranks=2, cold=True, env={"FR_OTEL_INIT_SECONDS": 20})
    job.wait_for(r"rank 1 \(.*pid \d+\) is alive but never entered init_process_group")
    job.wait_for(r"it is in +load_batch")
