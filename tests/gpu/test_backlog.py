"""The hook says since when a rank's GPU has been behind, whatever its host does meanwhile."""

import pytest

pytestmark = pytest.mark.gpu

# `behind()` is the latest value that the hook has sent.
LISTENS = """
from fr_otel.hook.link import Link
sent, send = [None], Link.send
def listening(link, message, *blob):
    if "gpu_behind_since" in message:
        sent.append(message["gpu_behind_since"])
    send(link, message, *blob)
Link.send = listening
def behind():
    return sent[-1]
def until(condition):
    while not condition():
        time.sleep(0.05)
step()
"""


def test_a_long_kernel_keeps_its_time_short_ones_renew_it_and_an_idle_gpu_has_none(on_gpus):
    code = """
began = time.monotonic(); busy_kernel(5); until(behind); first = behind(); x[0].item()
assert began < first < time.monotonic() and set(sent) == {None, first}, sent
until(lambda: behind() is None)
while len(set(sent)) < 5:
    busy_kernel(0.1); x[0].item()
until(lambda: behind() is None)
"""
    on_gpus(LISTENS + code, ranks=1).succeeds()


def test_the_hook_goes_on_reporting_while_the_launch_queue_is_full(on_gpus):
    code = """
import threading
def watch():
    until(behind); show("behind")
threading.Thread(target=watch).start()
busy_kernel(); [x.add_(1) for _ in range(50_000)]
"""
    on_gpus(LISTENS + code, ranks=1).wait_for(r"behind\n")
