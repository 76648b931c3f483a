"""Requests to a server whose answers are untrusted."""

import contextlib
import ipaddress
import logging
import os
import socket
import ssl
import threading
from typing import Any

import httpx

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# For each thread: whether it is in a request of ours.
_requesting = threading.local()

# httpx logs each request's URL, which inside a rank would reach the job's own logging.
for _logger in ("httpx", "httpx._client", "httpcore.connection", "httpcore.http11", "httpcore.proxy"):
    logging.getLogger(_logger).addFilter(lambda _: not getattr(_requesting, "now", False))


class TooLong(httpx.TimeoutException):
    """The answer is larger, or took longer as a whole, than it may."""


def _is_in_no_proxy(host: str) -> bool:
    """Whether a network in NO_PROXY holds the host.

    httpx follows the names in NO_PROXY, but not its networks, such as a cluster's 10.0.0.0/8.
    """
    for entry in (os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")).split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False


class Client(httpx.Client):
    """It follows no redirect, which could take a password to another host. Loopback never goes by proxy."""

    def __init__(
        self, use_proxy_for: str | None = None, tls: ssl.SSLContext | None = None, keep_alive: bool = False
    ) -> None:
        """With `keep_alive`, only one thread at a time may use it."""
        super().__init__(
            trust_env=use_proxy_for not in (None, *_LOOPBACK) and not _is_in_no_proxy(use_proxy_for or ""),
            verify=tls or ssl.create_default_context(),
            # A compressed answer could unpack to any size.
            headers={"Accept-Encoding": "identity"},
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=int(keep_alive)),
        )
        self.keep_alive = keep_alive
        self.kept_socket: socket.socket | None = None


class _Deadline:
    """Shuts a request's socket when its time is up. httpx's own timeout is only for each read."""

    def __init__(self, seconds: float, kept_socket: socket.socket | None) -> None:
        self.passed = False
        self.socket = kept_socket
        self._timer = threading.Timer(seconds, self._cut)
        self._timer.daemon = True
        self._timer.start()

    def trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
            self.socket = info["return_value"].get_extra_info("socket")
            if self.passed:
                self._cut()

    def _cut(self) -> None:
        self.passed = True
        if self.socket:
            with contextlib.suppress(OSError):
                # An SSLSocket's own method would take its state away from the thread that reads.
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._timer.cancel()


def fetch(
    client: Client, method: str, url: str, timeout_s: float, most_bytes: int, **sent: Any
) -> tuple[httpx.Response, bytes]:
    """Makes one request within both limits, or raises httpx.HTTPError or httpx.InvalidURL.

    `sent` is httpx's `data`, `json` or `content`.
    """
    body = bytearray()
    too_long = TooLong(f"the answer takes more than {timeout_s:g} s or {most_bytes >> 20} MiB")
    with contextlib.closing(_Deadline(timeout_s, client.kept_socket)) as deadline:
        watched = {"trace": deadline.trace}
        _requesting.now = True
        try:
            with client.stream(method, url, timeout=timeout_s, extensions=watched, **sent) as response:
                for part in response.iter_raw():
                    body += part
                    if len(body) > most_bytes:
                        raise too_long
        except (httpx.NetworkError, httpx.ProtocolError):
            if not deadline.passed:
                raise
        finally:
            _requesting.now = False
            client.kept_socket = deadline.socket if client.keep_alive else None
        if deadline.passed:
            raise too_long
    return response, bytes(body)
