"""The verdict that fr-otel itself left in a log. It saw far more than any other line shows.

Only a message's first word and its summary line are interpreted. Its other lines are shown again as they are.
"""

import re
from collections.abc import Iterable, Iterator

from fr_otel.diagnosis.summary_line import SQUEEZED, read_summary
from fr_otel.messages.verdict_words import bare_message
from fr_otel.model.log import Told
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import VerdictKind
from fr_otel.sources.logs.events import Said, place
from fr_otel.sources.logs.lines import Squeezed
from fr_otel.text import printable

_OURS = "fr-otel: "
_MOST_LINES, _MOST_MESSAGES = 60, 200
_HEADLINE = re.compile(r"([A-Z]{4,8})\s")
_ROW = re.compile(r"(?:([a-z]{1,10}(?: [a-z]{1,5}(?=  ))?) +| *)(.*)")
_OVER = ("CLEARED", "HEALTHY")
# A hang's verdict outranks the crash that its timeout brings.
_WORTH = {VerdictKind.PAUSED: 0, VerdictKind.STRAGGLER: 0, VerdictKind.CRASHED: 1}


def said_events(squeezed: Squeezed) -> Iterator[Said]:
    summaries = {squeezed.index(found.start()): found[1] for found in SQUEEZED.finditer(squeezed.text)}
    for index, line in enumerate(squeezed.lines if "fr-otel:" in squeezed.text else ()):
        _, ours, text = line.text.partition(_OURS)
        if ours or index in summaries:
            said = Said(line=line.number, text=printable(text.rstrip(), 600), summary=summaries.get(index))
            place(said, line)
            yield said


def _told(summary: str, lines: list[str]) -> Told:
    rows: list[tuple[str, tuple[str, ...]]] = []
    for row in filter(None, map(_ROW.match, lines[1:])):
        if row[1] or not rows:
            rows.append((row[1] or "", (row[2],)))
        else:
            rows[-1] = (rows[-1][0], (*rows[-1][1], row[2]))
    return Told(summary, lines[0], tuple(rows))


def last_told(said: Iterable[Said]) -> Told | None:
    """Returns the latest of the messages that say most, among those that have not cleared."""
    messages: list[tuple[str, list[str]]] = []
    writing: dict[tuple[str, str], list[str]] = {}
    for line in said:
        writer = (line.file, line.writer)
        if line.summary:
            messages.append((line.summary, writing.pop(writer, [])))
        elif headline := _HEADLINE.match(line.text):
            writing[writer] = [line.text]
            if headline[1] in _OVER:
                messages.clear()
        elif 0 < len(writing.get(writer, ())) < _MOST_LINES:
            writing[writer].append(line.text)
    best, most = None, (False, False, 0)
    for summary, lines in messages[-_MOST_MESSAGES:]:
        if verdict := read_summary(summary):
            worth = _WORTH.get(verdict.kind, 2)
            if (its := (worth > 0, worth > 0 and bool(verdict.culprits), worth)) >= most:
                best, most = _told(summary, lines or bare_message(Job(()), verdict).lines()), its
    return best


def without_summary(said: Iterable[Said]) -> list[Said]:
    """The start of the last message, where that has not cleared and has lost its summary line."""
    lines: list[Said] = []
    for line in said:
        if headline := _HEADLINE.match(line.text):
            lines = [line] if headline[1] in ("STALL", "CRASH", "ABORT") else []
        elif line.summary:
            lines = []
        elif len(lines) == 1:
            lines.append(line)
    return lines
