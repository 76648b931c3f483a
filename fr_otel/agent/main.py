"""The agent's process, from its first rank until the last scrape."""

import contextlib
import gc
import logging
import os
import socket
import threading
import time
import warnings
from pathlib import Path

from fr_otel import config, stderr
from fr_otel.agent.failures import Failures
from fr_otel.agent.hosting import Hosting
from fr_otel.agent.listener import Listener
from fr_otel.agent.loop import Loop
from fr_otel.agent.outside import REAL
from fr_otel.agent.recording import SWITCH, Recorder, RecordingServer
from fr_otel.agent.server import Server
from fr_otel.agent.shutdown import Phase

# The agent ends if no rank has said hello by then.
_FIRST_RANK_S = 10.0


def serve(path: str, listener: Listener, lock_fd: int, restarted: bool) -> None:
    os.environ.update(config.for_the_sdk(os.environ))
    settings, problems = config.load(os.environ)
    _keep_quiet(settings.strict)
    stderr.write_in_background()
    recorder = Recorder(os.environ[SWITCH]) if os.environ.get(SWITCH) else None
    loop = Loop(Failures(settings.strict), recorder or REAL)
    threading.excepthook = lambda raised: loop.failures.add("other", raised.exc_value or RuntimeError())
    problems += [*config.unknown_names(os.environ), *config.warnings(os.environ)]
    hosting = Hosting(settings, tuple(problems), restarted=restarted)
    server = RecordingServer(loop, hosting, recorder) if recorder else Server(loop, hosting)
    server.listen(listener)
    # Dumps become many small objects without cycles; looking for cycles among them is most of their cost.
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)

    server.run(lambda: server.node is not None, _FIRST_RANK_S)
    node = server.node
    server.run(lambda: node is None or node.ranks.all_left)
    # The next attempt on this node may have the same key, and gets an agent of its own.
    _remove_files(path)
    server.closed = True
    listener.stop_accepting()
    os.close(lock_fd)
    if node is not None:
        server.run(lambda: node.shutdown.phase > Phase.WATCHING)
        stderr.close()
        server.run(lambda: node.shutdown.phase is Phase.DONE)
        node.close()
    _sweep(Path(path).parent)


def _remove_files(path: str) -> None:
    """An agent that was started before init_process_group may have become the node's, through a link."""
    node = Path(path).with_name(Path(path).name.partition("-")[0])
    is_linked = os.path.realpath(f"{node}.sock") == os.path.realpath(f"{path}.sock")
    for name in (node, path) if is_linked and str(node) != path else (path,):
        for suffix in (".sock", ".lock"):
            Path(f"{name}{suffix}").unlink(missing_ok=True)


def _keep_quiet(strict: bool) -> None:
    """The job's stderr carries our own lines and nothing of our libraries'."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.root.addHandler(logging.NullHandler())
    if not strict:
        warnings.simplefilter("ignore")


def _sweep(folder: Path) -> None:
    """Removes what processes that were killed have left: sockets that nobody listens on, and old locks."""
    for path in list(folder.iterdir()):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            age_s = time.time() - path.lstat().st_mtime
            probe.setblocking(False)
            if path.suffix in (".rank", ".sock", ".yield", ".ask") and age_s > 60:
                try:
                    probe.connect(str(path))
                except (ConnectionRefusedError, FileNotFoundError):
                    path.unlink()
            elif (path.suffix == ".card" and age_s > 60 and not path.with_suffix(".ask").exists()) or (
                path.suffix in (".lock", ".trace", ".start")
                and age_s > 86_400
                and not path.with_suffix(".sock").exists()
            ):
                path.unlink()
