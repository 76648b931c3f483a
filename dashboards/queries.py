"""The queries in the dashboards' JSON with their variables filled in, for tests and benchmarks to send."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent


@dataclass(frozen=True, slots=True)
class Query:
    panel: str
    expr: str
    # None for an instant query.
    step_s: int | None


def load(name: str) -> Any:
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def interpolated(name: str, *, range_s: int, scrape_s: int, **variables: str) -> Iterator[Query]:
    """Each query of that dashboard. The filters by owner, namespace and cluster let everything pass."""
    variables |= {"owner": ".*", "namespace": ".*", "cluster": ".*", "__range": f"{range_s}s"}
    for panel in load(name)["panels"]:
        # Without a limit Grafana takes the panel's width in pixels.
        step_s = max(scrape_s, math.ceil(range_s / panel.get("maxDataPoints", 1000)))
        variables |= {
            "__interval": f"{step_s}s",
            "__rate_interval": f"{max(step_s + scrape_s, 4 * scrape_s)}s",
        }
        for target in panel.get("targets", ()):
            expr = target["expr"]
            for variable, value in variables.items():
                expr = expr.replace(f"${variable}", value)
            yield Query(panel["title"], expr, step_s if target["range"] else None)
