"""Each rank's pace from the history of its wait counters, so that stragglers are found across nodes too.

An agent cuts its blocks at sequence numbers. Here they are stretches of time, one for each report.
"""

from collections import Counter

from fr_otel.catalog import activity
from fr_otel.catalog import timing as counters
from fr_otel.model.pace import Basis, Lane, Pace
from fr_otel.sources.prometheus.api import Prometheus

_BLOCKS = 28
# An agent's counters move only every second or two.
_SHORTEST_BLOCK_S = 4


def read_paces(server: Prometheus, scope: str, at_s: float, interval_s: float) -> dict[int, Pace]:
    """`scope` selects the attempt. Raises ValueError on labels that no agent writes."""
    block_s = max(round(interval_s), _SHORTEST_BLOCK_S)
    span_s = _BLOCKS * block_s

    def blocks(name: str) -> list[tuple[dict[str, str], dict[int, int]]]:
        """For each series, the microseconds waited in each block."""
        one_report = interval_s > _SHORTEST_BLOCK_S / 2
        rate = (
            f"irate({name}{{{scope}}}[{3 * block_s}s])"
            if one_report
            else f"rate({name}{{{scope}}}[{block_s}s])"
        )
        found = server.matrix(f"max by (rank, group, stage, basis) ({rate})[{span_s}s:{block_s}s]", at_s)
        return [
            (labels, {round(at / block_s): int(share * block_s * 1e6) for at, share in points})
            for labels, points in found
        ]

    def by_rank(expr: str) -> dict[str | None, float]:
        return {labels.get("rank"): value for labels, value in server.vector(f"max by (rank) ({expr})", at_s)}

    waited = {(labels.get("rank"), labels.get("basis")): us for labels, us in blocks(counters.WAIT.name)}
    if not waited:
        return {}
    recent = f"{{{scope}}}[{span_s}s]"
    step_s = by_rank(f"rate({activity.STEP_TIME.name}{recent}) / rate({activity.STEPS.name}{recent})")
    least = by_rank(f"max_over_time({counters.THRESHOLD.name}{recent})")

    lanes: dict[tuple[str, str], list[Lane]] = {}
    groups = blocks(counters.GROUP_WAIT.name)
    # The first and last stage of a pipeline may share a group for their tied weights, and differ by design.
    stages = Counter(
        group for group, _ in {(labels.get("group"), labels.get("stage")) for labels, _ in groups}
    )
    for labels, here in (pair for pair in groups if stages[pair[0].get("group")] == 1):
        rank, basis = labels.get("rank", ""), labels.get("basis", "")
        total = waited.get((rank, basis), {})
        if seqs := tuple(sorted(here.keys() & total.keys())):
            lane = Lane(
                group=labels.get("group", ""),
                first_seq=seqs[0] - 1,
                seqs=seqs,
                elapsed_us=(block_s * 10**6,) * len(seqs),
                waited_us=tuple(total[seq] for seq in seqs),
                here_us=tuple(here[seq] for seq in seqs),
                # Arrival times are not exported; equal ones make nobody late.
                arrived_us=(0,) * len(seqs),
                here_s=sum(here.values()) / 1e6,
            )
            lanes.setdefault((rank, basis), []).append(lane)
    return {
        int(rank): Pace(
            basis=Basis(basis),
            lanes=tuple(own),
            step_s=step_s.get(rank) or None,
            tick_s=least.get(rank, 0) * step_s.get(rank, 0) or None,
        )
        for (rank, basis), own in lanes.items()
    }
