"""`fr-otel demo`, run as a newcomer would: outside the checkout, with nothing else set up."""

import contextlib
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.views.scenes import fr_otel

DEMO = [sys.executable, "-m", "fr_otel", "demo"]


def processes_in(folder):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [entry.name] if (entry / "cwd").readlink().is_relative_to(folder) else []
    return found


def test_it_shows_a_late_rank_then_a_hang_and_sends_to_the_users_endpoint(launch, receiver):
    job = launch.prepare(receiver.env).run(DEMO)
    assert job.wait(timeout=280) == 0, job.output
    shown = job.output
    assert processes_in(job.folder) == []

    bars = {int(rank): bar.count("#") for rank, bar in re.findall(r"rank (\d) all_reduce +\|(.*)\|", shown)}
    assert sorted(bars) == [0, 1, 2, 3] and min(bars, key=bars.get) == 2
    assert len(re.findall(r'fr_collective_wait_seconds_total\{rank="\d"\} \d', shown)) == 4
    assert "ABSENT rank 3: in load_batch" in shown
    assert 'fr_collective_pending_seconds{rank="3"} 0.00' in shown
    assert re.search(r"STALL  demo.*\n(    .*\n)?  culprit +rank 3 .* never entered", shown)

    assert re.search(r"(?s)ABORT  demo.*resumed from the checkpoint of step 28", shown)

    assert set(re.findall(r"trace (\w{32}), collective", shown)) <= receiver.traces().keys()
    assert f"The {len(receiver.spans + receiver.attempt_spans)} spans were also sent" in shown
    assert receiver.latest("fr_world_size")
    assert any("STALL" in log.text for log in receiver.logs)

    assert "never entered all_reduce #31" in (job.folder / "fr-otel-demo/report.html").read_text()
    assert (
        "rank 3" in fr_otel("diagnose", "fr-otel-demo", "--attempt=1", cwd=job.folder).stdout.splitlines()[1]
    )


@pytest.mark.extended
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process(launch, number):
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    job = launch.prepare().run(["env", "--default-signal=INT", *DEMO])
    job.wait_for("One rank is late", timeout=280)
    job.launchers[0].send_signal(number)
    assert job.wait() == 130
    assert processes_in(job.folder) == []


def test_without_torch_it_says_what_to_install(tmp_path):
    result = fr_otel("demo", cwd=tmp_path)
    assert result.returncode == 2 and "pip install torch" in result.stderr
    assert not list(tmp_path.iterdir())


def test_it_never_replaces_the_users_own_script(launch):
    job = launch.prepare()
    (job.folder / "train.py").write_text("mine")
    assert job.run([*DEMO, "-o", "."]).wait() == 2
    assert "has other files in it" in job.output
    assert (job.folder / "train.py").read_text() == "mine"


def test_a_broken_torch_is_an_error_that_shows_its_cause(launch, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise RuntimeError('libtorch is missing')")
    job = launch.prepare({"PYTHONPATH": tmp_path}).run(DEMO)
    assert job.wait() == 2
    assert "libtorch is missing" in job.output
