"""Reading less of a dump, or many entries at once, gives what reading each entry does."""

import pickle
import random

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.model.errors import InputError
from fr_otel.sources.dumps import batch_parse as alike
from fr_otel.sources.dumps import parse
from fr_otel.sources.load import load_job
from fr_otel.views import tallies
from tests.harness.dumps import dump, entry, write

GROUPS = {"0": ("default_pg", range(2)), "1": ("tp", range(2)), "2": ("rare", range(2))}
NAMES = {name: (name, desc) for name, (desc, _) in GROUPS.items()}


def mixed(seed, stuck=True):
    """Three groups, one of them long unused, with ops of many sizes and timed in every way."""
    rng = random.Random(seed)
    entries, seqs = [], dict.fromkeys(GROUPS, 0)
    for index in range(300):
        name = "2" if index in (5, 9) else rng.choice("001")
        seqs[name] += 1
        op = rng.choice(["nccl:all_reduce", "nccl:broadcast"])
        raw = entry(
            op, seqs[name], not stuck or index < 298, group=NAMES[name], sizes=((rng.choice((4, 8)),),)
        )
        if name == "1" and rng.random() < (0.9, 1)[seed % 2]:
            raw["duration_ms"] = rng.random()
        entries.append(raw)
    return dump(entries, GROUPS)


CHANGES = {
    "nothing": lambda entries: None,
    "an old send": lambda entries: entries[20].update(profiling_name="nccl:send 0->1", p2p_seq_id=1),
    "an old open op": lambda entries: entries[230].update(retired=False, state="scheduled"),
    "many failures": lambda entries: [raw.update(state="scheduled") for raw in entries[100:]],
    "a list that an old entry defines": lambda entries: entries[-1].update(
        input_sizes=entries[60]["input_sizes"]
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_dump_without_its_old_entries_says_the_same(change, monkeypatch):
    made = mixed(0)
    CHANGES[change](made["entries"])
    data = pickle.dumps(made, 2)
    assert bool(parse._decode_thinned(data)) == (change in ("nothing", "an old open op"))
    quick = parse.parse_dump(data)
    monkeypatch.setattr(parse, "thinned", lambda _: None)
    assert quick == parse.parse_dump(data)


def test_entries_are_parsed_together_as_they_are_one_by_one():
    raws = mixed(0)["entries"]
    assert alike.checked_entries(raws) == list(map(alike.checked_entry, raws))


@pytest.mark.parametrize(
    ("key", "value"), [("op_id", "7"), ("record_id", 1 << 70), ("duration_ms", float("nan")), ("state", [1])]
)
def test_one_odd_value_among_many_entries_is_found(key, value):
    raws = mixed(0)["entries"]
    raws[150][key] = value
    with pytest.raises(InputError, match=key):
        alike.checked_entries(raws)


def test_a_limit_on_the_records_changes_neither_the_verdict_nor_the_totals(tmp_path):
    write(tmp_path, {0: mixed(0), 1: mixed(1, stuck=False)})
    whole, cut = (load_job(str(tmp_path), history=True, most_records=most) for most in (None, 100))

    def totals(job):
        return [
            (t.group, t.op, t.statuses, t.size_bytes, {k: sorted(v) for k, v in t.durations_ns.items() if v})
            for t in tallies.collectives(IndexedJob(job))
        ]

    assert all(51 <= len(rank.records) < 70 for rank in cut.ranks)
    assert totals(cut) == totals(whole) and diagnose(cut) == diagnose(whole)
