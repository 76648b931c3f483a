"""Says what each culprit did, and what it is doing now."""

from fr_otel.diagnosis.errors import first_line
from fr_otel.diagnosis.indexed_job import IndexedJob, last_state
from fr_otel.diagnosis.ops import INIT
from fr_otel.diagnosis.stacks import is_leaving
from fr_otel.diagnosis.wait_graph import MissedOp, missed_ops
from fr_otel.messages import wording
from fr_otel.model.record import Kind, Status
from fr_otel.model.snapshot import Ending, RankSnapshot, RankState, ThreadState
from fr_otel.model.verdict import Stall, Verdict, VerdictKind
from fr_otel.text import duration, printable

_MOST_SHOWN = 5
_RUNS = (ThreadState.WORKING, ThreadState.POLLING)

# What comes before the op that a rank has missed: for one rank, and for several.
_STATES = {
    RankState.NOT_STARTED: ("is alive but", "are alive but"),
    RankState.INITIALIZING: ("is still in init_process_group and", "are still in init_process_group and"),
    RankState.RUNNING: ("is alive but", "are alive but"),
    RankState.SILENT: ("holds the GIL and", "hold the GIL and"),
    RankState.STOPPED: ("is stopped (SIGSTOP or a debugger) and", "are stopped (SIGSTOP or a debugger) and"),
    RankState.ENDED: ("has ended and", "have ended and"),
}
# The same for a rank that was in such a state until it was killed.
_STATES_BEFORE = {
    RankState.SILENT: "held the GIL until the job ended and",
    RankState.STOPPED: "stayed stopped until the job ended and",
}


def how_it_ended(ending: Ending | None) -> str:
    if ending and ending.exception:
        return f"raised {printable(first_line(ending.exception), 300)}"
    if ending and ending.signal:
        may_lack_memory = ending.signal == "SIGKILL" and ending.out_of_memory is None
        hint = ", as when the host runs out of memory" * may_lack_memory
        return f"died of {printable(ending.signal, 20)}{hint}"
    return f"exited with status {ending.exit_code}" if ending and ending.exit_code is not None else "failed"


def _op_after(indexed: IndexedJob, verb: str, stall: Stall) -> str:
    """Names a stalled op after a verb. A send or recv is named by the rank that waits in it."""
    record = stall.record
    if record.kind is Kind.COLLECTIVE:
        return f"{verb} {wording.op(indexed, record)}"
    if verb == "never entered":
        verb = f"never issued the {'recv' if record.kind is Kind.SEND else 'send'} for"
    return f"{verb} rank {stall.waiting[0]}'s {wording.op(indexed, record._replace(peer=None))}"


def omission(indexed: IndexedJob, rank: int, missed: MissedOp | None, many: bool = False) -> str:
    """Says what a rank has failed to do. With `many`, the words are for several ranks like it."""
    snapshot = indexed.ranks.get(rank)
    if snapshot is None and missed and missed.stall.record.op == INIT:
        return "never entered init_process_group: nothing has come from there"
    if snapshot is None or not indexed.seen(rank):
        text = "left no data" if snapshot is None else "stopped reporting"
        verb = f"{text}, and no other rank is seen to hold up"
        return _op_after(indexed, verb, missed.stall) if missed else text
    if missed is None and is_leaving(snapshot):
        return "are done, but do not exit" if many else "is done, but does not exit"
    if indexed.computing(rank) and (head := indexed.head(rank)):
        has, its_gpu_is = ("have", "their GPUs are") if many else ("has", "its GPU is")
        return f"{has} queued {wording.op(indexed, head)}, but {its_gpu_is} stuck in an earlier kernel"
    if missed is None:
        return "keep the others waiting" if many else "keeps the others waiting"
    verb = "never entered" if missed.is_absent else "never finished"
    if last_state(snapshot) in (RankState.SILENT, RankState.STOPPED) and not snapshot.records_current:
        # Its last moments went unread, so it may well have entered.
        verb = "have not done their part in" if many else "has not done its part in"
    return _op_after(indexed, verb, missed.stall)


def _deed(indexed: IndexedJob, rank: int, missed: MissedOp | None, many: bool = False) -> str:
    """Says what a rank has failed to do, after its state where that adds something."""
    text, snapshot = omission(indexed, rank, missed, many), indexed.ranks.get(rank)
    if snapshot is None or indexed.computing(rank) or (missed is None and is_leaving(snapshot)):
        return text
    if last_state(snapshot) is RankState.NOT_STARTED and snapshot.pid is None:
        return text
    if snapshot.state in (RankState.CANCELLED, RankState.CRASHED):
        return f"{_STATES_BEFORE.get(last_state(snapshot), '')} {text}".lstrip()
    return f"{_STATES[snapshot.state][many]} {text}" if snapshot.state in _STATES else text


def _place(snapshot: RankSnapshot | None, crashed: bool) -> str:
    """Says where in its code a rank is, or where it raised."""
    if snapshot is None:
        return ""
    return wording.stack((snapshot.ending.traceback if crashed and snapshot.ending else ()) or snapshot.stack)


def _last_op(indexed: IndexedJob, snapshot: RankSnapshot) -> list[str]:
    if indexed.computing(snapshot.rank) or not snapshot.records:
        return []
    unfinished = next((record for record in snapshot.records if record.status is Status.OPEN), None)
    if unfinished and snapshot.state is RankState.DUMPED:
        op = wording.op(indexed, unfinished)
        return [f"its records still list {op} as open while peers have moved on, as after a GPU error"]
    last, known = snapshot.records[-1], "" if snapshot.records_current else "known "
    return [f"its last {known}op was {wording.op(indexed, last)}{wording.from_site(last.site)}"]


def _details(indexed: IndexedJob, snapshot: RankSnapshot, crashed: bool, many: bool) -> list[str]:
    """Says where a culprit is and what it does there."""
    lines, place = [], _place(snapshot, crashed)
    head = indexed.head(snapshot.rank) if indexed.computing(snapshot.rank) and not crashed else None
    if place:
        subject = "it was" if snapshot.ending and not snapshot.exiting else "they are" if many else "it is"
        still_s = 0.0 if crashed else snapshot.stack_unchanged_s or 0.0
        how = "seen there again and again" if snapshot.thread_state in _RUNS else "unchanged"
        since = f", {how} for {duration(still_s)}" if still_s >= 1 else ""
        lines.append(f"{'its host is' if head else subject} in {place}{since}")
    if snapshot.work and not (crashed or snapshot.ending):
        lines.append(printable(snapshot.work, 200))
    if head and head.site:
        return [*lines, f"that kernel was launched before {wording.frame(head.site)}"]
    return lines if many or place else lines + _last_op(indexed, snapshot)


def failed_alike(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    """Describes ranks that all failed in the same way."""
    endings = [indexed.ranks[rank].ending for rank in verdict.failed_alike]
    ending = next((one for one in endings if one and one.exception), endings[0])
    unread = ending and ending.exception and any(one and one.text_missing for one in endings)
    lines = [
        f"{wording.ranks(verdict.failed_alike)} failed in the same way, so no rank is at fault",
        f"{'those that left a traceback' if unread else 'each'} {how_it_ended(ending)}",
    ]
    return lines + ([f"in {wording.stack(ending.traceback)}"] if ending and ending.traceback else [])


def describe(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    """Describes each culprit in a few lines. Those that did the same and have the same stack go together."""
    crashed, missed = verdict.kind is VerdictKind.CRASHED, missed_ops(verdict)

    def deed(rank: int, many: bool = False) -> str:
        if crashed:
            return how_it_ended(indexed.ranks[rank].ending if rank in indexed.ranks else None)
        return _deed(indexed, rank, missed.get(rank), many)

    alike = wording.grouped(verdict.culprits, lambda r: (deed(r), _place(indexed.ranks.get(r), crashed)))
    sets, lines = list(alike.values()), []
    for ranks in sets[:_MOST_SHOWN]:
        many, snapshot = len(ranks) > 1, indexed.ranks.get(ranks[0])
        lines.append(f"{wording.who_all(indexed, ranks)} {deed(ranks[0], many)}")
        lines += _details(indexed, snapshot, crashed, many) if snapshot else []
    rest = [rank for ranks in sets[_MOST_SHOWN:] for rank in ranks]
    return lines + ([f"also at fault: {wording.ranks(rest)}"] if rest else [])
