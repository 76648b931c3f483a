"""A trainer and a server that run side by side in one folder, each with a log of its own."""

from tests.harness.jobs import JOBS
from tests.harness.waiting import free_port


def start_worlds(launch, scene, env=None, roles=("trainer", "server"), **env_of_role):
    """Returns a Job for each role. They share the socket folder of a host, but no run and no evidence."""
    port, jobs = free_port(), []
    for role in roles:
        job = launch.prepare({**(env or {}), **env_of_role.get(role, {})})
        if jobs:
            job.env["TMPDIR"], job.folder = jobs[0].env["TMPDIR"], jobs[0].folder
        jobs.append(job.torchrun([JOBS / "worlds.py", role, scene, port], ranks=2))
    return jobs


def pid_of(job, rank):
    return int(job.wait_for(rf"(?:trainer|server) {rank} has pid (\d+)")[1])
