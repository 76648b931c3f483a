"""Random jobs. Each is written out as a Python file, since the agent reads the job's source."""

import math
import random
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

from fr_otel.model.record import Frame
from tests.harness.sim import program
from tests.harness.sim.engine import play
from tests.harness.sim.live import Live
from tests.harness.sim.program import MOVING, STILL, Layout, Program

STALL_S, ABORT_S, PAUSE_S = 8.0, 14.0, 20.0
# Longer than any limit but the op's own.
LONG_S = 24.0
DECLARED_S = 16.0

# What happens once in a job. In the first two groups the job ends by itself.
MOVES = ("calm", "works", "evaluates", "declares")
RESUMES = ("naps", "wakes_late", "link_flaps")
HALTS = ("halts", "overstays", "spins", "sticks")
DIVERGES = ("skips", "adds", "differs")
ENDS = ("raises", "dies", "leaves")
CUTS = ("loses_a_host", "loses_a_pair", "is_split")
HANGS = (*HALTS, *DIVERGES, *ENDS, *CUTS, "is_cut_off")
EVENTS = (*MOVES, *RESUMES, *HANGS)

_PAIR = Layout(dp=2)
_SITE = "/env/lib/python3.11/site-packages"
PLAIN = {
    "folder": "job",
    "event": "stage_two",
    "block": "stage_one",
    "flag": "width",
    "error": "BadBatch",
    "text": "bad batch",
    "inside": (),
}
# Names that suggest what is not so.
MISLEADING = {
    "folder": ("streaming", "datasets", "checkpoint", "distributed", "multiprocessing"),
    "event": ("save_checkpoint", "all_reduce", "barrier", "load_batch", "wait", "evaluate", "compile"),
    "block": ("rank0_only", "broadcast", "on_main_process", "acquire_lock"),
    "flag": ("lora_rank", "is_master", "leader_count", "num_groups"),
    "error": ("SocketTimeoutError", "ConnectionResetError", "DistTimeout"),
    "text": ("Timeout on reading data from socket", "Connection reset by peer", "timed out"),
    "inside": (
        (Frame("_write_files_from_queue", f"{_SITE}/torch/distributed/checkpoint/filesystem.py", 380),),
        (Frame("_get_data", f"{_SITE}/torch/utils/data/dataloader.py", 1400),),
        (Frame("read", f"{_SITE}/aiohttp/streams.py", 430),),
    ),
}

_PARTS = {
    "layers": [
        "for _ in range(2):",
        "    yield Work(0.05, 'kernel')",
        "    yield Op('all_gather', near, (128,))",
    ],
    "buckets": [
        "for size in (1000, 300):",
        "    yield Work(0.05, 'kernel')",
        "    yield Op('all_reduce', far, (size,), blocks=False)",
        "yield Wait()",
    ],
    "pipeline": [
        "place = line.index(me.rank)",
        "if place:",
        "    yield Op('recv', along, peer=line[place - 1])",
        "yield Work(0.03, 'kernel')",
        "if place + 1 < len(line):",
        "    yield Op('send', along, peer=line[place + 1])",
    ],
    "experts": ["yield Op('all_to_all', far, (10 + me.rank,))"],
    "sometimes": ["if step % 2:", "    yield Op('broadcast', near, (4,))"],
    "loads": ["yield Work(0.1, 'read')"],
    "rests": ["yield Work(0.1, 'sleep')"],
    "logs": ["if me.rank == 0:", "    yield Work(0.05, 'write')"],
}
_BESIDE = {
    # Another thread's ops go on, whatever the training thread does.
    "heartbeat": ["yield Spawn(heartbeat)"],
    "idle_recv": ["yield Spawn(listen)"],
    "old_failure": [
        "try:",
        "    yield Op('all_reduce', 'probe', fails_after_s=0.2)",
        "except RuntimeError:",
        "    pass",
    ],
}
_SCRIPT = """
class {error}(Exception):
    pass

class cfg:
    {flag} = 8

def heartbeat(me):
    for _ in range(30):
        yield Work(2.0, 'sleep')
        yield Op('all_reduce', 'heartbeat', (1,))

def listen(me):
    yield Op('recv', 'control', peer=(me.rank + 1) % me.size)

def {event}(me):
    yield Work(0.01)
{deed}

def {block}(me, group, odd):
    if cfg.{flag} > 0:
        yield Work(0.02, 'kernel')
        if not (odd and {skips}):
            yield Op('reduce_scatter', group, (32,)) if not (odd and {differs}) else {other}

def main(me):
    near, far, along = (
        name if name in me.groups else 'default_pg' for name in ('mesh_tp', 'mesh_dp', 'mesh_pp')
    )
    line = me.groups[along]
{beside}
    for step in range({steps}):
        yield Step()
        odd = step == {step} and me.rank in {ranks}
{before}
        if {condition}:
            yield from {event}(me)
        yield from {block}(me, {group}, odd)
{after}
        yield Op('all_reduce', 'default_pg', (1,))
        yield Sync()
"""


@dataclass(frozen=True)
class Case:
    """One job: its mesh, the parts of its step, and what happens at `step` on `ranks`."""

    event: str
    layout: Layout = _PAIR
    backend: str = "gloo"
    parts: tuple[str, ...] = ("buckets",)
    place: int = 0
    group: str = "far"
    step: int = 3
    ranks: tuple[int, ...] = (1,)
    # The ways in which those ranks spend the time, one after another.
    ways: tuple[str, ...] = ("compute",)
    # Keys of _BESIDE, and kinds of background.
    beside: tuple[str, ...] = ()
    names: tuple = ()
    per_node: int = 8
    late_s: float = 0.0
    lost: float = 0.0
    numbers: tuple[int, ...] | None = None
    blind: tuple[str, ...] = ()
    store: bool = True
    # For how long a link that comes back is dead.
    outage_s: float = STALL_S + 4
    seed: int = 0

    @property
    def wakes_after_s(self):
        return ABORT_S + self.seed % 7 / 4

    @property
    def cut(self):
        """The ranks on the two sides of the dead links. `ranks` are those of a node, or of half the nodes."""
        if self.event == "loses_a_pair":
            return self.ranks, tuple((rank + self.per_node) % self.layout.size for rank in self.ranks)
        rest = tuple(rank for rank in range(self.layout.size) if rank not in self.ranks)
        return (self.ranks, rest) if self.event in (*CUTS, "link_flaps") else ()

    def _deed(self, names):
        def spend(seconds, more=""):
            each_s = "inf" if seconds == math.inf else f"({seconds}) / {len(self.ways)}"
            return [f"yield Work({each_s}, {how!r}, INSIDE{more})" for how in self.ways]

        return {
            "works": spend(LONG_S),
            # The others have shorter shares, and then all issue an op that the job has never had.
            "evaluates": [
                *spend(f"{LONG_S} if me.rank in {self.ranks} else 1"),
                "yield Op('all_gather', shape=(3,))",
            ],
            "declares": spend(DECLARED_S - 1, f", {DECLARED_S}")[:1],
            "naps": spend(STALL_S + 3),
            # It goes on at about the moment when the abort is ordered.
            "wakes_late": spend(self.wakes_after_s),
            "halts": spend(math.inf),
            "overstays": spend(math.inf, f", {DECLARED_S}"),
            "spins": spend(math.inf),
            "sticks": ["yield Work(inf, 'kernel')", "yield Sync()"],
            "adds": ["yield Op('all_gather', shape=(3,))", "yield Sync()"],
            "raises": ["yield Sync()", f"raise {names['error']}({names['text']!r})"],
            "dies": ["yield Sync()", "raise Killed"],
            "leaves": ["yield Sync()", "raise SystemExit"],
            **dict.fromkeys((*CUTS, "is_cut_off"), ("yield Op('all_reduce', shape=(5,), transfer_s=inf)",)),
            "link_flaps": [f"yield Op('all_reduce', shape=(5,), transfer_s={self.outage_s})"],
        }.get(self.event, [])

    def source(self):
        def indented(depth, blocks):
            return "\n".join("    " * depth + line for block in blocks for line in block)

        names, parts = PLAIN | dict(self.names), [_PARTS[part] for part in self.parts]
        others = ("Op('broadcast', group, (32,))", "Op('reduce_scatter', group, (7,))")
        for_all = self.cut or self.event in ("evaluates", "is_cut_off")
        return _SCRIPT.format(
            **names,
            deed=indented(1, [self._deed(names)]),
            skips=self.event == "skips",
            differs=self.event == "differs",
            other=others[self.seed % 2],
            beside=indented(1, [_BESIDE[name] for name in self.beside if name in _BESIDE]),
            steps=self.step + (40 if self.event in ("wakes_late", "link_flaps") else 4),
            step=self.step,
            ranks=self.ranks,
            condition=f"step == {self.step}" if for_all else "odd",
            group=self.group,
            before=indented(2, parts[: self.place]),
            after=indented(2, parts[self.place :]),
        )

    def trace(self, folder):
        names, source = PLAIN | dict(self.names), self.source()
        path = Path(folder, f"{zlib.crc32(source.encode()):08x}", names["folder"], "train.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        scope = {**vars(program), "inf": math.inf, "INSIDE": names["inside"]}
        exec(compile(source, str(path), "exec"), scope)
        background = tuple(name for name in self.beside if name not in _BESIDE)
        faulty = frozenset(() if self.event in ("calm", "is_cut_off", *CUTS[1:]) else self.ranks)
        layout = replace(self.layout, more=("heartbeat", "control", "probe"))
        return play(Program(layout, scope["main"], background, faulty, self.cut), self.backend, self.numbers)

    def live(self, folder):
        return Live(
            self.trace(folder),
            self.per_node,
            late_s=self.late_s,
            lost=self.lost,
            blind=self.blind,
            seed=self.seed,
            store=self.store,
            stall_seconds=STALL_S,
            abort_seconds=ABORT_S,
            pause_seconds=PAUSE_S,
            idle_groups=("control",),
        )


def misleading_names(rng):
    return tuple((kind, rng.choice(names)) for kind, names in MISLEADING.items() if rng.random() < 0.7)


def draw(seed, events=EVENTS, most_ranks=6):
    """The events come in turn, so that a few seeds have them all."""
    rng, event = random.Random(f"{seed} {events}"), events[seed % len(events)]
    layouts = [Layout(tp, pp, dp) for tp in (1, 2) for pp in (1, 2, 3) for dp in (1, 2, 3, 4)]
    layout = rng.choice([layout for layout in layouts if 1 < layout.size <= most_ranks])
    backend = "nccl" if event == "sticks" else rng.choice(("gloo", "nccl"))
    # Ranks that make the same mistake could outvote the others.
    count = 1 if event in (*DIVERGES, *ENDS, "sticks") else rng.choice((1, 1, rng.randrange(1, layout.size)))
    moves = event in ("works", "evaluates", "spins")
    ways = rng.sample(MOVING if moves else STILL, rng.choice((1, 2)) if event == "works" else 1)
    # A job that is stopped cannot declare anything, and one that is suspended is no wait.
    ways = ["sleep"] if ways == ["stop"] and event in ("declares", "overstays") else ways
    beside = [name for name in ("logger", "monitor") if rng.random() < 0.4]
    beside += (
        ["proxy"] if backend == "nccl" else [n for n in ("idle_recv", "old_failure") if rng.random() < 0.3]
    )
    # The simulated thread would go on in a rank that holds the GIL, is stopped or has ended.
    goes_on = event in ENDS or event in DIVERGES or {"gil", "stop"} & set(ways)
    # The hook does not say which thread issues ops, so one that polls beside a heartbeat passes for moving.
    beside += ["heartbeat"] * (
        backend == "gloo" and not goes_on and "poll" not in ways and rng.random() < 0.25
    )
    parts = tuple(rng.sample(sorted(_PARTS), rng.randint(1, 3)))
    case = Case(
        event,
        layout,
        backend,
        parts,
        rng.randint(0, len(parts)),
        rng.choice(("near", "far")),
        rng.randint(2, 5),
        tuple(sorted(rng.sample(range(layout.size), count))),
        tuple(ways),
        tuple(beside),
        misleading_names(rng) if rng.random() < 0.5 else (),
        rng.choice((layout.size, -(-layout.size // 2), -(-layout.size // 3))),
        rng.choice((0.0, 0.5)),
        rng.choice((0.0, 0.1)),
        seed=seed,
    )
    return _on_enough_nodes(case, rng) if event in (*CUTS, "link_flaps") else case


def _on_enough_nodes(case, rng):
    """It takes three nodes to tell a host from a pair, and four to tell two sides from a host."""
    layout, per_node = rng.choice(((Layout(dp=4), 1), (Layout(2, 2, 1), 1), (Layout(tp=2, dp=3), 2)))
    if case.event == "is_split":
        return replace(case, layout=Layout(dp=4), per_node=1, ranks=rng.choice(((0, 1), (1, 2))))
    first = rng.randrange(0, layout.size, per_node)
    return replace(case, layout=layout, per_node=per_node, ranks=tuple(range(first, first + per_node)))
