"""The kinds of panel, with the defaults that all of ours share.

Grafana paints a panel without data in its lowest threshold's colour, which is green unless one says
otherwise. So every panel here starts from grey, and must say what its being empty means.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat, QueryEditorMode

from dashboards.source.promql import first_of, relabel
from dashboards.source.states import GREY, Scale

PROMETHEUS = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
# Steps of a range query. The cost of a query over all ranks is their number times this.
STEPS = 120

Panel = TypeVar("Panel", stat.Panel, table.Panel, timeseries.Panel, statetimeline.Panel)


@dataclass(frozen=True, slots=True)
class About:
    title: str
    description: str
    # What the panel says when its queries return nothing.
    empty: str = "No data"


@dataclass(frozen=True, slots=True)
class Column:
    # A label, or the value of a query: `Value`, or `Value #B` where there are several.
    field: str
    title: str
    width: int | None = None
    unit: str | None = None
    scale: Scale | None = None
    # The link's title and its address.
    link: tuple[str, str] | None = None
    hidden: bool = False


def _thresholds(steps: Sequence[tuple[float, str]] = ()) -> dashboard.ThresholdsConfig:
    listed = [model.Threshold(None, GREY), *(model.Threshold(value, colour) for value, colour in steps)]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(listed)


def _mappings(scale: Scale) -> list[model.ValueMapping]:
    shown = {
        str(scale.code(text)): model.ValueMappingResult(text=text, color=colour, index=index)
        for index, (text, colour) in enumerate(scale.colours.items())
    }
    return [model.ValueMap(shown)]


def _query(expr: str, legend: str = "") -> prometheus.Dataquery:
    query = prometheus.Dataquery().datasource(PROMETHEUS).editor_mode(QueryEditorMode.CODE).expr(expr)
    return query.legend_format(legend) if legend else query


def _common(
    panel: Panel, about: About, size: tuple[int, int], queries: Sequence[prometheus.Dataquery]
) -> Panel:
    for index, query in enumerate(queries):
        panel.with_target(query.ref_id(chr(ord("A") + index)))
    panel.title(about.title).description(about.description).no_value(about.empty)
    return panel.datasource(PROMETHEUS).span(size[0]).height(size[1]).thresholds(_thresholds())


def _legend() -> common.VizLegendOptions:
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    return legend.placement(options.LegendPlacement.BOTTOM)


def figure(
    about: About,
    width: int,
    expr: str,
    *,
    unit: str = "none",
    text: str = "",
    scale: Scale | None = None,
    colours: Sequence[tuple[float, str]] = (),
) -> stat.Panel:
    """The value now, or the label `text` in its place. `colours` are thresholds: (from, colour)."""
    if text:
        # Grafana leaves a panel that shows names blank when there is no series. -1 is below every threshold.
        expr = first_of(expr, relabel("vector(-1)", text, about.empty), on="")
    legend = f"{{{{{text}}}}}" if text else ""
    panel = _common(stat.Panel(), about, (width, 4), [_query(expr, legend).instant()]).unit(unit)
    panel.reduce_options(common.ReduceDataOptions().calcs(["last"]).values(False))
    panel.text_mode(options.BigValueTextMode.NAME if text else options.BigValueTextMode.VALUE)
    panel.text(common.VizTextDisplayOptions().value_size(26).title_size(26))
    panel.graph_mode(options.BigValueGraphMode.NONE).justify_mode(options.BigValueJustifyMode.CENTER)
    panel.orientation(options.VizOrientation.HORIZONTAL).thresholds(_thresholds(colours))
    panel.color_mode(
        options.BigValueColorMode.BACKGROUND_SOLID if scale or colours else options.BigValueColorMode.NONE
    )
    return panel.mappings(_mappings(scale)) if scale else panel


def graph(
    about: About, width: int, unit: str, lines: Mapping[str, str], *, exemplars: bool = False
) -> timeseries.Panel:
    """`lines` maps each legend to its query."""
    queries = [_query(expr, legend).range().exemplar(exemplars) for legend, expr in lines.items()]
    panel = _common(timeseries.Panel(), about, (width, 8), queries).unit(unit).min(0).max_data_points(STEPS)
    tooltip = (
        common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING)
    )
    return (
        panel.legend(_legend())
        .tooltip(tooltip)
        .line_width(2)
        .show_points(options.VisibilityMode.AUTO)
        .point_size(3)
    )


def timeline(
    about: About, size: tuple[int, int], scale: Scale, rows: Mapping[str, str]
) -> statetimeline.Panel:
    """`rows` maps each legend to its query. Time without data stays blank."""
    queries = [_query(expr, legend).range() for legend, expr in rows.items()]
    panel = _common(statetimeline.Panel(), about, size, queries).unit("none").max_data_points(STEPS)
    # With thresholds as the scheme, Grafana would name the states after those and ignore the mappings.
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(GREY))
    panel.mappings(_mappings(scale)).merge_values(True).show_value(options.VisibilityMode.AUTO)
    return panel.legend(_legend()).row_height(0.9).line_width(0).fill_opacity(90).disable_pagination()


def _properties(column: Column) -> list[model.DynamicConfigValue]:
    values: dict[str, Any] = {"noValue": "–", "custom.width": column.width, "unit": column.unit}
    if column.scale:
        values["mappings"] = _mappings(column.scale)
        values["custom.cellOptions"] = {"type": "color-background", "mode": "basic"}
    if column.link:
        values["links"] = [{"title": column.link[0], "url": column.link[1]}]
    if column.hidden:
        # The first is Grafana's name for it up to 12.1, the second from 12.2.
        values |= {"custom.hidden": True, "custom.hideFrom.viz": True}
    return [model.DynamicConfigValue(name, value) for name, value in values.items() if value is not None]


def listing(
    about: About,
    size: tuple[int, int],
    exprs: Sequence[str],
    columns: Sequence[Column],
    *,
    worst: str,
    first: str = "",
) -> table.Panel:
    """Rows as they are now. Several queries join by label.

    They are sorted downward by the column titled `worst`, but those with text in the column `first` lead.
    """
    queries = [_query(expr).instant().format(PromQueryFormat.TABLE) for expr in exprs]
    panel = _common(table.Panel(), about, size, queries).align(options.FieldTextAlignment.LEFT)
    steps: dict[str, Any] = {
        "merge": {},
        "filterFieldsByName": {"include": {"names": [column.field for column in columns]}},
        "organize": {
            "indexByName": {column.field: index for index, column in enumerate(columns)},
            "renameByName": {column.field: column.title for column in columns},
            "excludeByName": {},
        },
        "sortBy": {"sort": [{"field": worst, "desc": True}]},
    }
    panel.transformations([model.DataTransformerConfig(name, options=how) for name, how in steps.items()])
    if first:
        # To Grafana an empty text is the greatest.
        upward = {"sort": [{"field": first, "desc": False}]}
        panel.with_transformation(model.DataTransformerConfig("sortBy", options=upward))
    for column in columns:
        panel.override_by_name(column.title, _properties(column))
    return panel
