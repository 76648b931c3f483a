"""Says what earlier failures show about this one."""

from fr_otel.model.recurrence import FailedAttempt, Recurrence
from fr_otel.text import printable, ranks_in_words, utc


def describe(found: Recurrence | None, run: str | None) -> list[str]:
    """Returns the conclusion, and a line for each earlier failure. `run` is the present run's name."""
    lines = [found.reason, *(_earlier(one, run) for one in found.earlier)] if found else []
    return [printable(line) for line in lines]


def _earlier(one: FailedAttempt, run: str | None) -> str:
    which = f"attempt {one.attempt}" + ("" if one.run == run else f" of {one.run}")
    who = f"{ranks_in_words(one.culprits)} ({', '.join(one.hosts)})" if one.culprits else "most ranks"
    step = "" if one.step is None else f", in step {one.step}" + " of that attempt" * one.step_is_counted
    what = "a crash" if one.cause == "unknown" else one.cause.replace("_", " ")
    return f"{which}: {what} on {who}{step}, at {utc(one.time_ns)}"
