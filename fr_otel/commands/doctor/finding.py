"""The result of one check, and how results are shown."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from fr_otel.text import printable
from fr_otel.views.terminal import painter, wrap

_INDENT = 18


class Status(str, Enum):
    OK = "ok"
    # Something is lacking, and the rest works.
    WARN = "warn"
    FAIL = "fail"
    # It is turned off, or an earlier failure stands in the way.
    SKIP = "skip"


_COLOURS = {Status.OK: "32", Status.WARN: "33", Status.FAIL: "1;31", Status.SKIP: "2"}


class Finding(NamedTuple):
    check: str
    status: Status
    text: str
    fix: str | None = None


def as_text(findings: Sequence[Finding], settings: dict[str, str], colour: bool, width: int) -> Iterator[str]:
    paint = painter(colour)
    for check, status, text, fix in findings:
        first, *rest = wrap(f"{'':6}{check:<12}{printable(text, 1000)}", width, _INDENT)
        yield from (paint(f"{status.value:<4}", _COLOURS[status]) + first[4:], *rest)
        if fix:
            yield from wrap(f"{'':{_INDENT}}fix: {printable(fix, 1000)}", width, _INDENT + 5)
    yield from ("", "settings in force")
    yield from (f"  {name}={value}" for name, value in settings.items())
    failed = list(dict.fromkeys(finding.check for finding in findings if finding.status is Status.FAIL))
    yield from ("", f"failed: {', '.join(failed)}" if failed else "nothing failed")
