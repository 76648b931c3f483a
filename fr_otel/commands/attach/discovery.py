"""Finds the ranks on this host, and which job each belongs to, from /proc alone."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

from fr_otel.host import proc
from fr_otel.host.processes import children_by_parent
from fr_otel.launchers import Place, find_place
from fr_otel.model.errors import InputError
from fr_otel.scrub import scrubbed

# The threads that a process group starts. They also show a rank whose launcher has set no variable.
_BACKENDS = {"nccl": re.compile(r"pt_nccl_"), "gloo": re.compile(r"pt_gloo_|gloo_tcp_loop")}
_PYTHON = re.compile(r"(^|/)(python|pypy)[\d.t]*( \(deleted\))?$")
_AGENT = "fr_otel/agent/boot.py"


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    parent: int
    uid: int
    command: str
    # As it was when the process began: /proc lacks what a script has set since.
    environ: Mapping[str, str]
    place: Place
    backend: str
    # Its descendants that are no ranks, such as a DataLoader's workers.
    children: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class LocalJob:
    processes: tuple[Process, ...]

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self.processes]

    @property
    def line(self) -> str:
        first, count = self.processes[0], len(self.processes)
        return f"pid {first.pid}, {count} {'rank' if count == 1 else 'ranks'}: {scrubbed(first.command, 120)}"


def command_of(pid: int) -> str:
    return proc.text(pid, "cmdline").replace("\0", " ").strip()


def _backend(pid: int) -> str:
    names = " ".join(proc.text(pid, "task", thread, "comm") for thread in proc.numbers(pid, "task"))
    return next((backend for backend, threads in _BACKENDS.items() if threads.search(names)), "")


def _candidate(pid: int, parent: int) -> Process | None:
    """Returns the process if it has a process group, or is a Python that a launcher has given a rank."""
    backend, uid = _backend(pid), proc.owner(pid)
    if uid is None or not (backend or _PYTHON.search(proc.link(pid, "exe"))):
        return None
    environ = proc.environment(pid)
    place, command = find_place(environ), command_of(pid)
    if not backend:
        # Slurm and MPI give a rank to any program.
        for_torch = place.rank is not None and ("RANK" in environ or "libtorch" in proc.text(pid, "maps"))
        if not for_torch or _AGENT in command:
            return None
    return Process(pid, parent, uid, command, environ, place, backend)


def _descendants(pid: int, children: Mapping[int, list[int]]) -> Iterator[int]:
    below = list(children.get(pid, ()))
    while below:
        yield (child := below.pop())
        below += children.get(child, ())


def _ranks(children: Mapping[int, list[int]]) -> list[Process]:
    found = {
        pid: process
        for parent, pids in children.items()
        for pid in pids
        if pid != os.getpid() and (process := _candidate(pid, parent))
    }
    ranks: dict[int, Process] = {}
    helpers: set[int] = set()
    for pid, process in found.items():
        below = [found[one] for one in _descendants(pid, children) if one in found]
        launches = any(one.backend or one.place != process.place for one in below)
        if process.backend or not launches:
            ranks[pid] = process
            helpers |= {one.pid for one in below if not one.backend and one.place == process.place}
    kept = ranks.keys() - helpers
    # Lightning's first rank starts the other ranks.
    tree = {pid: [one for one in below if one not in kept] for pid, below in children.items()}

    def with_children(process: Process) -> Process:
        own = (pid for pid in _descendants(process.pid, tree) if _AGENT not in command_of(pid))
        return replace(process, children=tuple(sorted(own)))

    return [with_children(ranks[pid]) for pid in sorted(kept)]


def job_key(process: Process) -> tuple[Hashable, ...] | None:
    """Returns what all ranks of a job share on any host, or None if its launcher has set nothing."""
    place, port = process.place, process.environ.get("MASTER_PORT")
    if port is None and (place.job_id is None or place.rank is None):
        return None
    return place.job_id, port, place.world_size or process.environ.get("WORLD_SIZE"), place.restarts


def _jobs(ranks: list[Process]) -> list[LocalJob]:
    keys = {
        p.pid: (p.uid, p.environ.get("MASTER_ADDR"), key) if (key := job_key(p)) else (p.uid, p.parent)
        for p in ranks
    }
    for process in ranks:
        if process.parent in keys:
            keys[process.parent] = keys[process.pid]
    jobs = defaultdict(list)
    for process in ranks:
        jobs[keys[process.pid]].append(process)
    return [LocalJob(tuple(processes)) for processes in jobs.values()]


def find_job(pid: int | None) -> LocalJob:
    """Returns the job that `pid` launched, is a rank of, or is a rank's child in; or else the only job."""
    children = children_by_parent()
    jobs = _jobs(_ranks(children))
    if pid is None:
        jobs = [job for job in jobs if job.processes[0].uid == os.getuid()] or jobs if os.getuid() else jobs
    elif proc.owner(pid) is None:
        raise InputError(f"there is no process {pid} on this host")
    else:
        near = {pid, *_descendants(pid, children)}
        jobs = [job for job in jobs if any(p.pid in near or pid in p.children for p in job.processes)]
    if not jobs:
        where = "on this host" if pid is None else f"under pid {pid} ({scrubbed(command_of(pid), 80)})"
        raise InputError(
            f"no rank of a distributed PyTorch job runs {where}\n"
            "run this on a node of the job, as its user or root, and inside its container if it has one"
        )
    if len(jobs) > 1:
        lines = (f"  {job.line}" for job in jobs)
        raise InputError(
            "\n".join([f"{len(jobs)} jobs run here; choose one with `fr-otel attach PID`", *lines])
        )
    return jobs[0]
