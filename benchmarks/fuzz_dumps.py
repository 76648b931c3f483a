"""Fuzzes everything between a folder of dumps and the printed verdict, under a memory cap.

python -m benchmarks.fuzz_dumps [--seconds 600] [--seed 0] [--only CASE]

A finding is any exception but InputError, a case that takes over 10 s of CPU, or a control character in the
text. Each case comes from its number alone, so `--only` repeats it.
"""

import copy
import io
import json
import pickle
import random
import tarfile
import tempfile
import zipfile
from pathlib import Path

from benchmarks.fuzzing import campaign
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.messages.verdict_words import explain
from fr_otel.model.errors import InputError
from fr_otel.sources.load import load_job
from tests.harness import dumps
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import Fault

VALUES = (
    *(
        None,
        True,
        False,
        0,
        1,
        2,
        3,
        -1,
        -2,
        2**31,
        2**63,
        2**64,
        10**400,
        0.5,
        1e308,
        float("nan"),
        float("inf"),
    ),
    *(
        "",
        "0",
        "1",
        "-1",
        "²",
        "\x1b[2J",
        "\ud800",
        "x" * 5000,
        "default_pg",
        "completed",
        "1.4",
        "2.1",
        "gloo",
        "nccl",
    ),
    *("[]", "[0]", "[1, 0]", "[0, 0]", "[0, 1000000]", "[99999999999]", "[,]", "[01]", "__import__('os')"),
    *(
        "nccl:coalesced",
        "nccl:ALLGATHER_coalesced",
        "nccl:send 0->9",
        "nccl:recv 0<-?",
        "nccl:send 1->1",
        "gloo:all_gather",
    ),
    *(
        "nccl:new_group",
        "nccl:init_process_group",
        "nccl:send",
        "hccl:",
        [],
        {},
        [[]],
        [[0]],
        [[-1]],
        [[2**62] * 64],
    ),
    *(("", ""), ("0", "nccl"), ("0", "default_pg"), ("9", "x"), b"bytes"),
)
OPCODES = [
    bytes([code]) for code in b"()]}0123.NRabcdehjlqrstuBCX\x81\x85\x86\x8e\x8f\x90\x91\x93\x94\x95\x96\x97Q"
]


def seed_set(rng):
    layout = Layout(rng.randint(1, 2), rng.randint(1, 2), 2, rng.random() < 0.3, steps=2)
    kind = rng.choice(["sleep", "skip", "swap", "wrong_shape", "network"])
    cluster = Simulated(
        layout, (Fault(kind, rng.randrange(layout.size), rng.random()),), rng.choice(["gloo", "nccl"])
    )
    options = {"ring": rng.choice([3, 2000]), "active_only": rng.random() < 0.3}
    return {rank: cluster.dump(rank, **options) for rank in range(layout.size) if rng.random() < 0.9}


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate_values(rng, made):
    for _ in range(rng.randint(1, 3)):
        found = list(places(made))
        holder, key = rng.choice(found)
        value = copy.deepcopy(rng.choice(VALUES))
        choice = rng.random()
        if choice < 0.15:
            del holder[key]
        elif choice < 0.35 and isinstance(key, str):
            for other, other_key in found:
                if other_key == key:
                    other[key] = value
        elif choice < 0.6 and type(holder[key]) is int:
            holder[key] += rng.choice([-2, -1, 1, 5])
        else:
            alike = [item for item in VALUES if type(item) is type(holder[key])]
            holder[key] = copy.deepcopy(rng.choice(alike)) if alike and choice < 0.85 else value
        if not made:
            return


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        choice = rng.random()
        if choice < 0.1:
            del data[at:]
        elif choice < 0.5:
            data[at : at + 1] = rng.randbytes(1)
        elif choice < 0.8:
            data[at:at] = rng.choice(OPCODES) * rng.choice([1, 1, 3, 100_000]) + rng.choice(
                [b"", b"\xff\xff\xff\x7f"]
            )
        else:
            data[at : at + rng.randint(1, 60)] = data[rng.randrange(len(data) + 1) :][:40]
    return bytes(data)


def packed(rng, files):
    buffer = io.BytesIO()
    if rng.random() < 0.5:
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    else:
        with tarfile.open(fileobj=buffer, mode=rng.choice(["w", "w", "w:gz", "w:xz", "w:bz2"])) as archive:
            for name, data in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return mutate_bytes(rng, buffer.getvalue())


def make_job(rng, folder):
    made = seed_set(rng) or dumps.hang()
    history = rng.random() < 0.3
    if rng.random() < 0.9:
        # Well-formed pickles of odd values need no child process, and go many times as fast without.
        for rank in rng.sample(sorted(made), rng.randint(1, min(2, len(made)))):
            mutate_values(rng, made[rank])
        return dumps.job_of(made, history)
    encode = rng.choice([dumps.as_json, pickle.dumps, lambda value: pickle.dumps(value, 2)])
    name = rng.choice(
        ["rank_{}", "node{0}/trace_{0}.json", "\x1b[1m_{}", "rank_{}_host7", "r{}000", "rank_{}.gz"]
    )
    files = {name.format(rank): encode(value) for rank, value in made.items()}
    files = {name: mutate_bytes(rng, data) if rng.random() < 0.4 else data for name, data in files.items()}
    archived = rng.random() < 0.4
    for name, data in ({"archive": packed(rng, files)} if archived else files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return load_job(str(folder / "archive" if archived else folder), history=history)


def run_case(number):
    with tempfile.TemporaryDirectory() as folder:
        try:
            job = make_job(random.Random(number), Path(folder))
        except InputError:
            return "refused"
    verdict = diagnose(job)
    json.dumps(as_json(job, verdict), allow_nan=False)
    if not all(line.isprintable() for line in explain(job, verdict).lines()):
        raise AssertionError("a control character got through")
    return verdict.kind.value


if __name__ == "__main__":
    campaign(run_case, __doc__)
