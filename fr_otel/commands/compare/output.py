"""A comparison as text and as JSON."""

from typing import Any

from fr_otel.commands.compare.sides import Side
from fr_otel.messages.step_time_words import part_of, seconds
from fr_otel.performance.step_times import changes
from fr_otel.views.terminal import columns

_WIDTH, _LONGEST_CELL = 1000, 200
_MOST_HOSTS = 8


def _set_up(side: Side) -> dict[str, Any]:
    return {"torch": side.torch, "nccl": side.nccl, "world_size": side.world_size, "hosts": side.hosts}


def _changed(a: Side, b: Side) -> list[str]:
    """Returns the names of what differs between the two set-ups, of what is known on both sides."""
    before, after = _set_up(a), _set_up(b)
    return [name for name in before if before[name] and after[name] and before[name] != after[name]]


def _hosts(hosts: set[str]) -> str:
    more = f" and {len(hosts) - _MOST_HOSTS} more" if len(hosts) > _MOST_HOSTS else ""
    return ", ".join(sorted(hosts)[:_MOST_HOSTS]) + more or "none"


def _row(name: str, before_s: float, after_s: float) -> list[str]:
    sign = "+" if after_s >= before_s else "-"
    return [sign + seconds(abs(after_s - before_s)), seconds(before_s), seconds(after_s), name]


def as_text(a: Side, b: Side) -> list[str]:
    ratio = b.step.seconds / a.step.seconds
    lines = [f"{name}  {side.run}, attempt {side.attempt}" for name, side in (("A", a), ("B", b))]
    lines += ["", f"B's step takes {ratio:.2f} times as long as A's.", ""]
    parts = changes(a.step, b.step)
    rows = [["CHANGE", "A", "B", "IN EACH STEP"], _row("the whole step", a.step.seconds, b.step.seconds)]
    rows += (_row(part_of(one), one.before_s, one.after_s) for one in parts if one.before_s or one.after_s)
    lines += [*columns(rows, _WIDTH, _LONGEST_CELL), ""]
    if not parts:
        names = " and ".join(name for name, side in (("A", a), ("B", b)) if side.step.input_s is None)
        lines.append(f"The parts of a step cannot be compared, since they were not timed in {names}.")
    sentences = {
        "torch": f"torch changed from {', '.join(a.torch)} to {', '.join(b.torch)}.",
        "nccl": f"NCCL changed from {', '.join(a.nccl)} to {', '.join(b.nccl)}.",
        "world_size": f"The world size changed from {a.world_size} to {b.world_size}.",
        "hosts": f"The hosts changed. Only in A: {_hosts({*a.hosts} - {*b.hosts})}. "
        f"Only in B: {_hosts({*b.hosts} - {*a.hosts})}.",
    }
    lines += [sentences[name] for name in _changed(a, b)] or [
        "No change of torch, NCCL, the world size or the hosts is on record."
    ]
    return lines


def as_json(a: Side, b: Side) -> dict[str, Any]:
    def side(one: Side) -> dict[str, Any]:
        return {"run": one.run, "attempt": one.attempt, "step_seconds": one.step.seconds, **_set_up(one)}

    return {
        "step_time_ratio": round(b.step.seconds / a.step.seconds, 4),
        "a": side(a),
        "b": side(b),
        "parts": [
            {
                "part": one.part.value,
                "group": one.group or None,
                "op": one.op or None,
                "line": one.line or None,
                "a_seconds": round(one.before_s, 6),
                "b_seconds": round(one.after_s, 6),
            }
            for one in changes(a.step, b.step)
        ],
        "changed": _changed(a, b),
    }
