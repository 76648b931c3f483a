"""Secrets in a job's text reach nothing that fr-otel sends, says or saves."""

import gzip
import http.server
import json
import re
import subprocess
import sys
import threading

import pytest

from tests.harness import logs
from tests.harness.jobs import clean_environ, scrape

URL = "https://bucket.example/ckpt.pt?X-Amz-Signature=CANARY_SIGNED"
# Each secret is put together at run time, since the job's own traceback shows its source.
LEAKS = """
    import subprocess, threading
    from urllib.parse import urlsplit
    import fr_otel
    secret = "CANA" + "RY"
    dist.init_process_group("gloo")
    group = dist.new_group(group_desc=f"token={secret}")

    def train():
        dist.all_reduce(torch.ones(1), group=group)
        if rank == 1:
            with fr_otel.expected_wait(f"{'.' * 60} s3://me:{secret * 10}@bucket"):
                wait_for("declared")
        dist.all_reduce(torch.ones(1), group=group)
        if rank == 1:
            try:
                raise OSError(f"403 for https://bucket.example/ckpt.pt?X-Amz-Signature={secret}")
            except OSError:
                wait_for("release")
        dist.all_reduce(torch.ones(1), group=group)

    thread = threading.Thread(target=train, name=f"password={secret}")
    thread.start()
    if rank == 0:
        wait_for("read")
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        os.mkdir("store")
        for number, key in enumerate(key for key in store.list_keys() if "fr_otel" in key):
            with open(f"store/{number}", "wb") as file:
                file.write(store.compare_set(key, "?", "?"))
        show("the store is read")
    thread.join()
    done = torch.zeros(1)
    while not done:
        time.sleep(0.1)
        done += os.path.exists("crash")
        dist.all_reduce(done)
    if rank == 1:
        command = ["false", f"Authorization: Bearer {secret}", os.environ["MY_API_KEY"]]
        subprocess.run([*command, f"postgres://me:{secret * 200}@db"], check=True)
    dist.barrier()
"""


@pytest.fixture
def webhook():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.texts.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.texts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def fr_otel(*arguments, env=None):
    command = [sys.executable, "-m", "fr_otel", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=env or clean_environ())
    assert done.returncode in (0, 1), done.stderr
    return done.stdout + done.stderr


def contents(folder):
    def unpacked(data):
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data

    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return repr([unpacked(path.read_bytes()) for path in files])


def test_a_real_jobs_secrets_are_hidden_everywhere_and_the_rest_is_told(launch, receiver, webhook):
    env = {
        **receiver.env,
        "FR_OTEL_WEBHOOK": f"http://127.0.0.1:{webhook.server_port}/",
        "FR_OTEL_ON_VERDICT": "cat >> verdicts.json",
        "MY_API_KEY": "CANARY_VARIABLE",
    }
    job = launch(script="script.py", args=[LEAKS], ranks=2, nodes=2, shared=False, env=env)
    second = job.folder / "evidence-1"
    job.until(lambda: "s3://***" in contents(second), "the reason of the expected wait")
    job.tell("declared")
    job.wait_for("STALL")
    job.tell("read")
    job.wait_for("the store is read")
    threads = fr_otel("inspect", "stacks", "--json", env=job.env)
    metrics = repr(list(map(scrape, job.metrics_urls)))
    job.tell("release")
    job.wait_for("CLEARED")
    job.tell("crash")
    assert job.wait() == 1
    job.until(lambda: "CalledProcessError" in repr(webhook.texts), "the crash's message")
    job.scraped = True
    job.settles()

    told = {
        "webhook": repr(webhook.texts),
        "command": (job.folder / "verdicts.json").read_text(),
        "OTLP": repr((receiver.spans, receiver.logs, receiver.points)),
        "store": contents(job.folder / "store"),
        "log": "\n".join(job.said),
        "folder": contents(job.dir) + contents(second),
        "report": fr_otel("report", second, "-o", "-"),
        "diagnosis of the log": fr_otel("diagnose", job.log, env=job.env),
        "inspect": threads,
        "metrics": metrics,
    }
    for place, text in told.items():
        assert not re.findall(".{0,80}CANA", text), place
        assert "***" in text, place
    assert "ckpt.pt?X-Amz-Signature=***" in told["store"] and "password=***" in threads
    assert "'Authorization: Bearer ***', '***', 'postgres://***" in told["log"]


@pytest.mark.parametrize("padding", [0, 3960])
def test_a_secret_in_a_log_is_in_neither_the_diagnosis_nor_its_quotes(tmp_path, padding):
    path = tmp_path / "job.out"
    path.write_text("\n".join(logs.crash(exception=f"OSError: 403 for {URL} {'x' * padding} {URL}")))
    found = fr_otel("diagnose", path, "--json")

    assert json.loads(found)["culprits"] == [2] and "ckpt.pt?X-Amz-Signature=***" in found
    assert "CANARY" not in found + fr_otel("report", path, "-o", "-")
