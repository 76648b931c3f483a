"""What a thread has in hand, read with real signals and threads."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fr_otel.hook import in_hand


def seen():
    """As the hook's thread sees it."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(in_hand.of, threading.get_ident()).result()


@pytest.fixture
def on_sigterm():
    earlier = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, earlier)


def test_a_signal_is_shown_only_while_its_handler_runs(on_sigterm):
    found = []

    def save(*_):
        found.append(seen())

    on_sigterm(save)
    signal.raise_signal(signal.SIGTERM)
    assert found[0]["signal"] == "SIGTERM" and seen() is None


def test_a_request_to_exit_is_shown_with_the_handler_of_sigterm(on_sigterm):
    class Flag:
        def __call__(self, *_):
            pass

    on_sigterm(Flag())
    try:
        raise SystemExit
    except SystemExit:
        found = seen()
    assert (found["exception"], found["exit_handler"][0][0]) == ("SystemExit", "__call__")


def test_the_exception_of_a_dead_thread_is_noted_and_still_reaches_the_earlier_hook(monkeypatch):
    passed_on = []
    monkeypatch.setattr(threading, "excepthook", passed_on.append)
    monkeypatch.setattr(in_hand, "_follows_threads", False)
    monkeypatch.setattr(in_hand, "dead_thread", None)
    in_hand.follow_threads()
    thread = threading.Thread(target=lambda: {}["dtype"], name="dispatcher")
    thread.start()
    thread.join()
    assert (in_hand.dead_thread["name"], in_hand.dead_thread["exception"]) == (
        "dispatcher",
        "KeyError: dtype",
    )
    assert [arguments.exc_type for arguments in passed_on] == [KeyError]
