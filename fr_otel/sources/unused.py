"""Tells the user of files that might be evidence and were not used."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from fr_otel.model.snapshot import Job
from fr_otel.sources.archive import named_like_an_archive
from fr_otel.sources.dumps.names import named_like_a_dump
from fr_otel.text import printable

_MOST_LISTED = 5
_LOG_NAME = re.compile(r"\.(out|err|log)(\.\w{1,3})?$", re.I)


def named_like_evidence(name: str) -> bool:
    return named_like_a_dump(name) or named_like_an_archive(name) or bool(_LOG_NAME.search(name))


def sentences(problems: Mapping[str, str]) -> list[str]:
    notes = [f"{printable(name, 200)} {printable(why)}" for name, why in sorted(problems.items())]
    more = len(notes) - _MOST_LISTED
    return [*notes[:_MOST_LISTED], f"{more:,} more files were not used"] if more > 1 else notes


def with_unread(job: Job, unread: Mapping[str, str], given: Collection[str]) -> Job:
    """Notes the files that could not be read. Missing ranks may be in there, so they are not blamed."""
    if unread and len(job.ranks) < (job.world_size or 0):
        return replace(job, notes=(*sentences(unread), *job.notes), partial=True)
    telling = {name: why for name, why in unread.items() if name in given or named_like_evidence(name)}
    return replace(job, notes=(*sentences(telling), *job.notes))


def with_those_beside_run(job: Job, names: Collection[str]) -> Job:
    if not names:
        return job
    listed = ", ".join(printable(name, 80) for name in sorted(names)[:3])
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    note = f"the run was read, and not {listed}{more}; to read those, give them without the run"
    return replace(job, notes=(*job.notes, note))
