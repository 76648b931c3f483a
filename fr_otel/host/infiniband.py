"""InfiniBand and RoCE ports that went down, from sysfs."""

from collections.abc import Iterator
from pathlib import Path

from fr_otel.model.health import HealthSignal
from fr_otel.text import printable

SYSFS = Path("/sys/class/infiniband")


class Ports:
    """The ports that were up when the run began. Many hosts have others, which are always down."""

    def __init__(self, sysfs: Path = SYSFS) -> None:
        self._sysfs = sysfs
        self._downs_before: dict[Path, int | None] = {}

    def take_baseline(self) -> None:
        for port in sorted(self._sysfs.glob("*/ports/*")):
            if _state(port) == "ACTIVE":
                self._downs_before[port] = _times_down(port)

    def faults(self) -> Iterator[HealthSignal]:
        for port, before in self._downs_before.items():
            if fault := _fault(port, before):
                name = printable(f"{port.parent.parent.name}:{port.name}")
                yield HealthSignal("network", f"InfiniBand port {name} {fault}")


def _fault(port: Path, downs_before: int | None) -> str | None:
    if not port.exists():
        return "has disappeared in this run"
    if (state := _state(port)) and state != "ACTIVE":
        return f"went down in this run, and is {printable(state, 20)} now"
    downs = _times_down(port)
    if downs is not None and downs_before is not None and (new := downs - downs_before) > 0:
        return f"went down {'once' if new == 1 else f'{new} times'} in this run, and is up again"
    return None


def _state(port: Path) -> str:
    """`ACTIVE`, of a file that says `4: ACTIVE`."""
    return _read(port / "state").rpartition(" ")[2]


def _times_down(port: Path) -> int | None:
    """Virtual functions have no such counter, or one that says `N/A (no PMA)`."""
    count = _read(port / "counters" / "link_downed")
    return int(count) if count.isdecimal() else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
