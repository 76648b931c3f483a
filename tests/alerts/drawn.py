"""Hangs drawn at random from `tests.harness.cluster`, whose NCCL hosts run ahead of their devices."""

import random
from dataclasses import replace

from tests.harness import cluster
from tests.harness.simulated import Layout, Story, ns

ONSET_S = 5
_FAULTS = (*cluster.HALTS, *cluster.CHANGES, "network", "skip")


def _at(snapshot, node, at_s):
    age_s = at_s - ONSET_S
    shift_ns = ns(ONSET_S) - cluster.START_NS
    records = tuple(
        r._replace(start_ns=r.start_ns + shift_ns, age_s=None if r.age_s is None else age_s)
        for r in snapshot.records
    )
    ending = snapshot.ending and replace(snapshot.ending, at_ns=snapshot.ending.at_ns + shift_ns)
    return replace(snapshot, host=node, node=node, records=records, quiet_s=age_s, ending=ending)


def drawn(seed):
    """A story, and the one fault in it."""
    draw = random.Random(seed)
    shape = cluster.Layout(
        *(draw.choice(sizes) for sizes in ((1, 2), (1, 2, 3), (2, 3))), draw.random() < 0.2
    )
    fault = cluster.Fault(draw.choice(_FAULTS), draw.randrange(shape.size), draw.uniform(0.2, 0.6))
    backend = draw.choice(("gloo", "nccl"))
    ranks = cluster.Cluster(shape, (fault,), backend).live().ranks
    layout = Layout(dp=shape.size, per_node=draw.choice((1, 2, 4)))

    def ranks_at(at_s):
        return [_at(rank, layout.node_of(rank.rank), at_s) for rank in ranks]

    return Story(layout, ranks_at, f"{seed}-{fault.kind}-{backend}", begins_s=ONSET_S + 1), fault
