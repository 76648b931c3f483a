"""What surrounds the panels: identity, the data source variable and the links between dashboards."""

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as model

RUNS_UID = "fr-otel-runs"
RUN_UID = "fr-otel-run"
TRACE_UID = "fr-otel-trace"
RUNBOOKS_UID = "fr-otel-runbooks"

_TITLES = {
    RUNS_UID: "Training: all runs",
    RUN_UID: "Training: one run",
    TRACE_UID: "Training: one trace",
    RUNBOOKS_UID: "Training: runbooks",
}
_KEPT = "${datasource:queryparam}&${__url_time_range}"


def frame(uid: str, description: str) -> dashboard.Dashboard:
    board = dashboard.Dashboard(_TITLES[uid]).uid(uid).description(description).tags(["fr-otel"])
    board.time("now-30m", "now").timezone("browser").tooltip(model.DashboardCursorSync.CROSSHAIR)
    for other in (RUNS_UID, RUN_UID):
        if other != uid:
            link = dashboard.DashboardLink(_TITLES[other]).type(model.DashboardLinkType.LINK)
            board.link(link.url(f"/d/{other}").icon("dashboard").keep_time(True).include_vars(True))
    return board


def data_source(name: str, label: str, plugin: str) -> dashboard.DatasourceVariable:
    # Without this value Grafana takes the first source by name.
    default = model.VariableOption(text="default", value="default")
    return dashboard.DatasourceVariable(name).label(label).type(plugin).current(default)


def run_url(attempt: str, agent: str = "") -> str:
    """The arguments name Grafana's variables that hold these.

    Grafana decodes a data link once, so a run's name with `+`, `&` or `#` cannot be in it. The dashboard
    finds the run from the attempt in `linked`.
    """
    chosen = {"linked": attempt, "attempt": attempt, "agent": agent}
    settings = "".join(
        f"var-{name}=${{{source}:percentencode}}&" for name, source in chosen.items() if source
    )
    return f"/d/{RUN_UID}?{settings}{_KEPT}"


def trace_url(trace_id: str) -> str:
    return f"/d/{TRACE_UID}?var-trace_id=${{{trace_id}:percentencode}}&${{__url_time_range}}"
