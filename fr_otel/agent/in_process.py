"""The agent's pipeline on a thread of the rank itself, for users with their own exporter or registry."""

import importlib.util
import random
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from fr_otel import stderr
from fr_otel.agent.failures import Failures
from fr_otel.agent.hosting import Hosting
from fr_otel.agent.loop import Loop
from fr_otel.agent.server import Server
from fr_otel.agent.shutdown import Phase
from fr_otel.config import Settings
from fr_otel.export.metrics.scrape import Collector

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

# A collector stays in its registry, so that the final state can be read; the next attempt takes it over.
_collectors: "weakref.WeakKeyDictionary[CollectorRegistry, Collector]" = weakref.WeakKeyDictionary()


def connector(
    settings: Settings, *, span_exporter: "SpanExporter | None", registry: CollectorRegistry | None
) -> Callable[[], socket.socket | None]:
    if registry is not None and registry not in _collectors:
        _collectors[registry] = Collector()
        registry.register(_collectors[registry])
    # httpx works without its command line, whose import of rich would draw from the job's random generator.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    if span_exporter is not None:
        _give_exporters_their_own_random()
    collector = None if registry is None else _collectors[registry]
    hosting = Hosting(settings, in_process=True, span_exporter=span_exporter, collector=collector)
    hooks_end, own_end = socket.socketpair()
    threading.Thread(target=_serve, args=(hosting, own_end), name="fr-otel-agent", daemon=True).start()
    ends = [hooks_end]
    return lambda: ends.pop() if ends else None


def _give_exporters_their_own_random() -> None:
    """The official exporters draw their jitter from the global generator, which is the job's."""
    assert random.__spec__ and random.__spec__.loader
    own = importlib.util.module_from_spec(random.__spec__)
    random.__spec__.loader.exec_module(own)
    for name, module in list(sys.modules.items()):
        if name.startswith("opentelemetry.exporter.") and vars(module).get("random") is random:
            vars(module)["random"] = own


def _serve(hosting: Hosting, connection: socket.socket) -> None:
    stderr.write_in_background()
    loop = Loop(Failures(hosting.settings.strict))
    server = Server(loop, hosting)
    server.add(connection)
    server.run(lambda: server.node is not None, 60)
    if node := server.node:
        server.run(lambda: node.shutdown.phase > Phase.SENDING)
        node.close()
    connection.close()
    loop.close()
