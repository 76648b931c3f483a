"""Looks at a job's local ranks twice, and makes a Job of what it saw."""

import linecache
import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from fr_otel import config
from fr_otel.agent.ranks.movement import Movement, Signs
from fr_otel.agent.ranks.source_blocks import blocks_around, branches_around
from fr_otel.commands.attach.discovery import LocalJob, Process
from fr_otel.commands.attach.numbering import number
from fr_otel.diagnosis.stacks import in_distributed, users_frames
from fr_otel.host import processes
from fr_otel.host.ras import RasReport, ask_ras
from fr_otel.host.usage import Usage, usage
from fr_otel.model.errors import InputError
from fr_otel.model.history import Branch
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import Block, Child, GroupView, Job, Limits, RankSnapshot, RankState, Source
from fr_otel.sources.stacks import nccl_counts
from fr_otel.sources.stacks.spy import Look, find_py_spy, how_to_get_ptrace, look_at
from fr_otel.sources.stacks.waits import with_waits

T = TypeVar("T")

_MOST_CHILDREN = 16
_LOOK_S, _RAS_S, _SOURCE_S = 6.0, 4.0, 1.0
# Over less than this, one slice of CPU time would pass for work.
_LEAST_WINDOW_S = 2.0
# gloo's thread may wake a few times for other reasons. In a job that runs, it does with every op.
_FEW_SLEEPS = 4
# Calls that have no Python frame of their own.
_WAITS_FOR_AN_OP = re.compile(r"\b(work|handle|req|request|fut|future)\w*\.wait\(|async_op=True\)\.wait\(")
_WAITS_FOR_THE_GPU = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(")
_DOES_NOT = re.compile(r"\b(sleep|open|input|read|readline|acquire|flock|recv)\(")


class _SourceLines(NamedTuple):
    blocks: tuple[Block, ...] = ()
    waits: bool | None = None
    branches: tuple[Branch, ...] = ()


def _all_at_once(tasks: Mapping[int, Callable[[], T]], within_s: float, width: int) -> dict[int, T]:
    """Runs the tasks on threads, and returns the results that come in time. A task may block for good."""
    results: dict[int, T] = {}
    queue = iter(tasks.items())

    def work() -> None:
        for key, task in queue:
            results[key] = task()

    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(width, len(tasks)))]
    deadline = time.monotonic() + within_s
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return dict(results)


def _look_at_all(program: str, pids: Iterable[int]) -> dict[int, Look]:
    tasks = {pid: partial(look_at, program, pid) for pid in pids}
    looks = _all_at_once(tasks, _LOOK_S, width=16)
    return {pid: looks.get(pid, Look(error="py-spy did not answer in time")) for pid in tasks}


def _source_lines(stack: tuple[Frame, ...], backend: str) -> _SourceLines:
    frame = stack[0]
    is_file = os.path.isfile(frame.file) and os.path.getsize(frame.file) < 1 << 22
    line = linecache.getline(frame.file, frame.line) if is_file else ""
    waits = _WAITS_FOR_AN_OP.search(line) or (backend == "nccl" and _WAITS_FOR_THE_GPU.search(line))
    is_known = True if waits else False if _DOES_NOT.search(line) else None
    return _SourceLines(blocks_around(stack), is_known, branches_around(users_frames(stack)))


def _moved(first: Look, last: Look, backend: str) -> bool:
    """Returns whether the rank has moved. One that runs is often seen at one line, so more is compared."""
    woke = backend == "gloo" and last.sleeps - first.sleeps > _FEW_SLEEPS and in_distributed(last.stack)
    return first.stack != last.stack or first.variables != last.variables or woke


class _Observation:
    """Two looks at every rank and its children, with what each rank has used and NCCL's report."""

    def __init__(self, job: LocalJob, interval_s: float) -> None:
        program = find_py_spy()
        if program is None:
            raise InputError("attach reads the ranks' stacks with py-spy: pip install py-spy")
        self.reports: list[RasReport] = []
        # The newest come first: a loader's workers are made anew for each epoch.
        self.children = {p.pid: sorted(p.children, reverse=True)[:_MOST_CHILDREN] for p in job.processes}
        pids = [*job.pids, *(pid for own in self.children.values() for pid in own)]
        asking = threading.Thread(target=self._ask_ras, args=(job.pids, interval_s), daemon=True)
        asking.start()
        began = time.monotonic()
        self.first = _look_at_all(program, pids)
        if all(self.first[pid].denied for pid in job.pids):
            raise InputError(how_to_get_ptrace(program, job.pids[0], job.processes[0].uid))
        self._samples = [self._sample(job.pids)]
        time.sleep(interval_s)
        self._samples.append(self._sample(job.pids))
        self.between_s = time.monotonic() - began
        self.last = _look_at_all(program, (pid for pid in pids if self.first[pid].stack or pid in job.pids))
        asking.join(max(0.0, began + 2 * _RAS_S + interval_s / 2 - time.monotonic()))

    def _sample(self, pids: list[int]) -> dict[int, tuple[Usage | None, float]]:
        return {pid: (usage(pid, self.first[pid].thread or pid), time.monotonic()) for pid in pids}

    def with_movement(self, snapshot: RankSnapshot, pid: int, store_port: int | None) -> RankSnapshot:
        """Adds the rank's movement as the agent would. Coming to another function counts too."""
        first, last = self.first[pid], self.look(pid)
        (_, began), (_, ended) = samples = [sample[pid] for sample in self._samples]
        movement = Movement(max(ended - began, _LEAST_WINDOW_S), store_port, began)
        ran_at = ended if (first.stack, first.variables) != (last.stack, last.variables) else -math.inf
        for used, at in samples:
            movement.see(used, Signs(last.thread or pid, stack=last.stack, ran_python_at=ran_at), at)
        callers = [[frame.function for frame in users_frames(look.stack)] for look in (first, last)]
        if not movement.work and first.stack and callers[0] != callers[1]:
            movement.work = "it has gone on to another function"
        if movement.work:
            return movement.added_to(snapshot, 0.0)
        return replace(movement.added_to(snapshot, math.inf), idle_s=self.between_s)

    def _ask_ras(self, pids: list[int], interval_s: float) -> None:
        began = time.monotonic()
        for _ in range(2 if config.load(os.environ)[0].ras else 0):
            if (report := ask_ras(pids, _RAS_S)) is None:
                return
            self.reports.append(report)
            time.sleep(max(0.0, began + interval_s - time.monotonic()))

    def look(self, pid: int) -> Look:
        last = self.last.get(pid)
        return last if last and last.stack else self.first[pid]

    def unchanged_s(self, pid: int, backend: str = "") -> float | None:
        first, last = self.first[pid], self.last.get(pid)
        if not (first.stack and last and last.stack):
            return None
        return 0.0 if _moved(first, last, backend) else self.between_s


def _snapshot(process: Process, rank: int, seen: _Observation, source: _SourceLines) -> RankSnapshot:
    pid, look, host = process.pid, seen.look(process.pid), socket.gethostname()
    kernel = processes.kernel_view(pid, look.thread or pid)
    children = (
        Child(
            one,
            processes.name_of(one),
            seen.look(one).stack,
            seen.unchanged_s(one),
            processes.kernel_view(one, one),
        )
        for one in seen.children[pid]
    )
    snapshot = RankSnapshot(
        rank,
        RankState.STOPPED if kernel.state in ("T", "t") else RankState.RUNNING,
        host,
        pid,
        host,
        groups=(GroupView("0", "default_pg", process.backend),) if process.backend else (),
        stack=look.stack,
        stack_source="py-spy" if look.stack else None,
        stack_unchanged_s=seen.unchanged_s(pid, process.backend),
        notes=(f"no stack: {look.error}",) if look.error else (),
        in_distributed=source.waits,
        pod=process.place.attributes.get("k8s.pod.name"),
        exiting=look.exiting and not in_distributed(look.stack),
        blocks=source.blocks,
        branches=source.branches,
        kernel=kernel,
        children=tuple(children),
    )
    port = process.environ.get("MASTER_PORT", "")
    return seen.with_movement(snapshot, pid, int(port) if port.isdecimal() else None)


def _gone(job: LocalJob, ranks: Iterable[int]) -> list[RankSnapshot]:
    """Returns the ranks that their launcher has started on this host, and whose processes have ended."""
    started = {rank for process in job.processes for rank in process.place.local_ranks or ()}
    host = socket.gethostname()
    return [RankSnapshot(rank, RankState.ENDED, host, node=host) for rank in sorted(started - set(ranks))]


def observe(job: LocalJob, interval_s: float) -> Job:
    seen = _Observation(job, interval_s)
    looks = {pid: seen.look(pid) for pid in job.pids}
    if not any(look.stack for look in looks.values()):
        raise InputError(f"py-spy could read no rank of {job.line}\n{looks[job.pids[0]].error}")
    reports = seen.reports[:2]
    by_nccl = nccl_counts.local_ranks(reports[-1], job.pids) if reports else {}
    numbers = number(job.processes, looks, by_nccl)
    size = numbers.world_size or max(*numbers.ranks.values(), 0) + 1
    notes = [numbers.note] if numbers.note else []

    tasks = {
        p.pid: partial(_source_lines, looks[p.pid].stack, p.backend)
        for p in job.processes
        if looks[p.pid].stack
    }
    sources = _all_at_once(tasks, _SOURCE_S, width=1)
    ranks = [
        _snapshot(process, numbers.ranks[process.pid], seen, sources.get(process.pid, _SourceLines()))
        for process in job.processes
    ]
    if numbers.ranks == {process.pid: process.place.rank for process in job.processes}:
        ranks += _gone(job, numbers.ranks.values())
    if len(reports) == 2 and by_nccl in ({}, numbers.ranks):
        size = numbers.world_size or max(size, nccl_counts.largest_size(reports[1]))
        ranks = nccl_counts.with_counts(ranks, reports[0], reports[1], size, seen.between_s)
    elif any(process.backend == "nccl" for process in job.processes) and len(ranks) < size:
        notes.append("NCCL's RAS gave no report on the other nodes; that needs NCCL 2.28.7 or later")
    # An op that stood still between the two looks counts as stuck.
    limits = Limits(stall_s=seen.between_s / 2, init_s=seen.between_s / 2)
    seen_job = Job(
        tuple(sorted(ranks, key=lambda rank: rank.rank)),
        size,
        job.processes[0].place.job_id,
        limits=limits,
        partial=len(ranks) < size,
        notes=tuple(notes),
        source=Source.STACKS,
    )
    return with_waits(seen_job)
