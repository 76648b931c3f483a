import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.harness.servers import REPO, program
from tests.harness.waiting import free_port

SCRIPT = REPO / "deploy/example/until-scraped.sh"


def start(code, port):
    env = {
        **os.environ,
        "OTEL_EXPORTER_PROMETHEUS_HOST": "127.0.0.1",
        "OTEL_EXPORTER_PROMETHEUS_PORT": str(port),
    }
    return subprocess.Popen([SCRIPT, sys.executable, "-uc", code], env=env, stdout=subprocess.PIPE, text=True)


def test_shellcheck_accepts_it():
    done = subprocess.run([program("shellcheck"), SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("code", "status"), [("pass", 0), ("exit(7)", 7), ("import os; os.kill(os.getpid(), 9)", 137)]
)
def test_it_ends_with_the_launchers_status(code, status):
    with start(code, free_port()) as wrapper:
        assert wrapper.wait(15) == status


def test_sigterm_reaches_the_launcher_which_gets_its_time_to_clear_up():
    code = (
        "import signal, time\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); print('ready')\n"
        "signal.sigwait([signal.SIGTERM]); time.sleep(0.2); exit(5)"
    )
    with start(code, free_port()) as wrapper:
        assert wrapper.stdout.readline() == "ready\n"
        wrapper.send_signal(signal.SIGTERM)
        assert wrapper.wait(15) == 5


def test_it_stays_for_as_long_as_the_agents_port_is_open():
    with socket.create_server(("127.0.0.1", 0)) as agent, start("exit(3)", agent.getsockname()[1]) as wrapper:
        agent.settimeout(60)
        for _ in range(2):
            agent.accept()[0].close()
        assert wrapper.poll() is None
        agent.close()
        assert wrapper.wait(15) == 3
