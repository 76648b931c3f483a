"""Hosts, ranked by the incidents that point at the machine or its network."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from fr_otel.commands.history.attempts import PastAttempt
from fr_otel.model.verdict import Domain

_THE_HOSTS_FAULT = (Domain.MACHINE.value, Domain.NETWORK.value)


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

    @property
    def has_plain_name(self) -> bool:
        """A job can call its host anything, and an exclude list ends up on a command line."""
        return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", self.host) is not None


def rank_hosts(attempts: Iterable[PastAttempt], since_s: float) -> list[HostRecord]:
    """The worst first."""
    records: dict[str, HostRecord] = {}
    for attempt in attempts:
        for incident in attempt.incidents:
            finding = incident.finding
            if finding.domain in _THE_HOSTS_FAULT and incident.told_s >= since_s:
                for host in finding.hosts:
                    record = records.setdefault(host, HostRecord(host))
                    record.causes[finding.cause or "unknown"] += 1
                    record.runs.add(attempt.run)
                    record.last_s = max(record.last_s, incident.told_s)
    return sorted(records.values(), key=lambda record: (-record.incidents, -record.last_s, record.host))
