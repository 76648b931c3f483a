"""The dashboard of one run: its variables, and its rows in the order that someone on call asks."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model

from dashboards.source import cause, incident, pace, ranks, traffic, workings
from dashboards.source.frame import RUN_UID, data_source, frame
from dashboards.source.panels import PROMETHEUS
from dashboards.source.promql import THIS_NODE, THIS_RUN


def _variable(name: str, label: str, query: str, pattern: str = "") -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).label(label).datasource(PROMETHEUS).query(query).regex(pattern)
    variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED).allow_custom_value(False)
    return variable.sort(model.VariableSort.DISABLED if pattern else model.VariableSort.NATURAL_ASC)


def _variables() -> list[dashboard.QueryVariable]:
    # The pattern picks the run's attempts in the browser, where Grafana does escape any name.
    newest_first = "sort_desc(max by (run, attempt) (max_over_time(fr_attempt_start_time_seconds[$__range])))"
    attempt = _variable(
        "attempt", "Attempt", f"query_result({newest_first})", r'/^\{attempt="([\w-]+)",\s*run="$run"\} /'
    )
    agent = _variable("agent", "Node", f"label_values({THIS_RUN('fr_agent_heartbeat_time_seconds')}, agent)")
    agent.description("The node whose traffic and wait counters are shown. The other rows cover all nodes.")
    its_ranks = _variable("ranks", "The node's ranks", f"label_values({THIS_NODE('fr_rank_state')}, rank)")
    its_ranks.include_all(True).multi(True).current(model.VariableOption(text="All", value="$__all"))
    digits = _variable(
        "digits", "Digits that a row of the grid spans", f"query_result({ranks.DIGITS})", r"/\} (\d) /"
    )
    return [
        _variable("run", "Run", 'label_values(fr_agent_heartbeat_time_seconds{attempt=~"${linked}.*"}, run)'),
        attempt,
        agent,
        its_ranks.hide(model.VariableHide.HIDE_VARIABLE),
        digits.hide(model.VariableHide.HIDE_VARIABLE),
    ]


def build() -> dashboard.Dashboard:
    board = frame(RUN_UID, "One attempt of one training run: what is wrong, on which rank, in which op.")
    linked = dashboard.TextBoxVariable("linked").label("The attempt that a link has led to").default_value("")
    source = data_source("datasource", "Metrics", "prometheus")
    board.refresh("30s").variables([source, linked.hide(model.VariableHide.HIDE_VARIABLE), *_variables()])
    rows: dict[str, Sequence[Builder[model.Panel]]] = {
        "Is it stuck, slow or paused?": incident.summary(),
        "Why?": [cause.why(), cause.gpus()],
        "Which rank, on which host?": [ranks.grid(), ranks.standing_out()],
        "In which collective?": [incident.unfinished_ops()],
        "Who makes others wait?": pace.panels(),
        "Rate, latency and bandwidth on $agent": traffic.panels(),
        "Wait counters": workings.wait_counters(),
        "Is the exporter well?": workings.exporter(),
    }
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    return board
