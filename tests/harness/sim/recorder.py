"""What torch 2.13's Flight Recorder holds for a rank of a trace, at any moment."""

import math
from collections import Counter

from tests.harness.dumps import dump, entry
from tests.harness.sim.engine import START_NS


def ns(at, zero_ns=START_NS):
    return zero_ns + round(at * 1e9)


def numbered(calls):
    """Each call with its group's counts of collectives, and of sends and recvs, up to it."""
    collectives, transfers = Counter(), Counter()
    for call in calls:
        (collectives if call.peer is None else transfers)[call.group] += 1
        yield call, collectives[call.group], transfers[call.group]


def dump_of(trace, rank, at=math.inf, *, ring=2000, active_only=False, zero_ns=START_NS, noticed_until=None):
    """After `noticed_until` the host has seen no op end, as happens once its GPU has failed."""
    own, gloo = trace.ranks[rank], trace.backend == "gloo"
    names, entries = sorted(own.groups.values(), key=int), []
    until = min(at, own.end.at, 1e9 if noticed_until is None else noticed_until)
    for call, collectives, transfers in numbered(own.issued(at)):
        desc, members = trace.groups[call.group]
        name = f"{trace.backend}:{call.op.name}"
        if call.peer is not None:
            if gloo:
                continue
            name += (
                f" {members.index(rank)}{'->' if call.op.name == 'send' else '<-'}{members.index(call.peer)}"
            )
        (inputs, outputs), done = call.shapes(len(members)), call.ended_at <= until
        entries.append(
            entry(
                name,
                collectives,
                done,
                group=(call.group, desc),
                pg_id=names.index(call.group),
                p2p_seq_id=0 if gloo else transfers,
                op_id=collectives + transfers,
                time_created_ns=ns(call.issued_at, zero_ns),
                time_discovered_completed_ns=ns(call.ended_at, zero_ns) if done and not gloo else None,
                input_sizes=[list(inputs)],
                output_sizes=[list(outputs)],
                input_dtypes=[call.op.dtype],
                output_dtypes=[call.op.dtype],
            )
        )
    used = {"0", *(call.group for call in own.issued(at))}
    on_gloo = {"": ("", range(trace.size))} if len(names) == 1 else None
    groups = on_gloo if gloo else {name: trace.groups[name] for name in names if name in used}
    made = dump(entries, groups, active_only=active_only)
    made["entries"] = [raw for raw in made["entries"] if raw["record_id"] >= len(entries) - ring]
    return made
