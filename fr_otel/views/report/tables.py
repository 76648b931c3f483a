"""Makes the report's tables of ranks, of groups and of wait counters."""

from fr_otel.diagnosis.wait_graph import RankWait
from fr_otel.messages import others, wording
from fr_otel.model.record import Status
from fr_otel.model.snapshot import RankSnapshot
from fr_otel.model.verdict import VerdictKind
from fr_otel.text import duration, printable, rank_ranges
from fr_otel.views import tallies
from fr_otel.views.overview import Overview
from fr_otel.views.report.markup import MOST_ROWS, Markup, hint, join, table, tag
from fr_otel.views.tallies import precise

_MOST_PLACES = 4
_RANK_HEADS = [
    "#Rank",
    "Part",
    "Waits for",
    "Host",
    "#Pid",
    "#Step",
    "#Time in ops",
    "Where it is",
    "Last op",
]
_GROUP_HEADS = [
    "Group",
    "Description",
    "State",
    "Waits for",
    "Back end",
    "#Size",
    "Members",
    "Last collective entered",
]
_ENDS = {Status.DONE: "finished", Status.OPEN: "unfinished", Status.FAILED: "failed"}


def _bar(share: float | None) -> Markup | None:
    if share is None:
        return None
    return join([f"{share:.0%}", tag("span", tag("span", style=f"width:{share:.1%}"), class_="bar")])


def _last_op(view: Overview, rank: RankSnapshot) -> str:
    if not rank.records:
        return "none on record"
    return f"{wording.op(view.indexed, rank.records[-1])}, {_ENDS[rank.records[-1].status]}"


def without_records(view: Overview) -> Markup | None:
    """Says which ranks recorded no op, and which left no data at all."""
    empty = [rank.rank for rank in view.job.ranks if not rank.records]
    unseen = [rank for rank in range(len(view.roles)) if rank not in view.indexed.ranks]
    parts = [f"No op is on record for {wording.ranks(empty)}."] if empty else []
    parts += [f"There is no data from {wording.ranks(unseen)}."] if unseen else []
    return hint(" ".join(parts)) if parts else None


def ranks(view: Overview) -> Markup:
    order = view.by_interest()[:MOST_ROWS]
    rows: list[list[object]] = []
    is_timed = False
    for number in order:
        role, rank = view.roles[number], view.indexed.ranks.get(number)
        chip = tag("span", view.label(role), class_=f"chip {role.name.lower()}")
        row: list[object] = [number, chip, view.awaits(number).removeprefix("for ")]
        if rank:
            share = _bar(tallies.share_in_ops(rank))
            is_timed |= share is not None
            row += [printable(rank.host or "", 80), rank.pid, rank.step, share]
            row += [view.doing(number), _last_op(view, rank)]
        rows.append(row + [None] * (len(_RANK_HEADS) - len(row)))
    return join(
        [
            hint("Time in ops counts finished ops only.") if is_timed else None,
            without_records(view),
            table(_RANK_HEADS, rows, [[number] for number in order], len(view.roles)),
        ]
    )


def _places(view: Overview, key: str) -> str:
    """Says which collective each member has entered last, those furthest behind first."""
    at: dict[int, list[int]] = {}
    for rank in view.indexed.views[key]:
        if (entered := view.indexed.progress(rank, key)[0]) is not None:
            at.setdefault(entered, []).append(rank)
    if view.job.estimated or not any(at):
        return ""
    size = len(view.indexed.members(key)) if view.indexed.knows_members(key) else None
    places = [
        f"#{seq}: {'all' if len(ranks) == size else wording.ranks(ranks)}"
        for seq, ranks in sorted(at.items())
    ]
    if len(places) > _MOST_PLACES:
        places[_MOST_PLACES - 1 : -1] = ["…"]
    return "; ".join(places)


def groups(view: Overview) -> Markup | None:
    """Lists the groups, first those that have a stalled op."""
    indexed = view.indexed
    stalls_in = wording.grouped(view.verdict.stalls, lambda stall: stall.record.group)
    by_number = sorted(indexed.views, key=lambda key: (len(key), key))
    keys = [key for key in dict.fromkeys((*stalls_in, *by_number)) if key in indexed.views]
    word = "waiting" if view.verdict.kind is VerdictKind.PAUSED else "stalled"
    rows = []
    for key in keys:
        group, members, known = indexed.view(key), indexed.members(key), indexed.knows_members(key)
        state = tag("span", word, class_="chip waiting") if key in stalls_in else None
        holders = set[int]().union(*({*s.holders} - {*s.waiting} for s in stalls_in.get(key, ())))
        absent = (one for one in view.verdict.outsiders if one.absent_from and one.absent_from.group == key)
        awaited = others.awaited_in(view.job, RankWait(None, tuple(holders), outsiders=tuple(absent)))
        rows.append(
            [
                printable(key, 60),
                printable(group.desc, 80),
                state or "idle by design" * indexed.idle(key),
                awaited,
                printable(group.backend, 40),
                group.shared.size if group.shared else len(members) if known else None,
                ("" if known else "at least ") + printable(rank_ranges(members).replace(",", ", "), 2000),
                _places(view, key),
            ]
        )
    return table(_GROUP_HEADS, rows, [indexed.members(key) for key in keys]) if rows else None


def counters(view: Overview) -> Markup | None:
    found = tallies.wait_counters(view.job)
    rows = [
        [
            tally.name,
            wording.ranks(tally.active) if tally.active else None,
            duration(tally.active_s) if tally.active_s else None,
            tally.ranks,
            f"{tally.calls:,}" if tally.calls else None,
            precise(tally.total_s) if tally.total_s else None,
            f"{precise(tally.max_s)} on rank {tally.max_rank}" if tally.max_s else None,
        ]
        for tally in found
    ]
    heads = ["Counter", "Active on", "#For", "#Ranks", "#Calls", "#Total", "#Longest wait"]
    about = [{*tally.active, *([tally.max_rank] if tally.max_s else [])} for tally in found]
    return table(heads, rows, about) if rows else None
