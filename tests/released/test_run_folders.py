"""Run folders that released commits wrote, each beside what that release's `diagnose --json` said of it.

They are real jobs on gloo, and are never to be made again. A later release adds an archive of its own.
"""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fr_otel.runfolder import codec, layout
from fr_otel.sources.load import load_job
from tests.harness.jobs import clean_environ
from tests.released.names import listed_in, paths_in

RUNS = {
    "5751576/hang": ("absent", [3]),
    "5751576/crash": ("crashed", [2]),
    "5751576/mismatch": ("mismatch", [1]),
    "5751576/straggler": ("straggler", [3]),
    "5751576/two-nodes": ("absent", [2]),
    "5751576/expected-wait": ("paused", []),
    "7db2ee8/hang": ("absent", [3]),
    "7db2ee8/crash": ("crashed", [2]),
    "7db2ee8/abort": ("absent", [1]),
    "7db2ee8/slow": ("straggler", [3]),
    # The two nodes had no shared folder, and these are their own.
    "7db2ee8/two-nodes": ("absent", [2]),
    "7db2ee8/two-nodes-other": ("absent", [2]),
}
NO_LONGER_KEPT = [line.split()[1] for line in listed_in("retired.txt") if line.startswith("stored ")]
FILES = {
    "run.json": layout.RunHead,
    "*/attempt.json": layout.AttemptHead,
    "*/nodes/*": layout.NodeReport,
    "*/peers/*": layout.NodeReport,
    "*/history/*": layout.NodeHistory,
    "*/verdicts/*": layout.SavedVerdict,
    "*/incident.json.gz": layout.Incident,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for archive in Path(__file__).parent.glob("runs-*.tar.gz"):
        release = folder / archive.name.removeprefix("runs-").removesuffix(".tar.gz")
        release.mkdir()
        subprocess.run(["tar", "-xzf", archive, "-C", release], check=True)
    return folder


def fr_otel(*arguments):
    command = [sys.executable, "-m", "fr_otel", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environ())
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", RUNS)
def test_every_stored_value_is_read_back(runs, name):
    """A field that was renamed would come back as its default, and be missing here."""
    files = [(path, kind) for pattern, kind in FILES.items() for path in (runs / name).glob(pattern)]
    assert len(files) >= 4
    for path, kind in files:
        stored = json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
        again = json.loads(json.dumps(codec.encode(codec.decode(kind, stored))))
        lost = paths_and_values(stored) - paths_and_values(again)
        assert [pair for pair in lost if not is_no_longer_kept(pair[0])] == [], path


def is_no_longer_kept(path):
    written = "".join("[]" if isinstance(key, int) else f".{key}" for key in path)
    return any(re.search(rf"{re.escape(field)}(?!\w)", written) for field in NO_LONGER_KEPT)


@pytest.mark.parametrize("name", RUNS)
def test_diagnose_gives_the_released_answer_with_all_its_fields(runs, name):
    released = json.loads((runs / f"{name}.json").read_text())
    found = json.loads(fr_otel("diagnose", runs / name, "--json"))

    assert (found["verdict"], found["culprits"]) == RUNS[name]
    for field in ("verdict", "confidence", "culprits", "waiting", "missing", "run", "attempt", "world_size"):
        assert found[field] == released[field]
    for field in ("waits_for", "stragglers", "mismatch", "ranks", "stacks"):
        assert paths_and_values(released["evidence"][field]) <= paths_and_values(found["evidence"][field])
    assert set(paths_in(released)) <= set(paths_in(found))


def paths_and_values(value, path=()):
    if not isinstance(value, dict | list):
        return {(path, value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {pair for key, inner in items for pair in paths_and_values(inner, (*path, key))}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.extended) if "5751576" in name else name for name in RUNS]
)
def test_top_report_and_export_show_it_whole(runs, name):
    job = load_job(str(runs / name), history=True)
    assert len(job.ranks) == 4 and not [note for note in job.notes if "cannot be used" in note]
    first_word = fr_otel("diagnose", runs / name).split()[0]

    assert f"{first_word}  {job.run}" in fr_otel("top", "--once", runs / name)
    page = fr_otel("report", runs / name, "-o", "-")
    assert f"verdict: {RUNS[name][0]}" in page and all(rank.host in page for rank in job.ranks)
    events = json.loads(fr_otel("export", runs / name, "--format=perfetto", "-o", "-"))["traceEvents"]
    ended = sum(record.duration_ns is not None for rank in job.ranks for record in rank.records)
    assert sum(event["ph"] == "X" for event in events) >= ended > 20
