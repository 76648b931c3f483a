"""What can happen to a simulated job. Each story runs well until `ONSET_S`."""

from dataclasses import replace
from functools import cache, lru_cache

from fr_otel.catalog import timing
from fr_otel.catalog.metric import Sample
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.record import Kind, Record, Status
from fr_otel.model.snapshot import Excuse, ExcuseKind, GroupView, RankState
from fr_otel.model.verdict import Cause, Domain, VerdictKind
from tests.harness.simulated import OWN_CODE, Story, aged, ended, failed_in_op, ns, payload, waiting

ONSET_S = 40
LOADING = Cause("data_loading", Domain.DATA, advice="check the storage that the host reads")


@lru_cache(maxsize=512)
def _sound(layout, steps):
    return layout.snapshots(steps)


def running(layout, at_s):
    return _sound(layout, int(at_s) // 4 * 8)


def healthy(layout):
    return Story(layout, lambda at_s: running(layout, at_s))


def straggling(layout, culprit, share=0.15):
    """Its tensor-parallel peers wait for it, and all others in the data-parallel groups of those."""
    delayed = set(layout.groups(culprit).get("tp", ("", [culprit]))[1])

    def counters(ranks, at_s):
        for rank in (snapshot.rank for snapshot in ranks):
            groups = layout.groups(rank)
            lost = {
                "tp": share * (rank in delayed and rank != culprit),
                "dp": share * (rank not in delayed and not delayed.isdisjoint(groups["dp"][1])),
            }
            # No two ranks wait quite as long, nor does one rank from moment to moment.
            waits = {
                groups[name][0]: (0.04 + rank % 3 / 500 + lost[name]) * at_s + (at_s + rank) % 4 / 100
                for name in lost.keys() & groups.keys()
            }
            yield from (Sample(timing.GROUP_WAIT, (str(rank), key, "", "gpu"), s) for key, s in waits.items())
            yield Sample(timing.WAIT, (str(rank), "gpu"), sum(waits.values()))
            yield Sample(timing.THRESHOLD, (str(rank),), 0.05)

    return replace(healthy(layout), activity=lambda ranks, at_s: list(counters(ranks, at_s)))


def hang(layout, edits, change=lambda rank, at_s: rank, until_s=float("inf")):
    """The job stands where `edits` bring it; `change` has the last word on each snapshot."""
    still = layout.snapshots(2 * ONSET_S, edits)

    def ranks_at(at_s):
        if not ONSET_S <= at_s < until_s:
            return running(layout, at_s)
        return [change(aged(rank, ONSET_S, at_s), at_s) for rank in still]

    return Story(layout, ranks_at)


def _stop(ops):
    return []


def sleep(layout, *culprits, until_s=float("inf")):
    return hang(layout, dict.fromkeys(culprits, _stop), until_s=until_s)


def _halted(layout, culprit, edit, **how):
    def change(rank, at_s):
        return replace(rank, data_age_s=at_s - ONSET_S, stack=(), **how) if rank.rank == culprit else rank

    return hang(layout, {culprit: edit}, change)


def gil(layout, culprit, readable=True):
    return _halted(layout, culprit, _stop, state=RankState.SILENT, records_current=readable)


def sigstop(layout, culprit):
    return _halted(layout, culprit, _stop, state=RankState.STOPPED, records_current=False)


def sigstop_inside(layout, culprit):
    """It is stopped when it has just entered an op, which then cannot finish."""

    def change(rank, at_s):
        if rank.rank != culprit:
            return rank
        op = layout.step(culprit)[0]
        seq = 1 + next(group.entered for group in rank.groups if group.key == op.group)
        records = (*rank.records, op._replace(seq=seq, status=Status.OPEN, age_s=at_s - ONSET_S))
        groups = tuple(replace(g, entered=seq) if g.key == op.group else g for g in rank.groups)
        return replace(rank, groups=groups, records=records, state=RankState.STOPPED, records_current=False)

    return hang(layout, {culprit: _stop}, change)


def gpu_error(layout, culprit):
    """Its view freezes: it lists as open the op that its peers have finished."""

    def change(rank, at_s):
        last = rank.records[-1]._replace(status=Status.OPEN, duration_ns=None, age_s=at_s - ONSET_S)
        return replace(rank, records=(*rank.records[:-1], last)) if rank.rank == culprit else rank

    return hang(layout, {culprit: _stop}, change)


def _change_last(**fields):
    return lambda ops: [*ops[:-1], ops[-1]._replace(**fields)]


def wrong_shape(layout, culprit):
    return hang(layout, {culprit: _change_last(payload=payload(7))})


def wrong_op(layout, culprit):
    return hang(layout, {culprit: _change_last(op="broadcast")})


def skipped(layout, culprit):
    return hang(layout, {culprit: lambda ops: [*ops[:-2], ops[-1]]})


def opposite_order(layout, *ranks):
    return hang(layout, dict.fromkeys(ranks, lambda ops: [*ops[-2:], *ops[:-2]]))


def network(layout):
    """Every rank has entered the same op."""
    op = Record("0", "all_reduce", 1, status=Status.OPEN, payload=payload(8), timeout_s=600.0)

    def change(rank, at_s):
        groups = (replace(rank.groups[0], entered=1), *rank.groups[1:])
        return aged(replace(rank, groups=groups, records=(*rank.records, op)), ONSET_S, at_s)

    return hang(layout, dict.fromkeys(range(layout.world), _stop), change)


def checkpoint(layout):
    return sleep(layout, *range(layout.world))


def expected_wait(layout, rank, seconds, also=()):
    """The rank saves a checkpoint, says so, and goes on in time. The ranks in `also` just hang."""

    def change(snapshot, at_s):
        excuse = Excuse(ExcuseKind.EXPECTED, "checkpoint", rank, ONSET_S + seconds + 60 - at_s)
        return replace(snapshot, excuse=excuse) if snapshot.rank == rank else snapshot

    return hang(
        layout, dict.fromkeys((rank, *also), _stop), change, float("inf") if also else ONSET_S + seconds
    )


def catching_up(layout, after_s):
    """Rank 0's expected wait ends after that long. It and its partner then compute for 20 s, awaited."""
    before = expected_wait(layout, 0, 600)
    ends_s = ONSET_S + after_s - 25
    moved = layout.snapshots(2 * ONSET_S, dict.fromkeys((0, 1), lambda ops: ops[:1]))

    def ranks_at(at_s):
        if at_s < ends_s:
            return before.ranks_at(at_s)
        if at_s >= ends_s + 20:
            return running(layout, at_s)
        ranks = before.ranks_at(at_s)
        for rank in (0, 1):
            now = aged(moved[rank], ends_s, at_s)
            since_s = ONSET_S if rank else ends_s
            op = now.records[-1]._replace(start_ns=ns(since_s), duration_ns=ns(ends_s) - ns(since_s))
            # An excuse lasts until the rank has been seen to go on.
            ranks[rank] = replace(now, records=(*now.records[:-1], op), excuse=ranks[rank].excuse)
        return ranks

    return Story(layout, ranks_at)


def idle_listener(layout):
    """Rank 0 keeps a recv open in a group that idles by design."""

    def ranks_at(at_s):
        group = GroupView("idle", "control", layout.backend, (0, layout.world - 1), 0, idle=True)
        op = Record("idle", "recv", 1, Kind.RECV, Status.OPEN, peer=layout.world - 1, age_s=at_s)
        first, *rest = running(layout, at_s)
        return [replace(first, groups=(*first.groups, group), records=(op, *first.records)), *rest]

    return Story(layout, ranks_at)


def unwaited_send(layout):
    """Rank 0 has yet to ask about a send that the last rank finished long ago, and that rank pauses."""
    last = layout.world - 1
    send = Record("0", "send", 5, Kind.SEND, Status.OPEN, peer=last, backend=layout.backend)

    def change(rank, at_s):
        extra = {0: send._replace(age_s=at_s - ONSET_S), last: Record("0", "recv", 5, Kind.RECV, peer=0)}
        return replace(rank, records=(*rank.records, extra[rank.rank])) if rank.rank in extra else rank

    return hang(layout, dict.fromkeys(range(layout.world), _stop), change)


def posted_then_slept(layout, culprit):
    """It posts the recv of the backward pass early, and hangs before it sends what the others need."""

    def change(rank, at_s):
        return replace(rank, stack=OWN_CODE) if rank.rank == culprit else rank

    def edit(ops):
        return [next(op for op in ops if op.kind is Kind.RECV and op.peer > culprit), *ops]

    return hang(layout, {culprit: edit}, change)


def late_start(layout, late, arrives_s=float("inf")):
    def ranks_at(at_s):
        if at_s >= arrives_s:
            return running(layout, at_s)
        return [
            replace(
                rank,
                state=RankState.NOT_STARTED if rank.rank == late else RankState.INITIALIZING,
                groups=(),
                records=(),
                quiet_s=at_s,
            )
            for rank in running(layout, 0)
        ]

    return Story(layout, ranks_at)


def misses_new_group(layout, culprit):
    group = GroupView("new", "", layout.backend, tuple(range(layout.world)), 0)
    op = Record("new", "new_group", 0, status=Status.OPEN)

    def change(rank, at_s):
        if rank.rank == culprit:
            return rank
        return aged(replace(rank, groups=(*rank.groups, group), records=(*rank.records, op)), ONSET_S, at_s)

    return hang(layout, dict.fromkeys(range(layout.world), _stop), change)


def then(story, at_s, ending):
    """From `at_s` on, each rank is `ending(its snapshot at that moment)`, unless that is None."""
    final = {rank.rank: ending(rank) for rank in story.ranks_at(at_s)}

    def ranks_at(now_s):
        return [(now_s >= at_s and final[rank.rank]) or rank for rank in story.ranks_at(now_s)]

    return replace(story, ranks_at=ranks_at)


def clean_end(layout):
    return then(healthy(layout), ONSET_S, lambda rank: ended(rank, RankState.ENDED, ONSET_S, exit_code=0))


def one_node_works_on(layout):
    """All nodes but the first end well; the first goes on alone, as to convert a checkpoint."""
    return then(
        checkpoint(layout),
        ONSET_S + 1,
        lambda rank: rank.node != "node-0" and ended(rank, RankState.ENDED, ONSET_S + 1, exit_code=0),
    )


def _terminated(rank, at_s):
    return ended(rank, RankState.CANCELLED, at_s, signal="SIGTERM")


def cancelled(story, at_s=ONSET_S):
    return then(story, at_s, lambda rank: _terminated(rank, at_s))


def cancelled_unevenly(layout):
    """The signal reaches the first node first, and the others' ops fail before it reaches them."""
    at_s = ONSET_S + 1

    def ending(rank):
        if rank.node != "node-0" and waiting(rank):
            return failed_in_op(rank, at_s, "Connection closed by peer")
        return _terminated(rank, at_s)

    return then(sleep(layout, *range(layout.per_node)), at_s, ending)


def crash(layout, culprit, **how):
    """On gloo the others' ops fail at once. On NCCL its launcher clears its node, and the others hang."""
    at_s = ONSET_S + 1

    def ending(rank):
        if rank.rank == culprit:
            return ended(
                rank, RankState.CRASHED, at_s - 0.9, **(how or {"exception": "ValueError: bad batch"})
            )
        if rank.node == layout.node_of(culprit):
            return _terminated(rank, at_s)
        return layout.backend == "gloo" and failed_in_op(rank, at_s, "Connection closed by peer")

    return then(sleep(layout, culprit), at_s, ending)


def sigkill(layout, culprit):
    return crash(layout, culprit, signal="SIGKILL")


def leaves_early(layout, culprit):
    at_s = ONSET_S + 1

    def ending(rank):
        if rank.rank == culprit:
            return ended(rank, RankState.ENDED, at_s - 0.5, exit_code=0)
        return layout.backend == "gloo" and failed_in_op(rank, at_s, "Connection closed by peer")

    return then(sleep(layout, culprit), at_s, ending)


def times_out(story, after_s):
    """The first waiting rank of each node raises, and the launchers end the rest."""
    at_s = ONSET_S + after_s

    def ending(rank):
        if waiting(rank) and rank.rank % story.layout.per_node == 0:
            return failed_in_op(
                rank, at_s, f"Timed out waiting {after_s}000ms for recv operation to complete"
            )
        return _terminated(rank, at_s + 0.5)

    return then(story, at_s, ending)


def node_lost(layout, node):
    gone = [rank for rank in range(layout.world) if layout.node_of(rank) == node]
    story = sleep(layout, *gone)
    if layout.backend == "gloo":
        story = then(
            story, ONSET_S + 1, lambda rank: failed_in_op(rank, ONSET_S + 1, "Connection closed by peer")
        )
    return replace(story, agent_killed_s={node: ONSET_S})


def killed_with_agents(story, at_s):
    nodes = {story.layout.node_of(rank) for rank in range(story.layout.world)}
    return replace(story, agent_killed_s=dict.fromkeys(nodes, at_s))


def next_attempt(layout, begins_s):
    return replace(healthy(layout), begins_s=begins_s, attempt="1")


def joined(story, cause=LOADING, verdict=None):
    """Its agents meet in the job's store. From the onset on they have `verdict`, if one is given.

    As theirs does, a hang's verdict stays when ranks are then killed.
    """

    @cache
    def verdict_at(at_s):
        job = story.job(at_s)
        found = verdict if verdict and at_s >= ONSET_S else diagnose(job)
        killed = [rank.ending.at_ns for rank in job.ranks if rank.state is RankState.CANCELLED]
        if killed and (before := verdict_at(min(at_s, (min(killed) - ns(0)) // 10**9) - 1)).cause:
            return before
        incident = found.alarming and (found.kind is not VerdictKind.UNKNOWN or found.stalls)
        return replace(found, cause=cause if incident else None)

    return replace(story, verdict_at=verdict_at)


def pod_killed(layout, node):
    """A memory limit kills one node with its agent, and the scheduler then ends the others."""
    gone = [rank for rank in range(layout.world) if layout.node_of(rank) == node]
    return replace(cancelled(sleep(layout, *gone), ONSET_S + 5), agent_killed_s={node: ONSET_S})


def attempts(story, count, every_s):
    """The story again and again, each time as a new attempt."""

    def later(number):
        shift_s = number * every_s
        return replace(
            story,
            attempt=f"{number}-00000000",
            begins_s=shift_s,
            ranks_at=lambda at_s: story.ranks_at(at_s - shift_s),
            verdict_at=story.verdict_at and (lambda at_s: story.verdict_at(at_s - shift_s)),
            agent_killed_s={node: at_s + shift_s for node, at_s in story.agent_killed_s.items()},
        )

    return list(map(later, range(count)))
