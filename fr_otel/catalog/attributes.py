"""The attributes of spans, log records and the resource."""

from typing import Literal, NamedTuple


class Attribute(NamedTuple):
    name: str
    on: Literal["span", "log", "resource"]
    type: str
    help: str


ATTRIBUTES: list[Attribute] = []


def _declare(name: str, on: Literal["span", "log", "resource"], type: str, help: str) -> str:
    ATTRIBUTES.append(Attribute(name, on, type, help))
    return name


RANK = _declare("dl.rank", "span", "int", "The global rank. A root has none.")
LOCAL_RANK = _declare("dl.local_rank", "span", "int", "The rank within its node, where the launcher says.")
STEP = _declare("dl.step", "span", "int", "The training step. Left out where it is not known.")
OP = _declare(
    "collective.op", "span", "string", "`all_reduce`, `all_gather`, `barrier`, `send`, `recv` and so on."
)
GROUP = _declare(
    "collective.group",
    "span",
    "string",
    "torch's name of the process group; with `~2` once the default group has been remade, `#2` where the "
    "name is used again, `@<lowest rank>` where sibling groups share it, and `+` and a hash where it spans "
    "worlds.",
)
GROUP_DESC = _declare("collective.group_desc", "span", "string", "Its description: `default_pg`, `mesh_tp`.")
GROUP_SIZE = _declare("collective.group_size", "span", "int", "How many ranks take part.")
SEQ = _declare(
    "collective.seq",
    "span",
    "int",
    "The collective's number in its group. For a send or recv, its number between its two ranks, or 0.",
)
BACKEND = _declare("collective.backend", "span", "string", "`gloo`, `nccl`, `nccl2`, `xccl` and so on.")
PEER = _declare("collective.peer", "span", "int", "The global rank at the other end of a send or recv.")
INPUT_SHAPES = _declare(
    "collective.input_shapes",
    "span",
    "string",
    "The inputs' shapes, such as `[[4, 8]]`, cut at 300 characters.",
)
OUTPUT_SHAPES = _declare("collective.output_shapes", "span", "string", "The outputs' shapes.")
INPUT_DTYPES = _declare(
    "collective.input_dtypes", "span", "string", "The inputs' distinct dtypes, such as `Float`."
)
OUTPUT_DTYPES = _declare("collective.output_dtypes", "span", "string", "The outputs' distinct dtypes.")
BYTES = _declare("collective.bytes", "span", "int", "The larger of the op's input and output.")
DURATION_SOURCE = _declare(
    "collective.duration_source",
    "span",
    "string",
    "`gpu`: the device's events. `gpu_marks`: fr-otel's own timed events, in a sample of the steps. "
    "`host`: from the call until the host saw the end. `upper_bound`: the end "
    "was noticed later. `unknown`: the span has no length. `pending`: it had not ended.",
)
STATE = _declare(
    "collective.state",
    "span",
    "string",
    "`done`, `failed`, `stuck` (unfinished at the stall threshold) or `absent` (the rank never entered).",
)
LATENESS = _declare(
    "collective.lateness",
    "span",
    "double",
    "On a span marked LATE: the seconds by which the rank came after the median rank of its node. "
    "For a rank with no peer there: its usual delay as a straggler.",
)
ALGORITHM_BANDWIDTH = _declare(
    "collective.algorithm_bandwidth", "span", "double", "Bytes a second, for GPU-timed ops, as in nccl-tests."
)
BUS_BANDWIDTH = _declare(
    "collective.bus_bandwidth",
    "span",
    "double",
    "The algorithm bandwidth times the op's bus factor, as in nccl-tests.",
)
OMITTED = _declare(
    "fr.omitted_spans",
    "span",
    "int",
    "Left out to keep the trace small: a rank's collectives on its step span, "
    "a large group's members on a root, or an attempt's later phases.",
)
FUNCTION = _declare("code.function.name", "span", "string", "The function of yours that issued the op.")
FILE = _declare("code.file.path", "span", "string", "The file of that function.")
LINE = _declare("code.line.number", "span", "int", "The line that issued the op.")
STACK = _declare("code.stacktrace", "span", "string", "On stuck and absent spans: where the rank is now.")
ERROR = _declare("error.type", "span", "string", "`stuck`, `absent`, or the type of a failed op's exception.")
PID = _declare("process.pid", "span", "int", "The rank's process.")
RANK_HOST = _declare("dl.host", "span", "string", "The rank's host. An absent span may be sent by another.")
PHASE = _declare(
    "dl.phase",
    "span",
    "string",
    "`data`, `forward`, `backward`, `optimizer`, `evaluation` or `checkpoint`, if known.",
)
PART = _declare(
    "fr.part", "span", "string", "In an attempt's trace: what this [time went to](../slow.md#goodput)."
)
GOODPUT = _declare(
    "fr.goodput",
    "span",
    "double",
    "On the root of an attempt's trace: the share of its time that went to steps.",
)
CAUSE = _declare(
    "fr.cause",
    "span",
    "string",
    "On a culprit's absent span, an incident's span and the log record: the [cause](../hangs.md#causes).",
)
DOMAIN = _declare(
    "fr.domain", "span", "string", "The cause's domain: `code`, `data`, `machine`, `network` or `unknown`."
)
ADVICE = _declare("fr.advice", "span", "string", "What to do about the cause.")

VERDICT = _declare(
    "fr.verdict",
    "log",
    "string",
    "The verdict; `healthy` or `paused` when an incident clears. Also on an incident's span.",
)
CONFIDENCE = _declare("fr.confidence", "log", "string", "`certain` or `inferred`.")
AWAITED = _declare("fr.awaited", "log", "string", "The ranks at the ends of the chains of waits.")
PROOF = _declare("fr.proof", "log", "string", "Why waiting cannot help, where that is proven.")
ACTIVITY = _declare("fr.activity", "log", "string", "`moving` or `still`, where that is known.")
CULPRITS = _declare(
    "fr.culprits", "log", "string", "The ranks at fault, such as `3` or `0-7,12`. Also on an incident's span."
)
WAITING = _declare("fr.waiting", "log", "string", "The ranks that wait for them.")

SERVICE = _declare(
    "service.name",
    "resource",
    "string",
    "`OTEL_SERVICE_NAME`, or else the Slurm job's name or the script. `fr-otel export` uses `pytorch`.",
)
INSTANCE = _declare("service.instance.id", "resource", "string", "The agent, as in the `agent` label.")
HOST = _declare("host.name", "resource", "string", "The agent's host.")
OWNER = _declare("owner", "resource", "string", "Whose job it is; see `FR_OTEL_OWNER`.")
RUN = _declare("fr.run", "resource", "string", "The run, as in the `run` label.")
ATTEMPT = _declare("fr.attempt", "resource", "string", "The attempt, as in the `attempt` label.")
WORLD_SIZE = _declare("dl.world_size", "resource", "int", "The number of ranks.")
NODE_RANK = _declare("dl.node_rank", "resource", "int", "The node's number, where the launcher says.")
TORCH = _declare("fr.torch.version", "resource", "string", "The job's torch release.")
_declare(
    "slurm.*", "resource", "string", "Under Slurm: the job's id and name, step, array, partition and cluster."
)
_declare(
    "k8s.*",
    "resource",
    "string",
    "On Kubernetes: the pod's name, and the namespace and node from `POD_NAMESPACE` and `NODE_NAME`.",
)
