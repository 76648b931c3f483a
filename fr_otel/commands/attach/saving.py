"""Saves one node's view as a run's folder, which `fr-otel diagnose` joins with those of the other nodes."""

import hashlib
import os
import socket
import sys
import time
from dataclasses import replace

from fr_otel.commands.attach.discovery import LocalJob, job_key
from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job
from fr_otel.runfolder import files
from fr_otel.runfolder.layout import AttemptHead, NodeReport, Peer
from fr_otel.runfolder.writer import RunWriter
from fr_otel.text import printable


def save(job: Job, local: LocalJob, root: str) -> Job:
    """Saves this node's view in place of its earlier one. All nodes of a job derive the same folder."""
    host, now_ns, last = socket.gethostname(), time.time_ns(), local.processes[-1]
    digest = hashlib.sha256(repr(job_key(last) or job.world_size).encode()).hexdigest()[:8]
    job = replace(job, run=job.run or "attach", attempt=f"{last.place.restarts + 1}-attach{digest}")
    own = tuple(rank for rank in job.ranks if rank.node == host)
    others = tuple(rank for rank in job.ranks if rank.node != host)
    first = own[0].rank
    # Nodes that were not asked are out of sight, and not at fault.
    report = NodeReport(
        f"{host}-{first}", host, replace(job, ranks=own), now_ns, incomplete=True, finished=True
    )
    head = AttemptHead(str(job.attempt), job.world_size or 0, now_ns)
    writer = RunWriter(os.path.expanduser(root), str(job.run), head, report.agent, float("inf"))
    try:
        writer.open(keep=sys.maxsize)
        if others:
            # As a peer's report, what NCCL said of other nodes gives way to those nodes' own.
            hearsay = replace(report, job=replace(job, ranks=others))
            writer.write_peers({first: files.pack(hearsay, compressed=True)})
            report = replace(report, peers=(Peer(first, now_ns),))
        writer.write_node(report)
    except OSError as error:
        raise InputError(f"cannot write to {printable(root)}: {error.strerror}") from None
    return replace(job, location=str(writer.attempt.parent))
