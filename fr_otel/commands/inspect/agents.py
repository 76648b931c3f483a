"""The agents that run on this host for this user, and asking one of them."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fr_otel import runtime, wire
from fr_otel.host import proc
from fr_otel.model.inspection import CARD_SUFFIX, SOCKET_SUFFIX, WHOLE_JOB, Card, Question, Reply
from fr_otel.runfolder import codec, files
from fr_otel.runfolder.writer import attempt_folder

# Beyond the ranks' own time: the agent may have to run py-spy.
_AGENT_S = 12.0


class Agent(NamedTuple):
    card: Card
    socket: Path


class NoAnswer(Exception):
    """The message says what became of the agent."""


def _listening() -> set[str]:
    """Returns the agents' sockets that the kernel lists, which finds a job whatever its TMPDIR."""
    ours = rb" (/.*/\.fr-otel-%d/[^/\n]+%s)$" % (os.geteuid(), re.escape(SOCKET_SUFFIX).encode())
    return set(map(os.fsdecode, re.findall(ours, proc.read("net/unix"), re.MULTILINE)))


def running_agents() -> list[Agent]:
    """Returns this user's agents on this host. It only reads files, and contacts no agent."""
    listening = _listening()
    folders = {*map(os.path.dirname, listening), *runtime.possible_socket_folders()}
    found = {}
    for folder in sorted(folders):
        with contextlib.suppress(OSError):
            for path in Path(folder).glob(f"*{CARD_SUFFIX}") if runtime.is_private_folder(folder) else ():
                with contextlib.suppress(OSError, ValueError):
                    agent = Agent(files.load(path, Card)[0], path.with_suffix(SOCKET_SUFFIX))
                    # An agent in another network namespace is not listed, nor any in some sandboxes.
                    if str(agent.socket) in listening or proc.lives(agent.card.pid):
                        found[agent.socket.resolve()] = agent
    return list(found.values())


def ask(agent: Agent, question: Question) -> Iterator[tuple[Reply, bytes]]:
    """Yields each rank's reply, with the trace if it is a profile. Raises NoAnswer."""
    decoder = wire.Decoder()
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(question.timeout_s + _AGENT_S)
            connection.connect(str(agent.socket))
            connection.sendall(wire.encode({"type": "question", **codec.encode(question)}))
            while data := connection.recv(1 << 20):
                for message, blob in decoder.feed(data):
                    if message["type"] == "end":
                        return
                    yield codec.decode(Reply, message), blob
    except TimeoutError:
        raise NoAnswer("does not answer") from None
    except OSError as error:
        raise NoAnswer(f"cannot be reached ({error.strerror})") from None
    except ValueError:
        raise NoAnswer("is of another release of fr-otel; use the job's own") from None
    raise NoAnswer("closed the connection")


def folder_of(card: Card) -> Path:
    return attempt_folder(card.dir, card.run, card.attempt)


def fetch_other_nodes(path: str) -> bool:
    """Has the agents here that write under `path` save the other nodes too. Returns False if none does."""
    root = Path(os.path.realpath(path))
    by_folder = {folder_of(agent.card).resolve(): agent for agent in running_agents()}
    agents = [
        agent
        for folder, agent in by_folder.items()
        if folder.is_relative_to(root) and len(agent.card.rank_pids) < agent.card.world_size
    ]
    for agent in agents:
        with contextlib.suppress(NoAnswer):
            list(ask(agent, Question(WHOLE_JOB)))
    return bool(agents)
