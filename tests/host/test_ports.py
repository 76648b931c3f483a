"""What /proc shows of this process's own sockets and threads."""

import ctypes
import os
import select
import socket
import threading
import time

from fr_otel.host.ports import listening_threads, ports_of
from fr_otel.host.system_calls import Call, blocked_call
from tests.harness.waiting import wait_until


def started(target):
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


def test_only_the_thread_that_waits_for_a_connection_listens():
    done = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as server:
        threads = [started(lambda: server.accept()[0].close()), started(done.wait)]
        ids = [thread.native_id for thread in threads]
        assert wait_until(lambda: listening_threads(os.getpid(), ids), "the listener") == (ids[0],)
        assert server.getsockname()[1] in ports_of((os.getpid(),), 0).listening
        socket.create_connection(server.getsockname()).close()
        done.set()
        threads[0].join()


def test_a_wait_that_has_a_timer_among_its_files_is_a_poll():
    """An idle event loop wakes by such a timer, which is no sign that anything has come."""
    timer = ctypes.CDLL(None).timerfd_create(time.CLOCK_MONOTONIC, 0)
    reader, writer = os.pipe()
    with select.epoll() as files:
        files.register(reader, select.EPOLLIN)
        thread = started(files.poll)
        wait_until(lambda: blocked_call(os.getpid(), thread.native_id)[0] is Call.LISTEN, "the wait")
        files.register(timer, select.EPOLLIN)
        assert blocked_call(os.getpid(), thread.native_id)[0] is Call.POLL
        os.write(writer, b"!")
        thread.join()
    for descriptor in (timer, reader, writer):
        os.close(descriptor)
