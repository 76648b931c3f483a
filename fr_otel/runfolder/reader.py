"""From a run's folder, live or ended, to a Job."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.diagnosis.endings import raised_by_an_op
from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.model.verdict import VerdictKind
from fr_otel.runfolder import files, layout
from fr_otel.runfolder.allowance import Allowance
from fr_otel.runfolder.earlier_trouble import earlier_trouble
from fr_otel.runfolder.finder import Attempt, find_attempts
from fr_otel.runfolder.layout import Incident, NodeReport, RunHead
from fr_otel.runfolder.older_records import with_history
from fr_otel.runfolder.outcome import read_outcomes
from fr_otel.runfolder.peers import as_seen, lost_after_s, shows_sharing, unheard_for
from fr_otel.text import MOST_RANKS, printable, utc


class _Source(NamedTuple):
    """A node's file, and the other nodes' ranks as that node saw them."""

    report: NodeReport
    written_s: float
    peers: list[RankSnapshot]


def _load_report(path: Path, notes: list[str], allowance: Allowance) -> tuple[NodeReport, float] | None:
    try:
        report, written_s = files.load(path, NodeReport, allowance)
        numbers = (report.job.world_size or 0, *(rank.rank for rank in report.job.ranks))
        if not all(0 <= number <= MOST_RANKS for number in numbers):
            raise ValueError("a rank is out of range")
        return report, written_s
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        notes.append(files.unusable(path, error))
        return None


def _read_nodes(attempt: Path, notes: list[str], allowance: Allowance) -> list[_Source]:
    paths = files.listed(attempt / layout.NODES, suffix=layout.SUFFIX)
    sources = []
    for report, written_s in filter(None, (_load_report(path, notes, allowance) for path in paths)):
        peers: list[RankSnapshot] = []
        for peer in {peer.node: peer for peer in report.peers}.values():
            path = attempt / layout.PEERS / f"{peer.node}{layout.SUFFIX}"
            if found := _load_report(path, notes, allowance):
                peers += as_seen(found[0], peer)
            else:
                report = replace(report, sees_all=False)
        sources.append(_Source(report, written_s, peers))
    return sources


def _join(copies: Sequence[Sequence[_Source]]) -> Job:
    """Returns the job that the nodes' reports describe together."""
    # When a node's folder was copied says nothing of that node, so each copy counts as made at one moment.
    newest_s = max(source.written_s for copy in copies for source in copy)
    since_s = max(0.0, time.time() - newest_s)
    dated = [
        (max(s.written_s for s in copy) - source.written_s, source) for copy in copies for source in copy
    ]
    dated.sort(key=lambda pair: -pair[0])
    job = dated[-1][1].report.job
    limit_s = lost_after_s(job.limits)
    best: dict[int, tuple[tuple[bool, bool, bool], RankSnapshot]] = {}
    for behind_s, (report, _, peers) in dated:
        age_s = 0.0 if report.finished else behind_s + since_s
        for is_own, ranks in ((True, report.job.ranks), (False, peers)):
            for rank in (unheard_for(rank, age_s, age_s > limit_s) for rank in ranks):
                # What a node that has ended last saw of another is no sign that the other still lives.
                worth = (
                    rank.ending is not None,
                    rank.state is not RankState.LOST and (is_own or not report.finished),
                    is_own,
                )
                if rank.rank not in best or worth >= best[rank.rank][0]:
                    best[rank.rank] = worth, rank
    nodes = [source.report for _, source in dated]
    reaches_all = any(node.sees_all for node in nodes) or (len(copies) == 1 and shows_sharing(nodes))
    return replace(
        job,
        ranks=tuple(best[number][1] for number in sorted(best)),
        partial=len(best) < (job.world_size or 0) and (not reaches_all or any(n.incomplete for n in nodes)),
        others=next((node.job.others for node in reversed(nodes) if node.job.others), ()),
        notes=tuple(dict.fromkeys(note for node in nodes for note in node.job.notes)),
    )


def read_run(path: Path, history: bool = False) -> Job:
    """Reads the newest attempt under `path`."""
    attempts = find_attempts(path)
    if not attempts:
        raise InputError(f"{printable(str(path))} holds no run of fr-otel's")
    return read_attempt(attempts[-1], history)


def read_attempt(attempt: Attempt, history: bool = False, most_records: int | None = None) -> Job:
    """Reads an attempt. With `history`, each rank has all its saved records and not only the latest."""
    notes: list[str] = []
    allowance = Allowance()
    shown = printable(str(attempt.folder))
    for folder in attempt.copies:
        _check_format(folder.parent / layout.RUN_FILE)
    try:
        copies = [sources for folder in attempt.copies if (sources := _read_nodes(folder, notes, allowance))]
    except OSError as error:
        raise InputError(f"{shown} cannot be read: {error.strerror}") from None
    if not copies:
        raise InputError("\n".join([f"no node has left a usable report in {shown}", *notes]))
    job = _join(copies)
    if any(rank.ending or rank.state is RankState.LOST for rank in job.ranks):
        job = _as_it_hung(attempt, job, notes, allowance)
    if job.partial and any(rank.state is not RankState.ENDED for rank in job.ranks):
        job = _with_leaders_verdict(job, [source.report for sources in copies for source in sources])
    if history:
        job = with_history(attempt, job, most_records, notes, allowance)
    notes += earlier_trouble(attempt.folder)
    location = os.path.commonpath([folder.parent for folder in attempt.copies])
    reports = (source.report for sources in copies for source in sources)
    first = min(reports, key=lambda one: (not any(r.rank == 0 for r in one.job.ranks), -one.written_ns))
    outcome = max(read_outcomes(attempt.copies), key=lambda one: one.recurrence is not None, default=None)
    return replace(
        job, outcome=outcome, location=location or ".", notes=(*job.notes, *notes), account=first.account
    )


def _with_leaders_verdict(job: Job, reports: list[NodeReport]) -> Job:
    """Adds what the leader has found, for a node that only waits and has no data of the culprits."""
    heard = max(reports, key=lambda report: report.written_ns).heard
    if heard and not diagnose(job).culprits:
        note = "this is the verdict of the leading node, whose folder has the evidence"
        return replace(job, reported=heard, notes=(*job.notes, note))
    return job


def _check_format(path: Path) -> None:
    # An attempt's folder that was copied alone has no such file.
    for head in files.load_all([path], RunHead):
        if head.format > layout.FORMAT:
            raise InputError(
                f"{printable(str(path.parent))} has format {head.format}, and this release reads up to "
                f"{layout.FORMAT}: upgrade fr-otel"
            )


def _as_it_hung(attempt: Attempt, final: Job, notes: list[str], allowance: Allowance) -> Job:
    """Returns the job as it hung, where timeouts or a launcher's signals have since hidden the cause."""
    saved = files.load_all((one / layout.INCIDENT_FILE for one in attempt.copies), Incident, notes, allowance)
    if (incident := max(saved, key=lambda incident: len(incident.job.ranks), default=None)) is None:
        return final
    then, now = diagnose(incident.job), diagnose(final)
    # A node that was taken for lost may have written down a crash of its own.
    taken_for_lost = set(then.missing) & set(then.culprits)
    explained = now.kind is VerdictKind.CRASHED and set(now.culprits) <= taken_for_lost
    if now.culprits and (then.kind is VerdictKind.UNKNOWN or explained):
        return final
    same, aftermath = (then.kind, then.culprits) == (now.kind, now.culprits), _aftermath(incident, final)
    if same and (aftermath is None or not then.cause or (now.cause and then.cause.name == now.cause.name)):
        return replace(final, aftermath=aftermath)
    when = utc(incident.time_ns)
    note = f"this is the job as it hung at {when}; since then ranks have ended or stopped reporting"
    return replace(incident.job, notes=(*incident.job.notes, note), aftermath=aftermath)


def _aftermath(incident: Incident, final: Job) -> str | None:
    """Returns what came of the hang, or None while the job may still hang."""
    if incident.aborted:
        return "ended by fr-otel"
    # It failed at once, as when a node's loss breaks the others' connections.
    if any(rank.state is RankState.CRASHED for rank in incident.job.ranks):
        return None
    before = {rank.rank: (rank.state, rank.exiting) for rank in incident.job.ranks}
    changed = [rank for rank in final.ranks if (rank.state, rank.exiting) != before.get(rank.rank)]
    if any(raised_by_an_op(rank) or (rank.ending and rank.ending.signal == "SIGABRT") for rank in changed):
        return "failed"
    gone = all(rank.state is RankState.LOST or (rank.ending and not rank.exiting) for rank in final.ranks)
    return "killed" if gone or any(rank.ending for rank in changed) else None
