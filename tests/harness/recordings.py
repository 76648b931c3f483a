"""Replays what real agents have recorded through the real agent, and packs recordings for the corpus.

python -m tests.harness.recordings FOLDER_OR_FILE    prints what today's agent says of a recorded job
"""

import base64
import importlib
import json
import lzma
import pickle
import re
import socket
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

from fr_otel.agent.recording import plain
from fr_otel.config import Settings
from fr_otel.recorder import untrusted
from tests.harness.agents import NO_FOLDER, Agent, Agents, FakeProcess, Unanswered

# A reading that began this much earlier is taken for the one that is asked for. A later one is waited for.
_EARLIER_S, _LATER_S = 0.15, 3.0
_CONTAINERS = {"dict": dict, "tuple": tuple, "set": set, "frozenset": frozenset}
# A replay makes these calls anew, or needs no answer.
_NOT_KEPT = (
    "avoid",
    "remove_socket",
    "kill",
    "TcpStore",
    "FolderBoard",
    "folders_of_worlds",
    "learned_limits",
)


def revived(data):
    """The opposite of `plain`."""
    if isinstance(data, list):
        return list(map(revived, data))
    if not isinstance(data, dict):
        return data
    if data["$"] == "dump":
        return pickle.dumps(_shared(data["value"], {}), 2)
    kind, fields = data["$"], {name: revived(value) for name, value in data.items() if name != "$"}
    if kind == "bytes":
        return base64.b64decode(fields["value"])
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](fields["value"])
    module, _, name = kind.partition(":")
    assert module.startswith("fr_otel."), kind
    return getattr(importlib.import_module(module), name)(**fields)


def _shared(dump, frames):
    """As in torch's pickles, equal frames are one object, and a group's name and description are a tuple."""
    for entry in dump.get("entries", ()):
        entry["process_group"] = tuple(entry["process_group"])
        if "frames" in entry:
            entry["frames"] = [frames.setdefault(tuple(frame.values()), frame) for frame in entry["frames"]]
    return dump


def read(path):
    """Each agent's lines, from a folder of recordings or a packed file."""
    if Path(path).is_file():
        return json.loads(lzma.decompress(Path(path).read_bytes()))
    # A killed agent may have left half a line.
    texts = (file.read_text().rpartition("\n")[0] for file in Path(path).glob("*.jsonl"))
    nodes = [list(map(json.loads, text.splitlines())) for text in texts]
    return sorted(filter(_first_rank, nodes), key=_first_rank)


def _first_rank(lines):
    return min(
        ((row[3]["rank"],) for row in lines if row[1] == "message" and row[3]["type"] == "hello"), default=()
    )


def packed(nodes, job_folder):
    """The recordings in one small file, with this machine's paths and name replaced."""

    def opened(data):
        """A pickle gives its strings' lengths, so nothing can be replaced in one."""
        is_pickle = isinstance(data, dict) and data.get("$") == "bytes" and data["value"].startswith("gA")
        return {"$": "dump", "value": untrusted.decode(revived(data))} if is_pickle else data

    def shrunk(row):
        has_dump = row[1] == "call" or (row[1] == "message" and row[3]["type"] in ("dump", "stacks"))
        return [round(row[0], 6), *row[1:-1], opened(row[-1])] if has_dump else [round(row[0], 6), *row[1:]]

    kept = [[shrunk(row) for row in rows if not (row[1] == "call" and row[3] in _NOT_KEPT)] for rows in nodes]
    text = json.dumps(kept, separators=(",", ":"))
    places = {
        job_folder: "/work-dir",
        sys.prefix: "/env",
        Path(__file__).parents[2]: "/src",
        sys.base_prefix: "/env",
    }
    for path, neutral in places.items():
        text = re.sub(rf"(?<![\w/]){re.escape(str(path))}(?![\w-])", neutral, text)
    text = re.sub(r'/tmp/[^/"]+', "/scratch", text)
    text = re.sub(rf"(?<![\w/]){re.escape(socket.gethostname())}(?![\w/])", "node", text)
    return lzma.compress(text.encode(), preset=9 | lzma.PRESET_EXTREME)


def _about_more(calls, name, args):
    """The readings of a reader that takes one tuple, where they were about all of these items and more."""

    def items(given):
        return given[0]["value"] if len(given) == 1 and isinstance(given[0], dict) else None

    asked = items(args)
    others = ((items(json.loads(key[1])), found) for key, found in calls.items() if key[0] == name and asked)
    return sorted(
        (one for known, found in others if known and all(i in known for i in asked) for one in found),
        key=lambda one: one[0],
    )


class Replay(Agents):
    """The recorded job, shown to today's agents at the recorded ticks. Keywords replace recorded settings.

    The nodes meet anew in a store in memory. Their clocks are matched by their wall clocks.
    """

    def __init__(self, nodes, **settings):
        super().__init__()
        # The calls for which the recording had no answer.
        self.unanswered = []
        zero_ns = min(rows[0][2] for rows in nodes)
        for node, ((began_at, _, began_ns), (_, _, recorded), *rows) in enumerate(nodes):
            zero_at, calls, processes = began_at - (began_ns - zero_ns) / 1e9, defaultdict(list), {}
            self.settings = Settings(dir=NO_FOLDER, **revived(recorded) | settings)
            answer = self.with_store(node, partial(self._answer, node, calls))
            self.agents.append(agent := Agent(self.clock, self.settings, answer, zero_at, zero_ns, False))
            ticked_at = 0.0
            for at, kind, *seen in rows:
                if kind == "call":
                    calls[seen[1], json.dumps(seen[2])].append((seen[0], at, seen[3]))
                    continue
                # The agent looks in a tick whether a process is stopped, so it has to be so by then.
                ticked_at = at if kind == "tick" else ticked_at
                at = ticked_at - 1e-6 if kind == "process" and seen[1] == "stopped" else at
                self.clock.at(at - zero_at, partial(self._show, agent, processes, kind, seen))
            self.clock.at(rows[-1][0] - zero_at, agent.tick_on_if_ending)
        self.clock.run(10 + max(rows[-1][0] - rows[0][0] + (rows[0][2] - zero_ns) / 1e9 for rows in nodes))

    def _show(self, agent, processes, kind, seen):
        def process_of(pid):
            return processes.setdefault(pid, FakeProcess(pid, lambda: processes.get((pid, "stopped"), False)))

        if kind == "tick":
            agent.tick()
        elif kind == "process" and seen[1] in ("death", "lacked_memory"):
            setattr(process_of(seen[0]), seen[1], revived(seen[2]))
            agent.notice_deaths()
        elif kind == "process" and seen[1] == "queued_s":
            process_of(seen[0]).queued_s = seen[2]
        elif kind == "process":
            processes[seen[0], seen[1]] = seen[2]
        elif kind == "disconnect" and seen[0] is not None:
            agent.disconnect(seen[0], revived(seen[1]))
        elif kind == "message" and seen[0] is not None:
            agent.receive(seen[0], seen[1], revived(seen[2]))
        elif kind == "message" and seen[1]["type"] == "hello":
            # An abort would write to that file.
            agent.join(seen[1] | {"error_file": None}, lambda _: None, process_of(seen[1]["pid"]))

    def _answer(self, node, calls, function, *args):
        """The next recorded reading, which comes when it came; or else the last one."""
        agent, readings = self.agents[node], calls[function.__name__, json.dumps(plain(list(args)))]
        readings, now = readings or _about_more(calls, function.__name__, plain(list(args))), agent.now()
        coming = next((one for one in readings if now - _EARLIER_S <= one[0] <= now + _LATER_S), None)
        if not readings:
            self.unanswered.append(function.__name__)
            raise Unanswered(f"{function.__name__}{args} is not in the recording, so record the job anew")
        if coming and agent.is_in_background:
            agent.block(max(0.0, coming[1] - now))
        return revived((coming or min(readings, key=lambda one: abs(one[0] - now)))[2])


if __name__ == "__main__":
    print(Replay(read(sys.argv[1])).log())
