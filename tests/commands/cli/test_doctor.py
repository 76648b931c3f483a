"""`fr-otel doctor` on a sound set-up and on broken ones."""

import json
import socket
import subprocess
import sys

from tests.harness.waiting import free_port


def doctor(launch, env, *flags):
    command = [sys.executable, "-m", "fr_otel", "doctor", *flags]
    return subprocess.run(command, env=launch.prepare(env).env, capture_output=True, text=True)


def test_on_a_sound_set_up_it_sends_a_span_and_hides_secrets(launch, receiver):
    address = receiver.url.replace("//", "//user:hunter2@")
    done = doctor(launch, {"OTEL_EXPORTER_OTLP_ENDPOINT": address, "OTEL_EXPORTER_OTLP_HEADERS": "k=hunter2"})

    assert done.returncode == 0, done.stdout
    (span,) = receiver.spans
    assert span.trace_id in done.stdout
    assert "OTEL_EXPORTER_OTLP_HEADERS" in done.stdout and "hunter2" not in done.stdout + done.stderr


def test_each_failure_comes_with_its_fix(launch, tmp_path):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {
            "FR_OTEL": None,
            "FR_OTEL_STALL_SECONDS": "soon",
            "FR_OTEL_DIR": tmp_path / "file/runs",
            "TORCH_DEVICE_BACKEND_AUTOLOAD": 0,
            "TORCH_FR_BUFFER_SIZE": 0,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}",
            "OTEL_EXPORTER_PROMETHEUS_PORT": taken.getsockname()[1],
        }
        done = doctor(launch, env, "--json")

    bad = [check for check in json.loads(done.stdout)["checks"] if check["status"] in ("fail", "warn")]
    assert done.returncode == 1
    wanted = {"switch", "settings", "activation", "recorders", "endpoint", "port", "folder"}
    assert {check["check"] for check in bad} - {"py-spy"} == wanted
    assert all(check["fix"] for check in bad)
