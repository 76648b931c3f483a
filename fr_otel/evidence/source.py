"""The one way in for every command: from whatever the user names to a Job."""

from dataclasses import replace
from pathlib import Path

from fr_otel.evidence.dump_folder import read_dumps
from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job
from fr_otel.text import printable


def load_job(
    target: str, *, world_size: int | None = None, run: str | None = None, history: bool = False
) -> Job:
    path = Path(target).expanduser()
    if not path.exists():
        raise InputError(f"{printable(target)} does not exist")
    return replace(read_dumps(path, world_size=world_size, history=history), run=run)
