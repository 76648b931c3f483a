from tests.alerts.scenes import scene
from tests.harness.jobs import aborts, launch
from tests.harness.namespaces import network
from tests.harness.otlp import receiver

__all__ = ["aborts", "launch", "network", "receiver", "scene"]


def pytest_collection_modifyitems(items):
    """Files with real jobs start first, so that no worker is left alone with one at the end."""
    with_jobs = {item.path for item in items if {"launch", "nursery"} & set(item.fixturenames)}
    items.sort(key=lambda item: item.path not in with_jobs)
