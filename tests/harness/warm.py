"""torchrun without the imports: its ranks are forked from a process that has torch loaded already.

Importing torch five times is nine tenths of a small job's cost. All else is torchrun's own code: the
rendezvous, the variables, watching the ranks, and ending them. Tests of start-up and exit use `cold=True`.
"""

import atexit
import ctypes
import faulthandler
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading

_PRELOADED = (
    "torch.distributed.run",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
)


class Forked(subprocess.Popen):
    """What Popen would make of `python -u SCRIPT ARGS`."""

    def __init__(self, args, env):
        self._command = list(args), env
        super().__init__(args)

    def _execute_child(self, *_):
        sys.stdout.flush()
        self.pid, self._child_created = os.fork(), True
        if self.pid == 0:
            _become_a_rank(*self._command)


def _become_a_rank(args, env):
    status = 1
    try:
        os.setsid()
        # Their numbers stay taken, because objects of the launcher's may yet close them.
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor > 2 and descriptor != null:
                os.dup2(null, descriptor, inheritable=False)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        multiprocessing.process._parent_process = None
        multiprocessing.set_start_method(None, force=True)
        atexit._clear()
        faulthandler.disable()
        os.environ.clear()
        os.environ.update(env)
        status = _run_script([arg for arg in args[1:] if arg != "-u"])
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _run_script(argv):
    import fr_otel

    fr_otel._autoload()
    sys.argv = argv
    sys.path.insert(0, os.path.dirname(argv[0]))
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as leaving:
        return leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def _torchrun(argv, env, folder, log, beside):
    for kind in ("user", "net", "uts") if beside else ():
        with open(f"/proc/{beside}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, kind
    os.setsid()
    os.chdir(folder)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(env)
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    SubprocessHandler._popen = lambda _, args, env: Forked(args, env)
    run.main(argv)


class WarmTorchrun:
    """As much of Popen as the tests use. It runs in the namespaces of the process `beside`, if given."""

    def __init__(self, argv, env, folder, log, beside=None):
        # On 2.8 a forked rank waits at its exit for inductor's pool of compilers.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(list(_PRELOADED))
        self._process = context.Process(target=_torchrun, args=(argv, env, str(folder), str(log), beside))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)
