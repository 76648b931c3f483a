"""Says how a job has slowed down, and which part of its step has grown."""

from fr_otel.model.step_time import Change, Slowdown, StepPart
from fr_otel.text import duration, printable

_ADVICE = {
    StepPart.COMPUTE: "check the GPUs' clocks, other load on the hosts, and whether the batches have grown",
    StepPart.INPUT: "check the storage that is read, and the loader's workers",
    StepPart.COLLECTIVE: "check the network, and whether the op's tensors have grown or a peer comes late",
    StepPart.UNKNOWN: "on NCCL, set TORCH_NCCL_ENABLE_TIMING=1 to see which part grows",
}


def seconds(value: float) -> str:
    """Gives a time with enough digits to show a change of a few percent."""
    if value >= 100:
        return duration(value)
    return f"{value:.3g} s" if value >= 0.9995 else f"{round(value * 1000, 2):.3g} ms"


def part_of(change: Change) -> str:
    if change.part is not StepPart.COLLECTIVE:
        return str(change.part.value)
    return printable(f"{change.op} on {change.group}" + (f" in {change.line}" if change.line else ""), 200)


def what_grew(slowdown: Slowdown) -> str:
    grew, before_s, after_s = slowdown.grew, slowdown.before_s, slowdown.after_s
    text = f"a step takes {seconds(after_s)}, up from {seconds(before_s)}; "
    if grew.part is StepPart.UNKNOWN:
        return text + "its ops are not timed, so it is not known what grew"
    return text + f"{part_of(grew)} grew most, from {seconds(grew.before_s)} to {seconds(grew.after_s)}"


def advice(slowdown: Slowdown) -> str:
    return _ADVICE[slowdown.grew.part]


def in_one_line(slowdown: Slowdown) -> str:
    step = slowdown.since_step
    since = f"for {duration(slowdown.lasted_s)} now" if step is None else f"since about step {step}"
    return f"{since} {what_grew(slowdown)}. Next, {advice(slowdown)}"
