"""Logs as they are pasted, saved, cut and joined give what the clean ones give."""

import contextlib
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.model.errors import InputError
from fr_otel.sources.logs import passages
from fr_otel.sources.logs.reader import is_log
from tests.harness import logs
from tests.harness.logs import PASTES, answer, crash, encoded, gloo_hang, nccl_hang, read

STORIES = {
    "nccl": (nccl_hang(), ("absent", [1])),
    "gloo": (gloo_hang(), ("absent", [1])),
    "crash": (crash(), ("crashed", [2])),
}
NOISE = b"[rank0]: step 1840 loss 2.3017 lr 3.0e-4\n"


@pytest.mark.parametrize("story", STORIES)
@pytest.mark.parametrize("paste", PASTES)
def test_a_paste_does_not_change_the_answer(paste, story):
    log, expected = STORIES[story]
    assert answer(PASTES[paste](log)) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_that_windows_saved_is_read(encoding):
    data = "\r\n".join(crash()[1:]).encode(encoding)
    assert is_log(data) and answer(data) == ("crashed", [2])


def test_text_is_a_log_and_other_files_are_not():
    assert (
        is_log(NOISE) and is_log(b"\0" * 4099 + NOISE) and is_log("é █\x1b[0m\n".encode("cp1252", "replace"))
    )
    assert not any(
        map(is_log, (b"", b"\x80\x02}q\x00", bytes(range(256)) * 9, b"\x7fELF\x02\x01\x01" + b"\0\1" * 99))
    )


def test_tracebacks_whose_lines_alternate_are_told_apart():
    own = logs.traceback(2, "ValueError: x", (("/job/a.py", 1, "main"), ("/job/a.py", 2, "load")))
    log = [line for pair in zip(logs.traceback(0, logs.GLOO_CLOSED), own, strict=True) for line in pair]
    assert [frame.function for frame in read(log).ranks[1].ending.traceback] == ["load", "main"]


@pytest.mark.parametrize("story", STORIES)
@pytest.mark.parametrize("every", [211, pytest.param(7, marks=pytest.mark.extended)])
def test_a_log_that_is_cut_anywhere_blames_no_other_rank(story, every):
    log, (_, culprits) = STORIES[story]
    data = encoded(log)
    for at in range(0, len(data), every):
        for part in (data[:at], data[at:]):
            with contextlib.suppress(InputError):
                assert answer(part)[1] in ([], culprits), part


ATTEMPTS = {
    "nccl": lambda culprit, hour: nccl_hang(culprit, seq=int(hour) * 10, hour=hour),
    "the same op": lambda culprit, hour: nccl_hang(culprit, hour=hour),
    "gloo": lambda culprit, hour: [line.replace(" 06:", f" {hour}:") for line in gloo_hang(culprit)],
    "crash": lambda culprit, hour: [line.replace(" 06:", f" {hour}:") for line in crash(culprit)],
}


@pytest.mark.parametrize(("first", "last"), list(itertools.product(ATTEMPTS, repeat=2)))
@pytest.mark.parametrize("before", [0, 3])
def test_of_several_attempts_the_last_counts(first, last, before):
    earlier, later = ATTEMPTS[first](before, "06"), ATTEMPTS[last](2, "07")
    for log in ([*earlier, *later], {"job-10.out": later, "job-9.out": earlier}):
        job = read(log)
        assert diagnose(job).culprits == (2,) and "1 before it" in job.notes[0]


def test_the_logs_of_two_nodes_are_one_attempt_whether_joined_or_apart():
    def node(ranks):
        lines = [line for rank in ranks for line in (logs.signal(rank) if rank == 9 else logs.timeout(rank))]
        return [logs.LAUNCH, *lines, *logs.summary(dict.fromkeys(ranks, -6), host=f"node-{ranks[0] // 8}")]

    one, two = node(range(8)), node(range(8, 16))
    for log in ([*one, *two], {"a.log": one, "b.log": two}, {"a.log": one, "copy.log": one, "b.log": two}):
        verdict = diagnose(read(log))
        assert (verdict.culprits, len(verdict.waiting)) == ((9,), 15)


def test_a_later_pod_before_an_earlier_one_is_not_read_backwards():
    lines = crash(2)
    stamped = [f"2026-03-12 06:24:{9 - (n > 3):02} {line}" for n, line in enumerate(lines)]
    assert answer(stamped) == ("crashed", [2])


def test_a_log_with_its_newest_line_first_is_quoted_by_its_own_numbers():
    lines = PASTES["newest first"](crash(2))
    assert all(quote.text in lines[quote.line - 1] for quote in read(lines).quotes if "Error" in quote.text)
    assert any("ValueError" in quote.text for quote in read(lines).quotes)


def test_a_second_groups_timeout_after_another_nodes_end_is_no_restart():
    late = logs.timeout(0, 7, group=(3, "mesh_tp"), at="06:24:40")
    job = read([*logs.timeout(0), *logs.signal(1), *logs.failed(-6, 8), *late])
    assert diagnose(job).culprits == (1,) and not any("attempt" in note for note in job.notes)


def test_torchruns_folder_of_logs_gives_its_last_attempt():
    files = {
        "run/attempt_0/1/stderr.log": logs.traceback(1, "ValueError: old"),
        "run/attempt_1/0/stderr.log": logs.traceback(0, logs.GLOO_CLOSED),
        "run/attempt_1/2/stderr.log": logs.traceback(2, "ValueError: new"),
    }
    assert answer(files) == ("crashed", [2])


def test_lines_far_apart_in_a_long_log_are_found_with_their_numbers():
    gap = NOISE * 5000
    job = read(gap + encoded(logs.timeout(0)) + gap + b"x" * 300_000 + encoded(logs.signal(1)) + gap)
    assert diagnose(job).culprits == (1,)
    assert [quote.line for quote in job.quotes] == [5001, 5002, 10003]


def test_beyond_the_limit_the_end_is_read_and_a_note_says_so(monkeypatch):
    monkeypatch.setattr(passages, "MOST_KEPT_BYTES", 1 << 17)
    job = read(b"W ProcessGroupNCCL.cpp:1] a warning\n" * 10_000 + encoded(nccl_hang()))
    assert diagnose(job).culprits == (1,) and "is read from line" in job.notes[0]


def test_a_logs_text_cannot_drive_the_terminal():
    job = read(crash(exception="ValueError: \x1b]0;title\x07 \u202e"))
    assert all(line.isprintable() for line in as_json(job, diagnose(job))["message"].split("\n"))


LINES = sorted(
    {line for log, _ in STORIES.values() for line in log}
    | {"fr-otel: STALL  x", "fr-otel: summary    [verdict=absent; confidence=certain; culprits=1]"}
)
NUMBERS = st.sampled_from(["0", "1", "-1", "99", "9999999", "18446744073709551615", "٣"])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from(LINES), st.sampled_from(["90", "91", "1", "312", "-6"]), NUMBERS),
        max_size=25,
    )
)
def test_any_mix_of_lines_and_numbers_gives_a_verdict_or_a_refusal(changes):
    with contextlib.suppress(InputError):
        job = read([line.replace(old, new) for line, old, new in changes])
        assert as_json(job, diagnose(job))["verdict"] != "healthy"
