"""One cell of the fault matrix: a real job with a fault, what was said of it, and whether that is right."""

import contextlib
import re
import signal
from dataclasses import dataclass
from pathlib import Path

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.errors import InputError
from fr_otel.model.verdict import Verdict
from fr_otel.runfolder import files, layout
from fr_otel.runfolder.finder import find_attempts
from fr_otel.sources.load import load_job
from tests.harness.jobs import SPREAD, STALL_SECONDS

WORKLOADS = ("ddp", "fsdp2", "tp_dp", "pipeline", "moe")
KINDS = {
    "sleep": ("absent",),
    "gil": ("unresponsive",),
    "stop": ("unresponsive",),
    "kill": ("crashed",),
    "exception": ("crashed",),
    # The rank's next op takes the skipped one's number if it is on the same group, and closes a cycle if not.
    "skip": ("mismatch", "deadlock"),
    "wrong_op": ("mismatch",),
    "wrong_shape": ("mismatch",),
    "opposite_order": ("deadlock",),
    "no_init": ("absent",),
}
INIT_SECONDS = 4 * STALL_SECONDS
HEADLINE = r"fr-otel: (STALL|CRASH|UNKNOWN|SLOW)  "


@dataclass(frozen=True)
class Case:
    workload: str
    fault: str
    culprits: tuple[int, ...] = (2,)
    nodes: int = 1
    # What ends a job that hangs: "cancel" (SIGTERM to the launchers), "kill" (SIGKILL to all) or "timeout".
    end: str = "cancel"

    def __str__(self):
        ranks = "+".join(map(str, self.culprits))
        return f"{self.workload}-{self.fault}-rank{ranks}-{self.nodes}node-{self.end}"

    def is_right(self, verdict):
        if verdict.kind.value not in KINDS[self.fault]:
            return False
        return verdict.culprits == self.culprits

    def innocents(self, verdict):
        return set() if self.is_right(verdict) else set(verdict.culprits) - set(self.culprits)


@dataclass(frozen=True)
class Outcome:
    # The first name that the job's log was told, and what `fr-otel diagnose` says then and after the end.
    told: Verdict
    live: Verdict
    ended: Verdict
    # Named in any message or verdict.
    innocents: set[int]
    text: str
    messages: int
    # From the fault to the message, less the threshold if the job hung.
    delay_s: float


def verdict_of(folder):
    return diagnose(load_job(str(folder)))


def read_verdicts(folder):
    """What the log was told of the newest attempt, in order."""
    paths = [files.listed(attempt.folder / layout.VERDICTS) for attempt in find_attempts(folder)[-1:]]
    return [files.load(path, layout.SavedVerdict)[0] for listed in paths for path in listed]


def alarm_of(job):
    """The verdict of the job's folder, once that shows trouble."""

    def alarm():
        with contextlib.suppress(InputError):
            return (found := verdict_of(job.dir)).alarming and found

    return job.until(alarm, "the trouble in the run's folder")


def play(launch, case):
    # A job that dies in its first seconds is gone before its agents have started.
    dies = case.fault in ("kill", "exception", "wrong_shape") and (case.nodes > 1 or SPREAD)
    job = launch(
        case.workload,
        fault=case.fault,
        culprit=list(map(str, case.culprits)),
        nodes=case.nodes,
        args=[f"--timeout={4 * STALL_SECONDS}"] if case.end == "timeout" else [],
        env={
            "FR_OTEL_INIT_SECONDS": INIT_SECONDS if case.fault == "no_init" else 120,
            # A stopped rank outlasts SIGTERM.
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 2,
            "HELD_AT_START": 1 if dies else None,
        },
    )
    if dies:
        job.until(
            lambda: job.output.count("evidence in") >= (4 if SPREAD else case.nodes), "every node's agent"
        )
        job.tell("begin")
    struck_s = float(job.wait_for(r"fault on rank \d+ at ([\d.]+)")[1])
    job.wait_for(HEADLINE, timeout=60)

    # A node whose only rank never starts has no agent, and so no folder.
    folder = job.dir if job.dir.exists() or not SPREAD else Path(job.wait_for(r"saved in (\S+)/")[1])

    def told():
        return [saved for saved in read_verdicts(folder) if saved.verdict.alarming]

    # A node may speak before it has heard the others. It then names nobody, and the name follows.
    with contextlib.suppress(AssertionError):
        job.until(lambda: any(saved.verdict.culprits for saved in told()), "a name", timeout=20)
    messages = job.until(told, "the verdict in the run's folder")
    first = next((saved for saved in messages if saved.verdict.culprits), messages[0])
    live = verdict_of(folder)
    if case.end == "kill":
        job.kill()
    # A culprit with a launcher of its own meets no timeout. A scheduler ends it when the others have failed.
    outlasts = case.end == "timeout" and SPREAD
    if outlasts:
        others = [launcher for rank, launcher in enumerate(job.launchers) if rank not in case.culprits]
        job.until(lambda: all(launcher.poll() is not None for launcher in others), "the timeout")
    for launcher in job.launchers if case.end == "cancel" or outlasts else ():
        if launcher.poll() is None:
            launcher.send_signal(signal.SIGTERM)
    job.wait()
    job.until(lambda: not job.agents(), "the agents' end")
    late_s = first.time_ns / 1e9 - struck_s
    threshold_s = INIT_SECONDS if case.fault == "no_init" else STALL_SECONDS
    return Outcome(
        first.verdict,
        live,
        verdict_of(folder),
        set().union(*(case.innocents(v) for v in (live, verdict_of(folder), *(m.verdict for m in told())))),
        "\n".join(job.said),
        len(re.findall(HEADLINE, job.output)),
        late_s - threshold_s if "no progress for" in first.lines[0] else late_s,
    )
