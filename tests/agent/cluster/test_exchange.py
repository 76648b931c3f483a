"""Simulated nodes run the real exchange, on a clock that the test moves."""

import copy
import os
from dataclasses import replace

import pytest

from fr_otel.agent.cluster import posts
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.snapshot import Limits, RankState
from fr_otel.model.verdict import Excuse, ExcuseKind
from fr_otel.runfolder.peers import aged
from tests.harness.crowd import Clock, FakeOutside, MemoryStore, Node
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import Fault

TICK_S, PER_NODE = 0.25, 2


class Crowd:
    """A job that runs until `hang` is called. `changes` gives a rank's new fields from the wait's age."""

    def __init__(self, folder, count=4, store=True, shared=False):
        self.clock, self.store = Clock(), MemoryStore()
        self.layout, self.changes = Layout(PER_NODE, 1, count), {}
        self.job, self.began = (
            Simulated(self.layout).job(0.1, at=0.2, limits=Limits(10.0, abort_s=15.0)),
            None,
        )
        self.nodes = []
        for number in range(count):
            outside = FakeOutside(self.clock, self.store, has_store=number == 0)
            own = folder if shared else folder / str(number)
            own.mkdir(exist_ok=True)
            self.nodes.append(Node(number, own, 1 if store else None, outside, PER_NODE))
        self.live = list(self.nodes)
        self.run(4)

    def hang(self, rank):
        job = Simulated(self.layout, (Fault("sleep", rank),), "nccl").job(0.0, limits=self.job.limits)
        self.job = replace(job, ranks=tuple(replace(each, idle_s=0.0) for each in job.ranks))
        self.began = self.clock.now
        return self

    def declare(self, rank, for_s):
        def excuse(age_s):
            return {
                "excuse": Excuse(ExcuseKind.EXPECTED, "eval", rank, for_s - age_s) if age_s < for_s else None
            }

        self.changes[rank] = excuse
        return self.hang(rank)

    def run(self, seconds):
        """Returns each leader's merge at each tick."""
        merges = []
        for _ in range(round(seconds / TICK_S)):
            self.clock.now += TICK_S
            age_s = 0.0 if self.began is None else self.clock.now - self.began
            ranks = [aged(rank, age_s) for rank in self.job.ranks]
            for number, change in self.changes.items():
                ranks[number] = replace(ranks[number], **change(age_s))
            for node in self.live:
                node.turn_with(self.job, ranks[node.ranks])
                merges += [view.merged] if (view := node.exchange.view) and view.leading else []
        return merges

    def verdict(self):
        """That of the one leader."""
        (merged,) = self.run(TICK_S)
        assert not merged.awaited
        return merged.verdict


def culprits(merges):
    return {rank for merged in merges for rank in merged.verdict.culprits}


def lost(merges):
    return {rank.rank for merged in merges for rank in merged.job.ranks if rank.state is RankState.LOST}


def ranks_of(node):
    return set(range(node * PER_NODE, (node + 1) * PER_NODE))


@pytest.mark.parametrize("store", [True, False], ids=["store", "folder"])
def test_the_first_node_leads_and_another_takes_over_when_it_dies(store, tmp_path):
    crowd = Crowd(tmp_path, store=store, shared=True).hang(5)
    crowd.run(13)
    verdict = crowd.verdict()
    assert verdict.culprits == (5,)
    assert [node.exchange.view.leading for node in crowd.nodes] == [True, False, False, False]
    heard = crowd.nodes[3].exchange.view.leader_state
    for name in ("kind", "culprits", "waiting", "awaited", "proof", "activity", "severity"):
        assert heard.whole and getattr(heard.verdict, name) == getattr(verdict, name)

    del crowd.live[0]
    crowd.run(20)
    assert set(crowd.verdict().missing) == ranks_of(0) and crowd.verdict().culprits == (5,)


def test_a_hang_is_reported_once_and_its_waits_still_pass_the_threshold(tmp_path):
    crowd = Crowd(tmp_path).hang(5)
    crowd.run(7)
    sent = crowd.store["fr_otel/1-abc/report-4"]
    assert not culprits(crowd.run(2.75)) and culprits(crowd.run(1.5)) == {5}
    assert crowd.store["fr_otel/1-abc/report-4"] == sent and len(crowd.store["fr_otel/1-abc/beat-4"]) < 200


def test_an_old_report_never_makes_its_ranks_look_absent(tmp_path):
    crowd = Crowd(tmp_path).hang(5)
    del crowd.live[3]
    assert culprits(crowd.run(15)) == {5}
    assert set(crowd.verdict().missing) == ranks_of(3)


def test_garbage_under_our_keys_is_noticed_and_replaced(tmp_path):
    crowd = Crowd(tmp_path).hang(5)
    crowd.run(12)
    for key in ("head", "leader-state", "nodes", "beat-2", "report-2", "beat-4", "report-4"):
        crowd.store[f"fr_otel/1-abc/{key}"] = b'{"leader": [' + os.urandom(500)
    crowd.live[0] = Node(0, tmp_path, 1, crowd.nodes[0].outside, PER_NODE)
    crowd.run(20)
    assert crowd.verdict().culprits == (5,) and crowd.live[0].garbage


def test_a_declared_wait_on_another_node_runs_out(tmp_path):
    crowd = Crowd(tmp_path).declare(5, 20)
    assert not culprits(crowd.run(19)) and crowd.verdict().excuse.rank == 5
    crowd.run(2)
    assert crowd.verdict().culprits == (5,)


@pytest.mark.parametrize(
    ("count", "after_s", "silent_s", "shared"),
    [(2, 0, 3, False), (2, 0, 18, False), (2, 12, 18, False), (3, 0, 18, True), (3, 12, 25, True)],
)
def test_a_silent_store_loses_no_node_and_cancels_no_declared_wait(
    count, silent_s, after_s, shared, tmp_path
):
    crowd = Crowd(tmp_path, count, shared=shared).declare(1, 600)
    merges = crowd.run(after_s)
    crowd.store.state = "silent"
    merges += (meanwhile := crowd.run(silent_s))
    # The last node's packets are the last to get through.
    crowd.store.state, late = "up", crowd.live.pop()
    merges += crowd.run(silent_s)
    crowd.live.append(late)
    merges += crowd.run(12)

    assert not lost(merges) and not culprits(merges) and crowd.verdict().excuse.rank == 1
    assert not after_s or all(merged.verdict.excuse.rank == 1 for merged in meanwhile[-count:])


def test_a_declared_wait_runs_out_while_the_store_is_silent_too(tmp_path):
    crowd = Crowd(tmp_path, 2).declare(1, 20)
    crowd.run(12)
    crowd.store.state = "silent"
    crowd.run(6)
    assert [merged.verdict.excuse.rank for merged in crowd.run(TICK_S)] == [1, 1]
    crowd.run(5)
    assert [merged.verdict.excuse for merged in crowd.run(TICK_S)] == [None, None]


@pytest.mark.parametrize(("gone", "expected"), [([3], ranks_of(3)), ([1, 2, 3], set())])
def test_a_node_is_lost_only_if_most_others_are_heard(gone, expected, tmp_path):
    crowd = Crowd(tmp_path).hang(7)
    crowd.run(7)
    crowd.live = [node for number, node in enumerate(crowd.nodes) if number not in gone]
    assert lost(crowd.run(20)) == expected and set(crowd.verdict().culprits) <= expected


def test_a_node_that_has_declared_a_wait_is_not_lost_before_that_runs_out(tmp_path):
    crowd = Crowd(tmp_path, 2).declare(3, 40)
    crowd.run(12)
    crowd.live.pop()
    assert not lost(crowd.run(26)) and lost(crowd.run(4)) == ranks_of(1)


@pytest.mark.parametrize(
    ("state", "waited_s", "expected"),
    [("closed", 0, ranks_of(0)), ("closed", 3, set()), ("silent", 0, set())],
)
def test_the_stores_node_is_named_only_if_the_store_closes_as_the_job_stops(
    state, waited_s, expected, tmp_path
):
    crowd = Crowd(tmp_path, 2).hang(1)
    crowd.run(waited_s)
    crowd.store.state = state
    del crowd.live[0]
    merges = crowd.run(30)
    assert lost(merges) == expected >= culprits(merges) and bool(culprits(merges)) == bool(expected)
    assert merges[-1].job.partial and all(merged.verdict.abort_in_s is None for merged in merges)


def test_no_node_is_taken_for_the_stores_until_those_before_it_are_seen(tmp_path):
    crowd = Crowd(tmp_path)
    crowd.store.clear()
    crowd.live = [Node(n, tmp_path, 1, FakeOutside(crowd.clock, crowd.store, True), PER_NODE) for n in (2, 3)]
    crowd.run(6)
    assert (state := crowd.live[1].exchange.view.leader_state).verdict and not state.store_ranks
    crowd.live += [
        Node(n, tmp_path, 1, FakeOutside(crowd.clock, crowd.store, True), PER_NODE) for n in (0, 1)
    ]
    crowd.run(8)
    assert {rank.rank for rank in crowd.live[1].exchange.view.leader_state.store_ranks} == ranks_of(0)


@pytest.mark.parametrize(("every_s", "delay_s"), [(0.5, 0), (4, 1), (9, 0), (9, 3)])
def test_a_rank_on_another_node_never_seems_to_have_been_still_for_longer_than_it_was(
    every_s, delay_s, tmp_path
):
    crowd = Crowd(tmp_path, 2).hang(3)
    crowd.changes[3] = lambda age_s: {"idle_s": age_s % every_s, "working": age_s > every_s}
    # Its node writes to a store of its own, from which the leader's gets each value later.
    own, on_the_way = copy.copy(crowd.store), []
    crowd.nodes[1].link.store.store = own
    seen, verdicts, sent = [], [], None
    for tick in range(160):
        on_the_way.append({key: value for key, value in own.items() if key.endswith("-2")})
        crowd.store.update(on_the_way[max(0, tick - round(delay_s / TICK_S))])
        own.update({key: value for key, value in crowd.store.items() if not key.endswith("-2")})
        merges = crowd.run(TICK_S)
        verdicts += [merged.verdict for merged in merges]
        seen += [rank for merged in merges for rank in merged.job.ranks if rank.rank == 3]
        sent = own["fr_otel/1-abc/report-2"] if tick <= 40 else sent

    assert max(rank.idle_s or 0 for rank in seen) < every_s and all(rank.working for rank in seen[-80:])
    assert verdicts[-1].awaited == (3,) and not any(verdict.hangs for verdict in verdicts)
    assert own["fr_otel/1-abc/report-2"] == sent


def test_the_leaders_state_stays_small_in_a_large_job():
    cluster = Simulated(Layout(8, 2, 32), (Fault("sleep", 13),), "nccl")
    verdict = diagnose(cluster.job())
    assert verdict.culprits == (13,)
    assert len(posts.pack(posts.LeaderState(posts.brief(verdict)), compressed=True)) < 2000
