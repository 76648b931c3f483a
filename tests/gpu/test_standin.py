"""The stand-in does not flatter us: it spins where CUDA and NCCL do, and runs what they run."""

import os
from pathlib import Path

import pytest

from tests.gpu.scripts import on_standin_only

pytestmark = [pytest.mark.gpu, on_standin_only]


def threads_that_spin(pid):
    """Returns a function that gives the threads which have used 0.2 s of CPU since, and hardly slept."""
    sleeps = {}

    def look():
        found = set()
        for task in Path(f"/proc/{pid}/task").iterdir():
            status = dict(line.split(":", 1) for line in (task / "status").read_text().splitlines())
            cpu_s = int((task / "stat").read_text().split(")")[-1].split()[11]) / os.sysconf("SC_CLK_TCK")
            slept = int(status["voluntary_ctxt_switches"])
            first_cpu_s, first_slept = sleeps.setdefault(task.name, (cpu_s, slept))
            if cpu_s - first_cpu_s >= 0.2 and slept - first_slept < 50:
                found.add(int(task.name))
        return found

    return look


def test_a_host_that_waits_for_an_op_spins_and_so_does_the_proxy(on_gpus):
    code = "step(); absent(1); dist.all_reduce(x); show('waits', os.getpid()); x[0].item()"
    job = on_gpus(code, FR_OTEL=None, STANDIN_SPIN=None)
    pid = int(job.wait_for(r"waits (\d+)")[1])
    look = threads_that_spin(pid)
    job.until(lambda: len(found := look()) == 2 and pid in found, "two spinning threads")
    job.tell("release")
    job.succeeds()


def test_a_communicator_orders_its_kernels_across_streams(on_gpus):
    code = """
    step()
    with torch.cuda.stream(torch.cuda.Stream()):
        rank and busy_kernel(0.5)
        dist.all_reduce(x)
    dist.all_reduce(x[:4]); torch.cuda.synchronize()
    """
    on_gpus(code, FR_OTEL=None).succeeds()
