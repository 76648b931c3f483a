"""PyTorch's Flight Recorder and wait counters as OpenTelemetry traces and Prometheus metrics.

torch imports this module in every process, so it imports nothing until something is used.
"""

import os

__version__ = "0.2.0"
__all__ = ["SettingError", "expected_wait", "start", "step", "stop"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from fr_otel.api import SettingError, expected_wait, start, step, stop


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'fr_otel' has no attribute {name!r}")
    from fr_otel import api

    return getattr(api, name)


def _autoload() -> None:
    """The `torch.backends` entry point. An exception here would fail `import torch`."""
    if os.environ.get("FR_OTEL", "").strip().strip("\"'“” ").lower() in ("", "0", "false", "off", "no"):
        return
    try:
        from fr_otel.hook import lifecycle

        lifecycle.arm_from_environment()
    except Exception as error:
        import sys

        print(f"fr-otel: off, because it could not start: {error!r}", file=sys.stderr)
