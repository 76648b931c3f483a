"""What the log was told earlier in a run, so that a good end does not hide it."""

from pathlib import Path

from fr_otel.model.verdict import VerdictKind
from fr_otel.runfolder import files, layout, retention
from fr_otel.runfolder.finder import number_of
from fr_otel.text import ranks_in_words, utc

_MOST_NOTES = 6


def _words(saved: layout.SavedVerdict) -> str:
    verdict = saved.verdict
    parts = [verdict.kind.value]
    parts += [ranks_in_words(verdict.culprits)] if verdict.culprits else []
    parts += [verdict.cause.name] if verdict.cause and verdict.cause.name != "unknown" else []
    return f"at {utc(saved.time_ns)} ({', '.join(parts)})"


def _incidents(attempt: Path) -> tuple[list[layout.SavedVerdict], layout.SavedVerdict | None]:
    """Returns the attempt's incidents that cleared, and the one that did not."""
    cleared, current = [], None
    paths = files.listed(attempt / layout.VERDICTS, suffix=".json")[-4 * _MOST_NOTES :]
    for saved in files.load_all(paths, layout.SavedVerdict):
        if saved.verdict.alarming and saved.verdict.kind is not VerdictKind.STRAGGLER:
            # A node that only suffered from a failure may speak after the one that names it.
            current = (
                current if current and current.verdict.culprits and not saved.verdict.culprits else saved
            )
        elif current:
            cleared.append(current)
            current = None
    return cleared, current


def earlier_trouble(attempt: Path) -> list[str]:
    folders = sorted((folder for _, folder in retention.attempts_of(attempt.parent)), key=number_of)
    earlier = [(number_of(one), one) for one in folders if number_of(one) < number_of(attempt)]
    notes = [
        f"attempt {number} failed {_words(failure)}; see it with --attempt {number}"
        for number, folder in earlier[-_MOST_NOTES:]
        if (failure := _incidents(folder)[1])
    ]
    notes += (f"a stall {_words(saved)} cleared" for saved in _incidents(attempt)[0])
    return notes[-_MOST_NOTES:]
