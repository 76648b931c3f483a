"""Panels that say why a run is in trouble, and whether the culprit's GPU has a part in it."""

from grafana_foundation_sdk.builders import table

from dashboards.source import states
from dashboards.source.panels import About, Column, listing
from dashboards.source.promql import ATTEMPT, THIS_RUN, block, by, relabel


def why() -> table.Panel:
    told = THIS_RUN.in_state(f"{states.INCIDENTS}|slow")
    return listing(
        About(
            "Why, and what to do",
            "The incident that the job's log was told of, with its first four culprits. Another machine "
            "helps only if the domain is machine or network. The job's log has the stacks.",
            "The agents report no incident",
        ),
        (24, 5),
        [f"topk by ({ATTEMPT}, rank) (1, {told})"],
        [
            Column("verdict", "Verdict", 120),
            Column("cause", "Cause", 140),
            Column("domain", "Domain", 90),
            Column("advice", "What to do"),
            Column("rank", "Rank", 65),
            Column("host", "Host", 140),
            Column("pod_name", "Pod", 160),
            Column("place", "In", 260),
        ],
        worst="Verdict",
    )


def gpus() -> table.Panel:
    """dcgm-exporter knows a GPU by its UUID alone."""
    known = f"last_over_time({THIS_RUN('fr_rank_gpu_info')}[10m]) > 0"
    blamed = f"{known}\nand on (rank) {block(states.culprits_or_stragglers(THIS_RUN))}"
    named = by("group", f"{ATTEMPT}, rank, UUID", relabel(blamed, "UUID", "$1", "uuid"))
    shown = {
        "DCGM_FI_DEV_XID_ERRORS": ("Last Xid", "none"),
        "DCGM_FI_DEV_GPU_TEMP": ("Temperature", "celsius"),
        "DCGM_FI_DEV_SM_CLOCK": ("Clock, MHz", "none"),
        "DCGM_FI_DEV_POWER_USAGE": ("Power", "watt"),
    }
    return listing(
        About(
            "The culprits' GPUs",
            "What dcgm-exporter says of the GPU of each rank that is at fault or slow.",
            "No rank is named, or this data source has no metrics of dcgm-exporter",
        ),
        (24, 4),
        [f"{named}\n* on (UUID) group_left () {by('max', 'UUID', metric)}" for metric in shown],
        [
            Column("rank", "Rank", 65),
            Column("UUID", "GPU"),
            *(
                Column(f"Value #{letter}", title, 130, unit)
                for letter, (title, unit) in zip("ABCD", shown.values(), strict=True)
            ),
        ],
        worst="Last Xid",
    )
