"""The node's metrics port: getting one, giving it up to the next agent, and telling Prometheus of it."""

import contextlib
import errno
import json
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from fr_otel import runtime, stderr
from fr_otel.agent.loop import Loop
from fr_otel.catalog import state as gauges
from fr_otel.catalog.metric import Metric, Sample
from fr_otel.config import Settings, is_loopback
from fr_otel.export.metrics.scrape import Collector, MetricsServer
from fr_otel.export.otlp.metrics import Reading
from fr_otel.runfolder import files
from fr_otel.text import file_name, printable

_PORTS_TRIED = 64
_HANDOVER_S = 1.0
_GAUGES = {metric.name: metric for metric in vars(gauges).values() if isinstance(metric, Metric)}


class MetricsPort:
    def __init__(
        self, loop: Loop, settings: Settings, collector: Collector, may_yield: Callable[[str], bool]
    ) -> None:
        """`may_yield` takes the run of an agent that wants this port."""
        self.server: MetricsServer | None = None
        self._final_at: float | None = None
        self._loop = loop
        self._settings = settings
        self._collector = collector
        self._may_yield = may_yield
        self._handover: socket.socket | None = None
        self._entry: Path | None = None

    def open(self, run: str, owner: str | None = None) -> str:
        """Returns where the metrics are, in words."""
        host, wanted = self._settings.prometheus_host, self._settings.prometheus_port
        for port in range(wanted, min(65536, wanted + _PORTS_TRIED)):
            try:
                self.server = self._bind(host, port, run)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    where = f"{printable(host)}:{port} (OTEL_EXPORTER_PROMETHEUS_HOST and _PORT)"
                    return f"not served: {where}: {error.strerror}"
        if self.server is None:
            return f"not served: ports {wanted} to {port} are taken"
        port = self.server.port
        self._listen_for_successor(port)
        name = socket.gethostname() if host.strip("[]") in ("0.0.0.0", "::") else host.strip("[]")
        address = f"[{name}]:{port}" if ":" in name else f"{name}:{port}"
        if self._settings.discovery_dir:
            self._entry = entry = Path(
                self._settings.discovery_dir, f"fr-otel-{file_name(f'{socket.gethostname()}-{port}')}.json"
            )
            threading.Thread(target=_write_entry, args=(entry, address, owner), daemon=True).start()
            if is_loopback(host):
                stderr.say_once(
                    f"FR_OTEL_DISCOVERY_DIR publishes {printable(address)}, which only a Prometheus on this "
                    "host can scrape; for any other, set OTEL_EXPORTER_PROMETHEUS_HOST=0.0.0.0"
                )
        taken = f" (port {wanted} is taken)" if wanted not in (0, port) else ""
        return f"at http://{printable(address)}/metrics{taken}"

    def _bind(self, host: str, port: int, run: str) -> MetricsServer:
        try:
            return MetricsServer(host, port, self._collector)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not self._ask_for(port, run):
                raise
        return MetricsServer(host, port, self._collector)

    @staticmethod
    def _handover_path(port: int) -> Path:
        return Path(runtime.socket_folder(), f"port-{port}.yield")

    def _ask_for(self, port: int, run: str) -> bool:
        """Asks an agent whose job has ended for its port, and for its final state if that is unscraped."""
        try:
            with socket.socket(socket.AF_UNIX) as handover:
                handover.settimeout(_HANDOVER_S)
                handover.connect(str(self._handover_path(port)))
                handover.sendall(json.dumps(run).encode() + b"\n")
                left = json.load(handover.makefile("rb"))
            if left:
                samples = [
                    Sample(_GAUGES[name], tuple(labels), value) for name, labels, value in left["samples"]
                ]
                self._collector.inherit(
                    Reading(left["run"], left["attempt"], samples, 0, 0, left.get("owner", ""))
                )
        except (OSError, ValueError, KeyError):
            return False
        return True

    def _listen_for_successor(self, port: int) -> None:
        with contextlib.suppress(OSError):
            path = self._handover_path(port)
            path.unlink(missing_ok=True)
            handover = socket.socket(socket.AF_UNIX)
            handover.bind(str(path))
            handover.listen()
            self._handover = handover
            self._loop.on_readable(handover, lambda: self._answer(handover))

    def _answer(self, handover: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError), handover.accept()[0] as caller:
            caller.settimeout(_HANDOVER_S)
            run = json.loads(caller.makefile("rb").readline(4096))
            if not self._may_yield(run):
                return
            reading, left = self._collector.reading, None
            # A restart can come between two scrapes, and its cause must still be seen.
            has_cause = reading and any(sample.metric is gauges.CAUSE for sample in reading.samples)
            if reading and (reading.run != run or has_cause) and self.is_owed_a_scrape:
                kept = [
                    (s.metric.name, s.labels, s.value) for s in reading.samples if s.metric.name in _GAUGES
                ]
                left = {
                    "run": reading.run,
                    "attempt": reading.attempt,
                    "owner": reading.owner,
                    "samples": kept,
                }
            self.close()
            caller.sendall(json.dumps(left).encode())

    def note_final_state(self, now: float) -> None:
        self._final_at = now

    @property
    def is_owed_a_scrape(self) -> bool:
        return bool(self.server and self.server.is_owed_a_scrape(self._final_at or time.monotonic()))

    def close(self) -> None:
        server, handover, entry = self.server, self._handover, self._entry
        self.server = self._handover = self._entry = None
        if handover:
            self._loop.forget(handover)
            with contextlib.suppress(OSError):
                Path(handover.getsockname()).unlink()
            handover.close()
        if server:
            server.stop()
        if entry:
            remover = threading.Thread(target=_remove_entry, args=(entry,), daemon=True)
            remover.start()
            remover.join(_HANDOVER_S / 2)


def _write_entry(path: Path, address: str, owner: str | None) -> None:
    entry = {"targets": [address], **({"labels": {"owner": owner}} if owner else {})}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Prometheus runs as another user, and the entry holds only an address and the owner.
        files.write(path, json.dumps([entry]).encode(), 0o644)
    except OSError as error:
        stderr.say(f"cannot write to {printable(str(path.parent))} (FR_OTEL_DISCOVERY_DIR): {error.strerror}")


def _remove_entry(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
