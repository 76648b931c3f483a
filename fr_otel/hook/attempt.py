"""One rank's part in one attempt: which agent it reports to, under which names, and its default group."""

import contextlib
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fr_otel import config
from fr_otel.hook import introduction
from fr_otel.hook.link import Connector
from fr_otel.hook.spawn import Spawner
from fr_otel.hook.store import Agreement, Identity, Proposal, propose
from fr_otel.hook.torch.state import environment
from fr_otel.launchers import Place
from fr_otel.scrub import names_a_secret
from fr_otel.text import file_name
from fr_otel.wire import Message

# The variables that an agent reads, beside the secrets that it hides.
_OF_THE_AGENT = re.compile(
    r"^(FR_OTEL|OTEL|GRPC|SSL_CERT|TORCH_INCLUDE|NCCL_RAS)_|(_PROXY|_CA_BUNDLE)$|^TRACEPARENT$",
    re.I,
)
_FOLDER = re.compile(r"attempt-(\d{1,9})-(.*)")
_LISTING_S = 0.5
_AGREEMENT_S = 1.0
# A node that runs writes to its attempt's folder more often than this.
_LIVE_S = 15.0


@dataclass(frozen=True, slots=True)
class Options:
    # Settings from code, as variables; they outrank the environment.
    overrides: Mapping[str, str] = field(default_factory=dict)
    # Starts a pipeline in this process and connects to it. None: the node's agent.
    in_process: Callable[[config.Settings], Connector] | None = None


@dataclass(slots=True)
class World:
    """Where the default group stands. The thread that makes groups changes it, and the hook reports it."""

    # How often the rank has entered init_process_group in this attempt.
    inits: int = 0
    # The last of those calls has returned.
    is_ready: bool = False
    destroyed_ns: int = 0
    changed_at: float = field(default_factory=time.monotonic)
    # Where the ranks meet, and how long they wait for each other there.
    point: str = ""
    timeout_s: float | None = None

    def remake(self, point: str) -> None:
        """The rank enters init_process_group again. The job keeps its id, which follows a # in the point."""
        self.inits, self.is_ready, self.destroyed_ns = self.inits + 1, False, 0
        self.point, self.changed_at = point + "".join(self.point.partition("#")[1:]), time.monotonic()


def _folder(settings: config.Settings) -> str:
    with contextlib.suppress(OSError):  # The working folder may have been removed.
        return settings.evidence_dir
    return ""


def _agents_view(options: Options) -> tuple[config.Settings, list[str], set[tuple[str, str]]]:
    """Returns the settings and their problems, and all that an agent would take over if it started now."""
    environ = {os.fsdecode(name): os.fsdecode(value) for name, value in environment().items()}
    environ.update(options.overrides)
    settings, problems = config.load(environ)
    view = {pair for pair in environ.items() if _OF_THE_AGENT.search(pair[0]) or names_a_secret(pair[0])}
    return settings, problems, {*view, ("folders", f"{_folder(settings)} {settings.discovery_dir}")}


@functools.cache
def variables_at_import() -> set[tuple[str, str]]:
    return _agents_view(Options())[2]


def read_settings(options: Options) -> tuple[config.Settings, list[str], list[tuple[str, str]]]:
    """Returns the settings and their problems, and what has changed for an agent since the import."""
    settings, problems, view = _agents_view(options)
    return settings, problems, sorted(view ^ variables_at_import())


def _born_s() -> float:
    """When this process started, by the wall clock."""
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b") ")[2].split()[19])
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK") if ticks else 0.0
    return time.time() - age_s


@functools.cache
def _attempts_before(run_folder: str, own_hash: str) -> int:
    """The last number that earlier launches have left in the run's folder, if that answers in time."""
    numbers = [0]

    def is_earlier(path: str, its_hash: str) -> bool:
        with contextlib.suppress(OSError):
            # Another node of this launch may have started before this process.
            if its_hash == own_hash and os.stat(f"{path}/nodes").st_mtime > _born_s() - _LIVE_S:
                return False
            return os.stat(f"{path}/attempt.json").st_mtime < _born_s()
        return False

    def look() -> None:
        with contextlib.suppress(OSError):
            found = filter(None, map(_FOLDER.fullmatch, os.listdir(run_folder)))
            numbers.extend(int(one[1]) for one in found if is_earlier(f"{run_folder}/{one[0]}", one[2]))

    thread = threading.Thread(target=look, name="fr-otel-folder", daemon=True)
    thread.start()
    thread.join(_LISTING_S)
    return max(numbers)


class Attempt:
    """Holds the hello, the way to the agent, and the attempt's id once that is known."""

    def __init__(
        self,
        options: Options,
        settings: config.Settings,
        changes: list[tuple[str, str]],
        place: Place,
        point: str,
        run: str | None,
        before: "Attempt | None" = None,
        resumes: bool = False,
    ) -> None:
        """`changes` are those to the agent's variables since the import.

        `before` is this process's last attempt. With `resumes` that one goes on, after fr_otel.stop().
        """
        assert place.rank is not None and place.world_size is not None
        self.settings, self.changes, self.place = settings, changes, place
        self.world: World = World(before.world.inits if before and resumes else 1, point=point)
        # How many attempts this process has been in before.
        self.count: int = before.count + (not resumes) if before else 0
        self.hello: Message = introduction.introduce(place, point, run, self.count)
        own_hash = self.hello["attempt"]
        restarts = max(place.restarts, before.number - before.count - 1 if before else 0)
        if run and not before:
            # srun starts all nodes at once, so there an older folder with this hash is an earlier launch's.
            shared = "" if "slurm.step.id" in place.attributes else own_hash
            restarts = max(restarts, _attempts_before(f"{_folder(settings)}/{file_name(run)}", shared))
        self.proposal = Proposal(run, place.rank, place.world_size, self.count, restarts)
        self.hello["attempt"] = f"{self.proposal.number}-{own_hash}"
        self.hello["skipped_attempts"] = before.hello["skipped_attempts"] + before.is_skipped if before else 0
        self.agreement: Agreement | None = None
        # Where no other rank needs to be asked.
        self._known_identity: Identity | None = before.identity if before and resumes else None
        self.first_key: str = before.first_key if before else self.hello["node_key"]
        self.spawner: Spawner | None = None
        if options.in_process:
            self.connector = options.in_process(settings)
        else:
            self.connector = self.spawner = Spawner(
                self.hello["node_key"],
                introduction.digest(changes)[:4],
                settings.agent_python,
                options.overrides,
                self.first_key if self.count else "",
            )

    def agree(self, store: Any, wake: Callable[[], None]) -> None:
        """Settles the attempt's id with the other ranks. `wake` is called whenever that changes."""
        if self.proposal.world_size == 1:
            self._known_identity = propose(self.proposal)
        elif store is not None:
            self.agreement = Agreement(store, self.proposal, wake)
            # A client serves one call at a time, and the job's next may wait there for as long as it hangs.
            self.agreement.settled.wait(_AGREEMENT_S)

    def has_settings(self, changes: list[tuple[str, str]]) -> bool:
        return not any("OTEL" in name for name, _ in set(changes) ^ set(self.changes))

    @property
    def identity(self) -> Identity | None:
        return (self.agreement and self.agreement.identity) or self._known_identity

    @property
    def number(self) -> int:
        return int(self.identity.attempt.partition("-")[0]) if self.identity else self.proposal.number

    @property
    def is_skipped(self) -> bool:
        """Whether no agent has heard of it, because those of earlier attempts are still at work."""
        return self.spawner is not None and self.spawner.waits_for_slot
