"""A tick's verdict, weighed against what was told."""

from dataclasses import replace
from types import SimpleNamespace

from fr_otel.agent.failures import Failures
from fr_otel.agent.incident.findings import Finder
from fr_otel.model.snapshot import GroupView, RankState
from fr_otel.model.verdict import Verdict, VerdictKind
from tests.diagnosis.live import idle, job, op


def judged(now, told):
    return Finder(SimpleNamespace(over=False), Failures(strict=True)).find(now, told, 0.0).verdict


def test_a_culprit_keeps_its_name_while_a_rank_cannot_be_read():
    on_nccl = {"group": "1", "name": "recv", "backend": "nccl"}
    unread = idle(1, records=(op(1, peer=0, **on_nccl),), state=RankState.SILENT, records_current=False)
    ranks = idle(0), replace(unread, stack=()), idle(2, records=(op(1, 45.0, peer=1, **on_nccl),))
    now = job(*ranks, size=3, groups=[GroupView("1", "pp", "nccl", (0, 1, 2))])
    assert judged(now, None).kind is VerdictKind.UNKNOWN
    told = Verdict(VerdictKind.ABSENT, culprits=(0,))
    assert judged(now, told) == told
