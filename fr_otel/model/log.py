"""What a Job keeps of the log that it was read from."""

from dataclasses import dataclass
from typing import NamedTuple


class Quote(NamedTuple):
    # None where the line does not say whose it is.
    rank: int | None
    file: str
    line: int
    text: str


@dataclass(frozen=True, slots=True)
class Told:
    """A message that fr-otel wrote into the log while the job ran."""

    # What its summary line has between the brackets, without white space.
    summary: str
    headline: str
    # Each label with its lines.
    rows: tuple[tuple[str, tuple[str, ...]], ...]


@dataclass(frozen=True, slots=True)
class Failure:
    """Trouble that a log shows without saying which rank's it is."""

    # Why no rank is named, in plain words with no text of the job's.
    reason: str
    # What the lines show, and the text of theirs in which a cause may be found.
    seen: str = ""
    error: str = ""
    # The signal that a process or the launcher got.
    signal: str | None = None
    # `error` is an exception that a process raised on its own account.
    raised: bool = False
    crashed: bool = True
