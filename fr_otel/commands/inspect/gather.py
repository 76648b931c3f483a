"""One job's replies: from its agents on this host, and for its other ranks from the run's folder."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from fr_otel.commands.inspect.agents import Agent, NoAnswer, ask, fetch_other_nodes, folder_of, running_agents
from fr_otel.model.errors import InputError
from fr_otel.model.inspection import Question, Reply, Thread
from fr_otel.model.record import Status
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.runfolder.finder import find_attempts
from fr_otel.runfolder.reader import read_run
from fr_otel.sources.saved_run import choose_attempts
from fr_otel.text import duration, names_attempt, printable, ranks_in_words

_ONLY_LIVE = ("store", "profile")
_MOST_HOSTS = 8


@dataclass(slots=True)
class Findings:
    run: str
    attempt: str
    world_size: int
    replies: list[Reply] = field(default_factory=list)
    traces: dict[int, bytes] = field(default_factory=dict)
    # Ranks that were asked for and have no reply.
    missing: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _choose(within: str | None, run: str | None, attempt: str | None) -> list[Agent]:
    """Returns the agents of the one running job that is meant, or none."""
    agents = running_agents()
    if within is not None:
        root = os.path.realpath(within)
        agents = [a for a in agents if folder_of(a.card).resolve().is_relative_to(root)]
    jobs: dict[tuple[str, str], list[Agent]] = {}
    for agent in agents:
        if run in (None, agent.card.run) and names_attempt(attempt, agent.card.attempt):
            jobs.setdefault((agent.card.run, agent.card.attempt), []).append(agent)
    if len(jobs) > 1:
        rows = [f"  {name}  {folder_of(own[0].card)}" for (name, _), own in sorted(jobs.items())]
        raise InputError(
            "\n".join(["several jobs run here; name one with --run and --attempt, or give its folder", *rows])
        )
    return next(iter(jobs.values()), [])


def gather(
    question: Question, path: str | None, default_dir: str, run: str | None, wanted_attempt: str | None = None
) -> Findings:
    """Collects one job's replies. With a `path`, only jobs whose evidence goes there count."""
    agents = _choose(path, run, wanted_attempt)
    if agents:
        card = agents[0].card
        findings, attempt = Findings(card.run, card.attempt, card.world_size), folder_of(card)
    else:
        attempt = _saved_run(path or default_dir, run, wanted_attempt)
        job = read_run(attempt)
        findings = Findings(job.run or "", job.attempt or "", job.world_size or 0)
    wanted = range(findings.world_size) if question.ranks is None else question.ranks
    if beyond := [rank for rank in wanted if rank >= findings.world_size]:
        last = findings.world_size - 1
        raise InputError(f"run {findings.run} has no rank {beyond[0]}: its ranks are 0 to {last}")
    _ask_all(agents, question, findings)
    if question.what == "store" and findings.replies:
        return findings
    answered = {reply.snapshot.rank for reply in findings.replies}
    if others := [rank for rank in wanted if rank not in answered]:
        if question.what not in _ONLY_LIVE:
            fetch_other_nodes(str(attempt))
        _add_saved(attempt, question, others, findings)
    findings.replies = sorted(map(_with_last_stack, findings.replies), key=lambda reply: reply.snapshot.rank)
    return findings


def _saved_run(folder: str, run: str | None, attempt: str | None) -> Path:
    found = find_attempts(Path(folder), run) if os.path.isdir(folder) else []
    if not found:
        job = f"no job named {printable(run)}" if run else "no job with FR_OTEL=1"
        raise InputError(
            f"{job} runs on this host as this user, and {printable(folder)} holds no run\n"
            "a job can be inspected once it has called init_process_group; see also `fr-otel doctor`"
        )
    return choose_attempts(found, attempt)[-1].folder


def _ask_all(agents: Sequence[Agent], question: Question, findings: Findings) -> None:
    def one(agent: Agent) -> None:
        try:
            for reply, trace in ask(agent, question):
                findings.replies.append(reply)
                if trace:
                    findings.traces[reply.snapshot.rank] = trace
        except NoAnswer as why:
            findings.notes.append(f"the agent with pid {agent.card.pid} {why}")

    if question.what != "store":
        # At once, so that profiles cover the same seconds.
        with ThreadPoolExecutor(max(1, len(agents))) as pool:
            list(pool.map(one, agents))
        return
    # All ranks see one store.
    for agent in agents:
        one(agent)
        if listed := [reply for reply in findings.replies if reply.keys is not None]:
            findings.replies = listed
            return


def _add_saved(attempt: Path, question: Question, ranks: list[int], findings: Findings) -> None:
    try:
        job = read_run(attempt, question.what == "records")
    except (InputError, OSError):
        job = Job(())
    saved = {snapshot.rank: snapshot for snapshot in job.ranks}
    known = [saved[rank] for rank in ranks if rank in saved]
    if question.what in _ONLY_LIVE:
        findings.missing = ranks
        findings.notes += _where_to_go(known, f"{question.what} needs a running rank")
    else:
        findings.missing = [rank for rank in ranks if rank not in saved]
        findings.replies += (_saved_reply(snapshot, question) for snapshot in known)
        findings.notes += (*job.notes, *_where_to_go(known, "shown as last reported")) if known else ()
    if unknown := [rank for rank in ranks if rank not in saved]:
        findings.notes.append(
            f"{ranks_in_words(unknown)}: not on this host, nor in {printable(str(attempt.parent))}; "
            "run this command on the node in question"
        )


def _where_to_go(snapshots: Sequence[RankSnapshot], consequence: str) -> list[str]:
    by_host: dict[str | None, list[int]] = {}
    for snapshot in snapshots:
        by_host.setdefault(None if snapshot.ending else snapshot.host or "its node", []).append(snapshot.rank)
    notes = [
        f"{ranks_in_words(ranks)}: {consequence}; " + (f"run this command on {host}" if host else "ended")
        for host, ranks in by_host.items()
    ]
    more = len(notes) - _MOST_HOSTS
    return [*notes[:_MOST_HOSTS], f"and likewise on {more} more hosts"] if more > 0 else notes


def _saved_reply(snapshot: RankSnapshot, question: Question) -> Reply:
    done = [record for record in snapshot.records if record.status is not Status.OPEN]
    old = set(map(id, done[: max(0, len(done) - question.last)]))
    records = tuple(record for record in snapshot.records if id(record) not in old)
    lost = snapshot.state is RankState.LOST and snapshot.data_age_s
    note = f"its node last reported {duration(lost)} ago" if lost else None
    return Reply(replace(snapshot, records=records), "saved", note=note)


def _with_last_stack(reply: Reply) -> Reply:
    """Gives a rank that could not be asked its traceback, or the stack in which it last stood still."""
    snapshot = reply.snapshot
    frames = (snapshot.ending.traceback if snapshot.ending else ()) or snapshot.stack
    return reply if reply.threads or not frames else replace(reply, threads=(Thread("", frames, True),))
