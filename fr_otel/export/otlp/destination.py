"""Where each OTLP signal goes, and the sender that takes it there."""

import importlib
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from fr_otel.config import HIDDEN, Settings, is_loopback, without_credentials
from fr_otel.export.otlp.replies import Outcome, Result
from fr_otel.host.listeners import users_listening
from fr_otel.text import printable


class Destination(NamedTuple):
    signal: str
    url: str
    grpc: bool
    # False for localhost by default, where nothing need be listening.
    chosen: bool

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url if "://" in self.url else f"//{self.url}")
        return parts.hostname or "", parts.port or (80 if parts.scheme == "http" and not self.grpc else 443)

    @property
    def shown(self) -> str:
        return without_credentials(self.url).removesuffix(f"/v1/{self.signal}")


def destination(settings: Settings, signal: str) -> Destination | None:
    """Returns where the signal goes, or None if it is turned off."""
    exporters = getattr(settings, f"{signal}_exporter")
    never_samples = (signal, settings.sampler) == ("traces", "always_off")
    if "otlp" not in exporters or "none" in exporters or never_samples:
        return None
    own = getattr(settings, f"{signal}_endpoint")
    protocol = getattr(settings, f"{signal}_protocol") or settings.protocol
    url = own or settings.endpoint or f"http://localhost:{4317 if protocol == 'grpc' else 4318}"
    with_scheme = url if "://" in url else f"http://{url}"
    parts = urlsplit(with_scheme)
    grpc = protocol == "grpc" if protocol else parts.port == 4317
    if not grpc:
        url = with_scheme if own else parts._replace(path=f"{parts.path.rstrip('/')}/v1/{signal}").geturl()
    return Destination(signal, url, grpc, bool(own or settings.endpoint))


_importing = threading.Lock()
_LONGEST_PATIENCE_S = 120.0
_STRANGER = "another user listens there"
# Below this are root and the accounts of services.
_FIRST_PERSON = 1000


def _without_secrets(text: str, url: str) -> str:
    """Hides the login and the headers in a receiver's words, which may repeat what it was sent."""
    given = [urlsplit(url).password or "", urlsplit(url).query]
    given += (value for name, value in os.environ.items() if re.fullmatch(r"OTEL_\w+_HEADERS", name))
    for secret in sorted(re.findall(r"[^\s,=&]{4,}", unquote(",".join(given))), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return printable(text, 200)


def _another_user_listens(port: int) -> bool:
    """Returns whether another person on this host listens on a port."""
    # A user namespace shows all other users, root too, as nobody.
    return any(user >= _FIRST_PERSON and user not in (os.geteuid(), 65534) for user in users_listening(port))


class Sender:
    """One signal's client. It is used by one thread, and loaded on first use since that is slow."""

    def __init__(self, to: Destination, timeout_s: float) -> None:
        self.to = to
        self._timeout_s = timeout_s
        self._client: Any = None
        self._reached = self._ever_reached = False

    def load(self) -> Any:
        if self._client is None:
            with _importing:
                module = importlib.import_module(f"{__package__}.over_{'grpc' if self.to.grpc else 'http'}")
                self._client = module.Client(self.to.signal, self.to.url, self._timeout_s)
        return self._client

    def send(self, make_request: Callable[[], Any]) -> Result:
        """Makes one request at most, which ends within the timeout."""
        if not self._reached and self._nobody_listens():
            return Result(Outcome.NOBODY)
        # Spans hold stacks and requests hold the user's headers, and anyone may have taken the default port.
        if not self.to.chosen and _another_user_listens(self.to.address[1]):
            return Result(Outcome.NOBODY, _STRANGER)
        try:
            result: Result = self.load().export(make_request())
        except Exception as error:
            result = Result(Outcome.FAILED, type(error).__name__)
        self._reached = result.outcome in (Outcome.SENT, Outcome.REJECTED)
        self._ever_reached |= self._reached
        if result.outcome is Outcome.UNSUPPORTED and self._ever_reached:
            # A proxy answers 404 while the receiver behind it restarts.
            return result._replace(outcome=Outcome.BUSY)
        return result._replace(detail=result.detail and _without_secrets(result.detail, self.to.url))

    def send_patiently(self, request: Any) -> Result:
        """Sends for a command, which retries a busy receiver until the timeout or for as long as it asks."""
        began, pause_s = time.monotonic(), 0.25
        while (result := self.send(lambda: request)).outcome is Outcome.BUSY:
            pause_s = max(result.wait_s, min(2 * pause_s, 5.0))
            patience_s = _LONGEST_PATIENCE_S if result.wait_s else self._timeout_s
            if time.monotonic() - began + pause_s > patience_s:
                break
            time.sleep(pause_s)
        return result

    def _nobody_listens(self) -> bool:
        """Spares loading the client in vain. Only on this host, where no proxy can be in between."""
        host, port = self.to.address
        if not is_loopback(host):
            return False
        try:
            socket.create_connection((host, port), timeout=1).close()
        except OSError as error:
            return not isinstance(error, TimeoutError)
        return False
