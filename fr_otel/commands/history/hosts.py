"""Hosts, ranked by the incidents that point at the machine or its network."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fr_otel.commands.history.attempts import Incident, PastAttempt
from fr_otel.diagnosis.recurrence import AMBIGUOUS_CAUSES
from fr_otel.diagnosis.restarts import HOSTS_DOMAINS
from fr_otel.model.recurrence import MEMORY_DAYS
from fr_otel.model.verdict import Cause, Domain

_OfARun = tuple[str, Incident]


@dataclass(slots=True)
class HostRecord:
    host: str
    # How many incidents had each cause.
    causes: Counter[str] = field(default_factory=Counter)
    runs: set[str] = field(default_factory=set)
    last_s: float = 0.0

    @property
    def incidents(self) -> int:
        return self.causes.total()


def rank_hosts(attempts: Iterable[PastAttempt], since_s: float) -> list[HostRecord]:
    """Returns the hosts that have an incident of their own since then, the worst first."""
    by_cause: defaultdict[str | None, list[_OfARun]] = defaultdict(list)
    for attempt in attempts:
        for incident in attempt.incidents:
            by_cause[incident.finding.cause].append((attempt.run, incident))
    records: dict[str, HostRecord] = {}
    for cause, alike in by_cause.items():
        for run, incident in set(_the_hosts_own(alike)):
            for host in incident.finding.hosts if incident.told_s >= since_s else ():
                record = records.setdefault(host, HostRecord(host))
                record.causes[cause or "unknown"] += 1
                record.runs.add(run)
                record.last_s = max(record.last_s, incident.told_s)
    return sorted(records.values(), key=lambda record: (-record.incidents, -record.last_s, record.host))


def _the_hosts_own(alike: list[_OfARun]) -> Iterator[_OfARun]:
    """Yields those of the incidents, which all have one cause, that now appear to be a host's fault."""
    doubtful = [(run, one) for run, one in alike if one.finding.domain not in HOSTS_DOMAINS]
    for run, incident in alike:
        finding = incident.finding
        if finding.domain not in HOSTS_DOMAINS:
            continue
        is_inferred = finding.cause in (*AMBIGUOUS_CAUSES, Cause().name)
        # The failure has followed its rank to another host, so it was the code after all.
        if is_inferred and any(
            (its_run, one.finding.culprits) == (run, finding.culprits)
            and one.finding.hosts != finding.hosts
            and one.told_s > incident.told_s
            for its_run, one in doubtful
        ):
            continue
        yield run, incident
        # The host's earlier failures could not be told from a bug at the time.
        yield from (
            (its_run, one)
            for its_run, one in (doubtful if is_inferred else ())
            if (one.finding.hosts, one.finding.domain) == (finding.hosts, Domain.UNKNOWN.value)
            and one.finding.verdict == finding.verdict
            and 0 < incident.told_s - one.told_s < MEMORY_DAYS * 86400
        )
