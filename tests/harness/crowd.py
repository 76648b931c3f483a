"""Many nodes' real code for meeting on a board, fed by a simulated job. A real TCPStore serves them."""

import subprocess
import sys
import time
from dataclasses import replace

from fr_otel.agent.cluster.exchange import Meeting
from fr_otel.agent.cluster.publisher import Update
from fr_otel.agent.cluster.store_link import StoreLink
from fr_otel.runfolder.layout import NodeReport

PER_NODE = 8
_SERVER = """
import sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, is_master=True)
print(store.port, flush=True)
sys.stdin.read()
"""


def store_process():
    """A process that serves a store until its input closes, and the store's port."""
    process = subprocess.Popen([sys.executable, "-c", _SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return process, int(process.stdout.readline())


class Node:
    """Without a port it has only the folder."""

    def __init__(self, number, folder, port=None):
        self.name, self.folder, self.garbage = f"node-{number}", folder, []
        self.ranks = slice(number * PER_NODE, (number + 1) * PER_NODE)
        self.link = port and StoreLink(f"tcp://127.0.0.1:{port}", 30.0)
        self.meeting = Meeting(self.ranks.start, self.link, lambda: self.garbage.append(1))

    def turn(self, whole, last=False):
        """Returns its verdict on the whole job, if it leads."""
        return self.turn_with(whole, whole.ranks[self.ranks], last)

    def turn_with(self, whole, ranks, last=False):
        job = replace(whole, ranks=tuple(ranks), partial=True)
        report = NodeReport(self.name, self.name, job, time.time_ns(), finished=last)
        self.meeting.turn(Update(report, {}, last=last), None, False, self.folder)
        view = self.meeting.view
        return view.survey.verdict if view and view.leading and not view.survey.awaited else None
