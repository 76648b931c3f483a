"""OTLP over HTTP. One request is made, and the caller decides what to send again.

The official exporter takes a redirect or a rejection for success, does not say why it failed, and draws from
the global `random` generator, which inside a rank is the job's.
"""

import contextlib
import gzip
import os
import ssl
import time
import zlib
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import certifi
import httpx
from google.protobuf import json_format
from google.protobuf.message import DecodeError

from fr_otel import __version__
from fr_otel.config import without_credentials
from fr_otel.export.otlp.replies import REPLIES, Outcome, Result, accepted, busy
from fr_otel.export.otlp.variables import headers, variable
from fr_otel.host import http

_COMPRESSIONS: dict[str, Callable[[bytes], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}
_MOST_BYTES = 1 << 20


def _seconds_until(date: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        return parsedate_to_datetime(date).timestamp() - time.time()
    return None


def _retry_after_s(text: str) -> float:
    with contextlib.suppress(ValueError):
        return float(text)
    return _seconds_until(text) or 0.0


def _from_body(signal: str, body: bytes) -> Result:
    reply, start = REPLIES[signal][0](), body.lstrip()[:1]
    with contextlib.suppress(DecodeError):
        return accepted(signal, reply.FromString(body))
    if start == b"<":
        return Result(Outcome.NOBODY, "not OTLP", "it answers with a web page")
    # Some receivers answer in JSON, or with a word of their own.
    with contextlib.suppress(json_format.ParseError, UnicodeError):
        json_format.Parse(body, reply, ignore_unknown_fields=True)
    return accepted(signal, reply)


def _from_response(signal: str, response: httpx.Response, body: bytes) -> Result:
    status, code = response.status_code, str(response.status_code)
    if 200 <= status < 300:
        return _from_body(signal, body)
    if 300 <= status < 400:
        # Following it could take the user's headers to another host.
        target = without_credentials(response.headers.get("Location", "another address"))
        return Result(Outcome.NOBODY, code, f"it redirects to {target}")
    if status in (429, 502, 503, 504):
        return busy(code, _retry_after_s(response.headers.get("Retry-After", "")))
    if status in (404, 405, 501):
        return Result(Outcome.UNSUPPORTED, code)
    return Result(Outcome.REFUSED if status in (400, 413, 415, 422) else Outcome.FAILED, code)


def _from_error(error: httpx.HTTPError) -> Result:
    """Returns what the error means. Its own text is left out, since that may quote a header."""
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLError):
            return Result(Outcome.NOBODY, "SSL")
        return Result(Outcome.NOBODY, "cannot connect", getattr(cause, "strerror", None) or "")
    if isinstance(error, httpx.TimeoutException):
        return Result(Outcome.FAILED, "timeout")
    if isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError):
        return busy("the connection was closed", 0)
    return Result(Outcome.FAILED, type(error).__name__)


def _tls(signal: str, url: str) -> ssl.SSLContext:
    """Trusts what the official exporter does, and with no authority of the user's, the system's too."""
    if not url.startswith("https"):
        # Loading the authorities is slow.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    own = variable(signal, "CERTIFICATE")
    context = ssl.create_default_context(cafile=own or None)
    if not own:
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or certifi.where()
        context.load_verify_locations(*((None, bundle) if os.path.isdir(bundle) else (bundle,)))
    if certificate := variable(signal, "CLIENT_CERTIFICATE"):
        context.load_cert_chain(certificate, variable(signal, "CLIENT_KEY") or None)
    return context


class Client:
    def __init__(self, signal: str, url: str, timeout_s: float) -> None:
        self._signal = signal
        self._url = url
        self._timeout_s = timeout_s
        self._client = http.Client(urlsplit(url).hostname, _tls(signal, url), keep_alive=True)
        self._client.headers["User-Agent"] = f"fr-otel/{__version__}"
        self._client.headers.update(headers(signal))
        self._client.headers["Content-Type"] = "application/x-protobuf"
        compression = variable(signal, "COMPRESSION").lower()
        self._compress = _COMPRESSIONS.get(compression, bytes)
        if compression in _COMPRESSIONS:
            self._client.headers["Content-Encoding"] = compression

    def export(self, request: Any) -> Result:
        content = self._compress(request.SerializeToString())
        try:
            reply = http.fetch(self._client, "POST", self._url, self._timeout_s, _MOST_BYTES, content=content)
        except httpx.HTTPError as error:
            return _from_error(error)
        ahead_s = _seconds_until(reply[0].headers.get("Date", ""))
        return _from_response(self._signal, *reply)._replace(ahead_s=ahead_s)
