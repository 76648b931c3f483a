"""A rank's last dump, made into a file that torchfrtrace can read."""

import functools
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fr_otel.config import torch_switch
from fr_otel.model.errors import InputError
from fr_otel.model.record import Frame
from fr_otel.recorder import untrusted
from fr_otel.recorder.entries import MALFORMED
from fr_otel.runfolder import layout
from fr_otel.runfolder.writer import RunWriter
from fr_otel.scrub import scrub
from fr_otel.text import file_name

_TIMES = ("time_discovered_started_ns", "time_discovered_completed_ns")


class KeptDump(NamedTuple):
    rank: int
    recorder: str
    data: bytes
    # Entries from before this belong to an earlier attempt of the same process.
    since_ns: int
    # torch's name of each group, to its description and members.
    groups: Mapping[str, tuple[str, tuple[int, ...]]]
    # Call sites, by the time at which their op was issued.
    sites: Mapping[int, Frame]


def repaired(kept: KeptDump, environ: Mapping[str, str]) -> dict[str, Any]:
    top = untrusted.decode(kept.data)
    only_active = torch_switch(environ, "TORCH_INCLUDE_ONLY_ACTIVE", False)
    with_frames = torch_switch(environ, "TORCH_INCLUDE_STACK_TRACE", True)
    entries, clean = [], functools.cache(scrub)
    for entry in untrusted.entries(top):
        if entry["time_created_ns"] < kept.since_ns or (only_active and entry.get("retired")):
            continue
        # A dump that was taken past the GIL is JSON, which has no tuples and writes 0 for no time.
        entry["process_group"] = tuple(map(clean, entry["process_group"]))
        if "thread_name" in entry:
            entry["thread_name"] = clean(entry["thread_name"])
        entry.update({name: None for name in _TIMES if not entry.get(name)})
        if with_frames:
            site = kept.sites.get(entry["time_created_ns"])
            entry["frames"] = (
                [{"name": site.function, "filename": site.file, "line": site.line}] if site else []
            )
        entries.append(entry)
    used = {entry["process_group"][0] for entry in entries} | set(list(kept.groups)[:256])
    config = {name: found for name, found in (top.get("pg_config") or {}).items() if name}
    for name in sorted(used & kept.groups.keys()):
        desc, ranks = kept.groups[name]
        config[name] = {"name": name, "desc": desc, "ranks": str(list(ranks))}
    config = {name: {**found, "desc": clean(found.get("desc", ""))} for name, found in config.items()}
    return {**top, "entries": entries, "pg_config": config}


def keep(writer: RunWriter, kept: KeptDump, environ: Mapping[str, str]) -> None:
    path = writer.attempt / layout.DUMPS / file_name(kept.recorder) / f"rank_{kept.rank}"
    try:
        dump = repaired(kept, environ)
    except (InputError, *MALFORMED) as error:
        # While the job ran, only its new entries were loaded.
        raise InputError(f"the last dump of rank {kept.rank} is damaged, and was not kept") from error
    entries, earlier = dump["entries"], _frames_by_entry(path)
    # An agent that was restarted does not know the call sites of earlier ops.
    for entry in entries:
        if entry.get("frames") == []:
            entry["frames"] = earlier.get(entry["record_id"]) or []
    # Open ops alone are few by nature, and the latest are the ones that matter.
    only_active = torch_switch(environ, "TORCH_INCLUDE_ONLY_ACTIVE", False)
    if len(earlier) <= len(entries) or (entries and only_active):
        writer.write_capped(path, pickle.dumps(dump, 2))


def _frames_by_entry(path: Path) -> dict[int, Any]:
    """Returns the frames in the dump that was kept before, if there is one."""
    try:
        entries = untrusted.entries(untrusted.decode(path.read_bytes()))
        return {entry["record_id"]: entry.get("frames") for entry in entries}
    except (OSError, InputError, *MALFORMED):
        return {}
