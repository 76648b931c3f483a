"""What `fr-otel inspect --json` prints."""

from collections.abc import Mapping
from typing import Any

from fr_otel.commands.inspect.gather import Findings
from fr_otel.model.inspection import Reply
from fr_otel.model.record import Record


def _record(record: Record) -> dict[str, Any]:
    payload = record.payload
    return {
        "op": record.name,
        "group": record.group,
        "seq": record.seq or None,
        "peer": record.peer,
        "state": record.status.value,
        "start_ns": record.start_ns,
        "duration_seconds": None if record.duration_ns is None else record.duration_ns / 1e9,
        "duration_source": record.source.value,
        "waited_seconds": record.age_s,
        "input_shapes": payload.input_shapes,
        "output_shapes": payload.output_shapes,
        "dtypes": payload.input_dtypes or payload.output_dtypes,
        "bytes": payload.size_bytes,
        "step": record.step,
        "site": record.site and record.site.as_json(),
        "error": record.error,
    }


def _content(what: str, reply: Reply, files: Mapping[int, str]) -> dict[str, Any]:
    snapshot = reply.snapshot
    if what == "stacks":
        threads = [
            {"name": t.name or None, "training": t.training, "frames": [f.as_json() for f in t.frames]}
            for t in reply.threads
        ]
        return {"threads": threads}
    if what == "records":
        return {"records": list(map(_record, snapshot.records))}
    if what == "groups":
        groups = [
            {"group": g.key, "desc": g.desc, "backend": g.backend, "ranks": g.ranks, "entered": g.entered}
            for g in snapshot.groups
        ]
        return {"groups": groups}
    if what == "counters":
        counters = [
            {
                "counter": c.name,
                "active": c.active,
                "active_seconds": c.active_s,
                "calls": c.calls,
                "total_seconds": c.total_s,
                "max_seconds": c.max_s,
            }
            for c in snapshot.counters
        ]
        return {"counters": counters}
    return {"keys": reply.keys} if what == "store" else {"file": files.get(snapshot.rank)}


def as_json(what: str, findings: Findings, files: Mapping[int, str]) -> dict[str, Any]:
    """Returns the replies as plain data. `files` says where each rank's profile was written."""
    return {
        "run": findings.run,
        "attempt": findings.attempt,
        "world_size": findings.world_size,
        "ranks": [
            {
                "rank": reply.snapshot.rank,
                "state": reply.snapshot.state.value,
                "host": reply.snapshot.host,
                "pid": reply.snapshot.pid,
                "source": reply.source,
                "note": reply.note,
                **_content(what, reply, files),
            }
            for reply in findings.replies
        ],
        "missing": findings.missing,
        "notes": findings.notes,
    }
