"""Real jobs with mistakes: the rank, the cause and the words. benchmarks/causes.py counts them apart."""

import importlib.util
import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from packaging.specifiers import SpecifierSet

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.sources.load import load_job
from tests.harness.jobs import STALL_SECONDS
from tests.harness.matrix import HEADLINE
from tests.harness.mistakes import MISTAKES, UNDER_FRAMEWORKS, play

# tests/test_corpus.py replays the others.
QUICK = {
    "gather_while_the_rest_sleep-2",
    "worker_hangs-2",
    "rank_0_prepares_the_data-3",
}
HAS_FRAMEWORKS = all(map(importlib.util.find_spec, ("transformers", "lightning")))
needs_frameworks = pytest.mark.skipif(not HAS_FRAMEWORKS, reason="`make test-matrix` installs the frameworks")


@pytest.mark.release
@pytest.mark.parametrize(
    "mistake",
    [pytest.param(m, marks=[pytest.mark.extended] * (str(m) not in QUICK)) for m in MISTAKES]
    + [pytest.param(m, marks=[pytest.mark.extended, needs_frameworks]) for m in UNDER_FRAMEWORKS],
    ids=str,
)
def test_the_rank_and_the_cause_are_told_and_outlast_a_kill(launch, mistake, request):
    if mistake.not_on and version("torch") in SpecifierSet(mistake.not_on):
        pytest.skip("tests/harness/mistakes.py says why this release cannot show it")
    if mistake.cause is None:
        request.getfixturevalue("aborts")
    job, verdict = play(launch, mistake)
    found = verdict and (verdict.cause.name, verdict.culprits)
    assert found == (mistake.cause and (mistake.cause, mistake.culprits)), job.output
    assert mistake.says in job.output, job.output
    if verdict is None:
        job.tell("release")
        assert "fr-otel: STALL" not in (job.succeeds() if mistake.ends else job).output
        return
    job.until(lambda: list(job.dir.glob("*/*/incident.json.gz")), "the incident in the folder")
    job.kill()
    assert diagnose(load_job(str(job.dir))).cause.name == mistake.cause


@pytest.mark.extended
def test_a_monitored_barrier_shows_its_own_timeout(launch):
    job = launch(script="mistakes.py", args=["late_for_a_monitored_barrier"], ranks=2)
    assert "the timeout comes in 7 min" in job.wait_for(r"fr-otel: STALL.*\n")[0]


def test_the_cause_reaches_the_json_the_log_record_the_span_and_the_metrics_and_a_kill_ends_none(
    launch, receiver
):
    job = launch(script="mistakes.py", args=["lock_taken_twice"], ranks=2, env=receiver.env)
    job.wait_for("cause      lock: it waits for the lock that lock_taken_twice")
    span = job.until(lambda: [s for s in receiver.spans if s.state == "absent"], "the absent span")[0]
    log = job.until(lambda: receiver.logs, "the log record")[0]
    for attributes in (span.attributes, log.attributes):
        assert (attributes["fr.cause"], attributes["fr.domain"]) == ("lock", "code") and attributes[
            "fr.advice"
        ]
    job.until(lambda: job.metrics().total("fr_incidents_total", cause="lock") == 1, "the count")

    job.launchers[0].send_signal(15)
    job.wait()
    metrics = job.until(
        lambda: (found := job.metrics()).total("fr_rank_state", state="running") == 0 and found, "the end"
    )
    assert (
        metrics.total("fr_verdict", verdict="absent") == metrics.total("fr_verdict_cause", cause="lock") == 1
    )
    assert "lock_taken_twice" in metrics.find("fr_verdict_culprit_info", rank=1)[0].labels["place"]
    assert metrics.total("fr_hung_rank_seconds_total") >= STALL_SECONDS
    saved = load_job(str(job.settles().dir))
    shown = as_json(saved, diagnose(saved))
    assert (shown["cause"], shown["domain"], shown["culprits"]) == ("lock", "code", [1])
    assert "hung, then killed" in shown["message"] and "CLEARED" not in job.output


@pytest.mark.extended
def test_a_wait_that_has_cleared_is_listed_at_the_end_and_raises_the_threshold(launch):
    code = """
        dist.init_process_group("gloo")
        for name in ("first", "second"):
            rank and wait_for(name)
            dist.barrier()
    """
    job = launch(script="script.py", args=[code], ranks=2)
    job.wait_for(HEADLINE)
    job.tell("first")
    job.wait_for("longest still wait that cleared")
    job.tell("second")
    job.succeeds()
    assert job.output.count("STALL") == 1
    assert ["(absent, rank 1) cleared" in note for note in load_job(str(job.dir)).notes] == [True]
    runs = subprocess.run([sys.executable, "-m", "fr_otel", "runs", job.dir, "--json"], capture_output=True)
    assert json.loads(runs.stdout)[0]["longest_still_seconds"] >= STALL_SECONDS
