"""Defines a message as data, which the log, the terminal and the report each lay out in their own way."""

from typing import NamedTuple

LABEL_WIDTH = 11


class Row(NamedTuple):
    # Whose lines these are, or what about: culprit, others, next, evidence, ...
    label: str
    lines: tuple[str, ...]

    def labelled(self) -> list[str]:
        return [
            f"{'' if number else self.label:<{LABEL_WIDTH}}{line}" for number, line in enumerate(self.lines)
        ]


class Message(NamedTuple):
    # STALL, CRASH, DESYNC, SLOW, SLOWER, LOST, CLEARED, ABORT, ENDED, HEALTHY, PAUSED or UNKNOWN.
    title: str
    summary: str
    rows: tuple[Row, ...] = ()

    @property
    def headline(self) -> str:
        return f"{self.title}  {self.summary}"

    def lines(self) -> list[str]:
        return [self.headline, *(line for row in self.rows for line in row.labelled())]

    def text(self) -> str:
        return "\n".join(self.lines())
