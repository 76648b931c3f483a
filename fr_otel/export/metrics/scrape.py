"""Samples as Prometheus metrics, and the port that serves them. It serves nothing else."""

import contextlib
import gzip
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from socketserver import TCPServer
from typing import Any

from prometheus_client import CollectorRegistry, exposition
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.samples import Exemplar
from prometheus_client.utils import floatToGoString

from fr_otel.catalog.metric import Histogram, Metric
from fr_otel.export.otlp.metrics import Reading

_MOST_CONNECTIONS = 32
_CONNECTION_TIMEOUT_S = 10.0
# A client that has not come back in this time is no scraper.
_SCRAPER_MEMORY_S = 120.0
_INHERITED_S = 60.0


def _add_histogram(family: Family, labels: dict[str, str], value: Histogram) -> None:
    bounds = (*map(floatToGoString, value.bounds), "+Inf")
    for bound, count, found in zip(bounds, accumulate(value.counts), value.exemplars, strict=True):
        exemplar = None
        if found:
            ids = {"trace_id": f"{found.trace_id:032x}", "span_id": f"{found.span_id:016x}"}
            exemplar = Exemplar(ids, found.value, found.time_ns / 1e9)
        family.add_sample(f"{family.name}_bucket", {**labels, "le": bound}, count, exemplar=exemplar)
    family.add_sample(f"{family.name}_count", labels, sum(value.counts))
    family.add_sample(f"{family.name}_sum", labels, value.total)


class Collector:
    """Yields the latest reading at each scrape, so series that are gone vanish."""

    def __init__(self) -> None:
        self.reading: Reading | None = None
        self._inherited: list[tuple[Reading, float]] = []

    def inherit(self, reading: Reading) -> None:
        """Serves the final state of another attempt too, for as long as a scraper may need to see it."""
        self._inherited = [*self._inherited[-3:], (reading, time.monotonic() + _INHERITED_S)]

    def describe(self) -> Iterable[Family]:
        return ()

    def collect(self) -> Iterator[Family]:
        families: dict[Metric, Family] = {}
        inherited = [reading for reading, until in self._inherited if time.monotonic() < until]
        for reading in filter(None, (self.reading, *inherited)):
            for metric, values, value in reading.samples:
                if metric not in families:
                    name = metric.name.removesuffix("_total") if metric.kind == "counter" else metric.name
                    families[metric] = Family(name, metric.help, metric.kind)
                labels = reading.labels | dict(zip(metric.labels, values, strict=True))
                if isinstance(value, Histogram):
                    _add_histogram(families[metric], labels, value)
                else:
                    families[metric].add_sample(metric.name, labels, value)
        yield from families.values()


class _Handler(BaseHTTPRequestHandler):
    server: "MetricsServer"
    timeout = _CONNECTION_TIMEOUT_S

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/healthz":
            self._answer(b"ok\n", "text/plain")
        elif path == "/metrics":
            began_at = time.monotonic()
            encode, content_type = exposition.choose_encoder(self.headers.get("Accept", ""))
            self._answer(encode(self.server.registry), content_type)
            self.server.note_scrape(self.client_address[0], began_at)
        else:
            self.send_error(404)

    def _answer(self, body: bytes, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        if exposition.gzip_accepted(self.headers.get("Accept-Encoding", "")):
            body = gzip.compress(body, 1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class MetricsServer(ThreadingHTTPServer):
    block_on_close = False
    request_queue_size = _MOST_CONNECTIONS

    def __init__(self, host: str, port: int, collector: Collector) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.registry = CollectorRegistry()
        self.registry.register(collector)
        self._scrapes: dict[str, float] = {}
        self._connections: dict[Any, None] = {}
        super().__init__((host.strip("[]"), port), _Handler)
        threading.Thread(target=self.serve_forever, args=(0.2,), name="fr-otel-scrape", daemon=True).start()

    @property
    def port(self) -> int:
        return int(self.server_address[1])

    def server_bind(self) -> None:
        # HTTPServer's own looks the host's name up, which can take seconds.
        TCPServer.server_bind(self)

    def process_request(self, request: Any, client_address: Any) -> None:
        # Clients that stall must not shut out the one that does not: the oldest makes room.
        for oldest in list(self._connections)[: 1 - _MOST_CONNECTIONS]:
            self._connections.pop(oldest, None)
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._connections[request] = None
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._connections.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        pass

    def note_scrape(self, client: str, began_at: float) -> None:
        recent = {who: at for who, at in list(self._scrapes.items()) if began_at - at < _SCRAPER_MEMORY_S}
        self._scrapes = recent | {client: began_at}

    def is_owed_a_scrape(self, changed_at: float) -> bool:
        """Returns whether a scraper has yet to see what was published at that time."""
        return any(changed_at - _SCRAPER_MEMORY_S < at < changed_at for at in self._scrapes.values())

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
