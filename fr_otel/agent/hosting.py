"""How the pipeline is run: in the agent's process, or on a thread of a rank."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fr_otel.config import Settings
from fr_otel.export.metrics.scrape import Collector

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter


@dataclass(frozen=True, slots=True)
class Hosting:
    settings: Settings
    # About settings, for the job's log.
    warnings: tuple[str, ...] = ()
    # An earlier agent of this attempt has died.
    restarted: bool = False
    in_process: bool = False
    span_exporter: "SpanExporter | None" = None
    # In the user's own registry; then no port is opened.
    collector: Collector | None = None
