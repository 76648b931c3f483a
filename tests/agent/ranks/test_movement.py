"""Real processes without torch, sampled as the agent samples a rank. All of them run at once."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time

import pytest

from fr_otel.agent.ranks.movement import Movement, Signs
from fr_otel.host.usage import ENDED, Counts, Task, Usage, usage
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import RankSnapshot, RankState

STALL_S = 3.0
PRELUDE = """
import os, queue, socket, subprocess, sys, threading, time
def loop(work, pause):
    while True:
        work()
        time.sleep(pause)
def start(*args):
    threading.Thread(target=loop, args=args, daemon=True).start()
def connect(kind):
    server = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
    server.send(kind)
    return server
def write(size):
    os.write(null, bytes(size))
def train():
    time.sleep(2)
    print(time.monotonic(), flush=True)
def deadlock():
    (lock := threading.Lock()).acquire()
    lock.acquire()
null = os.open(os.devnull, os.O_WRONLY)
"""
# Each is what the process does, and the words for what moves; None if nothing does.
CASES = {
    "computes between sleeps": ("train(); loop(lambda: sum(range(300_000)), 0.05)", "it computes"),
    "writes slowly": ("train(); loop(lambda: write(20_000), 0.2)", "it writes"),
    "a new thread writes": (
        "train(); start(lambda: write(20_000), 0.2); deadlock()",
        "another of its threads",
    ),
    "a shell's child writes": (
        "train(); os.system('while sleep 0.2; do head -c 50000 /dev/zero > /dev/null; done')",
        "its child",
    ),
    "few bytes come in": (
        "s = connect(b't'); s.settimeout(9); train(); loop(lambda: s.recv(99), 0)",
        "it receives",
    ),
    "what short connections bring is kept": (
        "kept = []; train(); loop(lambda: kept.append(b'x' * 100_000), 0.4)",
        "it fills its memory",
    ),
    "a loop that polls keeps nothing": ("train(); loop(lambda: b'x' * 200_000, 0.4)", None),
    "a unix socket delivers": (
        "a, b = socket.socketpair(); start(lambda: b.send(b'x'), 0.1); train(); loop(lambda: a.recv(9), 0)",
        "keep returning",
    ),
    "a unix socket with a timeout delivers": (
        "a, b = socket.socketpair(); a.settimeout(60); start(lambda: b.send(b'x'), 0.1)\n"
        "train(); loop(lambda: a.recv(9), 0)",
        "keep returning",
    ),
    "waits for a saver that was busy before": (
        "start(lambda: write(50_000), 0.1); train(); queue.Queue().get()",
        "another of its threads writes",
    ),
    "a new thread sends a little": (
        "train(); s = connect(b's'); start(lambda: s.send(bytes(999)), 0.1); queue.Queue().get()",
        "it sends",
    ),
    "hangs beside a thread that used to wake often": (
        "threading.Thread(target=lambda: ([time.sleep(0.001) for _ in range(999)], deadlock())).start()\n"
        "train(); deadlock()",
        None,
    ),
    "sleeps": ("train(); time.sleep(600)", None),
    "polls a file": ("train(); loop(lambda: os.path.exists('done'), 0.05)", None),
    "retries and logs": ("train(); loop(lambda: write(100), 0.2)", None),
    "waits for a silent server": ("s = connect(b's'); train(); s.recv(1)", None),
    "hangs beside a busy logger": ("start(lambda: write(50_000), 0.1); train(); deadlock()", None),
    "waits in a queue beside a light logger": (
        "start(lambda: write(1000), 0.1); train(); queue.Queue().get()",
        None,
    ),
    "hangs beside a heartbeat": (
        "s = connect(b's'); start(lambda: s.send(b'up'), 0.1); train(); deadlock()",
        None,
    ),
}


def serve(listener):
    def trickle(client):
        with client:
            kind = client.recv(1)
            while client.send(b"x") and not time.sleep(0.3) if kind == b"t" else client.recv(99):
                pass

    while True:
        try:
            threading.Thread(target=quietly, args=(trickle, listener.accept()[0]), daemon=True).start()
        except OSError:
            return


def quietly(function, argument):
    try:
        function(argument)
    except OSError:
        return


def watch(code, port, found, name):
    began_at = time.monotonic()
    command = [sys.executable, "-S", "-c", textwrap.dedent(PRELUDE) + code, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        op_at = float(process.stdout.readline())
        stack = (Frame("wait", "/lib/python3.11/threading.py", 1),) if "Queue" in code else ()
        signs = Signs(process.pid, op_at=op_at, stack=stack)
        movement, seen = Movement(STALL_S, None, began_at), []
        while len(seen) < 14:
            time.sleep(0.5)  # The time between samples is the input here.
            now = time.monotonic()
            movement.see(usage(process.pid, process.pid), signs, now)
            seen.append(movement.added_to(RankSnapshot(0, RankState.RUNNING), movement.still_s(now)))
        os.killpg(process.pid, signal.SIGKILL)
    found[name] = seen


@pytest.fixture(scope="module")
def snapshots():
    found = {}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        port = listener.getsockname()[1]
        threads = [
            threading.Thread(target=watch, args=(code, port, found, name))
            for name, (code, _) in CASES.items()
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    return found


@pytest.mark.parametrize("name", CASES)
def test_work_moves_and_waking_up_or_background_does_not(snapshots, name):
    seen, words = snapshots[name], CASES[name][1]
    if words:
        assert max(rank.idle_s for rank in seen) < STALL_S and any(words in rank.work for rank in seen), seen[
            -1
        ]
    else:
        assert seen[-1].idle_s >= STALL_S and not seen[-1].working, seen[-1]


def test_a_still_rank_shows_its_sleep_or_its_peer(snapshots):
    assert snapshots["sleeps"][-1].work == "it sleeps"
    assert snapshots["waits for a silent server"][-1].work.startswith("it waits for 127.0.0.1:")


def test_a_rank_that_cannot_be_read_or_is_no_longer_sampled_is_not_taken_for_still():
    unreadable, unsampled = Movement(30.0, None, 0.0), Movement(30.0, None, 0.0)
    unreadable.see(None, Signs(1), 99.0)
    assert unreadable.still_s(100.0) == 1.0 and unsampled.still_s(100.0) < 10


def test_a_young_process_whose_ticks_are_rounded_down_does_not_move():
    same = Usage((Task(5, 0.2, Counts(0.018)), Task(ENDED, 0.2, Counts(-0.008))))
    movement = Movement(STALL_S, None, 100.0)
    for at in (100.0, 101.0):
        movement.see(same, Signs(5), at)
    assert movement.work == ""


@pytest.mark.parametrize(("began_at", "work"), [(0.0, ""), (3.0, "another of its threads writes")])
def test_what_a_helper_did_in_the_wait_before_it_was_first_seen_is_not_its_usual(began_at, work):
    movement = Movement(STALL_S, None, 0.0)
    for at in range(4, 13):
        saver = [Task(6, at, Counts(written_bytes=40e3 * (at - began_at)))] * (at >= 7)
        movement.see(Usage((Task(5, at, Counts(1.0)), *saver)), Signs(5, op_at=3.0), at)
    assert movement.work.startswith(work) and bool(movement.work) == bool(work)
