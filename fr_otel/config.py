"""Every setting, declared once. The reference page is generated from here."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from fr_otel import setting_parsers as parsers
from fr_otel.text import printable

HIDDEN = "<hidden>"
_SAMPLERS = ("always_on", "always_off", "traceidratio")


class SettingError(ValueError):
    """A setting has a value that cannot be used. The message names it."""


def _setting(
    name: str, parse: Callable[[str], Any], default: Any, doc: str, shown: str = "", secret: bool = False
) -> Any:
    metadata = {"name": name, "parse": parse, "doc": doc, "shown": shown, "secret": secret}
    return field(default=default, repr=not secret, metadata=metadata)


def _endpoint_of(signal: str) -> Any:
    return _setting(
        f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT",
        parsers.endpoint,
        None,
        f"Where {signal} go, used as it stands: over HTTP give the whole path.",
    )


def _protocol_of(signal: str) -> Any:
    return _setting(
        f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL",
        parsers.protocol,
        None,
        f"The protocol for {signal} alone.",
    )


@dataclass(frozen=True, slots=True)
class Settings:
    on: bool = _setting(
        "FR_OTEL", parsers.switch, False, "`1`, `true`, `on` or `yes`, in any case, turns it on."
    )
    run: str | None = _setting(
        "FR_OTEL_RUN",
        lambda text: printable(text, 200),
        None,
        "The run's name. Two jobs that run at once need different names.",
        "the scheduler's job id, else an id that the ranks agree on",
    )
    owner: str | None = _setting(
        "FR_OTEL_OWNER",
        lambda text: printable(text, 100),
        None,
        "Whose job it is: the label `owner` of its metrics and alerts.",
        "`owner` in `OTEL_RESOURCE_ATTRIBUTES`, else the pod's label, else Slurm's or PBS's account or user",
    )
    dir: str | None = _setting(
        "FR_OTEL_DIR",
        parsers.folder,
        None,
        "Where evidence goes, a folder for each run. A shared one joins the nodes if the store cannot.",
        "`~/.cache/fr-otel`, or under `XDG_CACHE_HOME`",
    )
    stall_seconds: float = _setting(
        "FR_OTEL_STALL_SECONDS",
        parsers.seconds,
        30.0,
        "How long an unfinished op may wait before it is a stall. The alert rules follow it.",
    )
    init_seconds: float | None = _setting(
        "FR_OTEL_INIT_SECONDS",
        parsers.seconds,
        None,
        "How long ranks may wait in `init_process_group` for one that has not reached it, how long all may "
        "stand still before it, and how long NCCL may take to connect ranks that have all come.",
        "4 times the stall threshold",
    )
    pause_seconds: float | None = _setting(
        "FR_OTEL_PAUSE_SECONDS",
        parsers.seconds,
        None,
        "How long a wait may last before its alert: critical if nothing moves, and else a warning. Also how "
        "long all ranks, or one that is exiting, may stand still outside any op.",
        "10 times the stall threshold",
    )
    abort_seconds: float | None = _setting(
        "FR_OTEL_ABORT_SECONDS",
        parsers.seconds,
        None,
        "End the job when it has hung for this long in all. Not below the stall threshold. "
        "See [restarts](../restarts.md).",
        "never",
    )
    webhook: str | None = _setting(
        "FR_OTEL_WEBHOOK",
        parsers.full_url,
        None,
        'A URL that gets Slack\'s `{"text": ...}` at an incident and at its end. It is never shown or saved.',
        secret=True,
    )
    on_verdict: str | None = _setting(
        "FR_OTEL_ON_VERDICT",
        str,
        None,
        "A shell command, run once for an incident, with the verdict's JSON on its standard input. It runs "
        "on one node, and is killed after 30 s. If it fails, the end of its standard error is logged.",
        secret=True,
    )
    compile_seconds: float = _setting(
        "FR_OTEL_COMPILE_SECONDS",
        parsers.seconds,
        300.0,
        "How long a rank may keep others waiting while `torch.compile` works.",
    )
    idle_groups: tuple[str, ...] = _setting(
        "FR_OTEL_IDLE_GROUPS",
        parsers.descriptions,
        (),
        "Groups that wait by design and never stall: names or descriptions, with commas between; "
        "`*` matches anything.",
    )
    expected_functions: tuple[str, ...] = _setting(
        "FR_OTEL_EXPECTED_FUNCTIONS",
        parsers.names,
        (),
        "Functions in which a rank may keep others waiting while it works, such as "
        "`save_checkpoint,evaluate`. "
        "`*` matches anything, and leading underscores do not count. "
        "A wait for other ranks or for a DataLoader inside the function is not covered.",
    )
    expected_seconds: float = _setting(
        "FR_OTEL_EXPECTED_SECONDS",
        parsers.seconds,
        1800.0,
        "The limit for those functions, and for `expected_wait` without `seconds`.",
    )
    sample_ratio: float | None = _setting(
        "FR_OTEL_SAMPLE_RATIO",
        parsers.number(0, 1, "a number from 0 to 1"),
        None,
        "The share of collectives that are traced. Stuck, failed and unusually slow ones always are. "
        "On NCCL it makes each op cost more than `OTEL_TRACES_SAMPLER` does, since every op gets its line.",
        "as `OTEL_TRACES_SAMPLER` says, else 1 in 100 and the [first ops](../traces.md#sampling)",
    )
    step_traces: bool = _setting(
        "FR_OTEL_STEP_TRACES",
        parsers.switch,
        False,
        "Make each sampled step one trace across ranks, instead of one trace for each collective.",
    )
    call_sites: bool = _setting(
        "FR_OTEL_CALL_SITES",
        parsers.switch,
        True,
        "Note the line of your code that issues each op; on NCCL, each sampled op. "
        "Off, no condition from your source is quoted.",
    )
    probe: bool | None = _setting(
        "FR_OTEL_PROBE",
        parsers.switch,
        None,
        "Time gloo's ops and see its sends, recvs and failures, which torch records only from 2.16.",
        "on where the default group uses gloo alone",
    )
    full_dumps: bool | None = _setting(
        "FR_OTEL_FULL_DUMPS",
        parsers.switch,
        None,
        "Read the legacy NCCL recorder's entries. Off, only its status is read: stalls show, spans do not.",
        "on where that is safe",
    )
    native_dumps: bool = _setting(
        "FR_OTEL_NATIVE_DUMPS",
        parsers.switch,
        True,
        "Read the recorder by calling torch's C++ functions, which frees the GIL. Off, torch's Python "
        "binding is used: it needs no match of symbols, but pauses the rank for the length of each dump.",
    )
    gpu_marks: bool = _setting(
        "FR_OTEL_GPU_MARKS",
        parsers.switch,
        True,
        "Record an untimed CUDA event before each NCCL op and around each graph replay, to show in a stall "
        "whose GPU has not reached it.",
    )
    ras: bool = _setting(
        "FR_OTEL_RAS",
        parsers.switch,
        True,
        "Ask NCCL's status service, RAS, about the whole job: once for each stall, from the node of rank 0, "
        "and in `fr-otel attach`.",
    )
    worker_server: bool = _setting(
        "FR_OTEL_WORKER_SERVER",
        parsers.switch,
        True,
        "Start torch's `_WorkerServer` on a private socket, so that a rank that holds the GIL can be read. "
        "It costs about one idle thread for each core. Off, a hang in which every waiting rank holds the "
        "GIL is not reported.",
    )
    store: bool = _setting(
        "FR_OTEL_STORE",
        parsers.switch,
        True,
        "Let the nodes' agents meet in the job's TCPStore. Off, a verdict and an expected wait reach other "
        "nodes only through a shared `FR_OTEL_DIR`.",
    )
    agent_python: str | None = _setting(
        "FR_OTEL_AGENT_PYTHON",
        os.path.expanduser,
        None,
        "A Python with fr-otel's dependencies, for the agent, where the job's own cannot take them.",
        "the rank's Python",
    )
    discovery_dir: str | None = _setting(
        "FR_OTEL_DISCOVERY_DIR",
        parsers.folder,
        None,
        "A folder in which each agent keeps a Prometheus file-based discovery entry while it runs. "
        "For a Prometheus on another host, also set `OTEL_EXPORTER_PROMETHEUS_HOST=0.0.0.0`.",
    )
    prometheus_token: str | None = _setting(
        "FR_OTEL_PROMETHEUS_TOKEN",
        parsers.token,
        None,
        "The bearer token that commands send to `--prometheus`. It is never shown or saved.",
        secret=True,
    )
    prometheus_tenant: str | None = _setting(
        "FR_OTEL_PROMETHEUS_TENANT",
        parsers.header_value,
        None,
        "The tenant that commands name to `--prometheus` in `X-Scope-OrgID`, for Mimir or Cortex.",
    )
    unix_group: str | None = _setting(
        "FR_OTEL_UNIX_GROUP",
        str,
        None,
        "A Unix group, by name or number, whose members may read the evidence. The job's user must be one.",
        "only the job's user may",
    )
    keep_runs: int = _setting(
        "FR_OTEL_KEEP_RUNS",
        parsers.number(1, 1e9, "a whole number, 1 or more", int),
        50,
        "How many runs the evidence folder keeps, and how many attempts of each.",
    )
    max_mb: float = _setting(
        "FR_OTEL_MAX_MB",
        parsers.number(1, 1e9, "a number of megabytes, 1 or more", parsers.with_units(parsers.MEGABYTES)),
        64.0,
        "The most evidence that one node keeps for one attempt, in megabytes.",
    )
    strict: bool = _setting(
        "FR_OTEL_STRICT",
        parsers.switch,
        False,
        "Raise fr-otel's own errors instead of swallowing them. For tests.",
    )

    sdk_disabled: bool = _setting(
        "OTEL_SDK_DISABLED", parsers.switch, False, "`true` turns fr-otel off altogether."
    )
    endpoint: str | None = _setting(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        parsers.general_endpoint,
        None,
        "Where traces, metrics and logs go.",
        "`http://localhost:4318`, or 4317 with gRPC",
    )
    protocol: str | None = _setting(
        "OTEL_EXPORTER_OTLP_PROTOCOL",
        parsers.protocol,
        None,
        "`grpc` or `http/protobuf`.",
        "gRPC for port 4317, else HTTP",
    )
    traces_endpoint: str | None = _endpoint_of("traces")
    metrics_endpoint: str | None = _endpoint_of("metrics")
    logs_endpoint: str | None = _endpoint_of("logs")
    traces_protocol: str | None = _protocol_of("traces")
    metrics_protocol: str | None = _protocol_of("metrics")
    logs_protocol: str | None = _protocol_of("logs")
    traces_exporter: tuple[str, ...] = _setting(
        "OTEL_TRACES_EXPORTER", parsers.exporters("otlp"), ("otlp",), "`otlp` or `none`."
    )
    traces_sampler: str | None = _setting(
        "OTEL_TRACES_SAMPLER",
        parsers.one_of(*_SAMPLERS, *(f"parentbased_{name}" for name in _SAMPLERS)),
        None,
        "`always_on`, `always_off` or `traceidratio`, with or without `parentbased_`. "
        "`FR_OTEL_SAMPLE_RATIO` outranks it.",
    )
    traces_sampler_arg: float = _setting(
        "OTEL_TRACES_SAMPLER_ARG",
        parsers.number(0, 1, "a number from 0 to 1"),
        1.0,
        "The share that `traceidratio` keeps.",
    )
    metrics_exporter: tuple[str, ...] = _setting(
        "OTEL_METRICS_EXPORTER",
        parsers.exporters("otlp", "prometheus"),
        ("otlp", "prometheus"),
        "`otlp` pushes, `prometheus` serves `/metrics`, `none` does neither.",
    )
    logs_exporter: tuple[str, ...] = _setting(
        "OTEL_LOGS_EXPORTER",
        parsers.exporters("otlp"),
        ("otlp",),
        "`otlp` or `none`. Verdicts are the only logs.",
    )
    timeout: float = _setting(
        "OTEL_EXPORTER_OTLP_TIMEOUT",
        parsers.number(0.01, 1e9, "a positive number", parsers.export_timeout),
        10.0,
        "The limit for one export, 30 s at most. Below 100 it counts as seconds, as in Python's SDK; "
        "from 100 as milliseconds, as in the specification.",
    )
    push_interval_ms: float = _setting(
        "OTEL_METRIC_EXPORT_INTERVAL",
        parsers.number(
            100, 1e9, "a number of milliseconds, 100 or more", parsers.with_units(parsers.SECONDS, 1000)
        ),
        5000.0,
        "Milliseconds between pushes of the metrics.",
    )
    prometheus_host: str = _setting(
        "OTEL_EXPORTER_PROMETHEUS_HOST",
        str,
        "127.0.0.1",
        "The address that `/metrics` listens on. `0.0.0.0` lets another machine scrape it.",
    )
    prometheus_port: int = _setting(
        "OTEL_EXPORTER_PROMETHEUS_PORT",
        parsers.number(0, 65535, "a port, 0 to 65535", int),
        9464,
        "Its port. If that is taken, the next free one is used; 0 lets the system choose.",
    )

    @property
    def init_limit_s(self) -> float:
        return self.init_seconds or 4 * self.stall_seconds

    @property
    def pause_limit_s(self) -> float:
        return max(self.stall_seconds, self.pause_seconds or 10 * self.stall_seconds)

    @property
    def sampler(self) -> str | None:
        """OpenTelemetry's sampler, where it applies. An op's trace has no parent, so the root's decides."""
        if self.traces_sampler is None or self.sample_ratio is not None:
            return None
        return self.traces_sampler.removeprefix("parentbased_")

    @property
    def trace_ratio(self) -> float | None:
        """The share of ops that are traced; None for the default budget."""
        ratios = {"always_on": 1.0, "always_off": 0.0, "traceidratio": self.traces_sampler_arg}
        return ratios[self.sampler] if self.sampler else self.sample_ratio

    @property
    def traces_switch(self) -> str:
        """The variable that has turned traces off, if they are off."""
        return variable_of("traces_sampler" if self.sampler == "always_off" else "traces_exporter")

    @property
    def export_timeout_s(self) -> float:
        return min(30.0, self.timeout if self.timeout < 100 else self.timeout / 1000)

    @property
    def evidence_dir(self) -> str:
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        return self.dir or parsers.path(os.path.join(cache, "fr-otel"))


def variable_of(setting: str) -> str:
    """The environment variable behind a field of Settings."""
    return str(next(f.metadata["name"] for f in fields(Settings) if f.name == setting))


def without_credentials(url: str) -> str:
    """Returns an endpoint as it may be shown: no user, password or query."""
    scheme, slashes, rest = url.rpartition("://")
    return printable(scheme + slashes + rest.rpartition("@")[2].partition("?")[0])


def is_loopback(host: str) -> bool:
    return host.strip("[]").lower() in ("localhost", "::1") or host.startswith("127.")


def load(environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The settings, and a sentence for each one that was unusable and so has its default."""
    values = {}
    problems = []
    for item in fields(Settings):
        name = item.metadata["name"]
        text = parsers.unquoted(environ.get(name, ""))
        if not text:
            continue
        try:
            values[item.name] = item.metadata["parse"](text)
        except ValueError as wanted:
            shown = without_credentials(text) if name.endswith("ENDPOINT") else printable(text, 80)
            shown = HIDDEN if item.metadata["secret"] else shown
            problems.append(f"{name}={shown} is not valid: it must be {wanted}")
    settings = Settings(**values)
    if settings.abort_seconds and settings.abort_seconds < settings.stall_seconds:
        problems.append(
            f"FR_OTEL_ABORT_SECONDS={settings.abort_seconds:g} is not valid: it must be at least "
            f"FR_OTEL_STALL_SECONDS ({settings.stall_seconds:g}), so no job is ended"
        )
        settings = replace(settings, abort_seconds=None)
    if settings.sampler == "traceidratio" and any("SAMPLER_ARG=" in problem for problem in problems):
        # The argument's default would trace every op, which is not what a mistyped share asks for.
        settings = replace(settings, traces_sampler=None)
    return settings, problems


def unknown_names(environ: Mapping[str, str]) -> list[str]:
    """Returns a sentence for each variable that looks like a misspelt setting."""
    import difflib

    known = [item.metadata["name"] for item in fields(Settings)]
    return [
        f"{printable(name, 80)} is not a setting; did you mean {close[0]}?"
        for name in sorted(environ)
        if name.startswith("FR_OTEL") and name not in known
        if (close := difflib.get_close_matches(name, known, 1, 0.8))
    ]


def warnings(environ: Mapping[str, str]) -> list[str]:
    """Returns a sentence for each setting that is used, but not as it stands."""
    name = variable_of("endpoint")
    path = re.search(parsers.SIGNAL_PATH, parsers.unquoted(environ.get(name, "")))
    advice = "which was left off: it is the address for all signals, and each adds its own path"
    return [f"{name} ends in {path[0]}, {advice}"] if path else []


def for_the_sdk(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that OpenTelemetry's SDK reads for itself, without their quotes."""
    return {name: parsers.unquoted(text) for name, text in environ.items() if name.startswith("OTEL_")}


def torch_switch(environ: Mapping[str, str], name: str, default: bool) -> bool:
    """Reads one of torch's own switches as torch reads it."""
    text = environ.get(name, "").lower()
    return text in ("y", "yes", "1", "t", "true") or (default and text not in ("n", "no", "0", "f", "false"))
