"""How the agents of different worlds find and hear each other, on a clock that the test moves."""

import gzip
import json
import random
from dataclasses import replace

import pytest

from fr_otel.agent.cluster.posts import beat_key
from fr_otel.agent.worlds.exchange import Turn, WorldExchange, number_of
from fr_otel.agent.worlds.places import WorldsFolder
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.model.record import Frame, Record, Status
from fr_otel.model.snapshot import Ending, GroupView, Job, RankSnapshot, RankState, Sharing
from tests.harness.crowd import Clock, FakeOutside, MemoryStore


class Host(FakeOutside):
    """It has a socket folder of its own, and none of its processes has a port."""

    def __init__(self, clock, store, folder):
        super().__init__(clock, store, False)
        self.folder = folder

    def call(self, function, *args):
        if function.__name__ == "folders_of_worlds":
            return [WorldsFolder(self.folder), *function(*args)[1:]]
        return function((), 0) if function.__name__ == "ports_of" else super().call(function, *args)


class Scene:
    def __init__(self, folder):
        self.folder, self.clock, self.store = folder, Clock(), MemoryStore()
        self.agents = {}

    def turn(self, job, host=None, last=False):
        """Returns the job with the worlds that its agent then knows."""
        host = host or job.ranks[0].host
        outside = Host(self.clock, self.store, self.folder / f".{host}")
        agent = self.agents.setdefault(job.ranks[0].pid, WorldExchange(str(self.folder), True, outside))
        self.clock.now += 0.5
        agent.turn(Turn(job, True, job.ranks, 0, "train.py", 1.0, last))
        return replace(job, others=agent.others)

    def meet(self, *jobs, **where):
        return [[self.turn(job, **where) for job in jobs] for _ in range(2)][-1]


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for name in ("SLURM_JOB_ID", "RAY_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    return Scene(tmp_path)


def world(number, run=None, still_s=50.0, shares=False):
    """Where two share a group, member 0 waits in it for member 1."""
    view = GroupView(
        "w", "weights", "gloo", entered=4 - number, shared=Sharing("w", number, 2, "store", 29500)
    )
    wait = Record("w", "broadcast", 4, status=Status.OPEN, backend="gloo", age_s=still_s)
    rank = RankSnapshot(
        0,
        RankState.RUNNING,
        f"host{number}",
        100 + number,
        groups=(view,) * shares,
        records=(wait,) * (shares and not number),
        stack=(Frame("serve", "/job/main.py", 3),),
        quiet_s=still_s,
        idle_s=still_s,
    )
    return Job((rank,), 1, run or f"run-{number}", f"1-{number}")


def pids(job):
    return [rank.pid for other in job.others if not other.unheard for rank in other.ranks]


def test_worlds_that_share_a_group_meet_in_its_store_and_get_one_token(scene):
    one, other = scene.meet(world(0, shares=True), world(1, shares=True))
    assert (pids(one), pids(other)) == ([101], [100])
    first, second = (agent.tokens["w"] for agent in scene.agents.values())
    assert first == second and first


def test_worlds_of_one_name_meet_in_the_evidence_folder_only_once_one_stands_still(scene):
    moving = [world(number, "rl", still_s=0.1) for number in (0, 1)]
    assert [pids(job) for job in scene.meet(*moving)] == [[], []]
    assert not list(scene.folder.rglob("beat-*"))
    assert [pids(job) for job in scene.meet(world(0, "rl"), moving[1])] == [[101], [100]]


@pytest.mark.parametrize(("variable", "host"), [("SLURM_JOB_ID", None), ("RAY_JOB_ID", "one")])
def test_the_worlds_of_one_job_meet_whatever_their_names(scene, monkeypatch, variable, host):
    monkeypatch.setenv(variable, "42")
    assert [pids(job) for job in scene.meet(world(0), world(1), host=host)] == [[101], [100]]


def test_other_jobs_on_the_host_are_no_worlds_of_the_run(scene):
    assert [job.others for job in scene.meet(world(0, "a"), world(1, "b"), host="one")] == [(), ()]


def test_a_world_that_falls_silent_is_unheard_and_one_that_has_ended_is_not(scene):
    waiting, other = world(0, shares=True), world(1, shares=True)
    scene.meet(other, waiting)
    scene.clock.now += 60
    assert diagnose(scene.turn(waiting)).activity == "moving"
    gone = replace(
        other.ranks[0], state=RankState.CRASHED, ending=Ending(1, 1, exception="KeyError: 'secret'")
    )
    scene.turn(replace(other, ranks=(gone,)), last=True)
    scene.turn(waiting)
    scene.clock.now += 60
    assert diagnose(scene.turn(waiting)).proof == "exited"
    assert not any(b"secret" in gzip.decompress(v) for k, v in scene.store.items() if "beat" in k)


def test_a_world_that_gets_its_final_name_is_still_one_world(scene):
    waiting, other = world(0, shares=True), world(1, shares=True)
    scene.meet(waiting, other)
    found, _ = scene.meet(waiting, replace(other, attempt="1-final"))
    assert [known.attempt for known in found.others] == ["1-final"]


def test_a_store_that_does_not_answer_blames_nobody(scene):
    waiting = world(0, shares=True)
    scene.meet(waiting, world(1, shares=True))
    scene.store.state = "silent"
    scene.clock.now += 60
    assert not diagnose(scene.turn(waiting)).alarming


def garbled(value, draw):
    if draw.random() < 0.05:
        return draw.choice(
            [-1, 0, 1, 1 << 62, 1e18, "", "w", "\x1b[2J", "dumped", "lost", "failed", [], None]
        )
    if isinstance(value, dict):
        return {name: garbled(item, draw) for name, item in value.items() if draw.random() > 0.03}
    return (
        [garbled(item, draw) for item in value * draw.choice([1, 1, 2])] if isinstance(value, list) else value
    )


def test_no_value_in_the_store_breaks_the_verdict_or_blames_a_rank_of_ours(scene):
    waiting, other = world(0, shares=True), world(1, shares=True)
    scene.meet(waiting, other)
    key = f"fr_otel/worlds/{beat_key(number_of(other))}"
    post, draw, heard = json.loads(gzip.decompress(scene.store[key])), random.Random(0), set()
    for _ in range(200):
        fresh = garbled(post, draw) if draw.random() < 0.95 else None
        fresh = {**fresh, "written_ns": int(scene.clock.now * 1e9)} if isinstance(fresh, dict) else fresh
        scene.store[key] = gzip.compress(json.dumps(fresh).encode()) if fresh else draw.randbytes(40)
        job = scene.turn(waiting)
        found = as_json(job, diagnose(job))
        assert found["culprits"] == [] and "\x1b" not in found["message"]
        heard.add(job.others)
    assert len(heard) > 10
