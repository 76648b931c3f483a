"""Draws one frame of `fr-otel top`. Its parts share the screen's height, so each shows at any job size."""

import math
from collections.abc import Callable

from fr_otel.messages import wording
from fr_otel.messages.message import LABEL_WIDTH
from fr_otel.model.record import Kind, Record
from fr_otel.text import duration, printable
from fr_otel.views import tallies, terminal
from fr_otel.views.overview import ROLE_ORDER, Overview, Role, Tone
from fr_otel.views.rates import Rates
from fr_otel.views.terminal import BLUE, BOLD, FAINT, GREEN, RED, YELLOW, clip, columns, painter
from fr_otel.views.wait_tree import wait_tree, walk

Paint = Callable[[str, str], str]

# With no screen to fit, as in a pipe.
_MOST_LINES = 24
_MOST_GRID_LINES = 64
_DEEPEST_INDENT = 8
_COLOURS = {
    Role.CULPRIT: terminal.ALARM,
    **dict.fromkeys((Role.SUSPECT, Role.FAILED, Role.HALTED), RED),
    **dict.fromkeys((Role.COSTLY, Role.AWAITED, Role.WAITING), YELLOW),
    **dict.fromkeys((Role.EXCUSED, Role.STARTING), BLUE),
    Role.RUNNING: GREEN,
    Role.ENDED: FAINT,
}
# The message's rows that the screen has no room for, or shows in its other parts.
_LEFT_OUT = ("others", "ranks", "next")


def _verdict(view: Overview, width: int, paint: Paint) -> list[str]:
    colour = {Tone.GOOD: GREEN, Tone.BAD: RED}.get(view.tone, YELLOW)
    lines = [paint(line, colour) for line in terminal.wrap(view.message.headline, width, 2)]
    rows = (row for row in view.message.rows if row.label not in _LEFT_OUT)
    for number, line in enumerate(line for row in rows for line in row.labelled()):
        weight = BOLD if not number and view.verdict.alarming else ""
        lines += (paint(part, weight) for part in terminal.wrap(line, width, LABEL_WIDTH))
    return lines


def _cells_a_line(view: Overview, width: int) -> int:
    """Returns how many cells fit a line: a power of two, so that each line starts at a round rank."""
    eights = (width - len(str(len(view.roles)))) // 9
    return 8 << int(math.log2(eights))


def _grid(view: Overview, width: int, room: int, paint: Paint) -> list[str]:
    """Draws a mark for each rank. With too few lines, a cell shows the most telling of several ranks."""
    roles, across, each = view.roles, _cells_a_line(view, width), 1
    while len(roles) > across * each * max(room, 1):
        each *= 2
    cells = [min(roles[i : i + each], key=ROLE_ORDER.__getitem__) for i in range(0, len(roles), each)]
    marks = [paint(role.mark, _COLOURS.get(role, "")) for role in cells]
    legend = "  ".join(f"{role.mark} {count} {view.label(role)}" for role, count in view.counts())
    legend += f"  ({each} ranks a cell)" if each > 1 else ""
    lines = [paint(clip(f"RANKS  {legend}", width), BOLD)]
    for first in range(0, len(marks), across):
        eights = ("".join(marks[i : i + 8]) for i in range(first, min(first + across, len(marks)), 8))
        lines.append(f"{first * each:>{len(str(len(roles)))}} {' '.join(eights)}")
    return lines


def _ranks(view: Overview, width: int, most: int) -> list[str]:
    rows = [["RANK", "HOST", "STEP", "WHERE"]]
    order = view.by_interest() if len(view.roles) > most else range(len(view.roles))
    for number in order[:most]:
        role, rank = view.roles[number], view.indexed.ranks.get(number)
        host, step = (rank.host or "", "" if rank.step is None else str(rank.step)) if rank else ("", "")
        where = view.doing(number) or f"{view.label(role)} {view.awaits(number)}"
        rows.append([f"{number} {role.mark}", printable(host), step, where])
    return columns(rows, width, longest=max(12, width // 6))


def _waits(view: Overview, width: int) -> list[str]:
    roots, left = wait_tree(view)
    lines = []
    for box, depth in walk(roots):
        arrow = "   " * min(depth - 1, _DEEPEST_INDENT) + "<- " if depth else ""
        lines.append(clip(f"{arrow}{clip(box.name, width // 2)}  {', '.join(box.lines)}", width))
    lines += [clip(f"also {wording.ranks(left)}", width)] if left else []
    return ["WHO WAITS FOR WHOM", *lines] if lines else []


def _newest_ops(view: Overview) -> dict[str, Record]:
    """Returns each group's newest collective, or else its newest send or recv."""
    records = wording.grouped(
        (r for rank in view.indexed.ranks.values() for r in rank.records), lambda r: r.group
    )
    return {key: max(own, key=lambda r: (r.kind is Kind.COLLECTIVE, r.seq)) for key, own in records.items()}


def _groups(view: Overview, rates: Rates, width: int) -> list[str]:
    """Lists the groups. Siblings share a line, for the one nearest to the cause or else furthest behind."""
    indexed, newest = view.indexed, _newest_ops(view)
    stalls = wording.grouped(view.verdict.stalls, lambda stall: stall.record.group)
    entered = {key: max(own.entered or 0 for own in views.values()) for key, views in indexed.views.items()}
    used = sorted((key for key in entered if entered[key] or key in newest), key=entered.__getitem__)
    keys = dict.fromkeys(key for key in (*stalls, *used) if key in entered)
    rows = [["GROUP", "SIZE", "OPS/S", "CURRENT OP"]]
    for name, (key, *siblings) in wording.grouped(
        keys, lambda key: tallies.shared_name(indexed, key)
    ).items():
        op, rate = f"#{entered[key]}", rates.collectives.get(key)
        if key in stalls:
            stall, rate = stalls[key][0], rate and 0.0
            op = f"{wording.op(indexed, stall.record).partition(' on ')[0]}: {len(stall.waiting)} waiting"
            op += f", {len(stall.absent)} absent" if stall.absent else ""
        elif key in newest and newest[key].seq >= entered[key]:
            op = wording.op(indexed, newest[key]).partition(" on ")[0]
        size = str(len(indexed.members(key))) if indexed.knows_members(key) else "?"
        size = f"{len(siblings) + 1}×{size}" if siblings else size
        rows.append([name, size, "" if rate is None else f"{rate:.{0 if rate >= 100 else 1}f}", op])
    return columns(rows, width) if keys else []


def _counters(view: Overview, width: int) -> list[str]:
    rows = [
        [
            tally.name.removeprefix("pytorch.wait_counter."),
            duration(tally.active_s) if tally.active_s else "",
            wording.ranks(tally.active),
        ]
        for tally in tallies.wait_counters(view.job)
        if tally.active
    ]
    return columns([["ACTIVE WAIT COUNTER", "FOR", "ON"], *rows], width, width * 2 // 3) if rows else []


def _status(view: Overview, rates: Rates) -> str:
    steps = [rank.step for rank in view.job.ranks if rank.step is not None]
    ages = [rank.data_age_s for rank in view.job.ranks if rank.data_age_s is not None and not rank.ending]
    parts = [f"step {min(steps)}" + (f"-{max(steps)}" if max(steps) > min(steps) else "")] if steps else []
    if rates.step_s and not view.verdict.stalls:
        parts.append(f"{tallies.precise(rates.step_s)} a step")
    return ", ".join([*parts, *([f"data {max(ages):.0f} s old"] if ages else [])])


def _deal_lines(wanted: list[int], room: int) -> list[int]:
    """Deals out the lines to the parts in turn. A part needs two: its head and one more."""
    given = [0] * len(wanted)
    for level in range(2, max(wanted, default=0) + 1):
        for index, lines in enumerate(wanted):
            cost = level - given[index]
            if lines >= level and cost <= room and given[index] == (level - 1 if level > 2 else 0):
                given[index], room = level, room - cost
    return given


def _cut(lines: list[str], room: int, total: int, width: int, paint: Paint) -> list[str]:
    if not room:
        return []
    rest = f"  (+{total - room + 1} more)" if total >= room else ""
    return [paint(clip(lines[0], width - len(rest)) + rest, BOLD), *lines[1:room]]


def frame(
    view: Overview, rates: Rates, width: int, height: int | None, colour: bool, corner: str
) -> list[str]:
    """Returns the frame's lines. `height` is None where there is no screen. `corner` ends the first."""
    width, paint = max(width, terminal.NARROWEST), painter(colour)
    status = clip(f"fr-otel top  {_status(view, rates)}", width - len(corner) - 2)
    top = [paint(f"{status:<{width - len(corner)}}{corner}", FAINT)]
    top += _verdict(view, width, paint)
    most = height or _MOST_LINES
    tables = [
        _waits(view, width),
        _groups(view, rates, width),
        _counters(view, width),
        _ranks(view, width, most),
    ]
    grid_lines = math.ceil(len(view.roles) / _cells_a_line(view, width))
    wanted = [1 + min(grid_lines, height or _MOST_GRID_LINES), *(min(len(part), 1 + most) for part in tables)]
    spaced, given = True, wanted
    if height is not None:
        top = top[: max(4, height // 2)]
        parts = sum(map(bool, wanted))
        spaced = height >= 36 or len(top) + sum(wanted) + parts <= height
        given = _deal_lines(wanted, height - len(top) - (parts if spaced else 1))
    totals = [*(len(part) - 1 for part in tables[:-1]), len(view.roles)]
    blocks = [_grid(view, width, given[0] - 1, paint) if given[0] else []]
    # A grid shrinks by halves, and what it does not use goes to the others.
    if height is not None:
        given[1:] = _deal_lines(wanted[1:], height - len(top) - (parts if spaced else 1) - len(blocks[0]))
    if 1 < given[-1] < len(tables[-1]):
        tables[-1] = _ranks(view, width, given[-1] - 1)
    blocks += (_cut(*part, width, paint) for part in zip(tables, given[1:], totals, strict=True))
    lines = top if spaced else [*top, ""]
    for block in filter(None, blocks):
        lines += ["", *block] if spaced else block
    return lines
