"""The docs against the code: their links, their names, and the commands that they and the helps show."""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs.reference.build import pages
from fr_otel.commands.cli.main import build_parser, main
from tests.harness import dumps, logs
from tests.harness.prometheus import Server
from tests.harness.servers import REPO, program
from tests.harness.waiting import free_port

README = REPO / "README.md"
PAGES = [README, *sorted(REPO.glob("docs/**/*.md"))]
REFERENCE = "".join(pages().values())
TEXT = "\n".join(page.read_text() for page in PAGES)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def shell_lines(text):
    """The lines of `sh` blocks, and those after a prompt, without their comments."""
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", text)).replace("\\\n", "")
    lines = [*blocks.splitlines(), *re.findall(r"(?m)^\$ (.*)", text)]
    return list(dict.fromkeys(filter(None, (re.sub(r"(^| +)#.*", "", line).strip() for line in lines))))


LINES = shell_lines(TEXT + "```sh\n" + build_parser().epilog.partition("\n")[2] + "\n```")
# Also those that stand behind a pipe, `srun` or a variable, or inside $(...).
COMMANDS = sorted({found for line in LINES for found in re.findall(r'(?:^|[ (])fr-otel ([a-z][^)"]*)', line)})
COMMANDS = [command for command in COMMANDS if not command.startswith("deploy/")]
NEEDS_A_JOB = re.compile(r"^(attach|inspect|doctor)|--prometheus|--endpoint|^diagnose stuck")


@pytest.mark.parametrize(("path", "text"), pages().items(), ids=[path.name for path in pages()])
def test_a_reference_page_is_what_make_generate_writes(path, text):
    assert path.read_text() == text


@pytest.mark.parametrize("page", [*PAGES, REPO / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_section(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{target}#{anchor}"


def test_the_pages_that_code_dashboards_and_deploy_files_name_exist():
    for folder in ("fr_otel", "dashboards", "deploy", "benchmarks"):
        for path in (REPO / folder).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                for page, anchor in re.findall(r"\b(docs/[\w/]+\.md)#?([\w-]*)", path.read_text("latin-1")):
                    assert (REPO / page).exists() and (not anchor or anchor in anchors(REPO / page)), path


def test_the_readme_leads_to_every_page_and_every_picture_is_shown():
    linked = set(re.findall(r"\]\((docs/[^)#]*\.md)", README.read_text()))
    assert linked == {str(page.relative_to(REPO)) for page in PAGES[1:]}
    assert [path.name for path in REPO.glob("docs/images/*.png") if f"images/{path.name})" not in TEXT] == []


def test_the_settings_metrics_files_and_make_targets_that_are_named_exist():
    names = set(re.findall(r"\bFR_OTEL_[A-Z_]+|(?<=`)fr_(?!otel|trace)[a-z_]+(?=[`{])", TEXT))
    # The variables of verdict.env, which a page shows with their values, are no settings.
    names -= set(re.findall(r"(?m)^(FR_OTEL_\w+)=\S*$", (REPO / "docs/restarts.md").read_text()))
    assert [name for name in names if f"`{name}`" not in REFERENCE] == []
    paths = re.findall(r"[ `]((?:deploy|tests|dashboards|fr_otel)/[\w./-]*\w)(?=[`\s])", TEXT)
    assert [path for path in paths if not (REPO / path).exists()] == []
    targets = re.findall(r"(?m)^([\w-]+):", (REPO / "Makefile").read_text())
    assert set(re.findall(r"`make ([\w-]+)", TEXT)) <= set(targets)


def test_every_command_has_an_example_and_help_for_each_argument():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        assert f"fr-otel {name}" in parser.format_help().partition("\nexamples:\n")[2], name
        assert all(action.help for action in parser._actions), name


def test_the_shell_and_python_blocks_and_the_commands_inside_sentences_are_well_formed():
    subprocess.run(["bash", "-n"], input="\n".join(LINES), text=True, check=True)
    for code in re.findall(r"(?s)```python\n(.*?)```", TEXT):
        exec(code, {"save_checkpoint": lambda: None})
    for command in re.findall(r"`(?:FR_OTEL=1 )?fr-otel ([a-z]+ [^`]+)`", TEXT):
        build_parser().parse_args(shlex.split(command))


def test_the_helm_command_renders_the_chart():
    (line,) = (line for line in LINES if line.startswith("helm install"))
    command = [program("helm"), "template", *shlex.split(line)[2:]]
    rendered = subprocess.run(command, cwd=REPO, capture_output=True, text=True, check=True).stdout
    assert "https://grafana.example.com" in rendered and "slack-webhook" in rendered


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with the runs, the log and the dumps that the docs' examples name."""
    folder = tmp_path_factory.mktemp("saved")
    subprocess.run(["tar", "-xzf", REPO / "tests/released/runs-7db2ee8.tar.gz", "-C", folder], check=True)
    for run, name in (("slow", "monday"), ("abort", "tuesday"), ("hang", "llama-ft")):
        shutil.copytree(folder / run, folder / "runs" / name)
    (folder / "slurm-4242.out").write_bytes(logs.encoded(logs.nccl_hang(culprit=2, seq=6)))
    traces = dumps.write(folder / "comm_traces", dumps.hang(culprit=2))
    shutil.make_archive(str(traces), "gztar", traces)
    return folder


@pytest.mark.parametrize("command", [c for c in COMMANDS if c != "demo" and not NEEDS_A_JOB.search(c)])
def test_a_command_that_reads_files_works(command, saved, monkeypatch):
    """tests/commands/demo runs `fr-otel demo`."""
    monkeypatch.chdir(saved)
    monkeypatch.setenv("FR_OTEL_DIR", str(saved / "runs"))
    with (saved / "slurm-4242.out").open() as log:
        argv = [sys.executable, "-m", "fr_otel", *shlex.split(command)]
        done = subprocess.run(argv, stdin=log, capture_output=True, text=True, check=False)
    # These two answer with their exit status: the job hangs, and it is not to be restarted.
    assert done.returncode == command.startswith(("diagnose", "should-restart")), done.stderr
    assert "Traceback" not in done.stderr and (done.stdout or re.search("wrote|Not restarting", done.stderr))


def test_with_no_command_it_shows_its_help(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "\nexamples:\n" in capsys.readouterr().err


@pytest.mark.extended
def test_the_first_alert_fires_as_the_docs_say_and_the_commands_for_a_live_job_work(launch, receiver):
    """Only the ports are the test's own, and the hang comes sooner."""
    start_prometheus, start_job = shell_lines((REPO / "docs/alerts.md").read_text())
    server, port = Server(f"http://127.0.0.1:{free_port()}", None, None), free_port()
    env = {"OTEL_EXPORTER_PROMETHEUS_PORT": port, "HANG_STEP": 20, "FR_OTEL_RUN": "llama-ft"}
    job = launch.prepare({**receiver.env, **env, "FR_OTEL_OWNER": "ada", "PET_MASTER_PORT": free_port()})
    programs = (Path(sys.executable).parent, Path(program("prometheus")).parent, job.env["PATH"])
    job.env["PATH"] = ":".join(map(str, programs))
    for folder in ("deploy/prometheus", "deploy/example"):
        shutil.copytree(REPO / folder, job.folder / folder)
    config = job.folder / "deploy/prometheus/local.yml"
    config.write_text(config.read_text().replace("9464", str(port)))

    def own(line):
        line = line.replace("localhost:9090", server.url.removeprefix("http://"))
        return line.replace("http://localhost:4318", receiver.env["OTEL_EXPORTER_OTLP_ENDPOINT"])

    job.run(["bash", "-c", f"{own(start_prometheus)}\n{start_job}"])
    job.wait_for("culprit +rank 2 ")
    (alert,) = job.until(server.firing, "an alert")
    assert (alert["alertname"], alert["rank"]) == ("TrainingJobWaiting", "2")

    pid = re.search(r"culprit +rank 2 .*pid (\d+)", job.output)[1]
    for command in filter(NEEDS_A_JOB.search, COMMANDS):
        line = "fr-otel " + own(command.replace(" 4100", f" {pid}"))
        # Other tests' jobs may run on this host.
        line += f" {pid}" if re.match(r"attach(?! \d)", command) else ""
        done = subprocess.run(line, shell=True, cwd=job.folder, env=job.env, capture_output=True, text=True)
        names_the_rank = command.startswith(("attach", "diagnose"))
        assert done.returncode == names_the_rank, f"{line}\n{done.stdout}{done.stderr}"
        assert not names_the_rank or "rank 2 " in done.stdout, done.stdout
