"""InfiniBand and RoCE ports from sysfs: those that went down, and what each has counted."""

from collections.abc import Iterator
from pathlib import Path

from fr_otel.model.health import HealthSignal
from fr_otel.model.network import PortCounts
from fr_otel.text import printable

SYSFS = Path("/sys/class/infiniband")
# The first are those of NVIDIA's driver, and the others are InfiniBand's own. One that is missing counts 0.
_TIMEOUTS = ("local_ack_timeout_err", "packet_seq_err", "req_transport_retries_exceeded")
_ERRORS = ("symbol_error", "port_rcv_errors", "link_error_recovery", "local_link_integrity_errors")
_MOST_PORTS = 32
# In words of four bytes, as the port counts them. The fabric's own management sends about this much in a day.
_LEAST_SENT = 500_000


class Ports:
    """The ports that were up when the run began. Many hosts have others, which are always down."""

    def __init__(self, sysfs: Path = SYSFS) -> None:
        self._sysfs = sysfs
        self._downs_before: dict[Path, int | None] = {}
        self._sent_before: dict[Path, int | None] = {}

    def take_baseline(self) -> None:
        for port in sorted(self._sysfs.glob("*/ports/*")):
            if _state(port) == "ACTIVE":
                self._downs_before[port] = _times_down(port)
                self._sent_before[port] = _sent(port)

    def faults(self) -> Iterator[HealthSignal]:
        for port, before in self._downs_before.items():
            if (fault := _fault(port, before)) and not self._is_unused(port):
                yield HealthSignal("network", f"InfiniBand port {_name(port)} {fault}")

    def _is_unused(self, port: Path) -> bool:
        """Whether the port is seen to have carried next to nothing in this run, and so is not the job's."""
        before, now = self._sent_before[port], _sent(port)
        return before is not None and now is not None and 0 <= now - before < _LEAST_SENT


def port_counts(sysfs: Path = SYSFS) -> tuple[PortCounts, ...]:
    """The totals of the ports that are up."""
    return tuple(
        PortCounts(
            _name(port),
            sum(_count(port / "hw_counters" / name) or 0 for name in _TIMEOUTS),
            sum(_count(port / "counters" / name) or 0 for name in _ERRORS),
        )
        for port in sorted(sysfs.glob("*/ports/*"))
        if _state(port) == "ACTIVE"
    )[:_MOST_PORTS]


def _name(port: Path) -> str:
    return printable(f"{port.parent.parent.name}:{port.name}")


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
    """Returns `ACTIVE` for a file that says `4: ACTIVE`."""
    return _read(port / "state").rpartition(" ")[2]


def _sent(port: Path) -> int | None:
    return _count(port / "counters" / "port_xmit_data")


def _times_down(port: Path) -> int | None:
    return _count(port / "counters" / "link_downed")


def _count(path: Path) -> int | None:
    """Reads a counter. Virtual functions have no such counter, or one that says `N/A (no PMA)`."""
    count = _read(path)
    return int(count) if count.isdecimal() else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
