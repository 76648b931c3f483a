"""The verdict in the two files that a wrapper script and Kubernetes read. docs/restarts.md has their form."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from fr_otel.model.verdict import Cause, Verdict
from fr_otel.runfolder import files, layout
from fr_otel.text import rank_ranges

_TERMINATION_LOG = "/dev/termination-log"
_TERMINATION_BYTES = 4096
_HOST = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]*")


def write_outcome(run: Path, verdict: Verdict, hosts: Sequence[str], lines: Sequence[str]) -> None:
    cause = verdict.cause or Cause()
    values = {
        "VERDICT": verdict.kind.value,
        "CAUSE": re.sub(r"\W", "", cause.name, flags=re.ASCII),
        "DOMAIN": cause.domain.value,
        "CULPRITS": ",".join(map(str, verdict.culprits))
        if len(verdict.culprits) <= 64
        else rank_ranges(verdict.culprits),
        "HOSTS": ",".join(filter(_HOST.fullmatch, hosts)),
    }
    _write_termination_message(
        "\n".join([f"fr-otel: domain={cause.domain.value} cause={values['CAUSE']}", *lines])
    )
    # On a shared folder, a node that could see only its own ranks may write after one that named more.
    with contextlib.suppress(OSError, ValueError):
        named = re.findall(rb"CULPRITS=(\d\S*)", files.read(run / layout.OUTCOME_FILE, 1 << 20)[0])
        if any({b"%d" % rank for rank in verdict.culprits} < set(ranks.split(b",")) for ranks in named):
            return
    files.write(run / layout.OUTCOME_FILE, "".join(f"FR_OTEL_{k}={v}\n" for k, v in values.items()).encode())


def remove_outcome(run: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        (run / layout.OUTCOME_FILE).unlink()
        _write_termination_message("")


def _write_termination_message(text: str) -> None:
    """Kubernetes has made the file. Elsewhere there is none, and none is made."""
    with (
        contextlib.suppress(OSError),
        open(os.open(_TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC), "wb") as file,
    ):
        file.write(text.encode(errors="replace")[:_TERMINATION_BYTES])
