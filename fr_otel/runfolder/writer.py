"""One node's writes to an attempt's folder. Any call may block or raise OSError."""

import errno
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fr_otel.model.recurrence import FailedAttempt
from fr_otel.model.snapshot import RankSnapshot
from fr_otel.runfolder import files, layout, retention
from fr_otel.runfolder.layout import AttemptHead, Incident, NodeHistory, NodeReport, RunHead, SavedVerdict
from fr_otel.runfolder.outcome import remove_outcome, write_outcome
from fr_otel.runfolder.sharing import Sharing
from fr_otel.text import file_name, utc

_MOST_VERDICTS = 200


class OverCap(OSError):
    """Unlike a full disk, this does not pass."""


def run_folder(root: str, run: str) -> Path:
    return Path(root, file_name(run))


def attempt_folder(root: str, run: str, attempt: str) -> Path:
    return run_folder(root, run) / f"{layout.ATTEMPT_PREFIX}{file_name(attempt)}"


class RunWriter:
    """Holds the size of each file that it has written, to keep within the cap. One thread uses it."""

    def __init__(self, root: str, run: str, head: AttemptHead, agent: str, most_bytes: float) -> None:
        self.attempt = attempt_folder(root, run, head.attempt)
        self._run = run
        self._head = head
        self._node_file = self.attempt / layout.NODES / f"{file_name(agent)}{layout.SUFFIX}"
        # An agent that is started again has none of its forerunner's records, and must not replace them.
        self._own_name = f"{file_name(agent)}-{os.urandom(3).hex()}"
        self._most_bytes = most_bytes
        self._sizes: dict[Path, int] = {}
        self._peers: dict[int, bytes] = {}
        self._ended_earlier: tuple[RankSnapshot, ...] = ()
        self._sharing = Sharing(None)

    def open(self, keep: int, unix_group: str | None = None) -> None:
        self._sharing = Sharing(unix_group)
        run = self.attempt.parent
        run.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._sharing.share_root(run.parent)
        for folder in (run, self.attempt, self._node_file.parent):
            self._make_folder(folder)
        if not (run / layout.RUN_FILE).exists():
            files.save(run / layout.RUN_FILE, RunHead(layout.MAKER, layout.FORMAT, self._run))
        self._sharing.share(run / layout.RUN_FILE)
        for earlier in files.load_all([self._node_file], NodeReport):
            # A provisional id can be that of an earlier launch, whose endings are not this one's.
            ranks, since_ns = earlier.job.ranks, self._head.started_ns
            self._ended_earlier = tuple(r for r in ranks if r.ending and r.ending.at_ns > since_ns)
        first = files.claim(self.attempt / layout.ATTEMPT_FILE)
        if first or not (self.attempt / layout.ATTEMPT_FILE).stat().st_size:
            self._write(self.attempt / layout.ATTEMPT_FILE, files.pack(self._head, compressed=False))
        # A world of one is most often a rank's subprocess, and no restart.
        if first and self._head.world_size > 1:
            remove_outcome(self.attempt)
        if first:
            retention.prune(self.attempt, keep)

    def _make_folder(self, path: Path) -> None:
        files.make_folder(path)
        self._sharing.share(path)

    def _write(self, path: Path, data: bytes) -> None:
        files.write(path, data, prepare=self._sharing.share)

    def write_peers(self, reports: Mapping[int, bytes]) -> None:
        """Saves other nodes' reports, packed as they came."""
        for node, data in reports.items():
            if self._peers.get(node) is not data:
                self.write_capped(self.attempt / layout.PEERS / f"{node}{layout.SUFFIX}", data)
                self._peers[node] = data

    def write_node(self, report: NodeReport) -> None:
        seen = {rank.rank for rank in report.job.ranks}
        ranks = (*report.job.ranks, *(rank for rank in self._ended_earlier if rank.rank not in seen))
        report = replace(report, job=replace(report.job, ranks=ranks))
        data = files.with_summary(files.pack(report, compressed=True), layout.summary_of(report))
        # The state itself is never given up for the cap.
        self._write(self._node_file, data)
        self._sizes[self._node_file] = len(data)

    def write_history(self, history: NodeHistory) -> None:
        path = self.attempt / layout.HISTORY / f"{self._own_name}{layout.SUFFIX}"
        self.write_capped(path, files.pack(history, compressed=True))

    def write_errors(self, text: str) -> None:
        self.write_capped(self.attempt / layout.ERRORS / f"{self._own_name}.log", text.encode())

    def write_capped(self, path: Path, data: bytes) -> None:
        if sum(self._sizes.values()) - self._sizes.get(path, 0) + len(data) > self._most_bytes:
            raise OverCap(errno.EDQUOT, "this node's evidence has reached FR_OTEL_MAX_MB")
        for folder in reversed(path.relative_to(self.attempt).parents[:-1]):
            self._make_folder(self.attempt / folder)
        self._write(path, data)
        self._sizes[path] = len(data)

    def write_verdict(self, saved: SavedVerdict) -> None:
        folder = self.attempt / layout.VERDICTS
        self._make_folder(folder)
        name = f"{utc(saved.time_ns, '%Y%m%dT%H%M%S')}.{saved.time_ns % 10**9:09d}Z.json"
        self._write(folder / name, files.pack(saved, compressed=False))
        # The first say how the trouble began, and the last how it ended.
        for path in files.listed(folder, suffix="Z.json")[_MOST_VERDICTS // 2 : -_MOST_VERDICTS // 2]:
            path.unlink(missing_ok=True)

    def write_outcome(self, message: SavedVerdict, failure: FailedAttempt | None) -> None:
        """Saves how the attempt has failed. With no failure, it removes what was saved."""
        if failure:
            write_outcome(self.attempt, message.verdict, failure, message.lines, self._sharing.share)
        else:
            remove_outcome(self.attempt)

    def write_incident(self, incident: Incident | None) -> None:
        path = self.attempt / layout.INCIDENT_FILE
        if incident is None:
            self._sizes.pop(path, None)
            path.unlink(missing_ok=True)
            return
        # On a shared folder, a node that has lost the store may write after one that saw more of the job.
        saved = files.load_all([path] if incident.job.partial else [], Incident)
        if not any(len(one.job.ranks) > len(incident.job.ranks) for one in saved):
            self.write_capped(path, files.pack(incident, compressed=True))

    def withdraw(self) -> None:
        """Removes this node's files of a provisional attempt, and the folder if no other node has any."""
        for path in self._sizes:
            path.unlink(missing_ok=True)
        if not files.listed(self._node_file.parent):
            retention.remove_attempt(self.attempt)
            retention.remove_run_if_empty(self.attempt.parent)
