"""Gives each process its global rank, from the best source that numbers them all."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fr_otel.commands.attach.discovery import Process
from fr_otel.sources.stacks.spy import Look
from fr_otel.text import MOST_RANKS

_GUESSED = "the ranks' numbers could not be read, so they are counted in the order of the pids: go by the pid"
_LOCAL = "the ranks are numbered within this host, which is right only if the job has no other"


class Numbering(NamedTuple):
    # By pid.
    ranks: dict[int, int]
    # None where nothing states it.
    world_size: int | None
    note: str | None = None


def _whole(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 8 else None


def _as_lightning_does(processes: Sequence[Process]) -> list[int | None]:
    """Numbers the ranks as Lightning does, whose first rank has no LOCAL_RANK and starts the others."""
    node = max(_whole(process.environ, "NODE_RANK") or 0 for process in processes)
    parents = {process.parent for process in processes}
    local = [0 if p.pid in parents else _whole(p.environ, "LOCAL_RANK") for p in processes]
    return [None if rank is None else node * len(processes) + rank for rank in local]


def number(processes: Sequence[Process], looks: Mapping[int, Look], by_nccl: Mapping[int, int]) -> Numbering:
    """Returns each process's rank. `by_nccl` has those of the largest communicator that RAS lists."""
    seen = [looks[process.pid] for process in processes]
    stated = [_whole(process.environ, "WORLD_SIZE") for process in processes]
    stated += [look.world_size for look in seen]
    sources: tuple[tuple[Sequence[int | None], Sequence[int | None], str | None], ...] = (
        ([p.place.rank for p in processes], [p.place.world_size for p in processes], None),
        ([by_nccl.get(process.pid) for process in processes], stated, None),
        (_as_lightning_does(processes), stated, None),
        ([look.rank for look in seen], stated, None),
        ([look.spawn_index for look in seen], stated, _LOCAL),
        (range(len(processes)), stated, _GUESSED),
    )
    for numbers, sizes, note in sources:
        known = [rank for rank in numbers if rank is not None and rank < MOST_RANKS]
        if len(set(known)) == len(processes):
            size = next((size for size in sizes if size and max(known) < size <= MOST_RANKS), None)
            ranks = {process.pid: rank for process, rank in zip(processes, known, strict=True)}
            return Numbering(ranks, size, None if note is _LOCAL and size == len(known) else note)
    raise AssertionError("the last source numbers any processes")
