"""Hosts in network namespaces, with one bridge for the job's store and another for its ops.

All of it belongs to a user namespace of its own, so nothing here can change the machine's network, and it
needs no root. The faults are in the switch, where a host's kernel cannot see them.
"""

import contextlib
import subprocess
import sys

import pytest

from tests.harness.servers import program
from tests.harness.warm import WarmTorchrun

_HOLD = ("sh", "-c", "echo; exec cat")
_RULES = """
    table bridge faults { chain passing { type filter hook forward priority 0; }; }
"""
# Copies frames between two TAP devices, late. Not every kernel has netem.
_DELAY_LINE = """
import collections, fcntl, os, select, struct, sys, time
ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in "ab"]
for end, name in zip(ends, (b"near", b"far")):
    fcntl.ioctl(end, 0x400454CA, struct.pack("16sH22x", name, 0x1002))  # TUNSETIFF: a TAP with no header
print(flush=True)
held = collections.deque()
while True:
    for end in select.select([0, *ends], [], [], max(0, held[0][0] - time.monotonic()) if held else None)[0]:
        end or sys.exit()
        held.append((time.monotonic() + float(sys.argv[1]), sum(ends) - end, os.read(end, 65536)))
    while held and held[0][0] <= time.monotonic():
        os.write(*held.popleft()[1:])
"""


def _inside(holder):
    return ["nsenter", f"--target={holder.pid}", "--user", "--net", "--uts", "--preserve-credentials"]


class Network:
    """Holds the processes that keep the namespaces alive. Host N is `node-N`, with `store0` and `data0`."""

    def __init__(self, hosts, ipv6=False):
        self._ipv6, self._stack = ipv6, contextlib.ExitStack()
        self._switch = self._start("unshare", "--user", "--map-root-user", "--net", "--uts", *_HOLD)
        self.hosts = [
            self._start(*_inside(self._switch), "unshare", "--net", "--uts", *_HOLD) for _ in range(hosts)
        ]
        lines = [f"link add name {bridge} up type bridge mcast_snooping 0" for bridge in ("store", "data")]
        for number, host in enumerate(self.hosts):
            for bridge in ("store", "data"):
                port = f"name {bridge}-{number} master {bridge}"
                lines.append(f"link add {port} up type veth peer name {bridge}0 netns {host.pid}")
        self.in_switch("ip", "-batch", "-", text="\n".join(lines))
        self.in_switch("nft", "-f", "-", text=_RULES)
        for number in range(hosts):
            own = f"{self.address(number)}/{'64 nodad' if ipv6 else 24}"
            lines = [f"address add 10.1.0.{number + 1}/24 dev store0", f"address add {own} dev data0"]
            # A link-local address would be gloo's first choice.
            lines += [f"link set {name} addrgenmode none" for name in ("store0", "data0")]
            lines += [f"link set {name} up" for name in ("lo", "store0", "data0")]
            self.on_host(number, "ip", "-batch", "-", text="\n".join(lines))
            self.on_host(number, "hostname", f"node-{number}")

    def _start(self, *command):
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        assert process.stdout.readline(), command
        return process

    def address(self, number):
        return f"fd00:2::{number + 1}" if self._ipv6 else f"10.2.0.{number + 1}"

    def in_switch(self, *command, text=None):
        subprocess.run([*_inside(self._switch), *command], input=text, text=True, check=True)

    def on_host(self, number, *command, text=None):
        command = [*_inside(self.hosts[number]), *map(str, command)]
        return subprocess.run(command, input=text, text=True, check=True, stdout=subprocess.PIPE).stdout

    def start_on(self, number, script):
        """Runs Python text until the network is closed. Returns once that has printed a line."""
        return self._start(*_inside(self.hosts[number]), sys.executable, "-uc", script)

    def drop(self, senders, receivers, percent=100, both_ways=True):
        """The ops' bridge loses this share of the frames between those hosts."""

        def ports(numbers):
            return "{ " + ", ".join(f'"data-{number}"' for number in numbers) + " }"

        ways = [(senders, receivers), (receivers, senders)][: 1 + both_ways]
        chance = f"numgen random mod 100 < {percent}" * (percent < 100)
        rules = (f"iifname {ports(a)} oifname {ports(b)} {chance} drop" for a, b in ways)
        self.in_switch("nft", "-f", "-", text="\n".join(f"add rule bridge faults passing {r}" for r in rules))

    def isolate(self, number, **how):
        self.drop([other for other in range(len(self.hosts)) if other != number], [number], **how)

    def mend(self):
        self.in_switch("nft", "flush chain bridge faults passing")

    def unplug(self, number):
        self.in_switch("ip", "link", "set", f"data-{number}", "down")

    def delay(self, number, seconds):
        """Each frame to and from that host takes this much longer."""
        self._start(*_inside(self._switch), sys.executable, "-c", _DELAY_LINE, str(seconds))
        lines = ["add name detour up type bridge", "set near master detour up", "set far master data up"]
        lines.append(f"set data-{number} master detour")
        self.in_switch("ip", "-batch", "-", text="\n".join(f"link {line}" for line in lines))

    def throttle(self, number, rate):
        """The switch sends to that host at this rate, such as `20mbit`."""
        self.in_switch(
            *f"tc qdisc add dev data-{number} root tbf rate {rate} burst 16k latency 200ms".split()
        )

    def torchrun(self, job, command, per_node=1):
        """Starts a launcher on each host. They share the job's folder."""
        env = {**job.env, "GLOO_SOCKET_IFNAME": "data0"}
        for node, host in enumerate(self.hosts):
            argv = [f"--nnodes={len(self.hosts)}", f"--node-rank={node}", f"--nproc-per-node={per_node}"]
            argv += ["--master-addr=10.1.0.1", "--master-port=29500", *map(str, command)]
            job.launchers.append(WarmTorchrun(argv, env, job.folder, job.log, beside=host.pid))
        job.nodes = len(self.hosts)
        return job

    def close(self):
        self._stack.close()


@pytest.fixture
def network():
    """A function that makes a Network. The test is skipped where namespaces may not be made."""
    for name in ("unshare", "nsenter", "ip", "nft"):
        program(name)
    trial = f"ip link add name one type veth && ip link add name two type bridge && nft '{_RULES}'"
    tried = subprocess.run(["unshare", "--map-root-user", "--net", "sh", "-c", trial], capture_output=True)
    if tried.returncode:
        pytest.skip(f"network namespaces may not be made here: {tried.stderr.decode().strip()}")
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(contextlib.closing(Network(*args, **kwargs)))
