"""The history in run folders. For speed it reads what the log was told, and one node's last report."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fr_otel.commands.history.attempts import Finding, Incident, PastAttempt, State, final_state
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.errors import InputError
from fr_otel.model.goodput import Account, Part
from fr_otel.model.snapshot import Limits
from fr_otel.model.verdict import Cause, Verdict, VerdictKind
from fr_otel.runfolder import files, layout
from fr_otel.runfolder.finder import Attempt, attempts_in
from fr_otel.runfolder.layout import NodeSummary
from fr_otel.runfolder.listing import list_folders
from fr_otel.runfolder.reader import read_attempt
from fr_otel.text import printable

# A node that runs writes far more often, but a file system's clock can be off.
_LIVE_S = 60.0
# In the search for rank 0's report.
_MOST_TRIED = 8


# These have some of a SavedVerdict's fields. Decoding the others would take much of the time.
@dataclass(frozen=True, slots=True)
class _Record:
    age_s: float | None = None


@dataclass(frozen=True, slots=True)
class _Stall:
    record: _Record


@dataclass(frozen=True, slots=True)
class _Verdict:
    kind: VerdictKind
    culprits: tuple[int, ...] = ()
    stalls: tuple[_Stall, ...] = ()
    cause: Cause | None = None
    failed_alike: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class _Message:
    time_ns: int
    verdict: _Verdict
    lines: tuple[str, ...]


def read_folders(path: Path, run: str | None, since_s: float, notes: list[str]) -> list[PastAttempt]:
    """Reads the attempts under `path`. What cannot be read is left out, with a sentence in `notes`."""
    shown = printable(str(path))
    try:
        listing = list_folders([path])
        found = attempts_in(listing.attempts, path, run)
    except OSError as error:
        raise InputError(f"{shown} cannot be read: {error.strerror}") from None
    if listing.cut:
        notes.append(f"{shown} has too many files, and only the shallowest were looked at")
    if listing.closed:
        notes.append(
            f"you cannot read {len(listing.closed)} of the folders in {shown}; see FR_OTEL_UNIX_GROUP"
        )
    attempts: list[PastAttempt] = []
    for attempt in found:
        try:
            attempts += _read(attempt, since_s, notes)
        except (OSError, ValueError, InputError) as error:
            notes.append(f"{printable(str(attempt.folder))} is left out: {printable(str(error), 200)}")
    return attempts


def _read(attempt: Attempt, since_s: float, notes: list[str]) -> Iterator[PastAttempt]:
    if not attempt.started_ns:
        raise ValueError(f"{layout.ATTEMPT_FILE} cannot be read")
    paths = attempt.paths()
    if not paths:
        return
    report, written_s = _last_report(paths)
    ranks = report.job.ranks
    ended_s = report.written_ns / 1e9
    ends_ns = [rank.ending.at_ns for rank in ranks if rank.ending]
    over = report.finished or len(ends_ns) == len(ranks)
    if ends_ns and over and not any(rank.exiting for rank in ranks):
        state, ended_s = final_state({rank.state.value for rank in ranks}), max(ends_ns) / 1e9
    else:
        # A copy of a folder has new times on its files.
        age_s = max(time.time() - written_s, (time.time() - ended_s) / 10)
        state = State.RUNNING if age_s < _LIVE_S else State.LOST
    if ended_s < since_s:
        return
    hosts = _Hosts(attempt, paths, report)
    # Several nodes may keep the same message.
    saved = files.load_all(attempt.paths(layout.VERDICTS, ".json"), _Message, notes)
    told = {message.time_ns: message for message in saved}
    incidents, standing, hung_s = _replay(
        [told[at] for at in sorted(told)], hosts, report.job.limits, ended_s
    )
    # An agent that took over from a dead one has not seen the whole attempt, but the messages have.
    if report.account and sum(dict(report.account.seconds).values()) > ended_s - attempt.started_ns / 1e9 - 1:
        hung_s = dict(report.account.seconds).get(Part.HANG.value, 0.0)
    if standing is None and state is State.FAILED:
        # Only some nodes keep the message, and this may be another's folder.
        standing = hosts.finding(diagnose(read_attempt(attempt)))
        if standing.verdict != VerdictKind.HEALTHY.value:
            incidents.append(Incident(ended_s, standing))
    elif standing and standing.verdict == VerdictKind.CRASHED.value and state is not State.RUNNING:
        state = State.FAILED
    calm = VerdictKind.UNKNOWN if state is State.LOST else VerdictKind.HEALTHY
    yield PastAttempt(
        run=attempt.run_name or printable(attempt.run),
        attempt=printable(attempt.name),
        world_size=attempt.world_size,
        started_s=attempt.started_ns / 1e9,
        ended_s=ended_s,
        state=state,
        finding=standing or Finding(calm.value),
        incidents=tuple(incidents),
        hung_rank_s=hung_s * attempt.world_size,
        slowdown=report.slowdown,
        step_s=report.step_time.seconds if report.step_time else None,
        longest_still_s=report.job.limits.longest_still_s or None,
        owner=printable(report.job.owner or "", 100) or None,
        account=_account(paths, report),
    )


def _last_report(paths: list[Path]) -> tuple[NodeSummary, float]:
    if len(paths) > 1:
        paths = sorted(paths, key=os.path.getmtime, reverse=True)
    for path in paths[:-1]:
        with contextlib.suppress(OSError, ValueError):
            return files.load_summary(path, NodeSummary)
    return files.load_summary(paths[-1], NodeSummary)


def _account(paths: list[Path], last: NodeSummary) -> Account | None:
    """Returns the account of rank 0's node. If that was lost in a hang, the last report adds the hang."""
    if last.account is None or any(rank.rank == 0 for rank in last.job.ranks):
        return last.account
    hung = {part: seconds for part, seconds in last.account.seconds if part == Part.HANG}
    for path in sorted(paths, key=lambda path: _first_rank(path, 1))[:_MOST_TRIED]:
        with contextlib.suppress(OSError, ValueError):
            report = files.load_summary(path, NodeSummary)[0]
            if report.account and any(rank.rank == 0 for rank in report.job.ranks):
                seconds = dict(report.account.seconds) | ({} if report.finished else hung)
                return replace(report.account, seconds=tuple(seconds.items()))
    return last.account


def _first_rank(path: Path, per_node: int) -> int:
    """Guesses a report's first rank from its file's name, to choose what is read first."""
    if found := re.fullmatch(r"(\d+)\.json\.gz|.*_(\d+)-\w+\.json\.gz", path.name):
        return int(found[1]) if found[1] else int(found[2]) * per_node
    return 0


class _Hosts:
    """Each rank's host, from as few of the attempt's reports as it takes."""

    def __init__(self, attempt: Attempt, nodes: list[Path], report: NodeSummary) -> None:
        self._attempt = attempt
        self._unread = list(nodes)
        self._peers_listed = False
        self._known = {rank.rank: rank.host for rank in report.job.ranks}
        self._per_node = max(1, attempt.world_size // len(nodes))

    def finding(self, verdict: _Verdict | Verdict) -> Finding:
        hosts = tuple(dict.fromkeys(filter(None, map(self._of, verdict.culprits))))
        cause = (verdict.cause.name, verdict.cause.domain.value) if verdict.cause else (None, None)
        return Finding(verdict.kind.value, verdict.culprits, hosts, *cause)

    def _of(self, rank: int) -> str | None:
        if rank not in self._known and not self._peers_listed:
            self._unread += self._attempt.paths(layout.PEERS)
            self._peers_listed = True
        while rank not in self._known and self._unread:
            path = min(self._unread, key=lambda path: (rank - _first_rank(path, self._per_node)) % (1 << 32))
            self._unread.remove(path)
            with contextlib.suppress(OSError, ValueError):
                ranks = files.load_summary(path, NodeSummary)[0].job.ranks
                self._known |= {one.rank: one.host for one in ranks}
        return self._known.get(rank)


def _replay(
    messages: list[_Message], hosts: _Hosts, limits: Limits, ended_s: float
) -> tuple[list[Incident], Finding | None, float]:
    """Returns the incidents, the finding that has not cleared, and how long the job hung in all."""
    incidents: list[Incident] = []
    slow: Finding | None = None
    hung_s, hung_since_s = 0.0, None
    for message in messages:
        verdict, told_s = message.verdict, message.time_ns / 1e9
        current = incidents[-1] if incidents and not incidents[-1].cleared else None
        if message.lines and message.lines[0].startswith("CLEARED"):
            if current:
                incidents[-1] = replace(current, cleared=True)
            if hung_since_s is not None:
                hung_s += told_s - hung_since_s
            slow = hung_since_s = None
        elif verdict.kind is VerdictKind.STRAGGLER:
            slow = hosts.finding(verdict)
        elif verdict.kind not in (VerdictKind.HEALTHY, VerdictKind.PAUSED):
            finding = hosts.finding(verdict)
            if current is None:
                incidents.append(Incident(told_s, finding))
                if verdict.kind is not VerdictKind.CRASHED:
                    waits_s = (stall.record.age_s or 0.0 for stall in verdict.stalls)
                    limit_s = limits.pause_s if verdict.kind is VerdictKind.ALL_STUCK else limits.stall_s
                    hung_since_s = told_s - max(waits_s, default=limit_s)
            elif verdict.failed_alike or finding.detail >= current.finding.detail:
                incidents[-1] = replace(current, finding=finding)
    if hung_since_s is not None:
        hung_s += max(ended_s - hung_since_s, 0.0)
    standing = incidents[-1].finding if incidents and not incidents[-1].cleared else slow
    return incidents, standing, hung_s
