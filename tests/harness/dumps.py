"""Dumps in torch's formats, made up from single entries."""

import json
import pickle

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.sources.dumps.job import build_job
from fr_otel.sources.dumps.parse import parse_dump
from tests.harness.sim.engine import START_NS


def entry(name="nccl:all_reduce", seq=1, done=True, *, group=("0", "default_pg"), sizes=((8,),), **fields):
    old_gloo = name.startswith("gloo") and fields.pop("old", True)
    return {
        "pg_id": int(group[0]) if group[0].isdigit() else 1,
        "process_group": group,
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "op_id": seq,
        "profiling_name": name,
        "time_created_ns": START_NS + seq * 1000,
        "input_sizes": [list(shape) for shape in sizes],
        "input_dtypes": ["Float"] * len(sizes),
        "output_sizes": [list(shape) for shape in sizes],
        "output_dtypes": ["Float"] * len(sizes),
        "state": "completed" if done and not old_gloo else "scheduled",
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": START_NS + seq * 1000 + 500 if done and not old_gloo else None,
        "retired": done,
        "timeout_ms": 600_000,
        "is_p2p": "send" in name or "recv" in name,
        **fields,
    }


def history(count, name="nccl:all_reduce", **fields):
    return [entry(name, seq, **fields) for seq in range(1, count + 1)]


def dump(entries, groups, *, first_id=0, active_only=False):
    """`groups` is a world size, or name -> (description, members); None for gloo's, with subgroups."""
    entries = [{"record_id": first_id + index, **raw} for index, raw in enumerate(entries)]
    status = {}
    for raw in entries:
        found = status.setdefault(
            str(raw["pg_id"]),
            {"last_enqueued_collective": -1, "last_started_collective": -1, "last_completed_collective": -1},
        )
        p2p = raw["is_p2p"] or (raw["profiling_name"].endswith(":coalesced") and raw["p2p_seq_id"])
        found["last_enqueued_collective"] = raw["p2p_seq_id"] if p2p else raw["collective_seq_id"]
        if raw["retired"]:
            found["last_completed_collective"] = found["last_enqueued_collective"]
    if isinstance(groups, int) and entries and entries[0]["profiling_name"].startswith("gloo"):
        groups = {"": ("", range(groups))}
    elif isinstance(groups, int):
        groups = {"0": ("default_pg", range(groups))}
    return {
        "version": "2.10",
        "comm_lib_version": "",
        "pg_config": {
            name: {"name": name, "desc": desc, "ranks": str(list(members))}
            for name, (desc, members) in (groups or {"": ("", ())}).items()
        },
        "pg_status": status,
        "entries": [raw for raw in entries if not (active_only and raw["state"] == "completed")],
    }


def hang(size=4, culprit=2, name="nccl:all_reduce", **options):
    """Everyone but the culprit waits in the sixth op."""
    return {
        rank: dump([entry(name, seq, seq < 6) for seq in range(1, 6 + (rank != culprit))], size, **options)
        for rank in range(size)
    }


def as_json(made):
    """With the differences of torch's JSON form."""
    made = dict(made)
    made["pg_status"] = {i: {k: str(v) for k, v in status.items()} for i, status in made["pg_status"].items()}
    entries = [
        {k: v or 0 if k.startswith("time_") else v for k, v in e.items() if k != "frames"}
        for e in made.pop("entries")
    ]
    return json.dumps({**made, "entries": entries} if entries else made, sort_keys=True).encode()


def write(folder, dumps, name="comm_lib_trace_rank_{}", encode=pickle.dumps):
    for rank, made in dumps.items():
        path = folder / name.format(rank, node=rank // 2)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(made))
    return folder


def job_of(dumps, history=False, **options):
    """The reader without its files and its child process."""
    return build_job(
        {rank: [parse_dump(pickle.dumps(made), history)] for rank, made in dumps.items()}, **options
    )


def answer(dumps, **options):
    verdict = diagnose(job_of(dumps, **options))
    return verdict.kind.value, list(verdict.culprits)
