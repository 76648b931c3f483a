"""Random layouts and faults, live and as dumps. FR_OTEL_TEST_EXAMPLES=5000 searches harder."""

import json
import os

from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.model.verdict import Confidence, VerdictKind
from tests.harness.dumps import job_of
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import GPU_ERRORS, Simulated
from tests.harness.sim.training import CHANGES, HALTS, Fault

seeded = settings(
    max_examples=int(os.environ.get("FR_OTEL_TEST_EXAMPLES", "100")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
layouts = st.builds(Layout, st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.booleans()).filter(
    lambda layout: 1 < layout.size <= 18
)
backends = st.sampled_from(["gloo", "nccl"])
ALL = (*HALTS, *CHANGES, "skip", "swap", "network")


@st.composite
def hung(draw, kinds, most=1, backend=backends):
    layout = draw(layouts)
    ranks = draw(st.sets(st.integers(0, layout.size - 1), min_size=1, max_size=min(most, layout.size - 1)))
    faults = tuple(
        Fault(draw(st.sampled_from(kinds)), rank, draw(st.integers(0, 20)) / 20) for rank in sorted(ranks)
    )
    cluster = Simulated(layout, faults, draw(backend))
    assume(cluster.hangs)
    return cluster


def guilty(cluster):
    return {fault.rank for fault in cluster.faults if fault.kind != "network"}


def checked(job):
    verdict = diagnose(job)
    assert json.loads(json.dumps(as_json(job, verdict)))["verdict"] == verdict.kind.value
    return verdict


def assert_no_innocent(cluster, verdict):
    if verdict.kind is VerdictKind.DEADLOCK:
        assert {fault.kind for fault in cluster.faults} & {"skip", "swap"}
    assert set(verdict.culprits) <= guilty(cluster)


@seeded
@given(hung(HALTS))
def test_a_halted_rank_is_named_alone_and_rightly(cluster):
    verdict = checked(cluster.job())
    kinds = {"sleep": "absent", "gil": "unresponsive", "stop": "unresponsive"}
    assert verdict.kind.value == kinds.get(cluster.faults[0].kind, "crashed")
    assert (set(verdict.culprits), verdict.confidence) == (guilty(cluster), Confidence.CERTAIN)


@seeded
@given(hung(("sleep", "gil", "stop"), most=3))
def test_with_several_halted_ranks_only_those_are_named(cluster):
    verdict = checked(cluster.job())
    assert verdict.culprits and set(verdict.culprits) <= guilty(cluster)


@seeded
@given(hung(CHANGES))
def test_a_rank_that_disagrees_is_named_or_its_side_is_shown(cluster):
    verdict = checked(cluster.job())
    assert verdict.kind is VerdictKind.MISMATCH
    assert set(verdict.culprits) == guilty(cluster) or (
        not verdict.culprits and guilty(cluster) < set(verdict.suspects)
    )


@seeded
@given(hung(("network",)))
def test_a_network_fault_blames_nobody(cluster):
    verdict = checked(cluster.job())
    assert (verdict.kind, verdict.culprits) == (VerdictKind.ALL_WAITING, ())


@seeded
@given(hung(ALL))
def test_any_live_fault_alarms_and_names_no_innocent_rank(cluster):
    verdict = checked(cluster.job())
    assert verdict.alarming
    assert_no_innocent(cluster, verdict)


@seeded
@given(hung(ALL), st.data())
def test_one_node_alone_blames_no_rank_that_is_innocent_or_out_of_sight(cluster, data):
    first = data.draw(st.integers(0, cluster.size - 1))
    seen = range(first, data.draw(st.integers(first + 1, cluster.size)))
    verdict = checked(cluster.job(age_s=200, ranks=seen, partial=True))
    assert set(verdict.culprits) <= set(seen)
    assert_no_innocent(cluster, verdict)


@seeded
@given(hung(("sleep", *GPU_ERRORS), backend=st.just("nccl")), st.booleans(), st.sampled_from([12, 2000]))
def test_a_full_set_of_nccl_dumps_names_the_halted_rank(cluster, active_only, ring):
    job = job_of(
        {rank: cluster.dump(rank, ring=ring, active_only=active_only) for rank in range(cluster.size)}
    )
    verdict, fault = checked(job), cluster.faults[0]
    # A frozen view gives itself away by a collective that its peers have finished.
    frozen = cluster.unnoticed(fault.rank)
    if fault.kind == "sleep" or any(call.peer is None for call in frozen):
        assert verdict.culprits == (fault.rank,)
    elif verdict.confidence is Confidence.CERTAIN:
        assert set(verdict.culprits) <= {fault.rank}


@seeded
@given(hung(("sleep", "network"), backend=st.just("gloo")), st.sampled_from([12, 2000]))
def test_a_full_set_of_gloo_dumps_names_no_rank_that_waits_in_an_unrecorded_recv(cluster, ring):
    job = job_of({rank: cluster.dump(rank, ring=ring) for rank in range(cluster.size)})
    assert_no_innocent(cluster, checked(job))


@settings(seeded, max_examples=3 * seeded.max_examples)
@given(hung(ALL, most=2), st.booleans(), st.sampled_from([12, 2000]), st.data())
def test_dumps_with_files_dropped_never_name_an_innocent_rank_for_certain(cluster, active_only, ring, data):
    # Two ranks that make the same mistake can outvote a third.
    assume(len(cluster.faults) == 1 or all(fault.kind in HALTS for fault in cluster.faults))
    dropped = data.draw(st.sets(st.integers(0, cluster.size - 1), max_size=cluster.size - 1))
    kept = [rank for rank in range(cluster.size) if rank not in dropped]
    dumps = {rank: cluster.dump(rank, ring=ring, active_only=active_only) for rank in kept}
    verdict = checked(job_of(dumps, world_size=cluster.size))
    assert set(verdict.missing) == dropped
    if verdict.confidence is Confidence.CERTAIN:
        assert_no_innocent(cluster, verdict)
