"""Sorts the files under some paths into runs, dumps and logs, and makes one Job of them.

A run says the most, so it comes first. Otherwise the dumps are read, and the logs add to them.
Whatever might be evidence and is not used gets a note.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import BinaryIO

from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job
from fr_otel.runfolder import layout
from fr_otel.runfolder.listing import MOST_FILES
from fr_otel.sources import unused
from fr_otel.sources.archive import File, Unpacker, named_like_an_archive
from fr_otel.sources.dumps.folder import DumpFiles, is_dump
from fr_otel.sources.dumps.names import shape
from fr_otel.sources.inputs import Inputs, Request
from fr_otel.sources.logs import reader as logs
from fr_otel.sources.packed_run import UnpackedRuns, is_of_a_run
from fr_otel.sources.saved_run import NoSuchRun, read_saved_run
from fr_otel.sources.streams import READ_ERRORS, OverLimit, cause, stream_of
from fr_otel.text import printable


class _Pass:
    """What one pass over the files has found. Runs are unpacked and dumps parsed; logs are only listed."""

    def __init__(
        self, inputs: Inputs, names: Collection[str], history: bool, latest: int | None = None
    ) -> None:
        self.runs = UnpackedRuns(inputs.temporary_folder)
        self.dumps = DumpFiles(history, latest)
        # Each log's name, and that of the file on disk that holds it.
        self.logs: dict[str, str] = {}
        # Dumps that were not parsed, because there is a run.
        self.spare: list[str] = []
        unpacker = Unpacker(is_of_a_run)
        self.unread = unpacker.unread
        self.dumps.parse(self._dumps_among(inputs, unpacker, names))
        self.unread |= inputs.closed

    def _dumps_among(self, inputs: Inputs, unpacker: Unpacker, names: Collection[str]) -> Iterator[File]:
        for source, file in inputs.read(unpacker, names):
            if is_of_a_run(file):
                try:
                    self.runs.add(file)
                except READ_ERRORS as error:
                    self.unread[file.name] = f"cannot be unpacked ({cause(error)})"
            elif not is_dump(file) and logs.is_log(file.head):
                self.logs[file.name] = source
            elif not (self.runs.attempts or inputs.attempts):
                yield file
            elif is_dump(file):
                self.spare.append(file.name)


def read_inputs(inputs: Inputs, request: Request) -> Job:
    names: Collection[str] = inputs.files
    if inputs.attempts:
        names = [name for name in inputs.files if name in inputs.given or named_like_an_archive(name)]
        if not inputs.given and (job := _whole_run(inputs, request, bool(names))):
            return _beside_run(inputs, job, filter(unused.named_like_evidence, inputs.files), inputs.closed)
    elif inputs.cut:
        raise InputError(
            f"{inputs.shown} holds more than {MOST_FILES:,} files; name the folder with the evidence"
        )
    found = _Pass(inputs, names, request.history, _latest(inputs, names, request))
    if inputs.attempts or found.runs.attempts:
        job = read_saved_run(inputs, found.runs.attempts, request)
        packed = tuple(f"{name}/".removeprefix("./") for name in found.runs.attempts.values())
        others = [*found.dumps.names, *found.spare, *found.logs, *(file.name for file in inputs.piped)]
        others += filter(unused.named_like_evidence, inputs.files.keys() - set(names))
        return _beside_run(
            inputs, job, [name for name in others if not name.startswith(packed)], found.unread
        )
    if request.attempt is not None:
        raise InputError(f"--attempt is for a run's folder or Prometheus, and {inputs.shown} is neither")
    job = _dumps_and_logs(inputs, found, request)
    return replace(job, location=inputs.location or inputs.shown)


def _latest(inputs: Inputs, names: Collection[str], request: Request) -> int | None:
    """Returns each dump's share of the records that may be held."""
    if request.most_records is None:
        return None
    count = sum(is_dump(file) for _, file in inputs.read(Unpacker(is_of_a_run), names))
    return request.most_records // max(count, 1) + 1


def _whole_run(inputs: Inputs, request: Request, has_archives: bool) -> Job | None:
    """Reads the run on disk, unless archives beside it may have what it lacks. `top` calls this often."""
    try:
        job = read_saved_run(inputs, {}, request)
    except NoSuchRun:
        if has_archives:
            return None
        raise
    return None if has_archives and len(job.ranks) < (job.world_size or 0) else job


def _beside_run(inputs: Inputs, job: Job, others: Iterable[str], unread: dict[str, str]) -> Job:
    # An attempt that never got a node's report is not evidence of anything else.
    outside = [name for name in others if f"/{layout.ATTEMPT_PREFIX}" not in f"/{name}"]
    return unused.with_unread(unused.with_those_beside_run(job, outside), unread, inputs.given)


def _dumps_and_logs(inputs: Inputs, found: _Pass, request: Request) -> Job:
    dumps = found.dumps
    piped = [file for file in inputs.piped if not is_dump(file) and logs.is_log(file.head)]
    dumps.parse(file for file in inputs.piped if file not in piped)
    shapes = set(map(shape, dumps.names))
    dumps.problems |= {name: "is text, and not a dump" for name in found.logs if shape(name) in shapes}
    job = dumps.job(request.world_size, found.unread)
    problems = {n: why for n, why in dumps.telling_problems(inputs.given).items() if n not in found.unread}
    refusal = []
    if found.logs or piped:
        texts = _logs(inputs, found, piped, problems)
        try:
            job = logs.add_logs(job, texts) if job else logs.read_logs(texts, request.world_size)
        except InputError as error:
            if job or isinstance(error, OverLimit):
                raise
            refusal.append(str(error))
    in_run = [
        f"this is a part of the attempt {printable(str(path))}, which says more" for path in inputs.within
    ]
    if job is None:
        notes = unused.sentences(problems | found.unread)
        what = "no usable Flight Recorder dump" if notes else "no fr-otel run and no Flight Recorder dump"
        only_logs_given = refusal and not notes and inputs.given >= found.logs.keys()
        headline = [] if only_logs_given else [f"{what} in {inputs.shown}"]
        raise InputError("\n".join([*headline, *notes, *refusal, *in_run]))
    job = replace(job, run=request.run or job.run, notes=(*unused.sentences(problems), *job.notes, *in_run))
    return unused.with_unread(job, found.unread, inputs.given)


def _logs(
    inputs: Inputs, found: _Pass, piped: list[File], problems: dict[str, str]
) -> Iterator[tuple[str, BinaryIO]]:
    """Yields each log as a stream that ends where the file is damaged."""
    damaged: set[str] = set()

    def until_damaged(file: File) -> BinaryIO:
        def read(size: int) -> bytes:
            try:
                return b"" if file.name in damaged else file.stream.read1(size)  # type: ignore[attr-defined]
            except READ_ERRORS as error:
                damaged.add(file.name)
                problems[file.name] = f"is cut short or damaged ({cause(error)})"
                return b""

        return stream_of(read)

    for _, file in inputs.read(Unpacker(is_of_a_run), dict.fromkeys(found.logs.values())):
        if file.name in found.logs:
            yield file.name, until_damaged(file)
    for file in piped:
        yield file.name, until_damaged(file)
