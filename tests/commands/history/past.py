"""Past attempts, written as an agent writes them."""

import json
import time
from dataclasses import replace

import pytest

from fr_otel.commands.cli.main import main
from fr_otel.model.verdict import Cause, Domain, Stall, Verdict, VerdictKind
from fr_otel.runfolder.layout import AttemptHead, NodeReport, SavedVerdict
from fr_otel.runfolder.writer import RunWriter
from tests.diagnosis.live import ended, idle, job, op

DAY_AGO_S = int(time.time()) - 86400
GPU, LINK = Cause("gpu_error", Domain.MACHINE), Cause("link", Domain.NETWORK)
BUG, LOADER = Cause("exception", Domain.CODE), Cause("data_loading", Domain.DATA)
KILLED, RAISED = {"signal": "SIGTERM"}, {"exit_code": 1, "exception": "ValueError: bad batch"}


def ns(after_s):
    return int((DAY_AGO_S + after_s) * 1e9)


def hang(at_s, culprits=(), cause=None, kind=VerdictKind.ABSENT):
    """Told 30 s after the last progress."""
    verdict = Verdict(kind, culprits=culprits, stalls=(Stall(op(6, 30.0), (0,), culprits),), cause=cause)
    return SavedVerdict(ns(at_s), verdict, ("STALL  run",))


def told(at_s, word, kind, culprits=(), cause=None):
    return SavedVerdict(ns(at_s), Verdict(kind, culprits=culprits, cause=cause), (f"{word}  run",))


def cleared(at_s):
    return told(at_s, "CLEARED", VerdictKind.HEALTHY)


def attempt(
    root, run, start_s, end_s, *messages, number=1, ending=None, finished=True, unix_group=None, **report
):
    """Four ranks on node-0 and node-1, each of which keeps every message. Returns the last one's writer."""
    for node in (1, 0):
        agent = f"node-{node}/{node}"
        writer = RunWriter(str(root), run, AttemptHead(f"{number}-ab", 4, ns(start_s)), agent, 1e6)
        writer.open(1000, unix_group)
        ranks = [idle(rank) for rank in (2 * node, 2 * node + 1)]
        if finished:
            ranks = [ended(rank, **ending or {}) for rank in ranks]
            ranks = [replace(rank, ending=replace(rank.ending, at_ns=ns(end_s))) for rank in ranks]
        seen = replace(job(*ranks), run=run, attempt=f"{number}-ab")
        writer.write_node(NodeReport(agent, f"node-{node}", seen, ns(end_s), finished=finished, **report))
        for message in messages:
            writer.write_verdict(message)
    return writer


def command(capsys, *arguments, status=0):
    """Its output, parsed if it is JSON, and its stderr."""
    with pytest.raises(SystemExit) as left:
        main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    assert left.value.code == status, err
    return json.loads(out) if "--json" in arguments else out, err


def pick(rows, *fields):
    return [tuple(row[field] for field in fields) for row in rows]
