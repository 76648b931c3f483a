"""The dashboard of all runs."""

from grafana_foundation_sdk.builders import dashboard, stat, statetimeline, table
from grafana_foundation_sdk.models import dashboard as model

from dashboards.source import losses, states
from dashboards.source.frame import RUNS_UID, data_source, frame, run_url
from dashboards.source.panels import PROMETHEUS, About, Column, figure, listing, timeline
from dashboards.source.promql import ATTEMPT, EVERY_RUN, FILTERS, block, by, joined, top
from dashboards.source.states import NOT_KNOWN, RUN

MOST_INCIDENTS = 20


def _tally(title: str, description: str, best: str, worst: str, colour: str, width: int = 5) -> stat.Panel:
    state = block(states.run_state(EVERY_RUN))
    middle, reach = (RUN.code(best) + RUN.code(worst)) / 2, (RUN.code(worst) - RUN.code(best)) / 2
    # A sum of `bool`s is 0 while there are other runs, and empty only while there are none at all.
    expr = "sum" + block(f"abs({state} - {middle}) <= bool {reach}")
    return figure(About(title, description), width, expr, colours=[(1, colour)])


def _culprit() -> str:
    """One of an attempt's culprits in the label `culprit`; the value is how many there are."""
    blamed = states.culprits_or_stragglers(EVERY_RUN)
    one = states.named(f"topk by ({ATTEMPT}) {block(f'1, {blamed}')}")
    worded = by("group", f"{ATTEMPT}, culprit", joined(one, "culprit", ": ", "who", "verdict"))
    return f"{worded}\n* on ({ATTEMPT}) group_left () {block(states.count_of_culprits(EVERY_RUN))}"


def _table() -> table.Panel:
    link = ("Open this run", run_url("__data.fields.Attempt"))
    told = EVERY_RUN.in_state(f"{states.INCIDENTS}|slow")
    return listing(
        About(
            "Runs, worst first",
            "Each attempt that reports now, or did until a few minutes ago. State and culprit are those "
            "of the alerts. Where several ranks are at fault one is shown; the run's dashboard lists them.",
            "No run is reporting. If one should be, run `fr-otel doctor` beside it.",
        ),
        (24, 12),
        [
            states.run_state(EVERY_RUN),
            _culprit(),
            states.since_progress(EVERY_RUN),
            states.time_to_timeout(EVERY_RUN),
            states.ranks_reporting(EVERY_RUN),
            by("group", f"{ATTEMPT}, cause, domain", f"topk by ({ATTEMPT}) (1, {told})"),
            states.since(EVERY_RUN),
            states.awaited(EVERY_RUN),
        ],
        [
            Column("Value #A", "State", 210, scale=RUN),
            Column("Value #G", "Since", 130, "dateTimeFromNow"),
            Column("run", "Run", link=link),
            Column("owner", "Owner", 120),
            Column("attempt", "Attempt", 120),
            Column("culprit", "Culprit"),
            Column("ranks", "Awaited ranks", 130),
            Column("cause", "Cause", 140),
            Column("domain", "Domain", 90),
            Column("Value #B", "Ranks at fault", 130, "none"),
            Column("Value #C", "Since progress", 140, "s"),
            Column("Value #D", "Time to timeout", 140, "s"),
            Column("reporting", "Ranks reporting", 150),
        ],
        worst="State",
    )


def _history() -> statetimeline.Panel:
    troubled = states.ever_in_state(EVERY_RUN, f"{states.INCIDENTS}|slow")
    chosen = top(MOST_INCIDENTS, by("max", ATTEMPT, troubled))
    return timeline(
        About(
            "Attempts that had trouble",
            f"The {MOST_INCIDENTS} attempts that spent longest stuck, crashed or slow in the "
            "time range, whether or not they still run.",
            "None recorded in this time range",
        ),
        (24, 9),
        RUN,
        {"{{run}}, attempt {{attempt}}": f"{block(states.run_state(EVERY_RUN))}\nand {chosen}"},
    )


def _failing_hosts() -> table.Panel:
    def count(what: str, *matchers: str) -> str:
        blamed = states.ever_in_state(EVERY_RUN, states.INCIDENTS, 'host!=""', *matchers)
        return by("count", "host", by("group", f"host, {what}", blamed))

    return listing(
        About(
            "Failing hosts",
            "The hosts of the ranks that were at fault in the time range. Drain one that has machine faults, "
            "or that fails in several runs. One run that fails on it again and again may only have a bug.",
            "No rank was at fault in this time range",
        ),
        (24, 7),
        [count(ATTEMPT), count("run"), count(ATTEMPT, 'domain=~"machine|network"')],
        [
            Column("host", "Host"),
            Column("Value #A", "Attempts", 130, "none"),
            Column("Value #B", "Runs", 130, "none"),
            Column("Value #C", "Machine or network faults", 220, "none"),
        ],
        worst="Runs",
    )


def _filter(label: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(label).label(label.capitalize()).datasource(PROMETHEUS)
    variable.query(f"label_values(fr_agent_heartbeat_time_seconds, {label})").allow_custom_value(False)
    variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(model.VariableSort.NATURAL_ASC)
    everything = model.VariableOption(text="All", value="$__all")
    return variable.multi(True).include_all(True).all_value(".*").current(everything)


def build() -> dashboard.Dashboard:
    board = frame(RUNS_UID, "Every training run that reports through fr-otel, worst first.").refresh("30s")
    board.variables([data_source("datasource", "Metrics", "prometheus"), *map(_filter, FILTERS)])
    for panel in (
        _tally(
            "Stuck or crashed",
            "Attempts that are stuck or out of step, were killed while they hung, or have crashed.",
            "out of step",
            "crashed",
            "red",
        ),
        _tally(
            "State not known",
            "Attempts with no fresh data, or whose agents cannot tell how they are.",
            NOT_KNOWN,
            "no fresh data",
            "purple",
        ),
        _tally("Slow", "Attempts in which one rank keeps the others waiting.", "slow", "slow", "orange", 4),
        _tally(
            "Paused",
            "Attempts that make no progress, while what they wait for still moves or was announced.",
            "paused",
            "paused",
            states.AMBER,
        ),
        _tally(
            "Running",
            "Attempts that make progress, or are starting.",
            "running",
            "starting",
            "green",
        ),
        _table(),
        _history(),
        _failing_hosts(),
        *losses.panels(),
    ):
        board.with_panel(panel)
    return board
