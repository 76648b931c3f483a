"""Reads a running job through torch's debug server.

One dump of a running job always has ops open. So the job is looked at again, and only what has not moved
in between counts as waiting.
"""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from fr_otel import config
from fr_otel.model.errors import InputError
from fr_otel.model.record import Frame, Record, Status
from fr_otel.model.snapshot import Job, Limits, RankSnapshot, RankState
from fr_otel.recorder.context import frames
from fr_otel.sources.debug_server.api import Failure, Workers, worker_addresses
from fr_otel.sources.dumps.job import job_from_bytes
from fr_otel.text import duration, printable, ranks_in_words

_GAP_S = 2.0
_MOST_PATIENCE_S = 30.0
_NCCL = "dump_nccl_trace_json"
# From torch 2.16 each back end has a recorder of its own. Earlier releases ignore the name, and give gloo's.
_NCCL2 = "fr_trace_json?backend=nccl2"
_REQUESTS = ("fr_trace_json", _NCCL, _NCCL2, "torchcomms_fr_trace_json")
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}) in (.*)$', re.MULTILINE)
_HOLDS_SOMETHING = re.compile(rb'"(record_id|last_enqueued_collective)"')


class _Look(NamedTuple):
    job: Job
    at: float
    at_ns: int
    empty: bool


class _Reader:
    def __init__(self, workers: Workers, world_size: int | None) -> None:
        self._workers = workers
        self._world_size = world_size
        self._requests = list(_REQUESTS)

    def nccl_stands_still(self) -> bool | None:
        """Returns whether some rank's counters stand still, or None without NCCL. It makes no CUDA call."""
        request = f"{_NCCL}?includecollectives=false"
        first = self._workers.ask(request)
        used = [rank for rank, a in first.items() if isinstance(a, bytes) and _HOLDS_SOMETHING.search(a)]
        if not used:
            return None
        time.sleep(_GAP_S)
        second = self._workers.ask(request)
        return any(first[rank] == second.get(rank) for rank in used)

    def spare_nccl(self) -> None:
        self._requests[self._requests.index(_NCCL)] += "?includecollectives=false"

    def look(self, history: bool) -> _Look:
        at, at_ns = time.monotonic(), time.time_ns()
        dumps: dict[int, list[bytes]] = {}
        for request in list(self._requests):
            answers = {r: a for r, a in self._workers.ask(request).items() if isinstance(a, bytes)}
            if request == _NCCL2:
                answers = {rank: dump for rank, dump in answers.items() if b'"nccl2:' in dump}
            if not answers:
                self._requests.remove(request)
            for rank, dump in answers.items():
                dumps.setdefault(rank, []).append(dump)
        if not dumps:
            raise InputError("no rank gave its Flight Recorder")
        # A recorder that the job does not use gives an empty dump.
        used = {
            rank: [d for d in own if _HOLDS_SOMETHING.search(d)] or own[:1] for rank, own in dumps.items()
        }
        job = job_from_bytes(
            {**dict.fromkeys(self._workers.failed, ()), **used}, world_size=self._world_size, history=history
        )
        return _Look(job, at, at_ns, not any(_HOLDS_SOMETHING.search(own[0]) for own in used.values()))

    def stacks(self) -> dict[int, tuple[Frame, ...] | None]:
        """Returns each rank's stack, or None for one that holds the GIL, which this handler alone needs."""
        found: dict[int, tuple[Frame, ...] | None] = {}
        for rank, answer in self._workers.ask("dump_traceback", fatal=False).items():
            if isinstance(answer, bytes):
                # faulthandler prints the main thread last.
                main = answer[-(1 << 16) :].decode(errors="replace").strip().rpartition("\n\n")[2]
                found[rank] = frames((name, file, line) for file, line, name in _FRAME.findall(main))
            elif answer is Failure.SILENT:
                found[rank] = None
        return found


def _identity(record: Record) -> object:
    return record.group, record.kind, record.start_ns, record.status


def _place(rank: RankSnapshot) -> object:
    return [view.entered for view in rank.groups], [_identity(record) for record in rank.records[-8:]]


def _live(first: _Look, last: _Look) -> list[RankSnapshot]:
    """Returns the ranks with their ops' ages, which are at least as long as they were watched."""
    before = {rank.rank: rank for rank in first.job.ranks}

    def since(start_ns: int) -> float:
        return max(last.at - first.at, (last.at_ns - start_ns) / 1e9 if start_ns else 0.0)

    found = []
    for rank in last.job.ranks:
        earlier = before.get(rank.rank)
        known = set(map(_identity, earlier.records if earlier else ()))
        records = tuple(
            record._replace(age_s=since(record.start_ns) if _identity(record) in known else 0.0)
            if record.status is Status.OPEN
            else record
            for record in rank.records
            # Dumps of counters alone give a record of no group.
            if record.group
        )
        still = earlier is not None and _place(earlier) == _place(rank)
        quiet_s = since(max((record.start_ns for record in records), default=0)) if still else 0.0
        found.append(
            replace(rank, state=RankState.RUNNING, records=records, records_current=True, quiet_s=quiet_s)
        )
    return found


def _read(
    workers: Workers, addresses: Mapping[int, str], world_size: int | None, history: bool, patient: bool
) -> Job:
    settings = config.load(os.environ)[0]
    limits = Limits(settings.stall_seconds, settings.init_limit_s)
    reader = _Reader(workers, world_size)
    # Entries are not needed to see that a job runs, and reading NCCL's could break a CUDA graph capture.
    busy = reader.nccl_stands_still() is False
    if busy:
        reader.spare_nccl()
    first = reader.look(False)
    while True:
        time.sleep(_GAP_S)
        last = reader.look(history)
        ranks = _live(first, last)
        waited_s = max((rank.longest_wait_s for rank in ranks), default=0.0)
        if not (patient and 0 < waited_s < limits.stall_s and last.at - first.at < _MOST_PATIENCE_S):
            break
    if last.empty:
        return last.job
    stacks = reader.stacks() if any(rank.quiet_s for rank in ranks) else {}
    hosts = {
        rank: printable(url.partition("://")[2].rpartition(":")[0], 100) for rank, url in addresses.items()
    }
    ranks = [
        replace(
            rank,
            host=hosts.get(rank.rank),
            state=RankState.SILENT if stacks.get(rank.rank, ()) is None else rank.state,
            stack=(stacks.get(rank.rank) or ()) if rank.quiet_s else (),
        )
        for rank in ranks
    ]
    notes = [] if busy else list(last.job.notes)
    for failure in Failure:
        if failed := [rank for rank, how in workers.failed.items() if how is failure]:
            notes.append(f"the server of {ranks_in_words(failed)} {failure.value}")
    if 0 < waited_s < limits.stall_s:
        notes.append(
            f"an op has waited {duration(waited_s)}, and is a stall after {duration(limits.stall_s)} "
            "(FR_OTEL_STALL_SECONDS)"
        )
    return replace(
        last.job, ranks=tuple(ranks), limits=limits, partial=bool(workers.out_of_reach), notes=tuple(notes)
    )


def read_workers(addresses: Mapping[int, str], *, world_size: int | None = None) -> Job:
    """Reads a job from its ranks' own servers, without waiting for the stall threshold."""
    return _read(Workers(addresses, None), addresses, world_size, history=False, patient=False)


def read_debug_server(url: str, *, world_size: int | None = None, history: bool = False) -> Job:
    """Reads a job. While an op waits below the stall threshold, it goes on watching for up to 30 s."""
    addresses = worker_addresses(url)
    shown = config.without_credentials(url)
    try:
        job = _read(Workers(addresses, url), addresses, world_size, history, patient=True)
    except InputError as error:
        raise InputError(f"the debug server at {shown}: {error}") from None
    return replace(job, location=shown)
