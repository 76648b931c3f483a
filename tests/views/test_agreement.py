"""On random jobs, no part of the report or of `top` says anything else than the verdict does."""

import json
import math
import random
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from fr_otel.model.snapshot import RankState
from fr_otel.model.verdict import VerdictKind
from fr_otel.text import parse_rank_ranges
from fr_otel.views.overview import Overview
from fr_otel.views.rates import Rates
from fr_otel.views.report.page import render
from fr_otel.views.top import frame
from fr_otel.views.wait_tree import wait_tree, walk
from tests.harness.dumps import job_of
from tests.harness.sim import paces
from tests.harness.sim.draw import EVENTS, STALL_S, draw
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import CHANGES, HALTS, Fault
from tests.views import scenes

FAULTS = (*HALTS, *CHANGES, "skip", "swap", "network", "gpu")


def ranks_in(text):
    return set(parse_rank_ranges(re.sub(r"[^\d,:-]", "", text)))


class Page:
    """A report, read back from its HTML."""

    def __init__(self, view):
        html = render(view)
        data = re.search(r'id="timeline-data">(.*?)</script>', html)
        self.timeline = {row["rank"]: row for row in json.loads(data[1])["rows"]} if data else {}
        body = re.sub(r"<script.*?</script>|<input.*?>", "", html[html.index("<body") :], flags=re.S)
        self._root = ElementTree.fromstring(body.removesuffix("</html>\n"))
        self.tone = self._root.find("section").get("class")
        self.roles = [cell.get("class") for cell in self.all("verdict", "div/i")]

    def all(self, section, path):
        return self._root.findall(f"section[@id='{section}']//{path}")

    def rows(self, section):
        """The rows of the section's first table, as texts by their heads."""
        for table in self.all(section, "table")[:1]:
            heads, *rows = (["".join(cell.itertext()) for cell in row] for row in table.iter("tr"))
            yield from (dict(zip(heads, row, strict=True)) for row in rows)

    def having(self, *roles):
        return {rank for rank, role in enumerate(self.roles) if role in roles}


def check_roles(view, page):
    verdict = view.verdict
    named = verdict.out_of_step.ranks if view.message.title == "DESYNC" else verdict.culprits
    assert page.having("culprit") == set(named)
    assert page.having("suspect") == set(verdict.suspects) - set(verdict.culprits)
    assert page.having("waiting") == set(verdict.waiting) - page.having("culprit", "suspect")
    assert page.having("awaited") <= set(verdict.awaited)
    if view.message.title not in ("HEALTHY", "SLOW"):
        assert not page.having("running") and page.tone != "good"
    for row in page.rows("ranks"):
        assert row["Part"] == view.label(view.roles[int(row["Rank"])])
    assert {rank: row["role"] for rank, row in page.timeline.items()}.items() <= dict(
        enumerate(page.roles)
    ).items()
    coloured = {cell[0].tail for cell in page.all("work", "li[@class]")}
    assert not page.all("work", "li") or coloured == {f" rank {r}" for r in page.having("culprit", "costly")}


def check_waits(view, page):
    """The message, the Ranks table, the timeline and the graph have the same waits."""
    awaits = {int(row["Rank"]): ranks_in(row.get("Waits for", "")) for row in page.rows("ranks")}
    assert not any(rank in targets for rank, targets in awaits.items())
    for rank, target in view.verdict.waits_for:
        assert target in awaits[rank]
    said = " ".join(row.lines[0] for row in view.message.rows if row.label in ("others", "ranks"))
    for ranks, targets in re.findall(r"ranks? ([\d,:-]+) (?:may )?waits?(?: for ranks? ([\d,:-]+))?", said):
        assert all(awaits[rank] == ranks_in(targets) for rank in ranks_in(ranks)), said
    for rank, row in page.timeline.items():
        assert ranks_in(row["part"].partition(" for ")[2]) == awaits[rank]
    roots, left = wait_tree(view)
    boxes = [box for box, _ in walk(roots)]
    shown = [rank for box in boxes for rank in box.ranks] + left
    assert len(shown) == len(set(shown)) and set(shown) >= {*view.verdict.waiting, *view.verdict.culprits}
    assert [title.text.split("\n")[0] for title in page.all("graph", "title")] == [box.name for box in boxes]
    for box in boxes:
        needed = set().union(*(awaits[rank] for rank in box.ranks))
        assert {t for t in box.targets if t.ranks} == {other for other in boxes if needed & set(other.ranks)}
        assert all(box in other.targets for other in box.behind)
        assert not needed or ranks_in(box.lines[-1]) == needed


def check_ops(view, page):
    """The timeline, Groups and Collectives have the verdict's stalled ops, and no others."""
    verdict = view.verdict
    groups = {row["Group"]: row for row in page.rows("groups")}
    stalled = {key for key, row in groups.items() if row.get("State") in ("stalled", "waiting")}
    assert stalled == {stall.record.group for stall in verdict.stalls} & groups.keys()
    rows = list(page.rows("collectives")) if verdict.stalls else []
    assert len({tuple(row.values()) for row in rows}) == len(rows)
    for head, field in (("Waiting", "waiting"), ("Not entered", "absent")):
        listed = set().union(*(ranks_in(row.get(head, "")) for row in rows))
        assert listed == {rank for stall in verdict.stalls for rank in getattr(stall, field)}
    for stall in verdict.stalls:
        if (row := groups.get(stall.record.group)) and stall.absent:
            assert set(stall.absent) <= ranks_in(row["Waits for"])
            assert stall.record.peer is not None or f"#{stall.record.seq}: all" not in row.values()
    waiting = {rank for stall in verdict.stalls for rank in stall.waiting}
    for rank, row in page.timeline.items():
        assert row.get("says", "").startswith("waiting in") == (rank in waiting)
        assert "late" not in row or rank in verdict.culprits
        assert row.get("says") or not (verdict.stalls and row["role"] in ("culprit", "awaited"))


def check_top(view, page):
    text = "\n".join(frame(view, Rates({}), 400, None, False, ""))
    assert view.message.headline[:200] in text
    cells = re.search(r"^RANKS .*\n *0 (.*)", text, re.M)[1].replace(" ", "")
    assert {rank for rank, mark in enumerate(cells) if mark == "X"} == page.having("culprit")
    assert {rank for rank, mark in enumerate(cells) if mark == "w"} == page.having("waiting")
    tree = text.partition("WHO WAITS FOR WHOM")[2]
    for title in page.all("graph", "title")[:20]:
        name, *lines = title.text.split("\n")
        assert f"{name}  {', '.join(lines)}"[:200] in tree


def check(job):
    view = Overview(job)
    page = Page(view)
    for part in (check_roles, check_waits, check_ops, check_top):
        part(view, page)
    return view.verdict


def seeds(quick, more):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.extended) for seed in range(quick, more))]


@pytest.mark.parametrize("seed", seeds(len(EVENTS), 100))
def test_the_views_of_a_live_job_agree(seed, tmp_path):
    case = draw(seed)
    live = (case if seed % 3 == 2 else replace(case, per_node=8)).live(tmp_path)
    for moment in (1, STALL_S + 4, STALL_S + 7):
        for agent in live.run(moment).agents:
            check(agent.job)


@pytest.mark.parametrize("seed", seeds(2 * len(FAULTS), 300))
def test_the_views_of_a_hang_agree_also_with_ranks_left_out(seed):
    rng = random.Random(seed)
    layout = Layout(rng.choice((1, 2)), rng.choice((1, 2, 3)), rng.choice((2, 3)), steps=3)
    kinds = [FAULTS[seed % len(FAULTS)], *rng.sample(FAULTS, seed % 4 == 3)]
    ranks = rng.sample(range(layout.size), len(kinds))
    faults = tuple(Fault(kind, rank, rng.random()) for kind, rank in zip(kinds, ranks, strict=True))
    played = Simulated(layout, faults, rng.choice(("gloo", "nccl")))
    some = sorted(rng.sample(range(layout.size), math.ceil(0.7 * layout.size)))
    check(played.job())
    check(played.job(ranks=some, partial=rng.random() < 0.5))
    check(job_of({rank: played.dump(rank) for rank in some}, history=True))


@pytest.mark.parametrize("layout", ["ddp", "tp_dp", "1f1b"])
def test_the_views_of_a_slow_job_agree(layout):
    verdict = check(scenes.paced(paces.Run(layout, 8, 20, extra=paces.adds(0.5, 5, where="compute"))))
    assert (verdict.kind, verdict.culprits) == (VerdictKind.STRAGGLER, (5,))
    assert set(verdict.waiting) == set(range(8)) - {5}


@pytest.mark.parametrize(
    ("pairs", "red", "words"),
    [
        ([(1, 0), (1, 2)], ["node-1"] * 2, "2 cut off"),
        ([(1, 2)], [], "4 at a dead link"),
        ([(0, 2), (0, 3), (1, 2), (1, 3)], [], "ranks 4-7"),
    ],
    ids=["host", "pair", "sides"],
)
def test_dead_links_are_drawn_and_only_a_host_at_fault_is_red(pairs, red, words):
    view = Overview(job := scenes.dead_links(*pairs))
    assert check(job).links.count == len(pairs)
    page = Page(view)
    assert [wire.text for wire in page.all("links", "span[@class='wire']")].count("dead for 45 s") == len(
        pairs
    )
    assert [end[0].text for end in page.all("links", "span[@class='end culprit']")] == red
    assert words in render(view) and "no rank is seen to be absent" not in render(view)


def test_a_culprit_in_another_world_is_shown_as_a_process_and_never_as_a_rank():
    view = Overview(scenes.two_worlds({0, 1}))
    page, culprit = Page(view), "pid 7002 on node-0"
    (root,), _ = wait_tree(view)
    assert (root.name, root.lines[0]) == (culprit, "at fault, in another world")
    assert [(box.name, box.targets) for box in root.behind] == [
        ("rank 0", [root]),
        ("pid 7001 on node-0", [root]),
    ]
    assert f"rank 0 waits for {culprit}" in view.message.text()
    assert [row["Waits for"] for part in ("ranks", "groups") for row in page.rows(part)] == [culprit] * 2
    assert "".join(page.all("stacks", "summary")[0].itertext()).startswith(
        f"{culprit} of another world, in load"
    )
    assert page.roles == ["waiting"] and "no rank is seen to be absent" not in render(view)
    check_top(view, page)


def test_processes_of_another_world_wait_behind_a_culprit_of_this_one():
    (root,), _ = wait_tree(Overview(scenes.two_worlds({1, 2})))
    assert [root.name, *(box.name for box in root.behind)] == [
        "rank 0",
        "pid 7001 on node-0",
        "pid 7002 on node-0",
    ]


def test_a_killed_world_still_shows_whom_its_ranks_waited_for():
    job = scenes.two_worlds({0, 1})
    view = Overview(replace(job, ranks=(replace(job.ranks[0], state=RankState.LOST),)))
    assert view.awaits(0) == "for pid 7002 on node-0"
    assert "No data" not in next(Page(view).rows("collectives"))
