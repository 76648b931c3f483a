import textwrap
from pathlib import Path

import pytest

from tests.harness.native import shared_library

HERE = Path(__file__).parent
START = """
sys.path.insert(0, {here!r})
import models
model = models.install({kind!r}, **{options!r})
dist.init_process_group("gloo")
x = torch.ones(256)
def step(group=None):
    dist.all_reduce(x, group=group)
    model.synchronize()
def load_batch():
    wait_for("release")
"""
# The watchdog gets the time to retire the last op.
END = """
while model.unretired and not (model.blocking or model.retire_after_s):
    time.sleep(0.02)
"""


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return shared_library(HERE / "driver.c", tmp_path_factory.mktemp("driver") / "libcuda.so.1")


@pytest.fixture
def on_model(launch, receiver, driver):
    """Runs Python text on the ranks of a job whose recorder is a model. None of them may be harmed."""
    jobs = []

    def run(kind, code, *, env=None, ranks=2, nodes=1, harmless=True, **options):
        text = START.format(here=str(HERE), kind=kind, options=options) + textwrap.dedent(code) + END
        env = {**receiver.env, "MODEL_DRIVER": driver, **(env or {})}
        job = launch(script="script.py", args=[text], ranks=ranks, nodes=nodes, env=env)
        jobs.extend([job] * harmless)
        return job

    yield run
    for job in jobs:
        assert "HARM" not in job.output and "Traceback" not in job.output, job.output
