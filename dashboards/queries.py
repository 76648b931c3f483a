"""The queries in the dashboards' JSON, filled in as Grafana would, for tests and benchmarks to send."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
NAMES = ("runs", "run")

_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{(\w+)\}")


@dataclass(frozen=True, slots=True)
class Query:
    dashboard: str
    panel: str
    ref_id: str
    expr: str
    legend: str
    # None for an instant query.
    step_s: int | None
    exemplars: bool


def load(name: str) -> Any:
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def fill(text: str, variables: Mapping[str, object]) -> str:
    """Raises KeyError for a variable that is not given."""
    return _VARIABLE.sub(lambda match: str(variables[match[1] or match[2]]), text)


def interpolated(
    *,
    attempt: str,
    agent: str,
    ranks: str,
    digits: int | str,
    range_s: int = 1800,
    scrape_s: int = 15,
    **filters: str,
) -> Iterator[Query]:
    """`ranks` is a pattern for the ranks of the node `agent`, as in `0|1|2|3`. `digits` is the variable of
    that name: 0 up to 20 ranks, 1 up to 200, 2 up to 2,000, 3 up to 20,000. `filters` are patterns for
    `owner`, `namespace` and `cluster`.
    """
    chosen = {"attempt": attempt, "agent": agent, "ranks": ranks, "digits": digits, "__range": f"{range_s}s"}
    chosen |= {"owner": ".*", "namespace": ".*", "cluster": ".*", **filters}
    for name in NAMES:
        for panel in load(name)["panels"]:
            # Without a limit Grafana takes the panel's width in pixels.
            step_s = max(scrape_s, math.ceil(range_s / panel.get("maxDataPoints", 1000)))
            times = {
                "__interval": f"{step_s}s",
                "__rate_interval": f"{max(step_s + scrape_s, 4 * scrape_s)}s",
            }
            for target in panel.get("targets", ()):
                yield Query(
                    name,
                    panel["title"],
                    target["refId"],
                    fill(target["expr"], chosen | times),
                    target.get("legendFormat", ""),
                    step_s if target["range"] else None,
                    target.get("exemplar", False),
                )
