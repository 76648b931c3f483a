"""Who waits for whom, folded into a few boxes."""

import pytest

from fr_otel.views.overview import Overview
from fr_otel.views.wait_tree import wait_tree, walk
from tests.harness.dumps import hang, job_of
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import CHANGES, HALTS, Fault


def outline(job):
    return [(depth, box.ranks) for box, depth in walk(wait_tree(Overview(job))[0])]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("fault", [*HALTS, *CHANGES, "skip", "swap", "network"])
def test_every_waiting_rank_and_culprit_is_shown_once(fault, backend):
    view = Overview(Simulated(Layout(tp=2, pp=3, dp=4), (Fault(fault, 13),), backend).job())
    roots, left = wait_tree(view)
    shown = [rank for box, _ in walk(roots) for rank in box.ranks] + left
    assert len(shown) == len(set(shown))
    assert set(shown) >= {*view.verdict.waiting, *view.verdict.culprits}
    assert set(view.verdict.culprits) <= {rank for root in roots for rank in root.ranks}


def test_a_chain_keeps_its_order():
    job = Simulated(Layout(pp=3, dp=1), (Fault("sleep", 0, 0),)).job()
    assert outline(job) == [(0, [0]), (1, [1]), (2, [2])]


def test_a_culprit_that_left_no_data_is_the_root():
    dumps = hang()
    del dumps[2]
    assert outline(job_of(dumps)) == [(0, [2]), (1, [0, 1, 3])]


def test_where_all_have_entered_the_op_is_the_root():
    assert outline(job_of(hang(culprit=None))) == [(0, []), (1, [0, 1, 2, 3])]
