"""Snapshots of a running job, written by hand."""

from dataclasses import replace

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.record import Frame, Kind, Record, Status
from fr_otel.model.snapshot import Ending, GroupView, Job, RankSnapshot, RankState

NOW_NS = 1_760_000_000 * 10**9
LOADING = (Frame("load_batch", "/job/train.py", 159),)
STEP = Frame("step", "/job/train.py", 80)
BLOCKED = (Frame("all_reduce", "/env/torch/distributed/distributed_c10d.py", 3000), STEP)
PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4000"
TIMED_OUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 600000ms for recv"


def op(seq, age_s=None, group="0", name="all_reduce", **fields):
    """Open for `age_s`, or else finished long ago."""
    start_ns = NOW_NS - int((1000 - seq if age_s is None else age_s) * 1e9)
    done = {"duration_ns": 1000} if age_s is None else {"status": Status.OPEN, "age_s": age_s}
    kind = Kind(name) if name in ("send", "recv") else Kind.COLLECTIVE
    defaults = {"start_ns": start_ns, "backend": "gloo", "timeout_s": 600.0}
    return Record(group, name, seq, kind, **{**defaults, **done, **fields})


def idle(rank, **fields):
    """It has finished five ops and sits in its own code."""
    defaults = {"state": RankState.RUNNING, "records": (op(4), op(5)), "quiet_s": 45.0, "stack": LOADING}
    return RankSnapshot(rank, host=f"node-{rank // 2}", pid=4000 + rank, **{**defaults, **fields})


def waiting(rank, age_s=45.0, record=None, **fields):
    records = (op(4), op(5), record or op(6, age_s))
    return idle(rank, **{"records": records, "quiet_s": age_s, "stack": BLOCKED, **fields})


def ended(snapshot, after_s=0.0, **ending):
    cancelled = ending.get("signal") in ("SIGTERM", "SIGINT")
    state = RankState.CANCELLED if cancelled else RankState.CRASHED if ending else RankState.ENDED
    at_ns = NOW_NS + int(after_s * 1e9)
    return replace(snapshot, state=state, ending=Ending(at_ns, state_before=snapshot.state, **ending))


def job(*ranks, size=4, groups=(), **fields):
    views = (GroupView("0", "default_pg", "gloo", tuple(range(size))), *groups)
    started = [
        rank
        if rank.state in (RankState.NOT_STARTED, RankState.INITIALIZING)
        else replace(rank, groups=tuple(replace(v, entered=0) for v in views if rank.rank in v.ranks))
        for rank in ranks
    ]
    return Job(tuple(started), size, "llama-ft", "2-5b8a", **fields)


def around(special, age_s=45.0, **fields):
    """A job of four in which the others wait in the sixth op."""
    return job(*(special if rank == special.rank else waiting(rank, age_s) for rank in range(4)), **fields)


def answer(made):
    verdict = diagnose(made)
    return verdict.kind.value, list(verdict.culprits)
