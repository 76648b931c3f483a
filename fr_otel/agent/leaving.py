"""Lets a node's ranks go, and takes its agent through the phases of its shutdown as its work gets done."""

from typing import NamedTuple

from fr_otel import stderr
from fr_otel.agent.cluster.other_nodes import OtherNodes
from fr_otel.agent.incident.evidence_writer import EvidenceWriter
from fr_otel.agent.incident.findings import Findings
from fr_otel.agent.incident.notifier import Notifier
from fr_otel.agent.incident.reporter import IncidentReporter
from fr_otel.agent.ranks.local_ranks import LocalRanks
from fr_otel.agent.shutdown import OTHER_NODES_S, Phase, Shutdown
from fr_otel.agent.telemetry import Telemetry
from fr_otel.agent.worlds.other_worlds import OtherWorlds


class Outlets(NamedTuple):
    """All that may still have something to save or send."""

    evidence: EvidenceWriter
    telemetry: Telemetry
    others: OtherNodes
    worlds: OtherWorlds
    notifier: Notifier


class Leaving:
    """Holds whether the node's latest state is on the board. Only the node's tick calls it."""

    def __init__(
        self, shutdown: Shutdown, ranks: LocalRanks, incidents: IncidentReporter, out: Outlets
    ) -> None:
        self.posted = True
        self._shutdown = shutdown
        self._ranks = ranks
        self._incidents = incidents
        self._out = out

    @property
    def drained(self) -> bool:
        """Whether all is saved and sent that can be."""
        return (
            self._out.evidence.idle
            and self._out.telemetry.otlp.drained
            and self.posted
            and self._out.worlds.idle
        )

    @property
    def is_sent(self) -> bool:
        return self.drained and stderr.is_written() and self._out.notifier.idle

    def is_last(self, findings: Findings, now: float, settled: bool) -> bool:
        """Whether no later verdict is to be expected, so that this one is told without waiting."""
        shutdown = self._shutdown
        shutdown.advance(now, {Phase.RUNNING: self._ranks.all_left})
        waits = now - shutdown.since <= OTHER_NODES_S and self._incidents.awaits_other_nodes(findings)
        shutdown.advance(now, {Phase.COLLECTING: settled and not waits})
        return settled and shutdown.phase >= Phase.SENDING

    def advance(self, now: float, told: bool) -> None:
        """Moves the shutdown on. `told` says that no verdict waits to be told."""
        shutdown, departures = self._shutdown, self._ranks.departures
        if shutdown.phase >= Phase.SENDING:
            self._out.telemetry.otlp.hurry()
        sent = self.is_sent
        shutdown.advance(now, {Phase.SENDING: sent})
        departures.release(now, shutdown.phase > Phase.SENDING if self._ranks.all_left else told and sent)
        finished = {
            Phase.TELLING: stderr.is_written() and not departures.awaits_status(that_can_matter=False),
            Phase.WATCHING: not self._ranks.any_exiting and stderr.is_written(),
            Phase.AWAITING_STATUS: not departures.awaits_status(that_can_matter=True),
            Phase.DRAINING: self.drained and self._out.others.over,
            Phase.NOTIFYING: self._out.notifier.idle,
            Phase.AWAITING_SCRAPE: not self._out.telemetry.port.is_owed_a_scrape,
        }
        shutdown.advance(now, finished)

    def close(self) -> None:
        self._out.telemetry.close()
        self._out.others.close()
        self._out.notifier.close()
        self._out.evidence.close(withdraws=self._ranks.had_no_rank and self._incidents.latest is None)
