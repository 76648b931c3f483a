"""The dashboard that shows one trace: where exemplars, stuck ops and alerts lead.

Unlike Explore it opens for viewers, and its address is the same whichever store is behind it. A data source
variable takes one type only, so there is a copy for each store, under one uid.
"""

from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.runtime import UnknownDataquery
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models.common import DataSourceRef

from dashboards.source.frame import TRACE_UID, data_source, frame

STORES = ("jaeger", "tempo")


class _ById(Builder[Dataquery]):
    """The SDK has no Jaeger query. Both data sources take an id in `query`, with no query type."""

    def __init__(self, source: DataSourceRef) -> None:
        self._fields: dict[str, Any] = {"refId": "A", "datasource": source, "query": "${trace_id}"}

    def build(self) -> Dataquery:
        return UnknownDataquery(self._fields)


def build(store: str) -> dashboard.Dashboard:
    source = DataSourceRef(type_val=store, uid="${traces}")
    board = frame(TRACE_UID, "One collective across its ranks.")
    board.with_variable(data_source("traces", "Traces", store))
    board.with_variable(dashboard.TextBoxVariable("trace_id").label("Trace ID").default_value(""))
    panel = dashboard.Panel().type("traces").title("One collective, a row for each rank").span(24).height(24)
    panel.description(
        "Where all wait for all, the rank with the shortest bar came last. In a stuck collective, "
        "look for the rank that is marked absent, or that has no row."
    )
    return board.with_panel(panel.datasource(source).with_target(_ById(source)))
