"""Panels that say how one run stands, and what it waits in."""

from grafana_foundation_sdk.builders import stat, statetimeline, table

from dashboards.source import states
from dashboards.source.frame import trace_url
from dashboards.source.panels import About, Column, figure, listing, timeline
from dashboards.source.promql import (
    THIS_RUN,
    as_label,
    block,
    by,
    first_of,
    joined,
    relabel,
    top,
    with_labels,
)
from dashboards.source.states import RUN

MOST_OPS = 20

_STATE = About(
    "State",
    "The state that the alerts go by. Blocked: ranks wait for the one named. Stuck: they wait, and no rank "
    "can be named. Paused: no progress, but what is awaited still moves, or the wait was announced.",
)
_AT_FAULT = About(
    "At fault",
    "The rank that the others wait for, that failed first or that disagrees; or else the straggler. "
    "Never a rank that only waits.",
)
_AWAITED = About(
    "Awaited",
    "The ranks at the end of the chain of waiting, while the run is paused or stuck. They need not be at "
    "fault. Ranks that stand out says where they are in the code.",
    "–",
)
_PROGRESS = About("Since progress", "Time since any rank issued or finished an op.", "–")
_TIMEOUT = About("Time to timeout", "In a stall, the time until torch gives the op up and ends the job.", "–")
_REPORTING = About("Ranks reporting", "Ranks with fresh data, of the world size.")
_HISTORY = About("State over time", "The run's state. It is blank where there was no data.")


def _at_fault() -> str:
    """One series however many are named. Its value picks the colour: 2 for a fault, 1 for a straggler."""
    blamed = states.culprits_or_stragglers(THIS_RUN)
    others = f'count_values("others", max{block(states.count_of_culprits(THIS_RUN))} - 1)'
    one = f"{states.named(top(1, blamed))}\n* on () group_left (others) {others}"
    grave = f"1 + (count{block(states.culprits(THIS_RUN))} > bool 0 or vector(0))"
    worded = joined(relabel(one, "more", " and $1 more", "others", "([1-9].*)"), "who", "", "who", "more")
    nobody = relabel(f"0 * group({THIS_RUN.live_agents})", "who", "Nobody is named")
    return first_of(f"{worded}\n* on () group_left () ({grave})", nobody, on="")


def summary() -> list[stat.Panel | statetimeline.Panel]:
    state = states.run_state(THIS_RUN)
    reporting = states.ranks_reporting(THIS_RUN)
    awaited = relabel(states.awaited(THIS_RUN), "who", "rank $1", "ranks")
    return [
        figure(_STATE, 5, state, scale=RUN),
        figure(_AT_FAULT, 6, _at_fault(), text="who", colours=[(1, "orange"), (2, "red")]),
        figure(_AWAITED, 4, awaited, text="who", colours=[(1, states.AMBER)]),
        figure(_PROGRESS, 3, states.since_progress(THIS_RUN), unit="s"),
        figure(
            _TIMEOUT, 3, states.time_to_timeout(THIS_RUN), unit="s", colours=[(0, "red"), (300, "orange")]
        ),
        figure(_REPORTING, 3, reporting, text="reporting", colours=[(0, "purple"), (1, states.GREY)]),
        timeline(_HISTORY, (24, 4), RUN, {"{{run}}": state}),
    ]


def _open_or_left(pending: str, final: str) -> str:
    """Of the ops that live ranks wait in, and of those that dead ranks left, which may be served once."""
    return f"{THIS_RUN.while_live(f'{pending} > 0')}\nor last_over_time({final}[10m]) > 0"


def _waits(*matchers: str) -> str:
    pending = THIS_RUN("fr_pending_op_seconds", 'idle="false"', *matchers)
    return _open_or_left(pending, THIS_RUN("fr_final_op_seconds", *matchers))


def unfinished_ops() -> table.Panel:
    op, of_rank = "group, op, peer", "rank, group, op, peer"

    def oldest(*matchers: str) -> str:
        """Each row speaks for the rank that has waited longest."""
        return f"topk by ({op}) {block(f'1, {_waits(*matchers)}')}"

    # In a large job hundreds of groups wait, nearly all for ranks that are waiting themselves.
    blamed = relabel(states.culprits(THIS_RUN), "culprit", "rank $1", "rank")
    membership = f"max_over_time({THIS_RUN('fr_group_info')}[10m]) > 0"
    as_member = with_labels(membership, "culprit", blamed, on="rank")
    as_peer = relabel(blamed, "peer", "$1", "rank")
    rows = first_of(
        top(MOST_OPS // 2, with_labels(oldest('peer=""'), "culprit", as_member, on="group")),
        top(MOST_OPS // 2, with_labels(oldest('peer!=""'), "culprit", as_peer, on="peer")),
        top(MOST_OPS, oldest()),
        on=op,
    )
    sequence = _open_or_left(THIS_RUN("fr_pending_op_sequence"), THIS_RUN("fr_final_op_sequence"))
    traces = f"{THIS_RUN('fr_pending_op_trace_info')} > 0"
    counts = by("count", op, by("group", of_rank, _waits()))
    rows = with_labels(rows, "number", as_label("number", sequence, of_rank), _waits(), on=of_rank)
    rows = with_labels(rows, "trace_id", traces, _waits(), on=of_rank)
    rows = with_labels(rows, "description, members", membership, _waits(), on="rank, group")
    rows = with_labels(rows, "waiting", as_label("waiting", counts, op), on=op)
    return listing(
        About(
            "Unfinished ops",
            "Ops that ranks have waited in for a second or more, or died in: first those that involve a "
            "culprit, then the oldest. Members `0-56:8` means every 8th rank. An op gets its trace at the "
            "stall threshold. Groups that idle by design are left out.",
            "No rank reports an op older than a second",
        ),
        (24, 7),
        [rows],
        [
            Column("op", "Op", 160),
            Column("number", "Number", 90),
            Column("description", "Group"),
            Column("group", "Group id", 90),
            Column("members", "Members"),
            Column("peer", "Peer", 70),
            Column("culprit", "Involves culprit", 140),
            Column("waiting", "Ranks waiting", 130),
            Column("Value", "For", 100, "s"),
            Column("outcome", "Outcome", 100),
            Column("trace_id", "Trace", 300, link=("Open the trace", trace_url("__value.raw"))),
        ],
        worst="For",
        first="Involves culprit",
    )
