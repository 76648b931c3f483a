"""Whether this host has the port and the folders that a job needs. Nothing is left behind."""

import errno
import os
import queue
import shutil
import socket
import tempfile
import threading
from collections.abc import Mapping

from fr_otel import runtime
from fr_otel.commands.doctor.finding import Finding, Status
from fr_otel.config import Settings, is_loopback

_FOLDER_S = 10.0
_CLUSTER_SIGNS = ("KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID")


def check_port(settings: Settings, environ: Mapping[str, str]) -> Finding:
    if "prometheus" not in settings.metrics_exporter or "none" in settings.metrics_exporter:
        return Finding("port", Status.SKIP, "OTEL_METRICS_EXPORTER turns /metrics off")
    host, port = settings.prometheus_host.strip("[]"), settings.prometheus_port
    where = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except (OSError, ValueError, TypeError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EADDRINUSE:
            text = (
                f"{where} is taken, by a running job or another program; a job would use the next free port"
            )
            return Finding(
                "port", Status.WARN, text, "set OTEL_EXPORTER_PROMETHEUS_PORT to one that is scraped"
            )
        fix = (
            "set OTEL_EXPORTER_PROMETHEUS_PORT to 1024 or above"
            if number == errno.EACCES
            else "set OTEL_EXPORTER_PROMETHEUS_HOST to an address of this host, or to 0.0.0.0"
        )
        return Finding(
            "port", Status.FAIL, f"cannot listen on {where}: {getattr(error, 'strerror', error)}", fix
        )
    text = f"{where} is free for /metrics" if port else f"/metrics gets any free port on {host}"
    if not is_loopback(host):
        return Finding("port", Status.OK, text)
    text += ", and only this host can scrape it"
    if settings.discovery_dir:
        text += "; FR_OTEL_DISCOVERY_DIR would publish that address"
    if settings.discovery_dir or any(name in environ for name in _CLUSTER_SIGNS):
        return Finding("port", Status.WARN, text, "export OTEL_EXPORTER_PROMETHEUS_HOST=0.0.0.0")
    return Finding("port", Status.OK, text)


def _try_folder(check: str, variable: str, folder: str, needed_mb: float) -> Finding:
    fix = f"set {variable} to a folder that this user can write to"
    nearest = folder
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    try:
        with tempfile.TemporaryFile(dir=nearest) as file:
            file.write(b"x")
            file.flush()
        free_mb = shutil.disk_usage(nearest).free / 1e6
    except OSError as error:
        cause = error.strerror if nearest == folder else f"{nearest}: {error.strerror}"
        return Finding(check, Status.FAIL, f"cannot write to {folder} ({cause})", fix)
    if free_mb < needed_mb:
        text = f"{folder} has {free_mb:,.0f} MB free, and one node may keep {needed_mb:,.0f} MB"
        return Finding(check, Status.WARN, text, f"make room, or set {variable} to another folder")
    return Finding(check, Status.OK, f"{folder} {'is writable' if nearest == folder else 'can be made'}")


def check_folder(check: str, variable: str, folder: str, needed_mb: float = 0.0) -> Finding:
    result: queue.SimpleQueue[Finding] = queue.SimpleQueue()
    threading.Thread(
        target=lambda: result.put(_try_folder(check, variable, folder, needed_mb)), daemon=True
    ).start()
    try:
        return result.get(timeout=_FOLDER_S)
    except queue.Empty:
        text = f"the file system of {folder} did not answer in {_FOLDER_S:g} s"
        return Finding(check, Status.FAIL, text, f"check its mount, or set {variable} to another folder")


def check_sockets() -> Finding:
    fix = "set TMPDIR to a short path on a local file system that this user can write to"
    try:
        folder = runtime.socket_folder()
        path = os.path.join(folder, f"{os.getpid()}-{os.urandom(4).hex()}.rank")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.bind(path)
        os.unlink(path)
    except OSError as error:
        return Finding("sockets", Status.FAIL, f"ranks cannot reach their agent: {error}", fix)
    return Finding("sockets", Status.OK, f"ranks reach their agent in {folder}")
