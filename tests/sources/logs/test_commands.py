"""Logs through the commands, alone and beside dumps."""

import json

import pytest

from fr_otel.commands.cli.main import main
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.sources.logs.reader import add_logs
from tests.harness import dumps, logs


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as leaving:
        main(list(map(str, arguments)))
    return leaving.value.code, capsys.readouterr().out


@pytest.mark.parametrize("story", [logs.nccl_hang, logs.gloo_hang, logs.crash])
def test_diagnose_report_and_export_take_a_log(capsys, tmp_path, story):
    log = tmp_path / "slurm-4242.out"
    log.write_bytes(logs.encoded(story(3)))
    code, text = run(capsys, "diagnose", "--json", log)
    assert (code, json.loads(text)["culprits"]) == (1, [3])
    code, page = run(capsys, "report", log, "-o", "-")
    assert code == 0 and "rank 3" in page and "[rank0]" in page
    assert run(capsys, "export", log, "--format=perfetto", "-o", tmp_path / "trace.json")[0] == 0


def beside(made, log):
    return add_logs(dumps.job_of(made), logs.streams({"job.out": log}))


def test_a_log_speaks_for_the_ranks_that_left_no_dump():
    made = dumps.hang(culprit=2)
    del made[2], made[3]
    alone = diagnose(dumps.job_of(made))
    assert (alone.culprits, alone.suspects) == ((), (2, 3)) and "dumps too" in alone.cause.advice
    verdict = diagnose(beside(made, logs.nccl_hang(culprit=2, seq=6)))
    assert (verdict.kind.value, verdict.culprits, verdict.waiting) == ("absent", (2,), (0, 1, 3))


def test_a_log_says_why_the_rank_never_came():
    log = logs.traceback(2, "torch.OutOfMemoryError: CUDA out of memory", (("/job/train.py", 9, "main"),))
    verdict = diagnose(beside(dumps.hang(culprit=2), log))
    assert (verdict.kind.value, verdict.culprits, verdict.cause.name) == ("crashed", (2,), "out_of_memory")


@pytest.mark.parametrize(
    "log", [logs.nccl_hang(culprit=1, seq=500), logs.traceback(9, "ValueError: x"), logs.crash(culprit=1)]
)
def test_the_log_of_another_run_is_left_out(log):
    job = beside(dumps.hang(culprit=2), log)
    assert diagnose(job).culprits == (2,) and "the log is left out" in job.notes[-1]
