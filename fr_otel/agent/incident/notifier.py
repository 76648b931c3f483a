"""Posts to FR_OTEL_WEBHOOK and runs FR_OTEL_ON_VERDICT, each on a thread of its own."""

import contextlib
import html
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from fr_otel import stderr
from fr_otel.agent.failures import Failures
from fr_otel.config import Settings
from fr_otel.messages.message import Row
from fr_otel.scrub import scrub
from fr_otel.text import printable

_POST_S = 5.0
_PAUSES_S = (1.0, 4.0)
_LONGEST_PAUSE_S = 10.0
_COMMAND_S = 30.0
_MOST_WAITING = 8
_LONGEST_TEXT = 3500


def slack_text(lines: Sequence[str]) -> str:
    """Returns the lines as a code block for Slack.

    In a code block only a backtick, and the three characters that are escaped, can be markup.
    """
    text = "\n".join(lines)[:_LONGEST_TEXT].replace("`", "'")
    return f"```fr-otel: {html.escape(text, quote=False)}```"


def _post(url: str, text: str) -> str | None:
    """Returns what went wrong, in words that never hold the URL."""
    # Imported late: most agents never need it.
    import httpx

    from fr_otel.host import http

    for pause_s in (*_PAUSES_S, None):
        try:
            with http.Client(use_proxy_for=urlsplit(url).hostname) as client:
                response, _ = http.fetch(client, "POST", url, _POST_S, 1 << 20, json={"text": text})
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            problem, asked = type(error).__name__, ""
        else:
            if response.is_success:
                return None
            problem, asked = f"status {response.status_code}", response.headers.get("Retry-After", "")
            if response.status_code < 500 and response.status_code != 429:
                break
        if pause_s:
            time.sleep(min(float(asked) if asked.isdecimal() else pause_s, _LONGEST_PAUSE_S))
    return f"FR_OTEL_WEBHOOK did not take the message ({problem})"


def _run(command: str, verdict: Callable[[], dict[str, Any]]) -> str | None:
    # The command must not become a rank of its own, or write torchrun's files.
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("FR_OTEL", "TORCHELASTIC_ERROR_FILE")
    }
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(json.dumps(verdict()).encode() + b"\n")
        given.seek(0)
        process = subprocess.Popen(
            command,
            shell=True,
            stdin=given,
            stdout=subprocess.DEVNULL,
            stderr=said,
            env=env,
            start_new_session=True,
        )
        try:
            status = process.wait(_COMMAND_S)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"FR_OTEL_ON_VERDICT was killed after {_COMMAND_S:g} s"
        said.seek(max(0, said.tell() - 8192))
        last_words = printable(scrub(said.read().decode(errors="replace").strip())[-300:])
    return f"FR_OTEL_ON_VERDICT ended with status {status}: {last_words}" if status else None


class Notifier:
    """Holds the posts and commands that have yet to end."""

    def __init__(self, settings: Settings, owner: str | None, failures: Failures) -> None:
        self._url, self._command = settings.webhook, settings.on_verdict
        self._whose = Row("owner", (owner,)).labelled() if owner else []
        self._failures = failures
        self._posts = ThreadPoolExecutor(1, "fr-otel-webhook")
        self._commands = ThreadPoolExecutor(1, "fr-otel-command")
        self._waiting: list[Future[None]] = []

    @property
    def idle(self) -> bool:
        return all(future.done() for future in self._waiting)

    def post(self, lines: Sequence[str]) -> None:
        if self._url:
            text = slack_text([*lines[:1], *self._whose, *lines[1:]])
            self._submit(self._posts, partial(_post, self._url, text))

    def run(self, verdict: Callable[[], dict[str, Any]]) -> None:
        if self._command:
            self._submit(self._commands, partial(_run, self._command, verdict))

    def _submit(self, pool: ThreadPoolExecutor, work: Callable[[], str | None]) -> None:
        def guarded() -> None:
            with self._failures.guard("other"):
                if problem := work():
                    stderr.say_once(problem)

        self._waiting = [future for future in self._waiting if not future.done()]
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append(pool.submit(guarded))
        else:
            stderr.say_once("notifications are dropped, since earlier ones have not ended")

    def close(self) -> None:
        for pool in (self._posts, self._commands):
            pool.shutdown(wait=False, cancel_futures=True)
