"""The report's tables: ranks, groups and their members, collectives, and wait counters."""

from dataclasses import replace

from fr_otel.diagnosis.indexed_job import waited_s
from fr_otel.messages import wording
from fr_otel.messages.others import site_of
from fr_otel.model.record import DurationSource, Record, Status
from fr_otel.model.snapshot import RankSnapshot
from fr_otel.model.verdict import Stall
from fr_otel.text import duration, printable, rank_ranges
from fr_otel.views import tallies
from fr_otel.views.overview import Overview, Role
from fr_otel.views.report.markup import MOST_ROWS, Markup, hint, join, table, tag
from fr_otel.views.tallies import precise

_MOST_PLACES = 4
_MOST_VARIANTS = 4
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
    """Which ranks recorded nothing, and which left no data at all."""
    unseen = [rank for rank in range(len(view.roles)) if rank not in view.indexed.ranks]
    parts = [f"Nothing was recorded by {wording.ranks(view.unrecorded)}."] if view.unrecorded else []
    parts += [f"There is no data from {wording.ranks(unseen)}."] if unseen else []
    return hint(" ".join(parts)) if parts else None


def ranks(view: Overview) -> Markup:
    order = view.by_interest()
    rows: list[list[object]] = []
    for number in order[:MOST_ROWS]:
        role = view.roles[number]
        chip = tag("span", view.label(role), class_=f"chip {role.name.lower()}")
        if rank := view.indexed.ranks.get(number):
            host = printable(rank.host or "", 80)
            share = _bar(tallies.share_in_ops(rank))
            doing = view.doing(number)
            rows.append([number, chip, host, rank.pid, rank.step, share, doing, _last_op(view, rank)])
        else:
            rows.append([number, chip, None, None, None, None, None, None])
    heads = ["#Rank", "Part", "Host", "#Pid", "#Step", "#Time in ops", "Where it is", "Last op"]
    timed = any(row[5] for row in rows)
    return join(
        [
            hint("Time in ops counts finished ops only. A slow rank has the least: the others wait for it.")
            if timed
            else None,
            without_records(view),
            table(heads, rows, [[number] for number in order[:MOST_ROWS]], len(order)),
        ]
    )


def _places(view: Overview, key: str) -> str:
    """How far the members have come; those furthest behind first."""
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


def groups(view: Overview) -> Markup:
    indexed = view.indexed
    stalled = dict.fromkeys(s.record.group for s in view.verdict.stalls if s.record.group in indexed.views)
    keys = {**stalled, **dict.fromkeys(sorted(indexed.views, key=lambda key: (len(key), key)))}
    rows = []
    for key in keys:
        group, members, known = indexed.view(key), indexed.members(key), indexed.knows_members(key)
        state = tag("span", "stalled", class_="chip waiting") if key in stalled else None
        rows.append(
            [
                printable(key, 60),
                printable(group.desc, 80),
                "idle by design" if indexed.idle(key) else state,
                printable(group.backend, 40),
                len(members) if known else None,
                ("" if known else "at least ") + printable(rank_ranges(members).replace(",", ", "), 2000),
                _places(view, key),
            ]
        )
    if not rows:
        return hint("No group is on record.")
    heads = ["Group", "Description", "State", "Back end", "#Size", "Members", "Last collective entered"]
    return table(heads, rows, [indexed.members(key) for key in keys])


def _variants(view: Overview, stall: Stall) -> list[tuple[Record, str, list[int]]]:
    """The waiting ranks by what they issued, with its tensors. Each side of a mismatch gets a row."""
    same: dict[tuple[object, ...], tuple[Record, list[int]]] = {}
    for rank in stall.waiting:
        own = view.waits_in.get(rank)
        if own is None or (own.group, own.seq) != (stall.record.group, stall.record.seq):
            own = view.own_record(rank, stall)
        same.setdefault((own.name, own.peer, own.payload), (own, []))[1].append(rank)
    found = [(record, wording.tensors(record), ranks) for record, ranks in same.values()]
    found.sort(key=lambda variant: all(view.roles[rank] is not Role.CULPRIT for rank in variant[2]))
    if len(found) > _MOST_VARIANTS:
        # An uneven all_to_all has other sizes on every rank.
        rest = found[_MOST_VARIANTS - 1 :]
        if len({record.name for record, _, _ in rest}) == 1:
            merged = [rank for _, _, ranks in rest for rank in ranks]
            found[_MOST_VARIANTS - 1 :] = [(rest[0][0], "they differ by rank", merged)]
    return found


def _stalled_ops(view: Overview) -> Markup:
    indexed, mismatch = view.indexed, view.verdict.mismatch
    odd = {side.record.group for side in mismatch.sides} if mismatch else set()
    rows, about = [], []
    for stall in view.verdict.stalls:
        variants = _variants(view, stall)
        for record, tensors, waiting in variants:
            waited = waited_s(indexed.ranks[waiting[0]], record)
            site = site_of(indexed, replace(stall, record=record, waiting=tuple(waiting)))
            blamed = len(variants) > 1 and record.group in odd
            blamed = blamed and all(view.roles[rank] is Role.CULPRIT for rank in waiting)
            chip = join([" ", tag("span", view.label(Role.CULPRIT), class_="chip culprit")])
            rows.append(
                [
                    wording.op(indexed, record),
                    tensors,
                    join([wording.numbers(waiting), chip if blamed else None]),
                    *(wording.numbers(ranks) for ranks in (stall.absent, stall.unseen)),
                    None if waited is None else duration(waited),
                    wording.frame(site) if site else None,
                    printable(record.error or "", 300),
                ]
            )
            about.append({*waiting, *stall.absent, *stall.unseen})
    heads = ["Op", "Tensors", "Waiting", "Not entered", "No data", "#Waited", "From", "Error"]
    return join([tag("h3", "Stalled, the nearest to the cause first"), table(heads, rows, about)])


def _durations(tally: tallies.OpTally) -> list[str | None]:
    """The median, the longest, and their source. Measured durations outrank upper bounds."""
    for source in (*tallies.MEASURED, DurationSource.UPPER_BOUND):
        if found := sorted(tally.durations_ns.get(source, ())):
            sign = "≤ " if source is DurationSource.UPPER_BOUND else ""
            middle, longest = (sign + precise(ns / 1e9) for ns in (found[len(found) // 2], found[-1]))
            return [middle, longest, source.value.replace("_", " ")]
    return [None, None, None]


def collectives(view: Overview) -> Markup:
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
    heads = [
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
    return join(
        [
            _stalled_ops(view) if view.verdict.stalls else None,
            tag("h3", "All on record, counted once for each rank") if rows else None,
            table(heads, rows) if rows else hint("No op is on record."),
        ]
    )


def counters(view: Overview) -> Markup:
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
    if not rows:
        return hint("Dumps hold no wait counters." if view.indexed.from_files else "None is on record.")
    heads = ["Counter", "Active on", "#For", "#Ranks", "#Calls", "#Total", "#Longest wait"]
    return table(
        heads, rows, [{*tally.active, *([tally.max_rank] if tally.max_s else [])} for tally in found]
    )
