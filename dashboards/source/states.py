"""The states of runs and ranks: their words, their colours, and their order from best to worst.

A query gives a state as its place in that order, so `max` finds the worst and tables sort by it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from dashboards.source.promql import (
    ATTEMPT,
    Scope,
    as_label,
    block,
    by,
    first_of,
    joined,
    over_the_range,
    relabel,
    with_labels,
)

GREY = "#6e7079"
AMBER = "#ffbf00"


@dataclass(frozen=True, slots=True)
class Scale:
    # Each state's text and colour, best first.
    colours: Mapping[str, str]

    def code(self, state: str) -> int:
        return list(self.colours).index(state) + 1

    def worst(self, per: str, terms: Mapping[str, str], keep: str = "") -> str:
        """The code of the worst state whose term has a series, for each value of the labels `per`."""
        labels = f"{per}, {keep}" if keep else per
        ordered = sorted(terms, key=self.code, reverse=True)
        return first_of(
            *(f"{self.code(state)} * {by('group', labels, terms[state])}" for state in ordered), on=per
        )


NOT_KNOWN = "not known"
KILLED = "hung, then killed"
# The values of `state` on fr_job_state for a hang or a crash.
INCIDENTS = "stalled|killed|crashed"
RUN = Scale(
    {
        "restarted": GREY,
        "ended": GREY,
        "cancelled": GREY,
        "running": "green",
        "starting": "blue",
        "paused": AMBER,
        "slow": "orange",
        NOT_KNOWN: "purple",
        "no fresh data": "purple",
        "out of step": "red",
        "stuck": "red",
        "blocked by a rank": "red",
        "mismatch": "red",
        KILLED: "dark-red",
        "crashed": "dark-red",
    }
)

RANK = Scale(
    {
        "ended": GREY,
        "running": "green",
        "starting": "light-blue",
        "no progress": "light-yellow",
        "waiting": "yellow",
        "excused": AMBER,
        "awaited": AMBER,
        "slow": "orange",
        "not started": "light-purple",
        "no data": "purple",
        "unresponsive": "dark-orange",
        "crashed": "super-light-red",
        "at fault": "dark-red",
    }
)


def straggler_costs(scope: Scope) -> str:
    """Of the ranks that their own agents name, with `host`."""
    rank = f"{ATTEMPT}, rank"
    costs = by("max", rank, f"{scope('fr_straggler_cost_ratio')} > 0")
    return with_labels(costs, "host", live_ranks(scope, 'state="running"'), on=rank)


def _live(scope: Scope, states: str, *more: str) -> str:
    said = scope("fr_job_state", f'state=~"{states}"', *more)
    return f"{said} > 0 and on ({ATTEMPT}, agent) {scope.live_agents}"


def stragglers(scope: Scope) -> str:
    return by("group", f"{ATTEMPT}, rank, host", _live(scope, "slow"))


def ever_in_state(scope: Scope, states: str, *more: str) -> str:
    """The series of `fr_job_state` that held at some time in the range. Each grows with how long it did."""
    return over_the_range("sum_over_time", scope("fr_job_state", f'state=~"{states}"', *more)) + " > 0"


def _restarted(scope: Scope) -> str:
    start = by("max", ATTEMPT, scope.lately("fr_attempt_start_time_seconds"))
    earlier = f"{start}\n< on (run) group_left () {by('max', 'run', start)}"
    return f"{earlier}\nunless on ({ATTEMPT}) {scope.live_agents}"


def run_state(scope: Scope) -> str:
    """The first of these that holds on any node. An agent that went with no ending is not `cancelled`."""
    silent = (
        f"{scope.in_state('starting|running|slow|out_of_step|paused|unknown')}\n"
        f"unless on ({ATTEMPT}, agent) {scope.live_agents}\nunless on ({ATTEMPT}) {scope.in_state('ended')}"
    )
    gone = f"{scope.in_state('stalled')} unless on ({ATTEMPT}) {scope.live_agents}"
    terms = {
        "restarted": _restarted(scope),
        "crashed": scope.in_state("crashed"),
        KILLED: f"{scope.in_state('killed')}\nor {gone}",
        "mismatch": scope.in_state("stalled", 'verdict="mismatch"'),
        "blocked by a rank": scope.in_state("stalled", 'verdict=~"absent|unresponsive"'),
        "stuck": scope.in_state("stalled"),
        "no fresh data": silent,
        "out of step": _live(scope, "out_of_step"),
        NOT_KNOWN: _live(scope, "unknown"),
        **{state: _live(scope, state) for state in ("paused", "slow", "starting", "running")},
        **{state: scope.in_state(state) for state in ("cancelled", "ended")},
    }
    return first_of(*(RUN.worst(ATTEMPT, {state: term}) for state, term in terms.items()), on=ATTEMPT)


def since(scope: Scope) -> str:
    """When the latest state began, in the milliseconds that Grafana takes. With `owner`."""
    latest = f"topk by ({ATTEMPT}) (1, {scope.lately('fr_job_state')})"
    return "1000 * " + by("max", f"{ATTEMPT}, owner", latest)


def live_ranks(scope: Scope, *matchers: str) -> str:
    return f"{scope('fr_rank_state', *matchers)} > 0 and on ({ATTEMPT}, agent) {scope.live_agents}"


def culprits(scope: Scope, states: str = INCIDENTS) -> str:
    """1 for each rank that the alerts name, with `host` and `verdict`."""
    rank = f"{ATTEMPT}, rank"
    named = scope.in_state(states, 'rank!=""')
    return by("group", f"{rank}, host, verdict", f"topk by ({rank}) (1, {named})")


def culprits_or_stragglers(scope: Scope) -> str:
    return culprits(scope, f"{INCIDENTS}|slow")


def count_of_culprits(scope: Scope) -> str:
    """Only the first four have series of their own."""
    counted = by("max", ATTEMPT, scope("fr_job_ranks", 'role="culprits"') + " > 0")
    return first_of(counted, by("count", ATTEMPT, culprits_or_stragglers(scope)), on=ATTEMPT)


def awaited(scope: Scope) -> str:
    """How many ranks a paused or stalled job waits for, and which in the label `ranks`."""
    ranks = scope("fr_job_ranks", 'role="awaited"')
    waits = f"{ranks} > 0\nand on ({ATTEMPT}, agent) ({_live(scope, 'paused|stalled')})"
    return by("max", f"{ATTEMPT}, ranks", f"topk by ({ATTEMPT}) {block(f'1, {waits}')}")


def named(expr: str) -> str:
    """Adds the label `who`: `rank 3 on node-7`, or `rank 3` where the host is not known."""
    return relabel(joined(expr, "who", " on ", "rank", "host"), "who", "rank $1", "who", "(.*?)(?: on )?")


def since_progress(scope: Scope) -> str:
    return scope.while_live(by("min", ATTEMPT, f"{scope('fr_rank_quiet_seconds')} > 0"))


def time_to_timeout(scope: Scope) -> str:
    threshold = by("max", ATTEMPT, scope("fr_stall_threshold_seconds"))
    ages = scope("fr_pending_op_seconds", 'idle="false"')
    stalled = f"{ages} > on ({ATTEMPT}) group_left () {threshold}"
    left = by(
        "min", ATTEMPT, f"({scope('fr_pending_op_timeout_seconds')} > 0)\n- ignoring (idle) ({stalled})"
    )
    return "clamp_min" + block(f"{scope.while_live(left)}, 0")


def ranks_reporting(scope: Scope) -> str:
    """The share of ranks that report, with `7 of 8` in the label `reporting`."""
    seen = by("count", ATTEMPT, by("group", f"{ATTEMPT}, rank", live_ranks(scope)))
    size = by("max", ATTEMPT, f"{scope('fr_world_size')} > 0")
    share = f"{block(seen)}\n/ {block(size)}"
    for label, number in (("seen", seen), ("size", size)):
        share = f"{share}\n* on ({ATTEMPT}) group_left ({label}) {as_label(label, number, ATTEMPT)}"
    return by("max", f"{ATTEMPT}, reporting", joined(share, "reporting", " of ", "seen", "size"))
