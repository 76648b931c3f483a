"""docs/runbooks.md as a dashboard, so that an alert's link to its runbook needs no address but Grafana's."""

import re
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, text

from dashboards.source.frame import RUNBOOKS_UID, frame

REPO = Path(__file__).parents[2]


def _panel_numbers() -> dict[str, int]:
    """The panel that each alert links to. A released alert keeps its number, so that old links stay right."""
    rules = "".join(path.read_text(encoding="utf-8") for path in (REPO / "deploy/prometheus").glob("*.yml"))
    links = re.findall(r"- alert: (\w+)(?:(?!- alert:).)*?viewPanel=(\d+)", rules, re.DOTALL)
    return {alert: int(number) for alert, number in links}


def build() -> dashboard.Dashboard:
    board = frame(RUNBOOKS_UID, "What to do about each of fr-otel's alerts.").variables([])
    page = (REPO / "docs/runbooks.md").read_text(encoding="utf-8")
    # Grafana cannot follow a link to another page of the docs, so the panel names the page.
    page = re.sub(r"\[([^]]+)\]\(([\w./]+)[^)]*\)", r"\1 (docs/\2)", page)
    numbers = _panel_numbers()
    for section in page.split("\n## ")[1:]:
        alert, _, advice = section.partition("\n")
        panel = text.Panel().id(numbers[alert]).title(alert)
        board.with_panel(panel.content(advice.strip()).span(24).height(8))
    return board
