from tests.harness.jobs import launch
from tests.harness.otlp import receiver

__all__ = ["launch", "receiver"]
