"""Makes the report's tables of ops: those that are stalled, and the totals of all that are on record."""

from collections import Counter
from dataclasses import replace

from fr_otel.diagnosis.indexed_job import waited_s
from fr_otel.messages import wording
from fr_otel.messages.others import site_of
from fr_otel.model.record import DurationSource, Status
from fr_otel.model.verdict import Stall, VerdictKind
from fr_otel.text import duration, printable
from fr_otel.views import tallies
from fr_otel.views.overview import Overview, Role
from fr_otel.views.report.markup import Markup, hint, join, table, tag
from fr_otel.views.tallies import precise

_MOST_VARIANTS = 4
_STALL_HEADS = [
    "Op",
    "Tensors",
    "Waiting",
    "Not entered",
    "Cannot finish",
    "Only queued on",
    "No data",
    "#Waited",
    "From",
    "Error",
]
_TOTAL_HEADS = [
    "Op",
    "Group",
    "#Finished",
    "#Unfinished",
    "#Failed",
    "#Bytes",
    "#Median",
    "#Longest",
    "Timed by",
]


def _variants(view: Overview, stall: Stall) -> list[tuple[Stall, str]]:
    """Splits a stall by what its ranks issued, and names each part's tensors. The culprits come first."""
    own = {
        rank: view.waits_in[rank] if view.waits[rank].stall is stall else view.own_record(rank, stall)
        for rank in stall.waiting
    }
    sets = list(
        wording.grouped(own, lambda rank: (own[rank].name, own[rank].peer, own[rank].payload)).values()
    )
    sets.sort(key=lambda ranks: all(view.roles[rank] is not Role.CULPRIT for rank in ranks))
    found = [(ranks, wording.tensors(own[ranks[0]])) for ranks in sets]
    # An uneven all_to_all has other sizes on every rank.
    rest = [rank for ranks in sets[_MOST_VARIANTS - 1 :] for rank in ranks]
    if len(sets) > _MOST_VARIANTS and len({own[rank].name for rank in rest}) == 1:
        found[_MOST_VARIANTS - 1 :] = [(rest, "they differ by rank")]
    return [(replace(stall, record=own[ranks[0]], waiting=tuple(ranks)), text) for ranks, text in found]


def _stall_row(view: Overview, stall: Stall, tensors: str) -> tuple[str | None, ...]:
    waited, site = waited_s(view.indexed.ranks[stall.waiting[0]], stall.record), site_of(view.indexed, stall)
    halted = [rank for rank in stall.behind if rank not in view.waits]
    queued = [rank for rank in stall.behind if rank in view.waits]
    is_blamed = all(view.roles[rank] is Role.CULPRIT for rank in stall.waiting)
    chip = tag("span", view.label(Role.CULPRIT), class_="chip culprit")
    return (
        wording.op(view.indexed, stall.record),
        tensors,
        join([wording.numbers(stall.waiting), *([" ", chip] if is_blamed else [])]),
        *map(wording.numbers, (stall.absent, halted, queued, stall.unseen)),
        None if waited is None else duration(waited),
        wording.frame(site) if site else None,
        printable(stall.record.error or "", 300),
    )


def _stalled(view: Overview) -> Markup:
    """Lists the stalled ops. Messages without numbers can look the same, and then share a row."""
    about, times = {}, Counter[tuple[str | None, ...]]()
    for stall in view.verdict.stalls:
        for part, tensors in _variants(view, stall):
            row = _stall_row(view, part, tensors)
            # A send or recv is named with all the members of its group.
            members = view.indexed.members(stall.record.group)
            about[row] = {*members, *part.waiting, *stall.members, *stall.holders, *stall.unseen}
            times[row] += 1
    rows = [
        [f"{row[0]} ({count} of them)" if count > 1 else row[0], *row[1:]] for row, count in times.items()
    ]
    title = "Waited in" if view.verdict.kind is VerdictKind.PAUSED else "Stalled"
    found = table(_STALL_HEADS, rows, list(about.values()))
    return join([tag("h3", f"{title}, the nearest to the cause first"), found])


def _durations(tally: tallies.OpTally) -> list[str | None]:
    """Returns the median, the longest, and their source. Measured durations outrank upper bounds."""
    for source in (*tallies.MEASURED, DurationSource.UPPER_BOUND):
        if found := sorted(tally.durations_ns.get(source, ())):
            sign = "≤ " if source is DurationSource.UPPER_BOUND else ""
            middle, longest = (sign + precise(ns / 1e9) for ns in (found[len(found) // 2], found[-1]))
            return [middle, longest, source.value.replace("_", " ")]
    return [None, None, None]


def section(view: Overview) -> Markup:
    rows = [
        [
            tally.op,
            tally.group,
            *(
                f"{n:,}" if (n := tally.statuses[s]) else None
                for s in (Status.DONE, Status.OPEN, Status.FAILED)
            ),
            tallies.size(tally.size_bytes) if tally.size_bytes else None,
            *_durations(tally),
        ]
        for tally in tallies.collectives(view.indexed)
    ]
    totals = [tag("h3", "All on record, counted once for each rank"), table(_TOTAL_HEADS, rows)]
    return join(
        [
            _stalled(view) if view.verdict.stalls else None,
            *(totals if rows else [hint("No op is on record.")]),
        ]
    )
