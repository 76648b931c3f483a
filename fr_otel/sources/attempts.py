"""Which attempt a command is about, where a run has several. Trouble in a live one comes first."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import VerdictKind
from fr_otel.text import names_attempt, printable

_MOST_LISTED = 10


def named(wanted: str, attempts: Collection[str]) -> str:
    """Returns the attempt that `wanted` names by its id, its folder or the number that its id begins with."""
    wanted = wanted.strip().removeprefix("attempt-")
    found = [name for name in attempts if names_attempt(wanted, name)]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(printable(name, 40) for name in list(found or attempts)[-_MOST_LISTED:])
    problem = "several attempts are numbered" if found else "there is no attempt"
    raise InputError(f"{problem} {printable(wanted, 40)!r}; give --attempt one of: {listed}")


def most_telling(jobs: Sequence[Job]) -> Job:
    """Picks, of attempts that ran at the same time, one in trouble or else the largest.

    It gets a note on each of the others.
    """
    if len(jobs) == 1:
        return jobs[0]
    judged = [(job, diagnose(job)) for job in reversed(jobs)]
    judged.sort(
        key=lambda pair: (
            not (pair[1].alarming and (pair[1].stalls or pair[1].culprits)),
            pair[1].kind is VerdictKind.STRAGGLER,
            all(rank.ending for rank in pair[0].ranks),
            -(pair[0].world_size or 0),
        )
    )
    (chosen, _), *others = judged
    notes = [
        f"attempt {job.attempt} of {job.run} (world size {job.world_size}) ran beside this one; "
        f"its verdict is {verdict.kind.value}; to see it, give "
        f"{'' if job.run == chosen.run else f'--run {job.run} '}--attempt {job.attempt}"
        for job, verdict in others
    ]
    return replace(chosen, notes=(*chosen.notes, *notes))
