"""Asking torch's debug server (`torch.distributed.debug`) and its ranks' own servers. Both are untrusted."""

import functools
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from enum import Enum

import httpx

from fr_otel.config import without_credentials
from fr_otel.host import http
from fr_otel.model.errors import InputError

DEFAULT_PORT = 25999
RANK_TIMEOUT_S = 5.0
_PAGE_TIMEOUT_S = 15.0
_MOST_BYTES = 256 << 20
_AT_ONCE = 128
# The front end's page for each of the ranks' handlers.
_PAGES = {
    "fr_trace_json": "/fr_trace_json",
    "dump_nccl_trace_json": "/fr_trace_nccl_json",
    "torchcomms_fr_trace_json": "/torchcomms_fr_trace_json",
    "dump_traceback": "/stacks",
}
_ADDRESS = re.compile(rb"^\s*debug_server/rank(\d{1,6}): b'(http://[\w.-]+:\d{1,5})'", re.MULTILINE)
_SECTION = re.compile(rb"<h2>Rank (\d{1,6}): [^<]*</h2>")


class Failure(Enum):
    UNREACHABLE = "cannot be reached"
    SILENT = "did not answer in time"
    LACKING = "has no such handler"


Answer = bytes | Failure


_client = functools.cache(http.Client)


def fetch(method: str, base: str, path: str, timeout_s: float) -> tuple[int, bytes] | Failure:
    try:
        response, body = http.fetch(
            _client(), method, str(httpx.URL(base).join(path)), timeout_s, _MOST_BYTES
        )
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        connected = isinstance(error, httpx.TimeoutException) and not isinstance(error, httpx.ConnectTimeout)
        return Failure.SILENT if connected else Failure.UNREACHABLE
    return response.status_code, body


def is_debug_server(url: str) -> bool:
    """Returns whether it is torch's debug server: by its front page, or if that fails by its port."""
    answer = fetch("GET", url, "/", RANK_TIMEOUT_S)
    if isinstance(answer, Failure):
        return f":{DEFAULT_PORT}" in url
    return any(sign in answer[1] for sign in (b"Torch Distributed Debug Server", b"Handler not found: /"))


def worker_addresses(url: str) -> dict[int, str]:
    """Returns the ranks' own addresses, or none if the server has no page for the store."""
    answer = fetch("GET", url, "/tcpstore", _PAGE_TIMEOUT_S)
    if isinstance(answer, Failure):
        hint = "; the job's store may be down or stopped" if answer is Failure.SILENT else ""
        raise InputError(f"the debug server at {without_credentials(url)} {answer.value}{hint}")
    return {int(rank): address.decode() for rank, address in _ADDRESS.findall(answer[1])}


def _from_page(url: str, path: str) -> dict[int, Answer]:
    """Returns the ranks' answers from a page of the front end, which waits a minute for each rank."""
    answer = fetch("GET", url, path, _PAGE_TIMEOUT_S)
    parts = [] if isinstance(answer, Failure) else _SECTION.split(answer[1])[1:]
    found: dict[int, Answer] = {}
    for rank, section in zip(parts[::2], parts[1::2], strict=True):
        head, _, rest = section.partition(b"<pre>")
        if b"Failed to fetch" not in head:
            found[int(rank)] = rest.rpartition(b"</pre>")[0]
        elif b"status=408" in head:
            found[int(rank)] = Failure.SILENT
        else:
            found[int(rank)] = Failure.UNREACHABLE if b"status=50" in head else Failure.LACKING
    return found


class Workers:
    """Ranks are asked directly, each with its own limit. The front end relays for those out of reach."""

    def __init__(self, addresses: Mapping[int, str], front_end: str | None) -> None:
        self._addresses = dict(addresses)
        self._front_end = front_end
        # Each is waited for only once.
        self.failed: dict[int, Failure] = {}
        # Those that neither answer us nor were tried by the front end: nothing is known of them.
        self.out_of_reach: set[int] = set()
        self._relayed: set[int] = set()

    def ask(self, request: str, fatal: bool = True) -> dict[int, Answer]:
        """Asks every rank. With `fatal`, a rank that does not answer is not asked again."""

        def one(rank: int) -> Answer:
            answer = fetch("POST", self._addresses[rank], f"/handler/{request}", RANK_TIMEOUT_S)
            if isinstance(answer, Failure):
                return answer
            return answer[1] if answer[0] == 200 else Failure.LACKING

        direct = [rank for rank in self._addresses if rank not in self.failed and rank not in self._relayed]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            answers = dict(zip(direct, pool.map(one, direct), strict=True))
        if self._front_end:
            self._relayed |= {rank for rank, answer in answers.items() if answer is Failure.UNREACHABLE}
            answers |= self._relay(self._front_end, request, fatal)
        for rank, answer in answers.items():
            if fatal and isinstance(answer, Failure) and answer is not Failure.LACKING:
                self.failed[rank] = answer
        return answers

    def _relay(self, front_end: str, request: str, fatal: bool) -> dict[int, Answer]:
        wanted = self._relayed - set(self.failed)
        page = _PAGES.get(request)
        if page is None or (self._addresses and not wanted):
            return dict.fromkeys(wanted, Failure.LACKING)
        found = _from_page(front_end, page)
        if not self._addresses:
            return found
        if fatal:
            self.out_of_reach |= wanted - set(found)
        return {rank: found.get(rank, Failure.UNREACHABLE) for rank in wanted}
