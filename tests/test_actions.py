"""Ending a hung job, and telling a webhook and a command, with real launchers."""

import http.server
import importlib.util
import json
import re
import subprocess
import sys
import threading

import pytest

from fr_otel import config
from fr_otel.agent.incident.notifier import slack_text
from fr_otel.sources.load import load_job
from tests.harness.jobs import STALL_SECONDS
from tests.harness.matrix import alarm_of, verdict_of

ABORT = {"FR_OTEL_ABORT_SECONDS": STALL_SECONDS + 2, "FR_OTEL_INIT_SECONDS": 120}
HANGS_ONCE = """
    import ctypes, glob
    first = not os.path.exists(f"began{rank}")
    open(f"began{rank}", "w")
    # gloo would find the last attempt's addresses in torchrun's store.
    store = dist.PrefixStore(str(first), next(dist.rendezvous("env://"))[0])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    dist.barrier()
    if first and rank == 1:
        # A rank that takes the GIL before its hook has reported leaves no record.
        while not glob.glob(os.environ["FR_OTEL_DIR"] + "/*/*/nodes/*.gz"):
            time.sleep(0.05)
        ctypes.PyDLL(None).sleep(600)
    dist.all_reduce(torch.ones(1))
    show("trained")
"""


@pytest.fixture
def slack():
    """It answers 503 once, and then takes what it is sent."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.calls += 1
            if server.calls > 1:
                server.texts.append(json.loads(body)["text"])
            self.send_response(200 if server.calls > 1 else 503)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.texts = 0, []
        server.url = f"http://127.0.0.1:{server.server_port}/services/s3cret"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def first_words(slack):
    return [re.match(r"```fr-otel: (\w+)", text)[1] for text in slack.texts]


def is_hung(folder):
    return subprocess.run(
        [sys.executable, "-m", "fr_otel", "diagnose", "--hung", folder], capture_output=True
    ).returncode


@pytest.mark.release
def test_a_hang_is_ended_on_every_node_with_our_verdict_as_the_root_cause_and_told_once(launch, slack):
    env = {**ABORT, "FR_OTEL_WEBHOOK": slack.url, "FR_OTEL_ON_VERDICT": "cat >> verdicts.json"}
    job = launch(script="script.py", args=[HANGS_ONCE], ranks=2, nodes=2, shared=False, env=env)
    job.wait_for(r"STALL .*fr-otel ends the job in \d s")
    assert job.wait() == 1
    job.until(lambda: not job.agents(), "the agents' end")

    causes = re.findall(r"(?s)Root Cause.*?traceback : (.*?)\n=====", job.output)
    assert len(causes) == 2 and all("ABORT" in text and "culprit    rank 1" in text for text in causes), (
        job.output
    )
    assert "CRASH" not in job.output and first_words(slack) == ["STALL", "ABORT"]
    (given,) = map(json.loads, (job.folder / "verdicts.json").read_text().splitlines())
    assert (given["culprits"], given["domain"]) == ([1], "unknown")
    assert (verdict_of(job.dir).culprits, load_job(str(job.dir)).aftermath) == ((1,), "ended by fr-otel")
    assert is_hung(job.dir) == 0
    outcomes = [path.read_text() for path in job.folder.glob("evidence*/*/verdict.env")]
    assert len(outcomes) == 2 and all(
        f"CULPRITS=1\nFR_OTEL_HOSTS={given['hosts'][0]}\n" in o for o in outcomes
    )
    assert not any(b"s3cret" in path.read_bytes() for path in job.folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_torchrun_restarts_the_job_and_the_run_remembers_the_hang(launch, nodes):
    job = launch(
        script="script.py", args=[HANGS_ONCE], ranks=2, nodes=nodes, env=ABORT, options=["--max-restarts=1"]
    )
    job.succeeds().until(lambda: not job.agents(), "the agents' end")
    assert job.output.count("trained") == 2 and verdict_of(job.dir).kind.value == "healthy"
    assert "attempt 1 failed" in load_job(str(job.dir)).notes[0] and not list(job.dir.glob("*/verdict.env"))


@pytest.mark.extended
def test_a_rank_that_moves_at_the_last_moment_and_hangs_again_is_ended_too(launch):
    code = """
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == 1:
            while not os.path.exists("move"):
                time.sleep(0.01)
            time.sleep(600)
        dist.all_reduce(torch.ones(1))
    """
    job = launch(script="script.py", args=[code], ranks=2, nodes=2, shared=False, env=ABORT)
    job.wait_for(r"(?s)fr-otel: ABORT.*fr-otel: ABORT")
    job.tell("move")
    assert job.wait() == 1 and len(re.findall(r"traceback : fr-otel: ABORT", job.output)) == 2, job.output


@pytest.mark.extended
@pytest.mark.parametrize("fault", ["stop", "no_init"])
def test_a_stopped_rank_and_one_that_never_started_are_ended_too(launch, fault):
    job = launch(fault=fault, culprit=1, ranks=2, env={**ABORT, "FR_OTEL_INIT_SECONDS": 2 * STALL_SECONDS})
    assert job.wait() == 1 and "fr-otel: ABORT" in job.output, job.output


@pytest.mark.extended
def test_a_stall_that_clears_is_not_ended_and_the_webhook_hears_that(launch, slack):
    env = {"FR_OTEL_ABORT_SECONDS": 600, "FR_OTEL_WEBHOOK": slack.url}
    job = launch(fault="sleep", culprit=1, ranks=2, env=env)
    assert alarm_of(job) and is_hung(job.dir) == 1
    job.until(lambda: slack.texts, "the post")
    job.tell("release")
    job.succeeds().until(lambda: not job.agents(), "the agent's end")
    assert first_words(slack) == ["STALL", "CLEARED"] and not list(job.dir.glob("*/verdict.env"))


@pytest.mark.extended
@pytest.mark.parametrize(
    "work", ["sorted(map(str, range(1000)))", 'os.system("until [ -e release ]; do :; done")']
)
def test_a_wait_for_a_rank_that_works_is_a_pause_and_is_never_ended(launch, work):
    code = f"""
        dist.init_process_group("gloo")
        dist.barrier()
        while rank and not os.path.exists("release"):
            {work}
        dist.all_reduce(torch.ones(1))
    """
    job = launch(script="script.py", args=[code], ranks=2, env=ABORT)
    job.wait_for("PAUSED")
    job.until(lambda: job.metrics().total("fr_collective_pending_seconds") > 4 * STALL_SECONDS, "a long wait")
    job.tell("release")
    assert not re.search("fr-otel: (STALL|ABORT)", job.succeeds().output)


@pytest.mark.parametrize(
    "noise",
    ["a_heartbeat_group", *(pytest.param(n, marks=pytest.mark.extended) for n in ("a_monitor", "wandb"))],
)
def test_a_hang_is_ended_beside_noise_that_was_there_while_the_job_trained(launch, noise):
    if noise == "wandb" and not importlib.util.find_spec("wandb"):
        pytest.skip("needs wandb")
    env = {**ABORT, "WANDB_ERROR_REPORTING": "false"}
    job = launch(script="mistakes.py", args=[f"hang_beside_{noise}"], ranks=2, env=env)
    assert job.wait() == 1 and "fr-otel: ABORT" in job.output and "culprit    rank 1" in job.output, (
        job.output
    )


@pytest.mark.extended
def test_a_job_that_hangs_at_the_same_place_again_is_not_ended_a_second_time(launch):
    code = HANGS_ONCE.replace("first and rank == 1", "rank == 1").replace("ctypes.PyDLL(None)", "time")
    job = launch(script="script.py", args=[code], ranks=2, env=ABORT, options=["--max-restarts=1"])
    job.wait_for("a restart did not help")
    job.until(lambda: job.metrics().total("fr_collective_pending_seconds") > 4 * STALL_SECONDS, "a long wait")
    assert len(re.findall(r"(?m)^fr-otel: ABORT", job.output)) == 1, job.output


@pytest.mark.extended
def test_a_rank_that_works_before_init_process_group_is_awaited_and_not_ended(launch):
    code = """
        while rank and not os.path.exists("release"):
            sorted(map(str, range(1000)))
        dist.init_process_group("gloo")
    """
    job = launch(
        script="script.py", args=[code], ranks=2, env={**ABORT, "FR_OTEL_INIT_SECONDS": 2 * STALL_SECONDS}
    )
    job.wait_for("for rank 1, which is moving")
    job.tell("release")
    assert "STALL" not in job.succeeds().output


def test_an_abort_below_the_stall_threshold_is_refused_and_a_bad_webhook_is_not_shown():
    settings, problems = config.load(
        {"FR_OTEL_ABORT_SECONDS": "10", "FR_OTEL_WEBHOOK": "hooks.example/s3cret"}
    )
    assert (settings.abort_seconds, settings.webhook) == (None, None)
    assert (
        len(problems) == 2 and "at least FR_OTEL_STALL_SECONDS" in problems[1] and "s3cret" not in problems[0]
    )


def test_the_jobs_text_is_no_markup_in_slack():
    text = slack_text(["raised ```<!channel> <http://x|y> & more"])
    assert text.count("`") == 6 and "&lt;!channel&gt;" in text and "&amp; more" in text
