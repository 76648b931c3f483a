"""Says what each culprit did, and what it is doing now."""

from fr_otel.diagnosis.errors import first_line
from fr_otel.diagnosis.indexed_job import IndexedJob, last_state
from fr_otel.diagnosis.ops import INIT
from fr_otel.diagnosis.stacks import is_leaving
from fr_otel.messages import wording
from fr_otel.model.record import Kind, Status
from fr_otel.model.snapshot import Ending, RankSnapshot, RankState, ThreadState
from fr_otel.model.verdict import Stall, Verdict, VerdictKind
from fr_otel.text import duration, printable

_MOST_SHOWN = 5
_RUNS = (ThreadState.WORKING, ThreadState.POLLING)

# For one rank, and for several.
_STATES = {
    RankState.NOT_STARTED: ("is alive but", "are alive but"),
    RankState.INITIALIZING: ("is still in init_process_group and", "are still in init_process_group and"),
    RankState.RUNNING: ("is alive but", "are alive but"),
    RankState.SILENT: ("holds the GIL and", "hold the GIL and"),
    RankState.STOPPED: ("is stopped (SIGSTOP or a debugger) and", "are stopped (SIGSTOP or a debugger) and"),
    RankState.ENDED: ("has ended and", "have ended and"),
    RankState.DUMPED: ("", ""),
}
_BEFORE = {
    RankState.SILENT: "held the GIL until the job ended and",
    RankState.STOPPED: "stayed stopped until the job ended and",
}


def how_it_ended(ending: Ending | None) -> str:
    if ending and ending.exception:
        return f"raised {printable(first_line(ending.exception), 300)}"
    if ending and ending.signal:
        hint = (
            ", as when the host runs out of memory"
            if ending.signal == "SIGKILL" and ending.out_of_memory is None
            else ""
        )
        return f"died of {printable(ending.signal, 20)}{hint}"
    return f"exited with status {ending.exit_code}" if ending and ending.exit_code is not None else "failed"


def _missed(indexed: IndexedJob, stall: Stall | None, verb: str) -> str:
    if stall is None:
        return "keeps the others waiting"
    record = stall.record
    if record.kind is Kind.COLLECTIVE:
        return f"{verb} {wording.op(indexed, record)}"
    theirs = "recv for" if record.kind is Kind.SEND else "send for"
    if verb == "never entered":
        verb = f"never issued the {theirs}"
    return f"{verb} rank {stall.waiting[0]}'s {wording.op(indexed, record._replace(peer=None))}"


def _deed(indexed: IndexedJob, rank: int, stall: Stall | None, absent: bool) -> tuple[str, str]:
    snapshot = indexed.ranks.get(rank)
    if snapshot is None or not indexed.seen(rank):
        if snapshot is None and stall and stall.record.op == INIT:
            return ("never entered init_process_group: nothing has come from there",) * 2
        what = "left no data" if snapshot is None else "stopped reporting"
        text = f"{what}, and no other rank is seen to {_missed(indexed, stall, 'hold up')}" if stall else what
        return text, text
    if stall is None and is_leaving(snapshot):
        return "is done, but does not exit", "are done, but do not exit"
    if indexed.computing(rank) and (head := indexed.head(rank)):
        queued = wording.op(indexed, head)
        return (
            f"has queued {queued}, but its GPU is stuck in an earlier kernel",
            f"have queued {queued}, but their GPUs are stuck in an earlier kernel",
        )
    missed = _missed(indexed, stall, "never entered" if absent else "never finished")
    state = last_state(snapshot)
    if not absent and stall is None:
        missed = "keeps the others waiting"
    if state is RankState.NOT_STARTED and snapshot.pid is None:
        states = ("", "")
    elif snapshot.state in (RankState.CANCELLED, RankState.CRASHED):
        states = (_BEFORE.get(state, ""),) * 2
    else:
        states = _STATES[snapshot.state]
    if state in (RankState.SILENT, RankState.STOPPED) and not snapshot.records_current and stall:
        # Its last moments went unread, so it may well have entered.
        one, many = (
            _missed(indexed, stall, verb)
            for verb in ("has not done its part in", "have not done their part in")
        )
        return f"{states[0]} {one}".strip(), f"{states[1]} {many}".strip()
    return f"{states[0]} {missed}".strip(), f"{states[1]} {missed}".strip()


def _doing(snapshot: RankSnapshot | None, crashed: bool) -> str:
    if snapshot is None:
        return ""
    if crashed and snapshot.ending and snapshot.ending.traceback:
        return wording.stack(snapshot.ending.traceback)
    if snapshot.stack:
        return wording.stack(snapshot.stack)
    return ""


def _last_op(indexed: IndexedJob, snapshot: RankSnapshot) -> list[str]:
    unfinished = next((record for record in snapshot.records if record.status is Status.OPEN), None)
    if indexed.computing(snapshot.rank):
        return []
    if unfinished and snapshot.state is RankState.DUMPED:
        return [
            f"its records still list {wording.op(indexed, unfinished)} as open while peers have moved on, "
            "as after a GPU error"
        ]
    if not snapshot.records:
        return []
    record = snapshot.records[-1]
    return [
        f"its last {'' if snapshot.records_current else 'known '}op was {wording.op(indexed, record)}"
        + (f", from {wording.frame(record.site)}" if record.site else "")
    ]


def failed_alike(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    endings = [indexed.ranks[rank].ending for rank in verdict.failed_alike]
    ending = next((one for one in endings if one and one.exception), endings[0])
    unread = ending and ending.exception and any(one and one.text_missing for one in endings)
    lines = [
        f"{wording.ranks(verdict.failed_alike)} failed in the same way, so no rank is at fault",
        f"{'those that left a traceback' if unread else 'each'} {how_it_ended(ending)}",
    ]
    return lines + ([f"in {wording.stack(ending.traceback)}"] if ending and ending.traceback else [])


def describe(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    """A few lines for each culprit. Those that did the same and have the same stack are said together."""
    crashed = verdict.kind is VerdictKind.CRASHED
    absent_from: dict[int, Stall] = {}
    member_of: dict[int, Stall] = {}
    for stall in reversed(verdict.stalls):
        absent_from.update(dict.fromkeys(stall.absent, stall))
        member_of.update(dict.fromkeys(stall.members, stall))
    for stall in reversed(verdict.stalls):
        if len(stall.waiting) + 1 == len(stall.members):
            member_of.update(dict.fromkeys(stall.unseen, stall))

    alike: dict[tuple[str, str, str], list[int]] = {}
    for rank in verdict.culprits:
        snapshot = indexed.ranks.get(rank)
        if crashed:
            deed = (how_it_ended(snapshot.ending if snapshot else None),) * 2
        else:
            deed = _deed(indexed, rank, absent_from.get(rank) or member_of.get(rank), rank in absent_from)
        alike.setdefault((*deed, _doing(snapshot, crashed)), []).append(rank)

    lines = []
    for (one, many, doing), ranks in list(alike.items())[:_MOST_SHOWN]:
        snapshot = indexed.ranks.get(ranks[0])
        lines.append(f"{wording.who_all(indexed, ranks)} {one if len(ranks) == 1 else many}")
        if snapshot is None:
            continue
        if doing:
            label = (
                "it was in"
                if snapshot.ending and not snapshot.exiting
                else "it is in"
                if len(ranks) == 1
                else "they are in"
            )
            label = "its host is in" if indexed.computing(ranks[0]) and not crashed else label
            still = snapshot.stack_unchanged_s
            how = "seen there again and again" if snapshot.thread_state in _RUNS else "unchanged"
            lines.append(
                f"{label} {doing}"
                + (f", {how} for {duration(still)}" if still and still >= 1 and not crashed else "")
            )
        if snapshot.work and not (crashed or snapshot.ending):
            lines.append(printable(snapshot.work, 200))
        if not crashed and indexed.computing(ranks[0]) and (head := indexed.head(ranks[0])) and head.site:
            lines.append(f"that kernel was launched before {wording.frame(head.site)}")
        elif len(ranks) == 1 and not doing:
            lines += _last_op(indexed, snapshot)
    rest = [rank for ranks in list(alike.values())[_MOST_SHOWN:] for rank in ranks]
    return lines + ([f"also at fault: {wording.ranks(rest)}"] if rest else [])
