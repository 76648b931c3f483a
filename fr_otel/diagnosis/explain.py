"""Gives a verdict its cause, from what its culprits and their machines show."""

from collections import Counter
from dataclasses import replace

from fr_otel.diagnosis.blocked_on import child_awaited, in_a_loader, what_holds
from fr_otel.diagnosis.causes import AFTER_SIGNAL, cause
from fr_otel.diagnosis.endings import is_from_a_peer
from fr_otel.diagnosis.error_causes import cause_in
from fr_otel.diagnosis.errors import first_line
from fr_otel.diagnosis.indexed_job import IndexedJob, last_state
from fr_otel.diagnosis.parting_cause import cause_of
from fr_otel.diagnosis.stacks import is_leaving, users_frames
from fr_otel.diagnosis.without_records import how_to_see_more
from fr_otel.model.lost_time import Place
from fr_otel.model.record import UNNAMED_GROUP, Kind, Status
from fr_otel.model.snapshot import Ending, RankSnapshot, RankState, ThreadState
from fr_otel.model.verdict import Cause, Domain, Proof, Verdict, VerdictKind
from fr_otel.text import duration

_MOST_LOOKED_AT = 64
_DECLARE = (
    "if the wait is intended, name the function in FR_OTEL_EXPECTED_FUNCTIONS, or use fr_otel.expected_wait"
)
_IF_UNKNOWN = {
    VerdictKind.ABSENT: f"read the culprit's stack to see what holds it up; {_DECLARE}",
    VerdictKind.UNRESPONSIVE: "check the culprit's process and host: is it stopped, swapping, or gone?",
    VerdictKind.CRASHED: "read the log of the rank that failed first; the other errors follow from it",
    VerdictKind.ALL_WAITING: "check these ranks' network and GPUs; NCCL_DEBUG=WARN may say more",
    VerdictKind.ALL_STUCK: "find what they wait for; if they idle by design, raise FR_OTEL_PAUSE_SECONDS",
    VerdictKind.UNKNOWN: "look at the suspects' stacks, with `fr-otel inspect stacks` while the job runs",
}
# The message itself says where a straggler's time goes.
_SLOW_AT: dict[Place | None, Cause] = {
    Place.INPUT: cause("data_loading", ""),
    Place.GPU: Cause(advice="check the culprit's GPU for heat, power and errors; if it stays slow, avoid it"),
}
_SLOW_ELSEWHERE = Cause(advice="compare the culprit's data, host and device with those of its peers")
_SHARED = {
    "exception": "fix that exception in the code, the settings or the environment that the ranks share",
    "cuda_error": "find the kernel with CUDA_LAUNCH_BLOCKING=1, or else check the hosts' driver",
    "gpu_error": "check what these ranks share: the driver, the image and the hosts' set-up",
    "storage": "check the file system that these ranks share",
}
_BY_THREAD_STATE: dict[ThreadState | None, str] = {
    ThreadState.SLEEPING: f"find out why the culprit sleeps there; {_DECLARE}",
    ThreadState.POLLING: f"the culprit is in a retry loop, so check what it is waiting for; {_DECLARE}",
}
_STORE_GONE = (
    "read that node's log, since a launcher also ends when one of its ranks fails; "
    "if the host or pod is down, restart without it"
)
_SET_UP = (
    "suspect the set-up: run again with NCCL_DEBUG=INFO, try nccl-tests on these hosts, "
    "and try NCCL_P2P_DISABLE=1, another NCCL_SOCKET_IFNAME or other hosts"
)
_STOP_TOGETHER = "a signal reaches ranks in different steps, so let them agree to stop: all_reduce a flag"
_SEND_AND_RECEIVE = "issue each send with its recv in batch_isend_irecv, or let the odd ranks receive first"
_HOLDS_THE_GIL = "find why the call at the top of the culprit's stack does not return; it keeps the GIL"
_STILL_WORKS = f"the culprit is working, so find out whether that work can end in time; {_DECLARE}"
_EARLY_RECV = (
    "find what holds up the sender; if this recv waits by design, name its group in FR_OTEL_IDLE_GROUPS"
)


def raised(ending: Ending, verb: str = "raised") -> Cause:
    text, own = ending.exception or "", users_frames(ending.traceback)
    evidence = f"it {verb} {first_line(text)}" + (f", at {own[0].short}" if own else "")
    return cause_in(text, None if verb == "raised" else evidence) or cause("exception", evidence)


def _in_hand(rank: RankSnapshot) -> Cause | None:
    held = rank.handling
    if held is None:
        return None
    if held.signal:
        own = users_frames(held.traceback)
        doing = f", whose handler raised {first_line(held.exception)}" if held.exception else ""
        seen = f"it is handling {held.signal}{doing}" + (f", at {own[0].short}" if own else "")
        return cause("exception", seen, advice=_STOP_TOGETHER)
    if rank.ending:
        return raised(held, "destroyed its process group while it was handling")
    found = raised(held, "is still handling")
    if rank.exit_handler:
        handler = rank.exit_handler.short
        seen = f"{found.evidence}; that asks it to exit, as after a SIGTERM, which {handler} handles"
        return cause("exception", seen, advice=_STOP_TOGETHER)
    return found


def _dead_thread(rank: RankSnapshot) -> Cause | None:
    if rank.dead_thread is None or rank.working:
        return None
    name, ending = rank.dead_thread
    seen = raised(ending).evidence.replace("it raised", f"its thread {name} has died of", 1)
    return cause("exception", seen, advice="fix that exception, and let a thread's failure end its rank")


def _machine(rank: RankSnapshot) -> Cause | None:
    where = f"on {rank.host}, " if rank.host else ""
    for kind, name in (("gpu", "gpu_error"), ("network", "link")):
        if signal := next((signal for signal in rank.health if signal.kind == kind), None):
            return cause(name, where + signal.text)
    return None


def _errors(rank: RankSnapshot) -> Cause | None:
    texts = [record.error for record in rank.records if record.error]
    texts += [rank.ending.exception] if rank.ending and rank.ending.exception else []
    return next(filter(None, map(cause_in, texts)), None)


def _of_culprit(indexed: IndexedJob, rank: RankSnapshot, crashed: bool) -> Cause | None:
    machine, ending = _machine(rank), rank.ending
    gpu_fault = machine if machine and machine.name == "gpu_error" else None
    if rank.state is RankState.LOST:
        if rank.data_age_s is None:
            gone = f"the job's store on {rank.host or 'its node'} has gone, and nothing has come from there"
            return cause("node_lost", gone, advice=_STORE_GONE)
        silent = f" for {duration(rank.data_age_s)}" if rank.data_age_s > 4 else ""
        return cause("node_lost", f"nothing has come from {rank.host or 'its node'}{silent}")
    if crashed and ending:
        if ending.out_of_memory:
            return cause(
                "out_of_memory", "the kernel killed it, and its cgroup counts a kill for lack of memory"
            )
        on_gpu = not ending.exception or "cuda" in ending.exception.lower()
        return (gpu_fault if on_gpu else None) or (raised(ending) if ending.exception else _errors(rank))
    if indexed.computing(rank.rank):
        if gpu_fault:
            return cause("gpu_stuck", gpu_fault.evidence, domain=Domain.MACHINE, advice=gpu_fault.advice)
        return _errors(rank) or cause("gpu_stuck", "its GPU has not reached the op, and shows no fault")
    if rank.handling and not _is_a_fallback(indexed, rank):
        return _in_hand(rank)
    return (
        _errors(rank)
        or _dead_thread(rank)
        or (in_a_loader if rank.working else what_holds)(rank)
        or gpu_fault
    )


def _is_shared(indexed: IndexedJob) -> bool:
    """Whether all ranks have caught an exception at the same place, or none has."""
    return len({rank.handling and rank.handling.traceback for rank in indexed.ranks.values()}) == 1


def _is_a_fallback(indexed: IndexedJob, rank: RankSnapshot) -> bool:
    """Whether those that wait for it caught an exception at the same place, and all went on together."""
    return (
        _is_shared(indexed)
        and not any(record.status is Status.OPEN for record in rank.records)
        and any(record.status is Status.OPEN for other in indexed.ranks.values() for record in other.records)
    )


def _exit_hang(rank: RankSnapshot) -> Cause:
    detail = found.evidence if (found := what_holds(rank)) else child_awaited(rank)
    return cause("exit_hang", "; ".join(filter(None, ("its process has not ended", detail))))


def _commonest(found: list[Cause | None]) -> Cause | None:
    names = Counter(one.name for one in found if one)
    return next((one for one in found if one and one.name == names.most_common(1)[0][0]), None)


def _of_parting(indexed: IndexedJob, verdict: Verdict) -> Cause | None:
    return cause_of(indexed, verdict.parting) if verdict.parting else None


def _of_disagreement(indexed: IndexedJob, verdict: Verdict, culprits: list[RankSnapshot]) -> Cause:
    """An exception in hand says why a rank went its own way, so it comes before the way itself."""
    held = (_in_hand(rank) for rank in culprits if rank.handling and not is_from_a_peer(rank.handling))
    if (first := next(held, None)) and not _is_shared(indexed):
        return first
    if found := _of_parting(indexed, verdict):
        return found
    awaited = set(verdict.awaited)
    kinds = {stall.record.kind for stall in verdict.stalls if not awaited.isdisjoint(stall.waiting)}
    if verdict.kind is VerdictKind.DEADLOCK and kinds == {Kind.SEND}:
        return cause("op_mismatch", "each rank sends before it receives", advice=_SEND_AND_RECEIVE)
    aspect = verdict.mismatch.differs_in if verdict.mismatch else "order"
    if aspect in ("size", "dtype") and not verdict.parting:
        advice = f"find why the tensor of this call has another {aspect} on some ranks"
        return cause("op_mismatch", f"the ranks' tensors differ in {aspect}", advice=advice)
    return cause("op_mismatch", f"the ranks' ops differ in {'order' if aspect == 'order' else 'kind'}")


def with_cause(indexed: IndexedJob, verdict: Verdict) -> Verdict:
    if verdict.cause or not verdict.alarming:
        return verdict
    kind, found = verdict.kind, None
    culprits = [indexed.ranks[rank] for rank in verdict.culprits[:_MOST_LOOKED_AT] if rank in indexed.ranks]
    if kind in (VerdictKind.MISMATCH, VerdictKind.DEADLOCK):
        found = _of_disagreement(indexed, verdict, culprits)
    elif kind is VerdictKind.STRAGGLER:
        found = _SLOW_AT.get(verdict.lags[0].place if verdict.lags else None, _SLOW_ELSEWHERE)
    elif (
        culprits
        and verdict.proof in (Proof.GPU_FAULT, Proof.LINK_DEAD)
        and not indexed.computing(culprits[0].rank)
    ):
        found = _machine(culprits[0])
    elif culprits and not verdict.stalls and all(map(is_leaving, culprits)):
        found = _exit_hang(culprits[0])
    elif culprits:
        found = _commonest([_of_culprit(indexed, rank, kind is VerdictKind.CRASHED) for rank in culprits])
        found = found or (
            _of_parting(indexed, verdict) if verdict.parting and verdict.parting.has_odd_side else None
        )
    elif verdict.failed_alike:
        found = _of_all_alike(indexed, verdict)
    elif kind is VerdictKind.ALL_STUCK:
        ranks = [rank for rank in indexed.ranks.values() if rank.state is not RankState.ENDED or rank.exiting]
        found = _commonest([_of_culprit(indexed, rank, False) for rank in ranks[:_MOST_LOOKED_AT]])
    elif not verdict.culprits:
        return _without_culprit(indexed, verdict)
    return replace(verdict, cause=found or _unknown(indexed, verdict))


def _of_all_alike(indexed: IndexedJob, verdict: Verdict) -> Cause:
    """The usual advice is about a culprit and its host, and here there is none."""
    ranks = [indexed.ranks[rank] for rank in verdict.failed_alike[:_MOST_LOOKED_AT]]
    found = _commonest([_of_culprit(indexed, rank, True) for rank in ranks])
    if found is None:
        signal = ranks[0].ending and ranks[0].ending.signal
        return Cause(advice=AFTER_SIGNAL.get(signal or "", "read their last lines, which should say why"))
    if found.name in _SHARED and found == cause(found.name, found.evidence):
        found = replace(found, advice=_SHARED[found.name])
    # Nothing says that another machine would do better.
    domain = Domain.UNKNOWN if found.domain in (Domain.MACHINE, Domain.NETWORK) else found.domain
    return replace(found, domain=domain, evidence=found.evidence.replace("it raised", "each raised", 1))


def _without_culprit(indexed: IndexedJob, verdict: Verdict) -> Verdict:
    ranks = indexed.ranks.values()
    errors = [_errors(rank) for rank in ranks if rank.ending or verdict.stalls]
    errors += map(_in_hand, ranks)
    if any(rank.ending and rank.ending.out_of_memory for rank in ranks):
        errors.append(cause("out_of_memory", "their cgroup counts a kill for lack of memory"))
    if not verdict.stalls and all(rank.stack_unchanged_s and what_holds(rank) for rank in ranks):
        errors += map(what_holds, ranks)
    return replace(verdict, cause=_commonest(errors) or _unknown(indexed, verdict))


def _nothing_has_worked(indexed: IndexedJob, verdict: Verdict) -> bool:
    finished = (r.seq for rank in indexed.ranks.values() for r in rank.records if r.status is Status.DONE)
    numbers = {stall.record.seq for stall in verdict.stalls if stall.record.kind is Kind.COLLECTIVE}
    # A log does not show what has finished in other groups.
    in_a_subgroup = not indexed.on_record and any(
        indexed.view(stall.record.group).desc not in ("", "default_pg", UNNAMED_GROUP)
        for stall in verdict.stalls
    )
    return numbers - {0} == {1} and not any(finished) and not in_a_subgroup


def _advice_on_its_wait(rank: RankSnapshot) -> str | None:
    # A rank that was cancelled with the whole job had kept the others waiting before that.
    if rank.ending and rank.state is not RankState.CANCELLED:
        return "find why the culprit ended before it had issued this op"
    if rank.peer:
        return "check the server that the culprit waits for, and give that call a timeout"
    return _BY_THREAD_STATE.get(rank.thread_state)


def _unknown(indexed: IndexedJob, verdict: Verdict) -> Cause:
    ranks = [indexed.ranks[rank] for rank in verdict.culprits[:1] if rank in indexed.ranks]
    said = [signal.text for rank in indexed.ranks.values() for signal in rank.health if signal.kind == "ras"]
    evidence = next(filter(None, (*map(child_awaited, ranks), *said)), "")
    named = verdict.culprits or verdict.suspects
    on_gloo = any(indexed.backend(stall.record) == "gloo" for stall in verdict.stalls)
    if not (verdict.culprits or on_gloo) and _nothing_has_worked(indexed, verdict):
        return Cause(evidence="this is the very first collective, so none has ever worked", advice=_SET_UP)
    by_a_signal = verdict.kind in (VerdictKind.CRASHED, VerdictKind.UNRESPONSIVE) and verdict.culprits
    if not (indexed.on_record or by_a_signal):
        return Cause(evidence=evidence, advice=how_to_see_more(indexed, verdict))
    if indexed.from_files and named and indexed.ranks.keys().isdisjoint(named):
        return Cause(advice="give these ranks' dumps too if their host has any; if not, check that host")
    if indexed.remembered and verdict.kind is VerdictKind.UNKNOWN:
        return Cause(advice="ask the scheduler why the job died: a memory limit, a preemption or a lost host")
    ending = ranks[0].ending if ranks and verdict.kind is VerdictKind.CRASHED else None
    if ending and ending.signal == "SIGKILL" and ending.out_of_memory is False:
        return Cause(evidence=evidence, advice="find who killed it: a person, a script or a host's daemon")
    if ending and ending.signal in AFTER_SIGNAL:
        return Cause(evidence=evidence, advice=AFTER_SIGNAL[ending.signal])
    if ranks and last_state(ranks[0]) is RankState.SILENT and ranks[0].stack:
        return Cause(evidence=evidence, advice=_HOLDS_THE_GIL)
    if ranks and ranks[0].working and not ranks[0].ending:
        return Cause(evidence=evidence, advice=_STILL_WORKS)
    if ranks and verdict.kind is VerdictKind.ABSENT and (advice := _advice_on_its_wait(ranks[0])):
        return Cause(evidence=evidence, advice=advice)
    if verdict.kind is VerdictKind.ALL_STUCK and not any(rank.inits for rank in indexed.ranks.values()):
        return Cause(advice="find what they wait for; if that is by design, raise FR_OTEL_INIT_SECONDS")
    early = (
        verdict.kind is VerdictKind.ABSENT and verdict.stalls and verdict.stalls[0].record.kind is Kind.RECV
    )
    return Cause(evidence=evidence, advice=_EARLY_RECV if early else _IF_UNKNOWN[verdict.kind])
