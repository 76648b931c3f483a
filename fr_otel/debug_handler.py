"""Adds a page with fr-otel's verdict to torch's debug server, and the verdict to its periodic dumps.

    from torch.distributed.debug import start_debug_server
    from torch.distributed.debug._debug_handlers import default_handlers
    from fr_otel.debug_handler import VerdictHandler

    start_debug_server(handlers=[*default_handlers(), VerdictHandler()])

Make the handler in rank 0's own process.
"""

import contextlib
import os

from torch.distributed.debug._frontend import DebugHandler, HTTPRequestHandler, NavLink, Route
from torch.distributed.debug._store import get_world_size, tcpstore_client

from fr_otel.commands.inspect.agents import folder_of, running_agents
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.verdict_words import explain
from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job
from fr_otel.runfolder.reader import read_run
from fr_otel.sources.debug_server.reader import read_workers

__all__ = ["VerdictHandler"]

_PATH = "/fr_otel"
# torch's templates escape nothing by themselves.
_PAGE = """{% extends "base.html" %}
{% block header %}<meta charset="utf-8"><h1>{% block title %}Verdict{% endblock %}</h1>{% endblock %}
{% block content %}<pre>{{ text | e }}</pre>{% endblock %}"""


class VerdictHandler(DebugHandler):  # type: ignore[misc]
    """Serves the page `/fr_otel`, and dumps that are named `fr_otel`."""

    def __init__(self) -> None:
        self._rank_pid = os.getpid()

    def routes(self) -> list[Route]:
        return [Route(_PATH, self._page)]

    def nav_links(self) -> list[NavLink]:
        return [NavLink(_PATH, "Verdict")]

    def templates(self) -> dict[str, str]:
        return {"fr_otel.html": _PAGE}

    def dump_filename(self) -> str:
        return "fr_otel"

    def dump(self) -> str:
        try:
            job = self._job()
        except InputError as error:
            return f"no verdict: {error}\n"
        return explain(job, diagnose(job)).text() + "\n"

    def _page(self, request: HTTPRequestHandler) -> bytes:
        page: bytes = request.frontend.render_template("fr_otel.html", text=self.dump())
        return page

    def _job(self) -> Job:
        """The run's folder knows more than torch's servers do, if it has all nodes."""
        for agent in running_agents():
            if self._rank_pid in agent.card.rank_pids:
                with contextlib.suppress(InputError):
                    if not (job := read_run(folder_of(agent.card))).partial:
                        return job
        store, size = tcpstore_client(), get_world_size()
        # Getting a key that is not there would wait for it.
        keys = {rank: f"rank{rank}" for rank in range(size) if store.check([f"rank{rank}"])}
        addresses = dict(zip(keys, map(bytes.decode, store.multi_get(list(keys.values()))), strict=True))
        return read_workers(addresses, world_size=size)
