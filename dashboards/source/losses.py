"""Panels on where the GPU-hours of the time range went, and on its incidents."""

from grafana_foundation_sdk.builders import stat, table

from dashboards.source.panels import About, Column, figure, listing
from dashboards.source.promql import ATTEMPT, EVERY_RUN, block, by, top

MOST_ROWS = 50


def _added(counter: str, labels: str, *matchers: str) -> str:
    """Not `increase`, which misses a series that begins at 1 or is scraped only once, as after a crash."""
    per, counter = f"{ATTEMPT}, owner, {labels}", EVERY_RUN(counter, *matchers)
    last = by("max", per, f"max_over_time({counter}[$__range])")
    return f"{last}\n- {by('max', per, f'{counter} offset $__range')}\nor {last}"


def _goodput(none: str) -> list[table.Panel]:
    def hours(label: str, *matchers: str) -> str:
        return by("sum", label, _added("fr_gpu_seconds_total", "part", *matchers)) + " / 3600"

    steps = hours("owner", 'part="steps"')
    owners = (
        "Used is all the time of the owner's jobs, times their ranks. Lost is what is known to have gone to "
        "anything but new steps. Goodput is the share that went to new steps."
    )
    parts = "gap is the time between two attempts, and other is what could not be told."
    return [
        listing(
            About("GPU-hours by owner", owners, none),
            (12, 8),
            [
                hours("owner"),
                hours("owner", 'part!~"steps|other"'),
                f"{block(steps + ' > 0')} / {block(hours('owner'))}",
            ],
            [
                Column("owner", "Owner"),
                Column("Value #A", "Used", 110, "short"),
                Column("Value #B", "Lost", 110, "short"),
                Column("Value #C", "Goodput", 110, "percentunit"),
            ],
            worst="Used",
        ),
        listing(
            About("GPU-hours by cause", f"What the time went to. {parts}", none),
            (12, 8),
            [hours("part") + " > 0"],
            [Column("part", "Went to"), Column("Value", "GPU-hours", 130, "short")],
            worst="GPU-hours",
        ),
    ]


def panels() -> list[stat.Panel | table.Panel]:
    hours = block(_added("fr_hung_rank_seconds_total", "agent")) + " / 3600"
    incidents = _added("fr_incidents_total", "agent, verdict, cause, domain")
    nothing = f"0 * count(last_over_time({EVERY_RUN('fr_agent_heartbeat_time_seconds')}[$__range]))"
    lost = "The hours that ranks stood still in hangs, added up over the ranks. Restarts are not included."
    counted = "The hangs and crashes in the time range, each counted once for its job."
    none = "None recorded in this time range"
    return [
        *_goodput(none),
        figure(About("GPU-hours lost to hangs", lost), 12, f"sum{block(hours)}\nor {nothing}", unit="short"),
        figure(About("Incidents", counted), 12, f"sum{block(incidents)}\nor {nothing}"),
        listing(
            About("Lost time by run", lost, none),
            (12, 8),
            [top(MOST_ROWS, by("sum", "run, owner", hours) + " > 0")],
            [Column("run", "Run"), Column("owner", "Owner"), Column("Value", "GPU-hours", 130, "short")],
            worst="GPU-hours",
        ),
        listing(
            About("Incidents by cause", counted, none),
            (12, 8),
            [top(MOST_ROWS, by("sum", "run, verdict, cause, domain", incidents) + " > 0")],
            [
                Column("run", "Run"),
                Column("verdict", "Verdict", 120),
                Column("cause", "Cause", 140),
                Column("domain", "Domain", 90),
                Column("Value", "Incidents", 100, "none"),
            ],
            worst="Incidents",
        ),
    ]
