"""Beside torch's own debug server."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.harness.jobs import scrape
from tests.harness.waiting import free_port

JOB = """
import socket, socketserver
from torch.distributed import debug
from torch.distributed.debug._debug_handlers import default_handlers
from fr_otel.debug_handler import VerdictHandler

# torch binds every interface.
worker_server, bind = debug._WorkerServer, socketserver.TCPServer.server_bind
debug._WorkerServer = lambda _, port: worker_server("127.0.0.1", port)
socket.gethostname = lambda: "127.0.0.1"
def bind_loopback(server):
    host = "::ffff:127.0.0.1" if server.address_family == socket.AF_INET6 else "127.0.0.1"
    server.server_address = host, server.server_address[1]
    bind(server)
socketserver.TCPServer.server_bind = bind_loopback

show("rank", rank, "has pid", os.getpid())
dist.init_process_group("gloo")
handlers = [*default_handlers(), VerdictHandler()]
debug.start_debug_server(
    PORT, handlers=handlers, start_method="fork", dump_dir="dumps", dump_interval=1, enabled_dumps={"fr_otel"}
)
dist.all_reduce(torch.ones(1))
show("rank", rank, "is training")
rank == 2 and wait_for("release")
dist.all_reduce(torch.ones(1))
"""


def start(launch, on):
    port = free_port()
    job = launch(script="script.py", args=[JOB.replace("PORT", str(port))], env={"FR_OTEL": on})
    job.until(lambda: job.output.count("is training") == 4, "the hang")

    def answers():
        try:
            return scrape(f"http://127.0.0.1:{port}/")
        except OSError:
            return None

    job.until(answers, "the debug server")
    return job, f"http://127.0.0.1:{port}"


def diagnose(job, url):
    command = [sys.executable, "-m", "fr_otel", "diagnose", url, "--json"]
    done = subprocess.run(command, env=job.env, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_both_run_and_the_verdict_is_on_its_page_and_in_its_dumps(launch):
    job, url = start(launch, "1")
    job.wait_for(r"rank 2 \(.*never entered all_reduce #2")

    assert "/fr_otel" in scrape(url)
    job.until(lambda: "never entered all_reduce #2" in scrape(f"{url}/fr_otel"), "the verdict's page")
    job.until(
        lambda: any("never entered" in f.read_text() for f in job.folder.glob("dumps/fr_otel*")), "a dump"
    )
    assert "wait_for" in scrape(f"{url}/stacks")


@pytest.mark.extended
def test_diagnose_reads_a_job_without_fr_otel_through_it_also_when_a_rank_does_not_answer(launch):
    job, url = start(launch, None)
    found = diagnose(job, url)
    assert (found["verdict"], found["culprits"], found["missing"]) == ("absent", [2], [])
    command = [sys.executable, "-m", "fr_otel", "top", "--once", url]
    assert "never entered" in subprocess.check_output(command, env=job.env, text=True)

    os.kill(job.pid_of(1), signal.SIGSTOP)
    found = diagnose(job, url)
    assert (found["culprits"], found["missing"]) == ([2], [1])
