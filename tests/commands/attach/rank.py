"""A rank without torch. Its argument is what it does; rank 7, at exit."""

import atexit
import os
import signal
import socket
import sys
import time
from types import SimpleNamespace

work = SimpleNamespace(wait=signal.pause)


def wait_for_the_others():
    work.wait()


def load_batch():
    time.sleep(600)


def compute():
    sum(range(10**13))


def serve_ras():
    """Answers as NCCL does, with the report that the test has written."""
    connection, _ = server.accept()
    with connection, connection.makefile("rwb", buffering=0) as lines, open(sys.argv[2], "rb") as report:
        while lines.readline() not in (b"STATUS\n", b""):
            lines.write(b"OK\n")
        lines.write(report.read())


if len(sys.argv) > 2:
    import threading

    server = socket.create_server(("127.0.0.1", int(os.environ["NCCL_RAS_ADDR"].rpartition(":")[2])))
    threading.Thread(target=lambda: [serve_ras() for _ in range(99)], daemon=True).start()
if os.environ["RANK"] == "7":
    atexit.register(globals()[sys.argv[1]])
else:
    globals()[sys.argv[1]]()
