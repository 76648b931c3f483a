"""Wraps the alert rules in a PrometheusRule: `python -m deploy.kubernetes.build`.

kustomize can wrap a file in a ConfigMap, as it does the dashboards, but not in a custom resource.
"""

import textwrap
from pathlib import Path

RULES = Path(__file__).parents[1] / "prometheus" / "rules.yml"
TARGET = Path(__file__).parent / "monitoring" / "prometheusrule.yaml"

_HEAD = """\
# Made from deploy/prometheus/rules.yml by `python -m deploy.kubernetes.build`. Do not edit.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: fr-otel
spec:
"""


def prometheus_rule() -> str:
    return _HEAD + textwrap.indent(RULES.read_text(encoding="utf-8"), "  ")


if __name__ == "__main__":
    TARGET.write_text(prometheus_rule(), encoding="utf-8")
    print(f"wrote {TARGET}")
