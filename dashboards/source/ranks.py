"""Panels that say which rank, and on which host."""

from grafana_foundation_sdk.builders import statetimeline, table

from dashboards.source import states
from dashboards.source.frame import run_url
from dashboards.source.panels import About, Column, listing, timeline
from dashboards.source.promql import (
    THIS_RUN,
    as_label,
    at_any_time_in_step,
    block,
    by,
    first_of,
    joined,
    relabel,
    top,
    with_labels,
)
from dashboards.source.states import RANK

MOST_ROWS = 20
MOST_NAMED = 5
MOST_LISTED = 30

# PromQL cannot do sums with a label, but it can cut digits off one. So a row of the grid is 1, 10, 100 or
# 1,000 ranks, and this is the fewest digits to cut for MOST_ROWS rows. `abs`, since ceil can give -0.
_WORLD_SIZE = f"max(max_over_time({THIS_RUN('fr_world_size')}[$__range]))"
DIGITS = f"abs(ceil(log10(clamp_min({_WORLD_SIZE} / {MOST_ROWS}, 1)))) or vector(0)"

_THRESHOLD = f"scalar(max({THIS_RUN('fr_stall_threshold_seconds')}))"
_BLAMED = at_any_time_in_step(THIS_RUN("fr_job_state", f'state=~"{states.INCIDENTS}"', 'rank!=""'))
_WAITS = THIS_RUN("fr_pending_op_seconds", 'idle="false"') + f" > {_THRESHOLD}"
# The ranks of a cycle are all awaited, but they are shown as waiting.
_AWAITED = THIS_RUN.while_live(f"{THIS_RUN('fr_rank_awaited_info')} > 0 unless on (rank) {_WAITS}")
_STRAGGLERS = states.stragglers(THIS_RUN)
_LOST = (
    THIS_RUN.lately("fr_rank_state", 'state!~"ended|cancelled|crashed"')
    + f"\nunless on (agent) ({THIS_RUN.live_agents} or {THIS_RUN.lately('fr_attempt_end_time_seconds')})"
)
_ENDED = THIS_RUN.lately("fr_rank_state", 'state=~"ended|cancelled|crashed"')
_EXCUSES = THIS_RUN.while_live(f"{THIS_RUN('fr_rank_excuse_remaining_seconds')} > 0")


def _in_state(pattern: str) -> str:
    return states.live_ranks(THIS_RUN, f'state=~"{pattern}"')


def _crashed() -> str:
    return THIS_RUN.lately("fr_rank_state", 'state="crashed"')


def _status() -> str:
    """Each rank's code on the scale. Green takes a live agent."""
    terms = {
        "at fault": _BLAMED,
        "crashed": _crashed(),
        "unresponsive": _in_state("silent|stopped"),
        "no data": _LOST,
        "not started": _in_state("not_started"),
        "slow": _STRAGGLERS,
        "waiting": THIS_RUN.while_live(_WAITS),
        "awaited": f"{_AWAITED}\nunless on (rank) {block(_EXCUSES)}",
        "excused": _EXCUSES,
        "no progress": THIS_RUN.while_live(f"{THIS_RUN('fr_rank_quiet_seconds')} > {_THRESHOLD}"),
        "starting": _in_state("initializing"),
        "running": _in_state("running"),
        "ended": _in_state("ended|cancelled"),
    }
    return RANK.worst("rank", terms)


def _blocks() -> str:
    worst = by("max", "block", relabel(_status(), "block", "$1", "rank", "(.*?).{0,$digits}"))
    worst = relabel(worst, "block", "0", "block", "")
    # An x for each digit that was cut.
    worst = relabel(relabel(worst, "rest", "xxxxx"), "rest", "$1", "rest", "(x{$digits}).*")
    # Prometheus orders series by their labels, as text. This one is padded, and its name comes first.
    return relabel(relabel(worst, "at", "0$1", "block"), "at", "$1", "at", ".*(..)")


def _named_rows() -> str:
    ever = states.ever_in_state(THIS_RUN, f"{states.INCIDENTS}|slow", 'rank!=""')
    chosen = top(MOST_NAMED, by("sum", "rank", ever))
    blame = RANK.worst("rank, host", {"at fault": _BLAMED, "slow": _STRAGGLERS})
    return states.named(f"{block(blame)}\nand on (rank) {chosen}")


def grid() -> statetimeline.Panel:
    return timeline(
        About(
            "Ranks over time",
            f"Ranks that were blamed come first, with their hosts. Below, with more than {MOST_ROWS} ranks, "
            "a row shows the worst in a block: `3xx` is ranks 300 to 399. Waiting and no progress mean for "
            "longer than the stall threshold.",
        ),
        (14, 10),
        RANK,
        {"{{who}}": _named_rows(), "rank {{block}}{{rest}}": _blocks()},
    )


def standing_out() -> table.Panel:
    def detail(expr: str, label: str) -> str:
        return relabel(expr, "detail", "$1", label)

    halted = relabel(
        detail(_in_state("silent|stopped"), "state"), "detail", "holds the GIL", "state", "silent"
    )
    culprits = detail(states.culprits(THIS_RUN), "verdict")
    terms = {
        "at fault": first_of(f"{halted}\nand on (rank) {block(culprits)}", culprits, on="rank"),
        "crashed": _crashed(),
        "unresponsive": halted,
        "no data": relabel(_LOST, "detail", "its node is silent"),
        "not started": _in_state("not_started"),
        "slow": relabel(_STRAGGLERS, "detail", "straggler"),
        "awaited": f"{detail(_AWAITED, 'place')}\nunless on (rank) {block(_EXCUSES)}",
        "excused": joined(_EXCUSES, "detail", ": ", "kind", "reason"),
    }
    found = RANK.worst("rank", terms, keep="detail")
    known = (f"{THIS_RUN('fr_rank_state')} > 0", _ENDED, _LOST, states.culprits(THIS_RUN))
    # Keeps the row of a rank that lacks a column. One that another node's agent speaks of may lack them all.
    anyone = "\nor ".join(map(block, known))
    rows = with_labels(top(MOST_LISTED, found), "host, agent", *known, on="rank")
    ends = f"last_over_time({THIS_RUN('fr_rank_end_time_seconds')}[10m]) > 0"
    ends = relabel(ends, "end", "exit $1", "exit_code", "(.+)")
    for label in ("signal", "exception"):
        ends = relabel(ends, "end", "$1", label, "(.+)")
    rows = with_labels(rows, "end", ends, anyone, on="rank")
    rows = with_labels(
        rows, "pid", as_label("pid", f"{THIS_RUN('fr_rank_pid')} > 0", "rank"), anyone, on="rank"
    )
    node = ("Show this node's traffic and wait counters", run_url("attempt", "__data.fields.Node"))
    return listing(
        About(
            "Ranks that stand out",
            f"Up to {MOST_LISTED}, worst first. Ranks that only wait are left out. After one rank crashes "
            "its peers often do too: the first is the one at fault.",
            "None is reported",
        ),
        (10, 10),
        [rows],
        [
            Column("Value", "Status", 110, scale=RANK),
            Column("rank", "Rank", 65),
            Column("host", "Host", link=node),
            Column("pid", "PID", 80),
            Column("detail", "Detail"),
            Column("end", "Ended by", 110),
            Column("agent", "Node", hidden=True),
        ],
        worst="Status",
    )
