"""What the discovery folder is told."""

import pytest

from fr_otel import config, stderr
from fr_otel.agent.failures import Failures
from fr_otel.agent.loop import Loop
from fr_otel.agent.metrics_port import MetricsPort
from fr_otel.commands.doctor.host import check_port
from fr_otel.export.metrics.scrape import Collector
from tests.harness.waiting import wait_until


@pytest.mark.parametrize("publishes", [True, False])
def test_publishing_a_loopback_address_is_warned_of_by_agent_and_doctor(monkeypatch, tmp_path, publishes):
    said = []
    monkeypatch.setattr(stderr, "say_once", said.append)
    settings = config.Settings(prometheus_port=0, discovery_dir=str(tmp_path) if publishes else None)
    port = MetricsPort(Loop(Failures(strict=True)), settings, Collector(), lambda _: False)
    port.open("run")
    wait_until(lambda: not publishes or list(tmp_path.glob("*.json")), "the entry")
    port.close()

    assert ["OTEL_EXPORTER_PROMETHEUS_HOST=0.0.0.0" in line for line in said] == [True] * publishes
    assert check_port(settings, {}).status == ("warn" if publishes else "ok")
