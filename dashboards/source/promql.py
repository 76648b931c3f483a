"""Pieces of PromQL that several panels share.

Three things hold for every query. A run that is both scraped and pushed has each series twice, so series
are merged with `max by` before they are counted or added. A pushed gauge that has gone is 0, so gauges that
come and go are selected with `> 0`. And a pushed series lingers for 5 minutes after its agent has gone, so
whatever could pass for health is shown only while the agent's heartbeat moves.
"""

import textwrap
from dataclasses import dataclass

ATTEMPT = "run, attempt"
# The labels by which the dashboard of all runs is filtered. A series that lacks one passes under "All".
FILTERS = ("owner", "namespace", "cluster")
# Holds two scrapes a minute apart. Grafana's own window follows the data source's settings, and may hold one.
SLOW_WINDOW = "150s"


@dataclass(frozen=True, slots=True)
class Scope:
    """Makes selectors that share some matchers."""

    matchers: tuple[str, ...] = ()

    def __call__(self, metric: str, *more: str) -> str:
        matchers = ", ".join((*self.matchers, *more))
        return f"{metric}{{{matchers}}}" if matchers else metric

    def rate(self, metric: str, *more: str) -> str:
        return rate(self(metric, *more))

    def lately(self, metric: str, *more: str) -> str:
        """For what may be served once, as a rank's ending is."""
        return f"last_over_time({self(metric, *more)}[10m]) > 0"

    def in_state(self, states: str, *more: str) -> str:
        """The agents whose last word, within ten minutes, was one of these states of the job."""
        return self.lately("fr_job_state", f'state=~"{states}"', *more)

    @property
    def live_agents(self) -> str:
        return f"changes({self('fr_agent_heartbeat_time_seconds')}[{SLOW_WINDOW}]) > 0"

    def while_live(self, expr: str) -> str:
        return f"{block(expr)}\nand on ({ATTEMPT}) {self.live_agents}"


EVERY_RUN = Scope(tuple(f'{label}=~"${label}"' for label in FILTERS))
# Never `run="$run"`: Grafana cannot quote every name for PromQL. An attempt's id is our own text, and unique.
THIS_RUN = Scope(('attempt=~"$attempt"',))
# The metrics with most series are read for one node, so that their cost does not grow with the job.
THIS_NODE = Scope((*THIS_RUN.matchers, 'agent="$agent"'))
ITS_RANKS = Scope((*THIS_RUN.matchers, 'rank=~"$ranks"'))


def block(expr: str) -> str:
    """In brackets, and indented if it has several lines: people read these queries in Grafana's editor."""
    return f"(\n{textwrap.indent(expr, '  ')}\n)" if "\n" in expr else f"({expr})"


def by(operator: str, labels: str, expr: str) -> str:
    return f"{operator} by ({labels}) {block(expr)}"


def rate(selector: str) -> str:
    return f"(rate({selector}[$__rate_interval]) or rate({selector}[{SLOW_WINDOW}]))"


def top(count: int, expr: str) -> str:
    return f"topk{block(f'{count}, {expr}')}"


def first_of(*exprs: str, on: str) -> str:
    """For each value of the labels `on`, the first of these that has one."""
    return f"\nor on ({on}) ".join(map(block, exprs))


def relabel(expr: str, label: str, text: str, source: str = "", pattern: str = "(.*)") -> str:
    return "label_replace" + block(f'{expr}, "{label}", "{text}", "{source}", "{pattern}"')


def joined(expr: str, label: str, separator: str, *sources: str) -> str:
    return "label_join" + block(", ".join([expr, *(f'"{text}"' for text in (label, separator, *sources))]))


def as_label(label: str, expr: str, per: str) -> str:
    """The value as a label, so that one query can fill several columns of a table."""
    return f'count_values by ({per}) ("{label}", {by("max", per, expr)})'


def with_labels(expr: str, labels: str, *sources: str, on: str) -> str:
    """Copies labels from the first of `sources` that has the series; one that none has is dropped.

    Just one source series is taken for each: while a label changes, scraped and pushed data disagree for a
    moment, and a join with both would fail the whole query.
    """
    source = first_of(*(by("group", f"{on}, {labels}", each) for each in sources), on=on)
    return f"{block(expr)}\n* on ({on}) group_left ({labels}) topk by ({on}) {block(f'1, {source}')}"


def at_any_time_in_step(selector: str) -> str:
    """So that a short incident still shows when the time range is long. Only for series that are rare."""
    return f"(max_over_time({selector}[$__interval]) or {selector}) > 0"


def over_the_range(function: str, selector: str) -> str:
    """One value for the whole time range, so that a `topk` picks the same series at every step."""
    return f"{function}({selector}[$__range] @ end())"
