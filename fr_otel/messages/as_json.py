"""Turns a verdict and its evidence into the plain data that `fr-otel diagnose --json` prints."""

from collections.abc import Sequence
from typing import Any

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.judge import wait_times
from fr_otel.messages import json_parts, wording
from fr_otel.messages.evidence import notes
from fr_otel.messages.others import site_of
from fr_otel.messages.verdict_words import explain
from fr_otel.model.record import Frame, Record
from fr_otel.model.snapshot import Job, RankSnapshot
from fr_otel.model.verdict import Stall, Verdict


def as_json(job: Job, verdict: Verdict) -> dict[str, Any]:
    indexed = IndexedJob(job)
    waited_s, timeout_in_s, _ = wait_times(indexed, verdict)
    excuse, mismatch, cause = verdict.excuse, verdict.mismatch, verdict.cause
    stacks = wording.grouped(
        (n for n, rank in indexed.ranks.items() if rank.stack), lambda n: indexed.ranks[n].stack
    )
    return {
        "verdict": verdict.kind.value,
        "confidence": verdict.confidence.value,
        "culprits": list(verdict.culprits),
        "awaited": list(verdict.awaited),
        "outsiders": json_parts.outsiders(job, verdict),
        "proof": verdict.proof and verdict.proof.value,
        "activity": verdict.activity and verdict.activity.value,
        "suspects": list(verdict.suspects),
        "waiting": list(verdict.waiting),
        "missing": list(verdict.missing),
        "reason": verdict.reason or None,
        "cause": cause and cause.name,
        "domain": cause and cause.domain.value,
        "advice": cause and cause.advice,
        "out_of_step": verdict.out_of_step and json_parts.out_of_step(verdict.out_of_step),
        "hosts": hosts_of(job, verdict),
        "lost_time": json_parts.lost_time(verdict.lost_time),
        "longest_still_seconds": job.limits.longest_still_s or None,
        "run": job.run,
        "attempt": job.attempt,
        "owner": job.owner,
        "world_size": indexed.world_size,
        "message": explain(job, verdict).text(),
        "evidence": {
            "cause": (cause and cause.evidence) or None,
            "history": cause and cause.recurrence and json_parts.recurrence(cause.recurrence),
            "aftermath": job.aftermath,
            "location": job.location,
            "partial": job.partial,
            "waited_seconds": waited_s,
            "timeout_in_seconds": timeout_in_s,
            "still_seconds": verdict.still_s,
            "severity": verdict.severity and verdict.severity.value,
            "stalls": [_stall(indexed, stall) for stall in verdict.stalls],
            "waits_for": [list(link) for link in verdict.waits_for],
            "stragglers": [json_parts.straggler(indexed, lag) for lag in verdict.lags],
            "mismatch": mismatch
            and {
                "differs_in": mismatch.differs_in,
                "sides": [
                    {"ranks": list(side.ranks), **_op(indexed, side.record)} for side in mismatch.sides
                ],
            },
            "links": verdict.links and json_parts.bad_links(job, verdict.links),
            "parted": verdict.parting and json_parts.parting(verdict.parting),
            "excuse": excuse
            and {
                "kind": excuse.kind.value,
                "reason": excuse.reason,
                "rank": excuse.rank,
                "remaining_seconds": excuse.remaining_s,
            },
            "ranks": [_rank(rank) for rank in sorted(job.ranks, key=lambda rank: rank.rank)],
            "stacks": [{"ranks": ranks, "frames": _frames(stack)} for stack, ranks in stacks.items()],
            "worlds": json_parts.worlds(job),
            "source": job.source.value,
            "log": [quote._asdict() for quote in job.quotes],
            "notes": notes(indexed, verdict, most=None),
        },
    }


def hosts_of(job: Job, verdict: Verdict) -> list[str]:
    """Returns the culprits' hosts."""
    culprits = set(verdict.culprits)
    hosts = {rank.host for rank in job.ranks if rank.rank in culprits}
    return sorted(filter(None, {*hosts, verdict.links.host if verdict.links else None}))


def _frames(frames: Sequence[Frame]) -> list[dict[str, Any]]:
    return [frame.as_json() for frame in frames]


def _op(indexed: IndexedJob, record: Record) -> dict[str, Any]:
    payload = record.payload
    return {
        "op": record.name,
        "group": record.group or None,
        "group_desc": indexed.view(record.group).desc or None,
        "seq": record.seq if record.seq and not indexed.job.estimated else None,
        "peer": record.peer,
        "input_shapes": [list(shape) for shape in payload.input_shapes],
        "output_shapes": [list(shape) for shape in payload.output_shapes],
        "dtypes": list(payload.input_dtypes or payload.output_dtypes),
        "site": record.site and record.site.as_json(),
        "phase": (record.site and record.site.phase) or None,
    }


def _stall(indexed: IndexedJob, stall: Stall) -> dict[str, Any]:
    return {
        **_op(indexed, stall.record._replace(site=site_of(indexed, stall))),
        "members": list(stall.members),
        "waiting": list(stall.waiting),
        "absent": list(stall.absent),
        "unseen": list(stall.unseen),
        "error": stall.record.error,
        "stage": stall.record.stage and stall.record.stage.value,
    }


def _rank(rank: RankSnapshot) -> dict[str, Any]:
    ending = rank.ending
    return {
        "rank": rank.rank,
        "state": rank.state.value,
        "host": rank.host,
        "pod": rank.pod,
        "pid": rank.pid,
        "step": rank.step,
        "step_is_counted": rank.step_is_counted,
        "children": [{"pid": child.pid, "frames": _frames(child.stack)} for child in rank.children],
        "threads": [{"name": name, "frames": _frames(stack)} for name, stack in rank.threads],
        "quiet_seconds": rank.quiet_s,
        "still_seconds": rank.idle_s,
        "doing": rank.work or None,
        "ending": ending
        and {
            "exit_code": ending.exit_code,
            "signal": ending.signal,
            "exception": ending.exception,
            "traceback": _frames(ending.traceback),
            "state_before": ending.state_before.value,
        },
    }
