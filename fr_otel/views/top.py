"""One frame of `fr-otel top`. Its parts share the screen's height, so that each shows at any size of job."""

import math
from collections import Counter
from collections.abc import Callable

from fr_otel.messages import wording
from fr_otel.messages.message import LABEL_WIDTH
from fr_otel.model.record import Kind, Record
from fr_otel.text import duration, printable
from fr_otel.views import tallies
from fr_otel.views.overview import ROLE_ORDER, Overview, Role, Tone
from fr_otel.views.rates import Rates
from fr_otel.views.terminal import (
    ALARM,
    BLUE,
    BOLD,
    FAINT,
    GREEN,
    NARROWEST,
    RED,
    YELLOW,
    clip,
    columns,
    painter,
    wrap,
)
from fr_otel.views.wait_tree import wait_tree, walk

Paint = Callable[[str, str], str]

# With no screen to fit, as in a pipe.
_MOST_LINES = 24
_MOST_GRID_LINES = 64
_DEEPEST_INDENT = 8
_COLOURS = {
    Role.CULPRIT: ALARM,
    Role.SUSPECT: RED,
    Role.FAILED: RED,
    Role.HALTED: RED,
    Role.COSTLY: YELLOW,
    Role.AWAITED: YELLOW,
    Role.WAITING: YELLOW,
    Role.EXCUSED: BLUE,
    Role.STARTING: BLUE,
    Role.RUNNING: GREEN,
    Role.ENDED: FAINT,
}
_TONES = {Tone.GOOD: GREEN, Tone.BAD: RED}


def verdict_lines(view: Overview, width: int, paint: Paint, without: tuple[str, ...] = ()) -> list[str]:
    """The verdict, wrapped. `without` names rows to leave out."""
    lines = [paint(line, _TONES.get(view.tone, YELLOW)) for line in wrap(view.message.headline, width, 2)]
    for row in view.message.rows:
        for number, line in enumerate(() if row.label in without else row.labelled()):
            tone = BOLD if row is view.message.rows[0] and not number and view.verdict.alarming else ""
            lines += (paint(part, tone) for part in wrap(line, width, LABEL_WIDTH))
    return lines


def _cells_a_line(view: Overview, width: int) -> int:
    """A power of two, so that a line starts at a round rank. Cells stand in eights, as ranks do on nodes."""
    eights = (width - len(str(len(view.roles)))) // 9
    return 8 << int(math.log2(eights))


def _grid(view: Overview, width: int, room: int, paint: Paint) -> list[str]:
    """Where the lines are too few, a cell stands for several ranks and shows the most telling of them."""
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
        host, step = (rank.host, rank.step) if rank else (None, None)
        where = view.doing(number) or f"{view.label(role)} {view.awaits(number)}"
        rows.append(
            [f"{number} {role.mark}", printable(host or ""), "" if step is None else str(step), where]
        )
    return columns(rows, width, longest=max(12, width // 6))


def _waits(view: Overview, width: int) -> list[str]:
    roots, left = wait_tree(view)
    lines = []
    for box, depth in walk(roots):
        arrow = "   " * min(depth - 1, _DEEPEST_INDENT) + "<- " if depth else ""
        lines.append(clip(f"{arrow}{clip(box.name, width // 2)}  {', '.join(box.lines)}", width))
    lines += [clip(f"also {wording.ranks(left)}", width)] if left else []
    return ["WHO WAITS FOR WHOM", *lines] if lines else []


def _current(view: Overview) -> dict[str, Record]:
    """Each group's stalled op, or else its newest."""
    found: dict[str, Record] = {}
    for rank in view.indexed.ranks.values():
        for record in rank.records:
            known = found.get(record.group)
            if known is None or (record.kind is Kind.COLLECTIVE, record.seq) > (
                known.kind is Kind.COLLECTIVE,
                known.seq,
            ):
                found[record.group] = record
    return found | {stall.record.group: stall.record for stall in reversed(view.verdict.stalls)}


def _groups(view: Overview, rates: Rates, width: int) -> list[str]:
    """Sibling groups share a line, which shows the one nearest to the cause, or else the furthest behind."""
    indexed, current = view.indexed, _current(view)
    stalls = {stall.record.group: stall for stall in reversed(view.verdict.stalls)}
    entered = {key: max(own.entered or 0 for own in views.values()) for key, views in indexed.views.items()}
    nearest = dict.fromkeys(
        stall.record.group for stall in view.verdict.stalls if stall.record.group in entered
    )
    used = sorted((key for key in entered if entered[key] or key in current), key=entered.__getitem__)
    siblings = Counter(tallies.shared_name(indexed, key) for key in {*used, *nearest})
    shown: dict[str, str] = {}
    for key in (*nearest, *used):
        shown.setdefault(tallies.shared_name(indexed, key), key)
    rows = [["GROUP", "SIZE", "OPS/S", "CURRENT OP"]]
    for name, key in sorted(shown.items(), key=lambda item: 0 if item[1] in stalls else 1):
        op = f"#{entered[key]}"
        if (record := current.get(key)) and (key in stalls or record.seq >= entered[key]):
            op = wording.op(indexed, record).partition(" on ")[0]
        rate = rates.collectives.get(key)
        if stall := stalls.get(key):
            op += f": {len(stall.waiting)} waiting" + (
                f", {len(stall.absent)} absent" if stall.absent else ""
            )
            rate = None if rate is None else 0.0
        size = str(len(indexed.members(key))) if indexed.knows_members(key) else "?"
        size = f"{siblings[name]}×{size}" if siblings[name] > 1 else size
        rows.append([name, size, "" if rate is None else f"{rate:.{0 if rate >= 100 else 1}f}", op])
    return columns(rows, width) if shown else []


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


def _share(wanted: list[int], room: int) -> list[int]:
    """Deals out lines in turn. A part needs two: its head and one more."""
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
    """`height` is None where there is no screen to fit. `corner` ends the first line."""
    width, paint = max(width, NARROWEST), painter(colour)
    status = clip(f"fr-otel top  {_status(view, rates)}", width - len(corner) - 2)
    top = [paint(f"{status:<{width - len(corner)}}{corner}", FAINT)]
    top += verdict_lines(view, width, paint, without=("others", "ranks", "next"))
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
        given = _share(wanted, height - len(top) - (parts if spaced else 1))
    totals = [*(len(part) - 1 for part in tables[:-1]), len(view.roles)]
    blocks = [_grid(view, width, given[0] - 1, paint) if given[0] else []]
    # A grid shrinks by halves, and what it does not use goes to the others.
    if height is not None:
        given[1:] = _share(wanted[1:], height - len(top) - (parts if spaced else 1) - len(blocks[0]))
    if 1 < given[-1] < len(tables[-1]):
        tables[-1] = _ranks(view, width, given[-1] - 1)
    blocks += (_cut(*part, width, paint) for part in zip(tables, given[1:], totals, strict=True))
    lines = top if spaced else [*top, ""]
    for block in filter(None, blocks):
        lines += ["", *block] if spaced else block
    return lines
