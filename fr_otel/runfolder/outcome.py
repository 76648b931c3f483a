"""How an attempt has failed, in the files that later attempts, a wrapper script and Kubernetes read."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from fr_otel.model.recurrence import FailedAttempt, Outcome
from fr_otel.model.verdict import Verdict
from fr_otel.runfolder import files, layout
from fr_otel.text import is_host_name, rank_ranges

_TERMINATION_LOG = "/dev/termination-log"
_TERMINATION_BYTES = 4096


def write_outcome(
    attempt: Path,
    verdict: Verdict,
    failure: FailedAttempt,
    lines: Sequence[str],
    share: Callable[[Path], None] | None = None,
) -> None:
    """Saves the failure, unless another node has saved one that says more. `share` gets the new file."""
    values = {
        "VERDICT": verdict.kind.value,
        "CAUSE": re.sub(r"\W", "", failure.cause, flags=re.ASCII),
        "DOMAIN": re.sub(r"\W", "", failure.domain, flags=re.ASCII),
        "CULPRITS": ",".join(map(str, verdict.culprits))
        if len(verdict.culprits) <= 64
        else rank_ranges(verdict.culprits),
        "HOSTS": ",".join(filter(is_host_name, failure.hosts)),
    }
    head = f"fr-otel: domain={values['DOMAIN']} cause={values['CAUSE']}"
    _write_termination_message("\n".join([head, *lines]))
    saved = next(iter(read_outcomes([attempt])), None)
    if saved and not verdict.failed_alike and _says_more(saved.failure, failure):
        return
    environment = "".join(f"FR_OTEL_{name}={value}\n" for name, value in values.items())
    files.write(attempt.parent / layout.OUTCOME_FILE, environment.encode())
    outcome = Outcome(failure, verdict.cause.recurrence if verdict.cause else None)
    files.write(attempt / layout.FAILURE_FILE, files.pack(outcome, compressed=False), prepare=share)


def _says_more(saved: FailedAttempt, new: FailedAttempt) -> bool:
    """Returns whether to keep what is saved. A node that sees less of the job may write later."""
    if saved.culprits == new.culprits:
        return saved.hosts_share < new.hosts_share == 1
    return set(new.culprits) < set(saved.culprits)


def remove_outcome(attempt: Path) -> None:
    """Removes the run's verdict and this attempt's failure, since the job goes on."""
    (attempt / layout.FAILURE_FILE).unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):
        (attempt.parent / layout.OUTCOME_FILE).unlink()
        _write_termination_message("")


def read_outcomes(attempts: Iterable[Path]) -> list[Outcome]:
    """Returns the failures of those attempts that have a readable one, the oldest first."""
    found = files.load_all((attempt / layout.FAILURE_FILE for attempt in attempts), Outcome)
    return sorted(found, key=lambda outcome: outcome.failure.time_ns)


def _write_termination_message(text: str) -> None:
    """Writes to the file that Kubernetes has made. Elsewhere there is none, and none is made."""
    with (
        contextlib.suppress(OSError),
        open(os.open(_TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC), "wb") as file,
    ):
        file.write(text.encode(errors="replace")[:_TERMINATION_BYTES])
