"""Logs in the words of each torch release, and what happens to them on their way into a ticket."""

import io
import json
import textwrap

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.sources.logs.reader import read_logs

C10D = "/opt/venv/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
ELASTIC = "torch/distributed/elastic/multiprocessing/api.py"
GLOO = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/"
GLOO_TIMEOUT = f"{GLOO}unbound_buffer.cc:78] Timed out waiting 1800000ms for recv operation to complete"
GLOO_CLOSED = f"{GLOO}pair.cc:553] Connection closed by peer [10.0.0.7]:1432"
ABORTED = "torch.distributed.DistBackendError: NCCL communicator was aborted on rank 0."
IN_AN_OP = (("/job/train.py", 38, "step"), (C10D, 3906, "all_reduce"))
LAUNCH = "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default"


def _head(rank, release, at):
    if release < (2, 2):
        return "[E ProcessGroupNCCL.cpp:475]"
    stamp = "" if release < (2, 4) else f"312 {at}.638026258"
    return f"[rank{rank}]:[E{stamp} ProcessGroupNCCL.cpp:741]"


def _tag(position, release, group):
    guid, desc = group
    if release < (2, 5):
        return f"[PG {guid}{f' ({desc})' if release == (2, 4) else ''} Rank {position}]"
    return f"[PG ID {min(guid, 1)} PG GUID {guid}({desc}) Rank {position}]"


def timeout(
    rank,
    seq=91,
    *,
    op="ALLREDUCE",
    size=(4096, 4096),
    release=(2, 8),
    group=(0, "default_pg"),
    position=None,
    started=-1,
    at="06:24:09",
):
    position = rank if position is None else position
    head, tag = _head(rank, release, at), _tag(position, release, group)
    own = f"[PG GUID {group[0]}({group[1]}) Rank {position}]" if release >= (2, 14) else f"[Rank {position}]"
    lines = [
        f"{head} {own} Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, "
        f"NumelIn={size[0]}, NumelOut={size[1]}, Timeout(ms)=600000) ran for 600045 milliseconds before "
        "timing out."
    ]
    counters = f"{seq}, last enqueued NCCL work: {seq + 2}, last completed NCCL work: {seq - 1}."
    if release >= (2, 6):
        begun = f"last started work: {started} (ALLREDUCE), " if release >= (2, 14) else ""
        lines.append(
            f"{head} {tag}  failure detected by watchdog at work sequence id: {seq} PG status: "
            f"last enqueued work: {seq + 2}, {begun}last completed work: {seq - 1}"
        )
    elif release >= (2, 4):
        lines.append(
            f"{head} {tag} Exception (either an error or timeout) detected by watchdog at work: {counters}"
        )
    elif release >= (2, 3):
        lines.append(f"{head} {tag} Timeout at NCCL work: {counters}")
    return lines


def signal(rank, enqueued=90, completed=90, *, source=" rank 0", at="06:24:19"):
    return [
        f"{_head(rank, (2, 8), at)} [PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal "
        f"due to a collective timeout from {source} and we will try our best to dump the debug info. "
        f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This is most likely "
        "caused by incorrect usages of collectives, e.g., wrong sizes used across ranks"
    ]


def traceback(rank, exception, stack=IN_AN_OP):
    lines = ["Traceback (most recent call last):"]
    for file, line, function in stack:
        lines += [f'  File "{file}", line {line}, in {function}', "    call()", "    ^^^^^^"]
    return [("" if rank is None else f"[rank{rank}]: ") + line for line in (*lines, exception)]


def failed(code, rank, at="06:24:32"):
    return [
        f"E0312 {at}.073000 6095 {ELASTIC}:1002] failed (exitcode: {code}) "
        f"local_rank: {rank % 8} (pid: {100 + rank})"
    ]


def closing(*ranks):
    head = f"W0312 06:24:31.073000 6095 {ELASTIC}:897]"
    return [f"{head} Sending process {100 + rank} closing signal SIGTERM" for rank in ranks]


def summary(codes, host="node-1", at="06:24:32"):
    """The first of `codes` is torchrun's root cause."""
    first, *rest = codes
    lines = [*failed(codes[first], first, at), "=" * 54, "train.py FAILED", "Failures:"]
    for rank in (*rest, first):
        lines += ["Root Cause (first observed failure):"] if rank == first else []
        lines += [
            "[0]:",
            f"  time      : 2026-03-12_{at}",
            f"  host      : {host}",
            f"  rank      : {rank} (local_rank: {rank % 8})",
            f"  exitcode  : {codes[rank]} (pid: {100 + rank})",
            "  error_file: <N/A>",
            "  traceback : To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html",
        ]
    return lines


def nccl_hang(culprit=1, size=4, seq=91, hour="06"):
    others = [rank for rank in range(size) if rank != culprit]
    lines = [LAUNCH, *(line for rank in others for line in timeout(rank, seq, at=f"{hour}:24:09"))]
    lines += signal(culprit, seq - 1, seq - 1, source=f" rank {others[0]}", at=f"{hour}:24:19")
    for rank in others:
        lines += signal(rank, seq + 2, seq - 1, source="this local rank", at=f"{hour}:24:19")
    lines += traceback(others[0], ABORTED)
    return lines + summary({**dict.fromkeys(others, -6), culprit: -15}, at=f"{hour}:24:32")


def gloo_hang(culprit=1):
    others = [rank for rank in range(4) if rank != culprit]
    lines = [line for rank in others for line in traceback(rank, GLOO_TIMEOUT)]
    return [LAUNCH, *lines, *summary({**dict.fromkeys(others, 1), culprit: -15})]


def crash(culprit=2, exception="ValueError: bad batch"):
    others = [rank for rank in range(4) if rank != culprit]
    lines = [line for rank in others[:1] for line in traceback(rank, GLOO_CLOSED)]
    lines += traceback(
        culprit, exception, (("/job/train.py", 60, "main"), ("/job/data.py", 12, "load_batch"))
    )
    lines += [line for rank in others[1:] for line in traceback(rank, GLOO_CLOSED)]
    return [LAUNCH, *lines, *summary(dict.fromkeys((*others, culprit), 1))]


def each(form):
    return lambda lines: [form(line) if callable(form) else form.format(line) for line in lines]


def _wrapped(width, hard):
    def parts(line):
        if hard:
            return [line[start : start + width] for start in range(0, len(line), width)]
        return textwrap.wrap(line, width)

    return lambda lines: [part for line in lines for part in parts(line)]


def _glued(line):
    bar = "\r 41%|████▏     | 410/1000 [10:02<14:27,  1.47s/it]"
    return bar * 3 + line if line.startswith("[rank") else line


PASTES = {
    "as it is": list,
    "srun --label": each(" 0: {}"),
    "ray": each("\x1b[36m(RayTrainWorker pid=4009, ip=10.0.0.7)\x1b[0m {}"),
    "ray, pasted": each("[36m(RayTrainWorker pid=4009)[0m {}"),
    "kubectl": each("[pod/llama-worker-0/pytorch] 2026-03-12T06:24:09.638026258Z {}"),
    "containerd": each("2026-03-12T06:24:09.638026258+01:00 stderr F {}"),
    "compose": each("trainer-1  | {}"),
    "docker's json": each(lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"})),
    "json, a field on each line": each(lambda line: json.dumps({"textPayload": line, "n": 1}, indent=2)),
    "newest first": lambda lines: [
        f"2026-03-12T06:24:09.{number:06}Z {line}" for number, line in reversed(list(enumerate(lines)))
    ],
    "tee": each(lambda line: f"[default{line[5]}]:{line}" if line.startswith("[rank") else line),
    "a framework's own": each("[80746] {}"),
    "pdsh": each("gpu-node-07: {}"),
    "markdown": each("> {}"),
    "coloured": each("\x1b[1;31m{}\x1b[0m"),
    "windows": each("{}\r"),
    "progress bars": each(_glued),
    "wrapped at 80": _wrapped(80, hard=True),
    "wrapped at 133": _wrapped(133, hard=True),
    "wrapped at words": _wrapped(100, hard=False),
    "twice": lambda lines: [line for line in lines for _ in range(1 + line.startswith("[rank0]:[E"))],
}


def encoded(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def streams(files):
    return [
        (name, io.BytesIO(log if isinstance(log, bytes) else encoded(log))) for name, log in files.items()
    ]


def read(log, world_size=None):
    """`log` is a list of lines, bytes, or a dict of those by their files' names."""
    return read_logs(streams(log if isinstance(log, dict) else {"job.out": log}), world_size)


def answer(log, world_size=None):
    verdict = diagnose(read(log, world_size))
    return verdict.kind.value, list(verdict.culprits)
