"""What must hold for every job. Each check takes a drawn case and a folder for its source, and asserts."""

import math
import random
from dataclasses import replace

from fr_otel.model.verdict import Activity, Proof, Severity, Verdict, VerdictKind
from tests.harness.sim.draw import (
    ABORT_S,
    CUTS,
    DECLARED_S,
    DIVERGES,
    ENDS,
    EVENTS,
    HALTS,
    HANGS,
    LONG_S,
    MOVES,
    RESUMES,
    STALL_S,
    misleading_names,
)
from tests.harness.sim.program import Layout

# For reports that are late or lost, for samples of the host, and for the way through the store.
SLACK_S = 5.0


def watch(case, folder):
    """Runs the job until it ends or is ended, or until every limit has passed."""
    live = case.live(folder)
    trace = live.trace
    limit_s = ABORT_S + (DECLARED_S if case.event == "overstays" else 0.0)
    live.run(trace.ends_at + 3 if trace.ends_at < math.inf else trace.last_change_at + limit_s + 2 * SLACK_S)
    # Metrics are built only when they are read.
    assert all("fr_verdict" in agent.exposition() for agent in live.agents)
    return live


def truly_awaited(trace, at):
    """The ranks that others wait for, and that wait for nobody."""
    awaited, waiting = set(), set()
    for rank in trace.ranks:
        for call in rank.calls:
            if not call.in_background and max(call.reached_at, call.waited_at) <= at < call.ended_at:
                waiting.add(rank.rank)
                awaited |= {
                    r for r in trace.members(call) if r not in call.parts or call.parts[r].reached_at > at
                }
    return awaited - waiting


def _verdicts(live):
    return [*(told.verdict for told in live.told), *(verdict for _, verdict in live.shown)]


def _onset(live, case):
    """When the last of the event's ranks came to it."""
    name = dict(case.names).get("event", "stage_two")
    ranks = (live.trace.ranks[live.trace.numbers[rank]] for rank in case.ranks)
    starts = (
        next((s.at for s in rank.spans if any(f.function == name for f in s.stack)), 0.0) for rank in ranks
    )
    return max(starts)


def _names_no_innocent(live):
    # A rank that alone writes the log does slow the others down.
    named = {rank for verdict in _verdicts(live) if not verdict.lags for rank in verdict.culprits}
    assert named <= live.trace.faulty, (
        f"names {named}, but only {live.trace.faulty} had a fault\n{live.log()}"
    )


def _harm(live):
    """0 for a job that is left alone, then 1 for a warning, 2 for a STALL, 3 for a page and 4 for its end."""
    steps = [(v.severity is not None, v.hangs, v.severity is Severity.CRITICAL) for v in _verdicts(live)]
    worst = max((level for step in steps for level, reached in enumerate(step, 1) if reached), default=0)
    return 4 if live.killed_at is not None else worst


def a_job_that_moves_is_left_alone(case, folder):
    live = watch(case, folder)
    trace = live.trace
    assert trace.ends_at < math.inf and all(rank.end.exit_code == 0 for rank in trace.ranks)
    # A link that has been dead for the threshold cannot be told from one that stays so.
    allowed = (None, Proof.LINK_DEAD if case.event == "link_flaps" else None)
    assert all(verdict.proof in allowed for verdict in _verdicts(live)), f"has a proof\n{live.log()}"
    _names_no_innocent(live)
    if case.event == "wakes_late":
        # An order takes a moment to be called off.
        awake_at = _onset(live, case) + case.wakes_after_s
        assert (live.killed_at or 0) < awake_at + 1.0 + case.late_s + 10 * case.lost, (
            f"is ended after it woke\n{live.log()}"
        )
        return
    assert live.killed_at is None, f"is ended\n{live.log()}"
    if case.event in RESUMES:
        assert not any(agent.shown[-1][1].hangs for agent in live.agents), f"never clears\n{live.log()}"
    else:
        assert _harm(live) <= 1, f"is taken for hung\n{live.log()}"
    if case.event in ("works", "evaluates"):
        began_at = _onset(live, case)
        # The first half of its work has one way of moving, and the same ranks wait for it throughout.
        told = next((told for told in live.told if told.word == "PAUSED"), None)
        assert told and told.at < began_at + STALL_S + SLACK_S < began_at + LONG_S, (
            f"is not told\n{live.log()}"
        )
        assert set(told.verdict.awaited) == truly_awaited(trace, told.at), f"awaits others\n{live.log()}"


def more_movement_is_never_worse(case, folder):
    rng = random.Random(case.seed)
    works = replace(case, ways=(rng.choice(("compute", "write", "upload", "thread", "child")),))
    busier = replace(case, beside=tuple(dict.fromkeys((*case.beside, "logger", "monitor"))))
    before, after = watch(case, folder), watch(busier if case.seed % 3 == 1 else works, folder)
    assert _harm(after) <= _harm(before), f"is worse\n{before.log()}\nand then\n{after.log()}"


def _shows_the_cut(live, case, verdict):
    assert (verdict.cause.name, verdict.proof) == ("link", Proof.LINK_DEAD), f"has no proof\n{live.log()}"
    assert set(verdict.culprits) == live.trace.faulty, f"names others\n{live.log()}"
    sides = [{live.trace.numbers[rank] for rank in side} for side in case.cut]
    if case.event == "loses_a_pair":
        assert set(verdict.suspects) == set.union(*sides), f"shows other ends\n{live.log()}"
    if case.event == "is_split":
        shown = sorted(verdict.links.sides)
        assert shown == sorted(tuple(sorted(side)) for side in sides), f"shows other sides\n{live.log()}"


def a_hang_is_told_and_ended(case, folder):
    live = watch(case, folder)
    trace, since = live.trace, live.trace.last_change_at
    assert trace.ends_at == math.inf or any(rank.end.exit_code != 0 for rank in trace.ranks)
    _names_no_innocent(live)
    told = next((told for told in live.told if told.word in ("STALL", "PAUSED", "CRASH")), None)
    # The log says nothing of a declared wait until its limit.
    assert told and told.at <= since + (DECLARED_S if case.event == "overstays" else STALL_S) + SLACK_S, (
        f"is not told in time\n{live.log()}"
    )
    if case.event in HALTS:
        assert set(told.verdict.awaited) == truly_awaited(trace, told.at), f"awaits others\n{live.log()}"
    if case.event in ENDS:
        assert any(set(t.verdict.culprits) == trace.faulty for t in live.told), f"names nobody\n{live.log()}"
    if case.event in CUTS:
        _shows_the_cut(live, case, told.verdict)
    else:
        assert not any(verdict.links for verdict in _verdicts(live)), f"blames a link\n{live.log()}"
    if case.event == "spins":
        # A loop that never ends cannot be told from work.
        assert told.verdict.activity is Activity.MOVING and _harm(live) == 1, f"has no warning\n{live.log()}"
    elif trace.ends_at == math.inf:
        assert live.killed_at is not None, f"is not ended\n{live.log()}"
        limit_s = DECLARED_S if case.event == "overstays" else ABORT_S
        assert live.killed_at >= _onset(live, case) + limit_s - 2, f"is ended early\n{live.log()}"


def _answer(live):
    """What the job is finally told, with the ranks numbered as the program has them."""
    told = [told.verdict for told in live.told if told.word in ("STALL", "PAUSED", "CRASH")]
    own = {number: rank for rank, number in enumerate(live.trace.numbers)}
    # A node that has lost the others names nobody, whatever another has said.
    verdict = max(reversed(told), key=lambda one: bool(one.culprits), default=Verdict(VerdictKind.HEALTHY))
    answer = verdict.kind, sorted(map(own.get, verdict.culprits)), live.killed_at is not None
    # A crash is told at once, whether or not anybody waits yet.
    if verdict.kind is VerdictKind.CRASHED:
        return answer
    return *answer, sorted(map(own.get, verdict.awaited)), verdict.proof, verdict.activity


def names_numbers_nodes_and_delays_change_nothing(case, folder):
    rng, size = random.Random(case.seed), case.layout.size
    plain = replace(case, names=(), per_node=size, late_s=0.0, lost=0.0)
    changes = {
        "names": misleading_names(rng),
        "numbers": tuple(rng.sample(range(size), size)),
        "per_node": rng.randint(max(1, size // 3), size - 1),
        "late_s": 0.7,
    }
    if case.cut:
        # A link is between nodes, so each rank keeps a node of its own.
        plain = replace(
            plain, layout=Layout(dp=4), per_node=1, ranks=(1, 2)[: 1 + (case.event == "is_split")]
        )
        changes |= {"per_node": 1, "numbers": tuple(rng.sample(range(4), 4))}
    expected = _answer(before := watch(plain, folder))
    if _answer(after := watch(replace(plain, **changes), folder)) != expected:
        alone = [
            k for k, v in changes.items() if _answer(watch(replace(plain, **{k: v}), folder)) != expected
        ]
        raise AssertionError(
            f"differs by {alone}: {expected}, {_answer(after)}\n{before.log()}\n{after.log()}"
        )


def less_evidence_names_no_innocent(case, folder):
    rng = random.Random(case.seed)
    readers = "usage", "ptrace", "spy_on", "ask_worker_server", "sockets_of"
    blind = tuple(name for name in readers if rng.random() < 0.5)
    live = replace(case, blind=blind, lost=rng.choice((0.1, 0.4))).live(folder)
    # The store is not there, or falls silent at some moment, perhaps for a while only.
    silent_at = rng.choice((0.0, rng.uniform(0, 12), math.inf))
    live.clock.at(silent_at, lambda: setattr(live.store, "state", "silent"))
    live.clock.at(silent_at + rng.choice((6, math.inf)), lambda: setattr(live.store, "state", "up"))
    live.run(min(live.trace.ends_at + 3, live.trace.last_change_at + ABORT_S + SLACK_S))
    _names_no_innocent(live)
    if case.event in MOVES:
        assert live.killed_at is None, f"is ended\n{live.log()}"


# Each property, with the events that it is about.
PROPERTIES = {
    a_job_that_moves_is_left_alone: (*MOVES, "works", "works", *RESUMES),
    more_movement_is_never_worse: ("naps", "declares", "halts", "overstays"),
    a_hang_is_told_and_ended: (*HANGS, "halts"),
    names_numbers_nodes_and_delays_change_nothing: ("works", "evaluates", *HALTS, *DIVERGES, *ENDS, *CUTS),
    less_evidence_names_no_innocent: EVENTS,
}
