"""Our client against torch's real servers."""

import os
import signal
from functools import partial

import pytest

from fr_otel.agent.cluster.tcp_store import TcpStore
from tests.harness.crowd import store_process
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.release


@pytest.mark.parametrize("libuv", [True, False])
def test_the_client_and_torchs_see_the_same_keys_and_a_missing_one_is_no_error(libuv):
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True, use_libuv=libuv)
    client, large = TcpStore("127.0.0.1", store.port, 30), os.urandom(300_000)
    store.set("theirs", "1")
    before = store.num_keys()
    client.set("a", large)
    client.append("b", b"x")
    client.append("b", b"y")
    assert client.get(["a", "b", "theirs", *["none"] * 100]) == [large, b"xy", b"1", *[None] * 100]
    assert store.get("b") == b"xy"
    client.delete(["a", "b", "none"])
    assert store.num_keys() == before
    client.close()


def test_a_connection_outlasts_the_stores_silence_and_no_answer_goes_to_the_wrong_request():
    server, port = store_process()
    with server:
        client, large = TcpStore("127.0.0.1", port, 30), os.urandom(4_000_000)
        client.set("a", b"first")
        read = partial(client.get, ["a", "a"])
        for stuck in (read, lambda: [client.set("b", large) for _ in range(50)]):
            client._timeout_s = 0.2
            server.send_signal(signal.SIGSTOP)
            os.waitpid(server.pid, os.WUNTRACED)
            try:
                for call in (stuck, lambda: client.set("a", b"never sent")):
                    with pytest.raises(TimeoutError):
                        call()
                assert stuck is not read or client.is_silent()
            finally:
                server.send_signal(signal.SIGCONT)
            client._timeout_s = 30
            wait_until(lambda: not client.is_silent(), "the store to answer")
            assert client.get(["none", "a"]) == [None, b"first"]
        assert client.get(["b"]) == [large]
    with pytest.raises(ConnectionError):
        client.get(["a"])
    client.close()
