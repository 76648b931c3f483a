"""Says which ranks are out of step in a job that runs on, and which lines they pair."""

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.messages import wording
from fr_otel.messages.message import Row
from fr_otel.model.verdict import OutOfStep

SITUATION = "the job runs on, but its ranks pair different calls, so the results of these ops are wrong"
_ADVICE = (
    "stop the job, make all ranks issue the same ops, and resume from a checkpoint that is older than this"
)


def rows(indexed: IndexedJob, found: OutOfStep) -> tuple[Row, ...]:
    # Metrics say only which ranks are out of step.
    group = wording.group(indexed, found.group) if found.group else "a group"
    if found.ranks:
        verb = "is" if len(found.ranks) == 1 else "are"
        what = f"{wording.who_all(indexed, found.ranks)} {verb} out of step on {group}"
        what += f", since leaving its usual order at op #{found.since}" if found.since else ""
    else:
        what = f"two sides are out of step on {group}, and nothing shows which has left out or added an op"
    lines = (
        f"{wording.ranks(way.ranks)} issued op #{way.seq} from {wording.frame(way.site)}"
        for way in found.ways
        if way.site
    )
    seen = f"they used to agree on these lines, and have since differed in {found.samples} sampled ops"
    return (
        Row("culprit" if found.ranks else "problem", (what,)),
        Row("paired", (*lines, seen) if found.samples else ("the job's log has the lines",)),
        Row("next", (_ADVICE,)),
    )
