"""Writes the run's folder, on a thread: a file system may hang."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from fr_otel import stderr
from fr_otel.agent.failures import Failures
from fr_otel.catalog import activity
from fr_otel.catalog.metric import Sample
from fr_otel.config import Settings
from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job
from fr_otel.runfolder.layout import AttemptHead, NodeReport
from fr_otel.runfolder.writer import OverCap, RunWriter
from fr_otel.text import printable

Task = Callable[[RunWriter], None]

_HUNG_S = 15.0
_RETRY_S = 3.0


class Update(NamedTuple):
    report: NodeReport
    # The packed reports of the nodes in `report.peers`.
    peers: Mapping[int, bytes]


class EvidenceWriter:
    """Holds the writes that are waiting. The loop adds to them, and its own thread does them."""

    def __init__(self, settings: Settings, agent: str, started_ns: int, failures: Failures) -> None:
        self._settings = settings
        self.agent = agent
        self._started_ns = started_ns
        self._changed = threading.Condition()
        self._update: Update | None = None
        self._tasks: dict[object, Task] = {}
        self._busy_since: float | None = None
        self._closed = self._withdraws = False
        self._losses = 0
        self._failures = failures
        # Tasks that have failed, and when they are tried again.
        self._failed: dict[object, Task] = {}
        self._retry_at = 0.0
        # They are done again if the folder is removed.
        self._done: dict[object, Task] = {}
        # The last write of the node's state has failed.
        self.failing = False
        self._name: tuple[str, str] | None = None
        self._writer: RunWriter | None = None
        self._thread = threading.Thread(target=self._run, name="fr-otel-evidence", daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        with self._changed:
            return self._update is None and self._busy_since is None

    def update(self, update: Update) -> None:
        with self._changed:
            self._update = update
            self._changed.notify()
            busy_s = time.monotonic() - (self._busy_since or time.monotonic())
        if busy_s > _HUNG_S + len(update.peers) / 20:
            self._fail("the file system does not answer")

    def add(self, key: object, task: Task) -> None:
        """Has the task run after the next update, unless a later one with the same key comes first."""
        with self._changed:
            self._tasks[key] = task

    def close(self, withdraws: bool = False) -> None:
        """Ends the writing.

        With `withdraws`, what was written is removed, since there has been no attempt.
        """
        with self._changed:
            self._closed, self._withdraws = True, withdraws
            self._changed.notify()
        self._thread.join(_RETRY_S if withdraws else 0.0)

    def samples(self) -> Iterator[Sample]:
        yield Sample(activity.EXPORT_FAILURES, (self.agent, "evidence"), self._losses)

    def _fail(self, cause: str) -> None:
        self._losses += 1
        stderr.say_once(
            f"cannot write evidence to {printable(self._settings.evidence_dir)} (FR_OTEL_DIR): {cause}. "
            "It is tried again; verdicts and telemetry continue",
            key="evidence",
        )

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._update or self._closed)
                update, self._update = self._update, None
                if update is None:
                    break
                tasks, self._tasks = self._tasks, {}
                self._busy_since = now = time.monotonic()
            self._failed = {key: task for key, task in self._failed.items() if key not in tasks}
            if now >= self._retry_at or update.report.finished:
                tasks, self._failed, self._retry_at = self._failed | tasks, {}, now + _RETRY_S
            writable = self._try(partial(self._keep, update))
            self.failing = not writable
            for key, task in tasks.items():
                done = writable and self._writer and self._try(partial(task, self._writer))
                self._failed.pop(key, None)
                (self._done if done else self._failed)[key] = task
            self._busy_since = None
        if self._withdraws and self._writer:
            self._try(self._writer.withdraw)

    def _try(self, work: Callable[[], None]) -> bool:
        """Does the work. Returns False if the file system has refused, which may pass."""
        try:
            work()
        except OSError as error:
            self._fail(printable(error.strerror or repr(error)))
            return isinstance(error, OverCap)
        except InputError as error:
            self._failures.add("receive", error)
        except Exception as error:
            self._failures.add("save", error)
        return True

    def _keep(self, update: Update) -> None:
        writer = self._open(update.report.job)
        try:
            self._try(partial(writer.write_peers, update.peers))
            writer.write_node(update.report)
        except FileNotFoundError:
            # The folder has been removed. It is made again at the next turn.
            self._writer, self._failed, self._done = None, self._done | self._failed, {}
            raise

    def _open(self, job: Job) -> RunWriter:
        name = job.run or "", job.attempt or ""
        if self._writer is None or name != self._name:
            settings, earlier = self._settings, self._writer
            head = AttemptHead(name[1], job.world_size or 0, self._started_ns)
            writer = RunWriter(settings.evidence_dir, name[0], head, self.agent, settings.max_mb * 1e6)
            writer.open(settings.keep_runs, settings.unix_group)
            self._writer, self._name = writer, name
            if earlier:
                earlier.withdraw()
        return self._writer
