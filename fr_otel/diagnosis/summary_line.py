"""The last line of a message in the job's log: the verdict in a form that a program can read back.

White space in it means nothing, so it survives wrapping. A reader ignores the fields that it does not know.
"""

import contextlib
import re

from fr_otel.diagnosis.causes import usual_domain
from fr_otel.model.verdict import Activity, Cause, Confidence, Domain, Proof, Verdict, VerdictKind
from fr_otel.text import parse_rank_ranges, rank_ranges

# As it stands in a log from which all white space has been taken.
SQUEEZED = re.compile(r"fr-otel:summary\[(verdict=[\w=;,:-]{1,2000})\]")
_LONGEST_LIST = 200


def _listed(ranks: tuple[int, ...]) -> str:
    """Returns the ranks as ranges. A list that is too long keeps its first ranks."""
    text = rank_ranges(ranks)
    return text if len(text) <= _LONGEST_LIST else text[:_LONGEST_LIST].rpartition(",")[0]


def summary_line(verdict: Verdict) -> str:
    cause = verdict.cause or Cause()
    fields = {
        "verdict": verdict.kind.value,
        "confidence": verdict.confidence.value,
        "culprits": _listed(verdict.culprits),
        "waiting": _listed(verdict.waiting),
        "awaited": _listed(verdict.awaited),
        "proof": verdict.proof and verdict.proof.value,
        "activity": verdict.activity and verdict.activity.value,
        "cause": cause.name != Cause().name and cause.name,
        "domain": cause.domain is not usual_domain(cause.name) and cause.domain.value,
    }
    text = "; ".join(f"{name}={value}" for name, value in fields.items() if value)
    return f"summary    [{text}]"


def read_summary(squeezed: str) -> Verdict | None:
    """The verdict in what SQUEEZED has matched, or None if that is damaged. Its cause has no words."""
    with contextlib.suppress(ValueError, KeyError):
        fields = dict(field.split("=") for field in squeezed.split(";"))
        name = fields.get("cause", Cause().name)
        return Verdict(
            VerdictKind(fields["verdict"]),
            Confidence(fields["confidence"]),
            parse_rank_ranges(fields.get("culprits", "")),
            parse_rank_ranges(fields.get("waiting", "")),
            awaited=parse_rank_ranges(fields.get("awaited", "")),
            proof=Proof(fields["proof"]) if "proof" in fields else None,
            activity=Activity(fields["activity"]) if "activity" in fields else None,
            cause=Cause(name, Domain(fields.get("domain", usual_domain(name)))),
        )
    return None
