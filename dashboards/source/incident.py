"""Panels that say how one run stands, and what it waits in."""

from grafana_foundation_sdk.builders import stat, statetimeline, table

from dashboards.source import states
from dashboards.source.frame import trace_url
from dashboards.source.panels import About, Column, figure, listing, timeline
from dashboards.source.promql import (
    ATTEMPT,
    THIS_RUN,
    as_label,
    block,
    by,
    first_of,
    relabel,
    top,
    with_labels,
)
from dashboards.source.states import RUN

MOST_OPS = 20


def _at_fault() -> str:
    """One series whatever the number of culprits; 2 for a fault, 1 for a straggler."""
    blamed = states.culprits_or_stragglers(THIS_RUN)
    others = f'count_values("others", count{block(blamed)} - 1)'
    one = f"{states.named(top(1, blamed))}\n* on () group_left (others) {others}"
    grave = f"1 + (count{block(states.culprits(THIS_RUN))} > bool 0 or vector(0))"
    return (
        f"{relabel(one, 'more', ' and $1 more', 'others', '([1-9].*)')}\n* on () group_left () {block(grave)}"
    )


def summary() -> list[stat.Panel | statetimeline.Panel]:
    state = states.run_state(THIS_RUN)
    return [
        figure(
            About(
                "State",
                "The state that the alerts go by. Blocked: ranks wait for the one named. Stuck: they wait, and "
                "no rank can be named. Paused: no progress, but nobody waits, or the wait was announced.",
            ),
            6,
            state,
            scale=RUN,
        ),
        figure(
            About(
                "At fault",
                "The rank at the end of the chain of waiting, or else the straggler. Never a rank that only waits.",
                "Nobody is named",
            ),
            8,
            _at_fault(),
            text="{{who}}{{more}}",
            colours=[(1, "orange"), (2, "red")],
        ),
        figure(
            About("Since progress", "Time since any rank issued or finished an op."),
            3,
            states.since_progress(THIS_RUN),
            unit="s",
        ),
        figure(
            About(
                "Time to timeout",
                "During a stall, the time until torch gives the op up and ends the job.",
                "–",
            ),
            3,
            states.time_to_timeout(THIS_RUN),
            unit="s",
            colours=[(0, "red"), (300, "orange")],
        ),
        figure(
            About(
                "Ranks reporting", "Ranks with fresh data, of the world size. Nothing is known of the others."
            ),
            4,
            states.ranks_reporting(THIS_RUN),
            text="{{reporting}}",
            colours=[(0, "purple"), (1, "green")],
        ),
        timeline(
            About("State over time", "The run's state. It is blank where there was no data."),
            (24, 4),
            RUN,
            {"{{run}}": state},
        ),
    ]


def unfinished_ops() -> table.Panel:
    op, of_rank = "group, op, peer", "rank, group, op, peer"
    pending = f"{THIS_RUN('fr_pending_op_seconds')} > 0"

    def oldest(*matchers: str) -> str:
        """Each row speaks for the rank that has waited longest."""
        ages = by("max", f"{ATTEMPT}, {of_rank}", f"{THIS_RUN('fr_pending_op_seconds', *matchers)} > 0")
        return THIS_RUN.while_live(f"topk by ({op}) (1, {ages})")

    # In a large job hundreds of groups wait, nearly all for ranks that are waiting themselves.
    blamed = THIS_RUN("rank:fr_culprit")
    membership = f"{THIS_RUN('fr_group_info')} > 0"
    as_member = relabel(f"{membership} and on (rank) {blamed}", "culprit", "rank $1", "rank")
    as_peer = relabel(relabel(blamed, "peer", "$1", "rank"), "culprit", "rank $1", "rank")
    rows = first_of(
        top(MOST_OPS // 2, with_labels(oldest('peer=""'), "culprit", as_member, on="group")),
        top(MOST_OPS // 2, with_labels(oldest('peer!=""'), "culprit", as_peer, on="peer")),
        top(MOST_OPS, oldest()),
        on=op,
    )
    sequence = as_label("number", f"{THIS_RUN('fr_pending_op_sequence')} > 0", of_rank)
    rows = with_labels(rows, "number", sequence, pending, on=of_rank)
    rows = with_labels(rows, "trace_id", f"{THIS_RUN('fr_pending_op_trace_info')} > 0", pending, on=of_rank)
    rows = with_labels(rows, "description, members", membership, pending, on="rank, group")
    rows = with_labels(
        rows, "waiting", as_label("waiting", by("count", op, by("group", of_rank, pending)), op), on=op
    )
    return listing(
        About(
            "Unfinished ops",
            f"Ops that ranks have waited in for a second or more: those that involve a culprit, then the {MOST_OPS} "
            "oldest. Members `0-56:8` means every 8th rank. An op gets its trace at the stall threshold.",
            "No rank reports an op older than a second",
        ),
        (24, 7),
        [rows],
        [
            Column("op", "Op", 160),
            Column("number", "Number", 100),
            Column("description", "Group"),
            Column("group", "Group's name", 130),
            Column("members", "Members"),
            Column("peer", "Peer", 70),
            Column("culprit", "Involves culprit", 140),
            Column("waiting", "Ranks waiting", 130),
            Column("Value", "For", 100, "s"),
            Column("trace_id", "Trace", 290, link=("Open the trace", trace_url("__value.raw"))),
        ],
        worst="Involves culprit",
    )
