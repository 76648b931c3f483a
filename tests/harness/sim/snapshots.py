"""A job of `training` as snapshots or dumps, with no agent: for tests of the diagnosis and of its views."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

from fr_otel.agent.worlds.posts import small
from fr_otel.model.record import Record, Status
from fr_otel.model.snapshot import Ending, GroupView, Job, RankSnapshot, RankState, Sharing, World
from fr_otel.recorder.entries import make_payload
from tests.harness.sim.engine import TIMEOUT_S, Trace
from tests.harness.sim.program import Layout
from tests.harness.sim.recorder import dump_of, ns
from tests.harness.sim.training import IN_THE_FAULT, training

# The GPU fails. Its host had stopped noticing ends a while before, and then stops, or issues more ops.
GPU_ERRORS = {"gpu": "sleep", "gpu_ahead": "kernel"}
_UNNOTICED_OPS = 6
_STATES = {"gil": RankState.SILENT, "stop": RankState.STOPPED}


class Simulated(Trace):
    """The others of a rank that dies are left waiting, as they are until a connection closes."""

    def __init__(self, layout=Layout(), faults=(), backend="gloo"):  # noqa: B008
        self.faults = faults
        played = (replace(fault, kind=GPU_ERRORS.get(fault.kind, fault.kind)) for fault in faults)
        super().__init__(training(layout, *played, step_s=0.001), backend, notices_exits=False)

    @property
    def hangs(self):
        return any(call.ended_at == math.inf for rank in self.ranks for call in rank.calls)

    def unnoticed(self, rank):
        """The ops that have ended without the knowledge of a host whose GPU has failed."""
        failed = any(fault.rank == rank and fault.kind in GPU_ERRORS for fault in self.faults)
        ended = [call for call in self.ranks[rank].calls if call.ended_at < math.inf]
        return ended[-_UNNOTICED_OPS:] if failed else []

    def dump(self, rank, **options):
        until = min((call.ended_at - 1e-9 for call in self.unnoticed(rank)), default=None)
        return dump_of(self, rank, noticed_until=until, **options)

    def job(self, age_s=45.0, ranks=None, at=1.0, **job):
        """The job `age_s` after it has stopped. With `at` it is stopped that share of the way through."""
        moment = at * self.last_change_at
        chosen = self.ranks if ranks is None else map(self.ranks.__getitem__, ranks)
        return Job(
            tuple(self._snapshot(own, moment, age_s) for own in chosen), self.size, "sim", "1-abc", **job
        )

    def _record(self, call, at, age_s):
        inputs, outputs = call.shapes(len(self.groups[call.group][1]))
        is_open, dtypes = call.ended_at > at, (call.op.dtype,)
        return Record(
            call.group,
            call.op.name,
            call.seq,
            call.kind,
            Status.OPEN if is_open else Status.DONE,
            ns(call.issued_at),
            None if is_open else ns(call.ended_at) - ns(call.issued_at),
            payload=make_payload((inputs,), (outputs,), dtypes, dtypes),
            backend=self.backend,
            timeout_s=TIMEOUT_S,
            peer=call.peer,
            age_s=age_s if is_open else None,
        )

    def _snapshot(self, own, at, age_s):
        issued, span, end = own.issued(at), own.span_at(at), own.end
        entered = {call.group: call.seq for call in issued if call.peer is None}
        state, ending = _STATES.get(span.how, RankState.RUNNING), None
        if end.at <= at:
            state = RankState.ENDED if end.exit_code == 0 else RankState.CRASHED
        if state is RankState.CRASHED:
            traceback = IN_THE_FAULT if end.exception else ()
            ending = Ending(ns(end.at + 1), end.exit_code, end.signal, end.exception, traceback)
        return RankSnapshot(
            own.rank,
            state,
            f"node-{own.rank // 8}",
            4000 + own.rank,
            groups=tuple(
                GroupView(name, desc, self.backend, self.groups[name][1], entered.get(name, 0))
                for desc, name in own.groups.items()
            ),
            records=tuple(self._record(call, at, age_s) for call in issued),
            records_current=state is not RankState.STOPPED and not (ending and ending.signal),
            quiet_s=age_s,
            data_age_s=0.1,
            stack=span.stack,
            ending=ending,
        )


def as_worlds(job, sizes):
    """The same processes as a job for each of several worlds, each of which has heard from the others.

    The first `sizes[0]` ranks are the first world, and so on. A group that spans worlds becomes a shared one.
    """
    firsts = list(accumulate(sizes, initial=0))
    parts = [range(first, end) for first, end in pairwise(firsts)]

    def moved(rank, part):
        views = {view.key: view for view in rank.groups}
        spans = {key for key, view in views.items() if not set(view.ranks) <= set(part)}

        def view_of(view):
            if view.key not in spans:
                return replace(view, ranks=tuple(member - part[0] for member in view.ranks))
            return replace(
                view, ranks=None, shared=Sharing(view.key, view.ranks.index(rank.rank), len(view.ranks))
            )

        def record_of(record):
            if record.peer is not None and record.group in spans:
                return record._replace(peer=None, peer_member=views[record.group].ranks.index(record.peer))
            return record if record.peer is None else record._replace(peer=record.peer - part[0])

        groups, records = tuple(map(view_of, rank.groups)), tuple(map(record_of, rank.records))
        return replace(rank, rank=rank.rank - part[0], groups=groups, records=records, idle_s=rank.quiet_s)

    ranks = [tuple(moved(job.ranks[number], part) for number in part) for part in parts]
    worlds = [small(World(f"world{n}", "1-abc", "train.py", own)) for n, own in enumerate(ranks)]
    return [
        replace(job, ranks=own, world_size=len(own), run=f"world{n}", others=(*worlds[:n], *worlds[n + 1 :]))
        for n, own in enumerate(ranks)
    ]
