"""All the checks, in the order in which a job meets what they check."""

import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from fr_otel import config
from fr_otel.commands.doctor import host
from fr_otel.commands.doctor.child import ChildFailed, run_in_child
from fr_otel.commands.doctor.finding import Finding, Status
from fr_otel.commands.doctor.settings import check_settings


def _switch(settings: config.Settings, environ: Mapping[str, str]) -> Finding:
    if settings.sdk_disabled:
        return Finding(
            "switch", Status.FAIL, "OTEL_SDK_DISABLED turns fr-otel off", "unset OTEL_SDK_DISABLED"
        )
    if settings.on:
        return Finding("switch", Status.OK, "FR_OTEL is on")
    fix = "export FR_OTEL=1 where the job starts, on every node, or call fr_otel.start()"
    return Finding("switch", Status.FAIL, f"FR_OTEL is {'off' if environ.get('FR_OTEL') else 'not set'}", fix)


def _check_in_child(
    python: str, module: str, environ: Mapping[str, str], checks: tuple[str, ...], fix: str
) -> list[Finding]:
    """Runs a module's checks on this Python. Those of `checks` that it does not reach count as skipped."""
    try:
        found = [
            Finding(check, Status(status), *rest)
            for check, status, *rest in run_in_child(python, module, environ)
        ]
    except ChildFailed as how:
        found = [Finding(checks[0], Status.FAIL, f"{python} {how}", fix)]
    made = {finding.check for finding in found}
    return found + [
        Finding(c, Status.SKIP, f"needs the {checks[0]} check to pass") for c in checks if c not in made
    ]


def _as_rank(environ: Mapping[str, str]) -> list[Finding]:
    checks = ("torch", "activation", "recorders", "counters")
    fix = f"see why `FR_OTEL=1 {sys.executable} -c 'import torch'` fails"
    return _check_in_child(sys.executable, "as_rank", {**environ, "FR_OTEL": "1"}, checks, fix)


def _as_agent(settings: config.Settings, environ: Mapping[str, str]) -> list[Finding]:
    if settings.agent_python:
        environ = {name: value for name, value in environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    fix = "set FR_OTEL_AGENT_PYTHON to a Python, 3.10 or later, that has fr-otel's dependencies"
    return _check_in_child(
        settings.agent_python or sys.executable, "as_agent", environ, ("agent", "endpoint", "py-spy"), fix
    )


def run_checks(environ: Mapping[str, str]) -> list[Finding]:
    settings, problems = config.load(environ)
    with ThreadPoolExecutor(2) as pool:
        rank, agent = pool.submit(_as_rank, environ), pool.submit(_as_agent, settings, environ)
        discovery = settings.discovery_dir
        own = [
            host.check_port(settings, environ),
            host.check_folder("folder", "FR_OTEL_DIR", settings.evidence_dir, settings.max_mb),
            *([host.check_folder("discovery", "FR_OTEL_DISCOVERY_DIR", discovery)] if discovery else []),
            host.check_sockets(),
        ]
        return [
            _switch(settings, environ),
            *check_settings(problems, environ),
            *rank.result(),
            *agent.result(),
            *own,
        ]
