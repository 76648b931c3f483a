"""Agreeing on the run and the attempt, in a store that outlives restarts."""

import itertools
import os
import socket

import pytest

from fr_otel.hook.store import Proposal, agree, job_id


@pytest.mark.parametrize("sizes", [(4, 4, 4), (4, 2, 3)], ids=["same world", "changing world"])
def test_each_launch_agrees_on_a_new_attempt_of_one_run_though_its_nodes_count_no_restart(sizes):
    from torch.distributed import HashStore

    store = HashStore()
    launches = [
        {agree(store, Proposal(None, rank, size, 0, 0))[0] for rank in reversed(range(size))}
        for size in sizes
    ]
    assert [[name.attempt[0] for name in names] for names in launches] == [["1"], ["2"], ["3"]]
    assert len({name.run for names in launches for name in names}) == 1


DAMAGE = [b"x", b"", b"\xff\0", b"9" * 30, b"2 1-0123abcd", b"x" * 7_000_000]


@pytest.mark.release
@pytest.mark.parametrize("libuv", [True, False])
def test_no_value_under_our_keys_costs_the_job_its_connection_or_the_ranks_their_agreement(
    libuv, monkeypatch
):
    from torch.distributed import PrefixStore, TCPStore

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    server = TCPStore("127.0.0.1", 0, is_master=True, use_libuv=libuv)
    client = TCPStore("127.0.0.1", server.port)

    def launch(prefix):
        store = PrefixStore(prefix, client)
        return {(job_id(store, 0), agree(store, Proposal(None, rank, 2, 0, 0))[0]) for rank in range(2)}

    slot = f"fr_otel/job/{socket.gethostname()}/{os.getppid()}/"
    leaves = ("job", "run", "0/0/id", "0/1/id", "0/0/rank/0", "0/0/rank/1")
    for number, (leaf, value) in enumerate(itertools.product(leaves, DAMAGE)):
        server.set(slot, value)
        server.set(f"{number}/fr_otel/{leaf}", value)
        ((job, _),) = launch(str(number))
        assert job and client.add("the job's own", 1) == number + 1
        server.delete_key(f"{number}/fr_otel/{leaf}")


def test_jobs_under_different_prefixes_share_no_name_but_a_restart_under_a_new_one_keeps_its_own(monkeypatch):
    from torch.distributed import HashStore, PrefixStore

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    base = HashStore()

    def ids(prefix, local_ranks):
        found = set()
        for local_rank in local_ranks:
            monkeypatch.setenv("LOCAL_RANK", local_rank)
            found.add(job_id(PrefixStore(prefix, base), 0))
        return found

    first, second = ids("a", "01"), ids("b", "23")
    assert len(first) == len(second) == 1 and first != second
    assert (ids("a again", "10"), ids("b again", "32")) == (first, second)
    assert job_id(base, 0) is None
