"""The little of Prometheus's HTTP API that reading a job needs. Whatever answers is untrusted."""

import json
import math
import os
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from fr_otel import config
from fr_otel.host import http
from fr_otel.model.errors import InputError
from fr_otel.text import printable

Labels = dict[str, str]
Points = list[tuple[float, float]]

# Pushed samples bear their node's clock, which may be this far from Prometheus's.
CLOCKS_S = 300
_TIMEOUT_S = 60
_MOST_BYTES = 1 << 29


def quoted(text: str) -> str:
    """Returns the text as a PromQL string."""
    return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False)


def _settings() -> config.Settings:
    """Loads the settings. A token or tenant that cannot be sent is an error, as the answer would be wrong."""
    settings, problems = config.load(os.environ)
    for problem in problems:
        if problem.startswith("FR_OTEL_PROMETHEUS_"):
            raise InputError(problem)
    return settings


class Prometheus:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            shown = printable(url.rpartition("@")[2], 200)
            raise InputError(f"{shown!r} is not the address of a Prometheus, such as http://localhost:9090")
        path = parts.path.rstrip("/").removesuffix("/graph").removesuffix("/query").removesuffix("/api/v1")
        self._base = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        # Without the password, so that it may be shown.
        self.url = printable(self._base, 300)
        self._client = http.Client(use_proxy_for=parts.hostname)
        settings = _settings()
        self._token = settings.prometheus_token
        if settings.prometheus_tenant:
            self._client.headers["X-Scope-OrgID"] = settings.prometheus_tenant
        if self._token:
            self._client.headers["Authorization"] = f"Bearer {self._token}"
        # A login in the address is meant for this very server, so it replaces the token.
        if parts.username is not None:
            self._client.auth = unquote(parts.username), unquote(parts.password or "")

    def now(self) -> float:
        """Returns the server's own clock."""
        for _, value in self.vector("vector(time())"):
            return value
        raise self._not_prometheus()

    def vector(self, expr: str, at_s: float | None = None) -> list[tuple[Labels, float]]:
        return [(labels, points[-1][1]) for labels, points in self.matrix(expr, at_s)]

    def matrix(self, expr: str, at_s: float | None = None) -> list[tuple[Labels, Points]]:
        """Returns each series with its (time, value) pairs. Values that are not finite are left out."""
        body = self._post({"query": expr} | ({} if at_s is None else {"time": f"{at_s:.3f}"}))
        found = []
        try:
            for item in json.loads(body)["data"]["result"]:
                pairs = [(float(at), float(value)) for at, value in item.get("values") or [item["value"]]]
                if points := [pair for pair in pairs if math.isfinite(pair[0] + pair[1])]:
                    found.append(({name: str(value) for name, value in item["metric"].items()}, points))
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise self._not_prometheus() from None
        return found

    def _post(self, form: dict[str, str]) -> bytes:
        try:
            url = f"{self._base}/api/v1/query"
            response, body = http.fetch(self._client, "POST", url, _TIMEOUT_S, _MOST_BYTES, data=form)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise InputError(f"cannot reach Prometheus at {self.url}: {self._shown(str(error))}") from None
        if not response.is_success:
            raise InputError(
                f"{self.url} answered {response.status_code}: {self._shown(_why(response, body))}"
            )
        return body

    def _shown(self, text: str) -> str:
        """Makes the server's words fit to be shown. They may repeat the token."""
        return printable(text.replace(self._token, config.HIDDEN) if self._token else text, 300)

    def _not_prometheus(self) -> InputError:
        return InputError(f"{self.url} does not answer as Prometheus's query API does")


def _why(response: httpx.Response, body: bytes) -> str:
    if response.status_code in (401, 403):
        return (
            "it wants a valid login; set FR_OTEL_PROMETHEUS_TOKEN to a bearer token, or give "
            "https://USER:PASSWORD@HOST. Mimir also wants a tenant in FR_OTEL_PROMETHEUS_TENANT"
        )
    if response.status_code in (404, 405, 501):
        return "there is no query API at /api/v1/query; give Prometheus's address, not an agent's"
    if 300 <= response.status_code < 400:
        return f"it redirects to {response.headers.get('Location', 'another address')}"
    try:
        said: Any = json.loads(body)["error"]
    except (ValueError, KeyError, TypeError, RecursionError):
        said = response.reason_phrase
    return str(said)
