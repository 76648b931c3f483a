"""The names that a node exports under, and when they can be trusted.

Until the ranks have agreed on the attempt's id they have only a provisional one. Nothing goes out under it
unless agreeing takes long, as it does when the start is slow.
"""

import os

from fr_otel.agent.outside import Outside
from fr_otel.agent.ranks.hello import Hello
from fr_otel.catalog import attributes as names
from fr_otel.config import Settings
from fr_otel.export.otlp.encode import Resource
from fr_otel.export.otlp.signals import make_resource
from fr_otel.text import printable

_HOLD_S = 5.0


class Identity:
    def __init__(self, first: Hello, settings: Settings, in_process: bool, outside: Outside) -> None:
        self._first = first
        self.started_ns = first.since_ns or outside.now_ns()
        self._hold_until = outside.now() + min(_HOLD_S, settings.stall_seconds)
        self._agreed: dict[int, tuple[str, str]] = {}
        self.provisional = first.run, first.attempt
        # It is a hash of where the ranks meet, so the next launch would have it too. Where no other node
        # needs it, it is made unique, and the ranks then keep it.
        self.is_unique = len(first.local_ranks) == first.world_size and not in_process
        if self.is_unique:
            run = first.run if first.is_named else f"run-{os.urandom(4).hex()}"
            self.provisional = run, f"{first.attempt.partition('-')[0]}-{os.urandom(4).hex()}"
        # The hash has a Slurm step's id, and the number tells launches within that step apart.
        self.is_unique |= "slurm.step.id" in dict(first.attributes) and not (first.is_restart or in_process)
        # In a pod the host's name is the pod's, and what one drains is the Kubernetes node.
        known = dict(first.attributes)
        given = make_resource("", "", {**known, names.HOST: known.get("k8s.node.name", first.host)})
        self.host = printable(str(given[names.HOST]), 100)
        self.owner = settings.owner or printable(str(given.get(names.OWNER, "")), 100) or None
        self.pod = printable(str(given.get("k8s.pod.name", "")), 100) or None
        node = first.node_key[:4] if first.node_rank is None else first.node_rank
        self.agent = f"{self.host}/rank{first.rank}" if in_process else f"{self.host}/{node}"

    @property
    def is_agreed(self) -> bool:
        return bool(self._agreed)

    def hear(self, rank: int, run: str, attempt: str) -> None:
        self._agreed[rank] = printable(run, 200), printable(attempt, 40)

    def current(self, now: float, urgent: bool) -> tuple[str, str] | None:
        """The run and the attempt; None while the ranks may still agree on them in time."""
        if self._agreed:
            # After a restart a rank can hold the last attempt's id for a moment; the later one is right.
            return max(self._agreed.values(), key=lambda name: (len(name[1]), name[1]))
        return self.provisional if urgent or now >= self._hold_until else None

    def resource(self, run: str, attempt: str) -> Resource:
        first = self._first
        attributes = {
            **dict(first.attributes),
            names.HOST: self.host,
            names.INSTANCE: self.agent,
            names.WORLD_SIZE: first.world_size,
            names.NODE_RANK: first.node_rank,
            names.TORCH: first.torch,
        }
        return make_resource(run, attempt, attributes) | ({names.OWNER: self.owner} if self.owner else {})
