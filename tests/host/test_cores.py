"""Which cores a real job's agent runs on."""

import contextlib
import os

import pytest

CORES = os.sched_getaffinity(0)
PINS = """
cores = os.sched_getaffinity(0)
os.sched_setaffinity(0, {min(cores)})
dist.init_process_group("gloo")
wait_for("spread")
os.sched_setaffinity(0, cores - {min(cores)} if rank else {min(cores)})
wait_for("swap")
os.sched_setaffinity(0, {max(cores)})
wait_for("finish")
dist.destroy_process_group()
"""


def cores_of_threads(pid):
    found = set()
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(ProcessLookupError):
            found.add(frozenset(os.sched_getaffinity(int(thread))))
    return found


@pytest.mark.extended
@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_the_agent_keeps_off_the_cores_of_pinned_ranks_unless_they_have_all(launch):
    job = launch(script="script.py", args=[PINS], ranks=2)
    agent = job.agent()
    for cores, then in [(CORES - {min(CORES)}, "spread"), (CORES, "swap"), (CORES - {max(CORES)}, "finish")]:
        job.until(lambda cores=cores: cores_of_threads(agent) == {frozenset(cores)}, f"the agent on {cores}")
        job.tell(then)
    job.succeeds()
