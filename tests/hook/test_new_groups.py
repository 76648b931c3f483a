"""torch's dump can crash a rank while a group is being added to the recorder."""

import threading

import pytest

from fr_otel.hook.torch import new_groups

pytestmark = pytest.mark.release


def test_a_dump_waits_until_the_group_has_been_added(monkeypatch):
    monkeypatch.setattr(new_groups, "_PATIENCE_S", 60)
    order = []
    new_groups.adding_begins()
    dump = threading.Thread(target=new_groups.apart, args=(lambda: order.append("dump"),))
    dump.start()
    while not (new_groups._dumping.locked() or order):
        dump.join(0.001)
    order.append("added")
    new_groups.adding_ends()
    dump.join()
    assert order == ["added", "dump"]


def test_a_call_that_waits_for_its_peers_does_not_hold_dumps_back_for_good():
    new_groups.adding_begins()
    assert new_groups.apart(lambda: "dumped") == "dumped"
    new_groups.adding_ends()


def test_making_a_group_and_its_first_op_are_covered_and_later_ops_are_not(launch):
    code = """
        from fr_otel.hook.torch import new_groups
        dist.init_process_group("gloo")
        seen = []
        new_groups.adding_begins = lambda: seen.append("(")
        new_groups.adding_ends = lambda: seen.append(")")
        group = dist.new_group()
        for _ in range(3):
            seen.append(" op"); dist.all_reduce(torch.ones(1), group=group)
        show("saw", "".join(seen))
    """
    assert launch(script="script.py", args=[code], ranks=1).wait_for("saw (.*)")[1] == "() op() op op"
