"""Makes a Job of dump files as people have them: any names, any nesting, other files about."""

import io
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job
from fr_otel.recorder import untrusted
from fr_otel.sources.archive import File
from fr_otel.sources.dumps import names as dump_names
from fr_otel.sources.dumps.groups import ranks_in
from fr_otel.sources.dumps.job import build_job, stated_world_size
from fr_otel.sources.dumps.parse import Dump
from fr_otel.sources.dumps.worker import parse_all
from fr_otel.sources.streams import HEAD, READ_ERRORS, cause
from fr_otel.text import printable

_TOO_LARGE = f"is larger than the limit of {untrusted.MOST_BYTES >> 20} MiB"


class _Found(NamedTuple):
    name: str
    modified_s: float | None
    dump: Dump


def is_dump(file: File) -> bool:
    return untrusted.could_be_a_dump(file.head) and untrusted.mentions_dump_keys(file.head)


def _read(file: File) -> bytes | str:
    """Returns a file's bytes, or why it is not worth parsing. Checkpoints and data lie beside dumps."""
    if (file.size or 0) > untrusted.MOST_BYTES:
        return _TOO_LARGE
    if not file.head:
        return "is empty"
    short = len(file.head) < HEAD and dump_names.named_like_a_dump(file.name)
    if not (is_dump(file) or (short and untrusted.could_be_a_dump(file.head))):
        return f"{untrusted.NOT_A_DUMP}, nor a log"
    try:
        if file.size is not None:
            return file.stream.read(file.size)
        data = io.BytesIO()
        while data.tell() <= untrusted.MOST_BYTES and (part := file.stream.read(1 << 20)):
            data.write(part)
        return _TOO_LARGE if data.tell() > untrusted.MOST_BYTES else data.getvalue()
    except READ_ERRORS as error:
        return f"is cut short or damaged ({cause(error)})"
    except MemoryError:
        return "is too large for the memory that this process may use"


@lru_cache(maxsize=1 << 14)
def _members(ranks: str) -> frozenset[int]:
    return frozenset(ranks_in(ranks))


def _fits(dump: Dump, rank: int) -> bool:
    """Whether the dump can be this rank's, which lists only the groups that it is in."""
    return all(rank in (_members(ranks) or (rank,)) for name, (_, ranks) in dump.groups.items() if name)


class DumpFiles:
    """Holds the dumps that are parsed so far, and what is wrong with each of the other files."""

    def __init__(self, history: bool, latest: int | None) -> None:
        self._latest = latest
        self._history = history
        self._found: list[_Found] = []
        # By name, each with the end of a sentence.
        self.problems: dict[str, str] = {}
        # The names among those that are dumps by their content.
        self._damaged: set[str] = set()

    @property
    def names(self) -> list[str]:
        return [found.name for found in self._found]

    def parse(self, files: Iterable[File]) -> None:
        for (name, modified_s), dump in parse_all(self._contents(files), self._history, self._latest):
            if isinstance(dump, str):
                self.problems[name] = dump
                # Many a manifest has a version and entries, of another kind.
                if not dump.startswith((untrusted.NOT_A_DUMP, "is damaged: its")):
                    self._damaged.add(name)
            else:
                self._found.append(_Found(name, modified_s, dump))

    def _contents(self, files: Iterable[File]) -> Iterator[tuple[tuple[str, float | None], bytes]]:
        for file in files:
            data = _read(file)
            if isinstance(data, str):
                self.problems[file.name] = data
                if is_dump(file):
                    self._damaged.add(file.name)
            else:
                yield (file.name, file.modified_s), data

    def telling_problems(self, given: Collection[str]) -> dict[str, str]:
        """Returns the problems of files that might have been dumps, or that the user has named."""
        shapes = set(map(dump_names.shape, self.names))
        return {
            name: problem
            for name, problem in self.problems.items()
            if name in given
            or name in self._damaged
            or dump_names.shape(name) in shapes
            or dump_names.named_like_a_dump(name)
        }

    def job(self, world_size: int | None, unread: Collection[str]) -> Job | None:
        """Makes the Job, or None if no dump is usable. A dump that is left out joins the `problems`."""
        found = sorted(self._found, key=lambda one: one.name)
        sizes = [stated_world_size(one.dump) for one in found]
        rank_of = dump_names.choose_rule(
            [one.name for one in found],
            lambda i, rank: _fits(found[i].dump, rank) and rank < (sizes[i] or world_size or rank + 1),
        )
        odd = [one.name for one in found if not dump_names.is_plain(rank_of, one.name)]
        notes = [f"unusual names: {printable(name)} is taken for rank {rank_of(name)}" for name in odd[-1:]]
        shapes = set(map(dump_names.shape, self.names))
        broken = [n for n in {*self.problems, *unread} - set(self.names) if dump_names.shape(n) in shapes]
        by_rank: dict[int, list[_Found]] = {}
        for one in found:
            rank = rank_of(one.name)
            if rank is None:
                self.problems[one.name] = "is a dump with no rank in its name, such as rank_3"
            elif not _fits(one.dump, rank):
                self.problems[one.name] = f"was left out: rank {rank} is not in the groups that it lists"
            elif _is_new(by_rank.setdefault(rank, []), rank, one, notes):
                by_rank[rank].append(one)
        if not by_rank:
            return None
        job = build_job(
            {rank: [one.dump for one in own] for rank, own in by_rank.items()},
            world_size=world_size,
            at_least=max((rank_of(name) or 0 for name in broken), default=-1) + 1,
            written_s={rank: at for rank, own in by_rank.items() if (at := own[0].modified_s)},
        )
        hosts = dump_names.hosts({rank: own[0].name for rank, own in by_rank.items()})
        ranks = tuple(replace(rank, host=hosts.get(rank.rank)) for rank in job.ranks)
        # A rank that is missing may be in a dump that could not be placed.
        unplaced = len(ranks) < (job.world_size or 0) and any(one.name in self.problems for one in found)
        return replace(job, ranks=ranks, notes=(*notes, *job.notes), partial=job.partial or unplaced)


def _is_new(own: list[_Found], rank: int, new: _Found, notes: list[str]) -> bool:
    """Whether a further file of a rank is of another recorder. Two that conflict are an error."""

    def on_gloo(dump: Dump) -> bool:
        return dump.old_gloo or any(item.entry.backend == "gloo" for item in dump.items[:1])

    def content(dump: Dump) -> object:
        return dump.statuses, [(item.entry.start_ns, item.seq, item.status) for item in dump.items]

    for other in own:
        both = f"{printable(other.name)} and {printable(new.name)} are both dumps of rank {rank}"
        if content(other.dump) == content(new.dump):
            notes.append(f"{both}; they say the same")
            return False
        if on_gloo(other.dump) == on_gloo(new.dump) and not (other.dump.empty or new.dump.empty):
            raise InputError(f"{both}, and they differ\nkeep one dump for each rank, all from the same hang")
    return True
