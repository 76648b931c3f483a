"""Real gloo jobs on hosts in network namespaces, whose ops lose their packets while the store goes on."""

import contextlib
import json
import re
import subprocess
import sys

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.model.errors import InputError
from fr_otel.sources.load import load_job
from tests.harness.jobs import JOBS

extended = pytest.mark.extended
# The fault is made while the ranks stand between two steps, so that it decides which connections die.
STEPS = """
    dist.init_process_group("gloo")
    show("rank", rank, "has pid", os.getpid())
    data, orders = torch.ones(int(os.environ.get("SIZE", 1000))), torch.zeros(2)
    while not orders[1]:
        time.sleep(0.02)
        data[:2] = torch.tensor([os.path.exists("halt"), os.path.exists("finish")])
        dist.all_reduce(data)
        orders = data[:2].clone()
        if orders[0] and not os.path.exists("go"):
            show("rank", rank, "has halted")
            wait_for("go")
"""
# One message goes round. With EARLY, each rank has asked for it before the fault, so that sends end at once.
PIPELINE = """
    dist.init_process_group("gloo")
    data = torch.ones(1000)
    early = os.environ.get("EARLY") and rank and dist.irecv(data, rank - 1)
    wait_for("halt")
    dist.all_reduce(torch.ones(1))
    show("rank", rank, "has halted")
    wait_for("go")
    early.wait() if early else dist.recv(data, rank - 1) if rank else dist.send(data, 1)
    dist.send(data, (rank + 1) % world) if rank else dist.recv(data, world - 1)
    dist.all_reduce(data)
"""
STOP_WHEN_RECEIVING = """
import os, re, signal, time
def received():
    return int(re.search(r"data0: *(\\d+)", open("/proc/net/dev").read())[1])
print(before := received())
while received() < before + 1e5:
    time.sleep(0.001)
os.kill({pid}, signal.SIGSTOP)
"""
SCRAPE = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"


def start(launch, hosts, script=STEPS, per_node=1, **env):
    job = launch.prepare({"FR_OTEL_INIT_SECONDS": 120, **env})
    hosts.torchrun(job, [JOBS / "script.py", script], per_node)
    job.size = per_node * len(hosts.hosts)
    job.until(lambda: (found := seen(job)) and not found["missing"], "all nodes")
    return job


@contextlib.contextmanager
def between_steps(job):
    job.tell("halt")
    job.until(lambda: job.output.count("has halted") == job.size, "all ranks to halt")
    yield
    job.tell("go")


def blamed(job):
    """The ranks that the log blames for a link. On a crowded machine a rank can also be late."""
    return set(re.findall(r"culprit +(ranks? [\d,-]+).*cut off", job.output))


def seen(job):
    """What `fr-otel diagnose --json` makes of the run's folder."""
    with contextlib.suppress(InputError):
        return as_json(found := load_job(str(job.dir)), diagnose(found))


def proven(job):
    return job.until(lambda: (found := seen(job)) and found["proof"] and found, "a proof")


def outcome(job):
    """verdict.env, once it has the cause."""

    def read():
        texts = [path.read_text() for path in job.dir.glob("*/verdict.env")]
        return "CAUSE=link" in "".join(texts) and dict(re.findall(r"FR_OTEL_(\w+)=(.*)", texts[0]))

    return job.until(read, "verdict.env")


def command(*arguments):
    argv = [sys.executable, "-m", "fr_otel", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True).stdout


def pairs_of(found):
    return sorted(tuple(end["host"] for end in pair) for pair in found["evidence"]["links"]["pairs"])


def test_a_host_whose_link_drops_everything_is_named_everywhere_until_the_link_comes_back(launch, network):
    hosts = network(3)
    job = start(launch, hosts)
    with between_steps(job):
        hosts.isolate(2)
    found = job.until(lambda: (found := proven(job))["culprits"] and found, "a proof with a culprit")
    assert (found["verdict"], found["culprits"], found["hosts"]) == ("all_waiting", [2], ["node-2"])
    assert (found["cause"], found["domain"], found["proof"]) == ("link", "network", "link_dead")
    assert pairs_of(found) == [("node-2", "node-0"), ("node-2", "node-1")]
    job.wait_for(r"cause +link: .* between node-2 \(data0, 10\.2\.0\.3\) and node-0, node-1")
    job.until(lambda: outcome(job)["HOSTS"] == "node-2", "the host in verdict.env")

    def states():
        urls = re.findall(r"metrics at http://\S+(:\d+/metrics)", job.output)
        for url in urls:
            with contextlib.suppress(subprocess.CalledProcessError):
                return hosts.on_host(0, sys.executable, "-c", SCRAPE, f"http://127.0.0.1{url}")
        return ""

    pages = r'fr_job_state.*cause="link".*host="node-2".*severity="critical".*state="stalled".* [1-9]'
    job.until(lambda: re.search(pages, states()), "the page's series")
    assert "node-2 (data0, 10.2.0.3)" in " ".join(command("top", "--once", job.dir).split())
    assert [(row["host"], row["causes"]) for row in json.loads(command("hosts", job.dir, "--json"))] == [
        ("node-2", {"link": 1})
    ]
    assert blamed(job) == {"rank 2"}

    hosts.mend()
    job.wait_for("CLEARED")
    job.tell("finish")
    job.succeeds()
    assert seen(job)["cause"] != "link"
    assert not any("CAUSE=link" in path.read_text() for path in job.dir.glob("*/verdict.env"))


@extended
@pytest.mark.parametrize(("size", "cut"), [(4, (1, 2)), (2, (0, 1))])
def test_of_one_dead_pair_both_ends_are_shown_and_neither_is_excluded(launch, network, size, cut):
    hosts = network(size)
    job = start(launch, hosts)
    with between_steps(job):
        hosts.drop(cut[:1], cut[1:])
    found = proven(job)
    assert (found["culprits"], found["hosts"], found["suspects"]) == ([], [], list(cut))
    assert (found["cause"], pairs_of(found)) == ("link", [tuple(f"node-{number}" for number in cut)])
    assert outcome(job)["HOSTS"] == "" and not blamed(job)


@extended
def test_the_sides_of_a_partition_are_shown(launch, network):
    hosts = network(4)
    job = start(launch, hosts)
    with between_steps(job):
        hosts.drop([0, 1], [2, 3])
    found = proven(job)
    sides = [side["hosts"] for side in found["evidence"]["links"]["sides"]]
    assert (found["culprits"], sides) == ([], [["node-0", "node-1"], ["node-2", "node-3"]])
    assert outcome(job)["HOSTS"] == "" and not blamed(job)


@extended
@pytest.mark.parametrize("fault", ["hears nothing", "is not heard", "IPv6", "two ranks on a host"])
def test_a_dead_host_is_named(launch, network, fault):
    hosts, per_node = network(3, ipv6=fault == "IPv6"), 1 + (fault == "two ranks on a host")
    job = start(launch, hosts, per_node=per_node)
    with between_steps(job):
        if fault == "is not heard":
            hosts.drop([1], [0, 2], both_ways=False)
        else:
            hosts.isolate(1, both_ways=fault != "hears nothing")
    found = proven(job)
    assert (found["culprits"], found["hosts"]) == (list(range(per_node, 2 * per_node)), ["node-1"])
    assert f"node-1 (data0, {hosts.address(1)})" in found["evidence"]["cause"]


@extended
@pytest.mark.parametrize("how", ["unplugged", "turned off", "turned off, with IPv6"])
def test_of_two_hosts_the_one_whose_interface_is_down_is_named(launch, network, how):
    hosts = network(2, ipv6="IPv6" in how)
    job = start(launch, hosts)
    with between_steps(job):
        hosts.unplug(1) if how == "unplugged" else hosts.on_host(1, "ip", "link", "set", "data0", "down")
    found = proven(job)
    assert found["hosts"] == ["node-1"] and "interface is down" in found["evidence"]["cause"]


@extended
@pytest.mark.parametrize("early", [None, 1])
def test_a_pipeline_that_has_one_message_on_its_way_shows_that_pair(launch, network, early):
    hosts = network(3)
    job = start(launch, hosts, PIPELINE, EARLY=early, FR_OTEL_STALL_SECONDS=6)
    with between_steps(job):
        hosts.drop([1], [2])
    found = proven(job)
    assert (found["proof"], found["culprits"], pairs_of(found)) == ("link_dead", [], [("node-1", "node-2")])


@extended
def test_a_host_to_which_no_connection_forms_is_named(launch, network):
    hosts = network(3)
    # As a firewall does, which lets the hosts find each other.
    hosts.in_switch("nft", 'add rule bridge faults passing oifname "data-1" meta l4proto tcp drop')
    job = start(launch, hosts, FR_OTEL_INIT_SECONDS=10)
    found = job.until(lambda: (found := seen(job)) and found["cause"] == "link" and found, "the cause")
    assert found["hosts"] in ([], ["node-1"]) and all("node-1" in pair for pair in pairs_of(found))


@extended
def test_a_host_that_has_lost_the_store_too_is_a_lost_node(launch, network):
    hosts = network(3)
    job = start(launch, hosts)
    with between_steps(job):
        hosts.isolate(2)
        hosts.in_switch("nft", 'add rule bridge faults passing iifname "store-2" drop')
    job.wait_for(r"summary .*culprits=2;.*cause=node_lost")


@extended
def test_a_dead_link_ends_the_job_at_the_limit(launch, network):
    hosts = network(3)
    job = start(launch, hosts, FR_OTEL_ABORT_SECONDS=10)
    with between_steps(job):
        hosts.isolate(0)
    job.wait_for("ABORT")
    assert job.wait() != 0
    found = seen(job.settles())
    assert (found["hosts"], found["cause"], outcome(job)["HOSTS"]) == (["node-0"], "link", "node-0")


@extended
def test_a_rank_that_is_stopped_with_data_on_its_way_is_no_dead_link(launch, network):
    hosts = network(3)
    hosts.on_host(1, "sh", "-c", "echo 4096 65536 65536 > /proc/sys/net/ipv4/tcp_rmem")
    job = start(launch, hosts, SIZE=2_000_000)

    with between_steps(job):
        hosts.throttle(1, "10mbit")
        hosts.start_on(1, STOP_WHEN_RECEIVING.format(pid=job.pid_of(1)))
    job.until(lambda: any("persist" in hosts.on_host(n, "ss", "-tno") for n in (0, 2)), "a closed window")

    def late_verdict():
        return (found := seen(job)) and (found["evidence"]["still_seconds"] or 0) > 10 and found

    found = job.until(late_verdict, "longer than a proof takes")
    assert (found["verdict"], found["culprits"], found["proof"]) == ("unresponsive", [1], None)
    assert "no answer" not in job.output + found["message"]


@extended
@pytest.mark.parametrize("fault", ["loss", "delay", "low rate"])
def test_a_link_that_is_slow_or_lossy_is_no_stall_and_is_named_in_the_lost_time(launch, network, fault):
    hosts = network(4)
    {
        "loss": lambda: hosts.isolate(2, percent=3),
        "delay": lambda: hosts.delay(2, 0.01),
        "low rate": lambda: hosts.throttle(2, "20mbit"),
    }[fault]()
    job = start(launch, hosts, SIZE=100_000, FR_OTEL_STALL_SECONDS=15)

    def part():
        parts = ((seen(job) or {}).get("lost_time") or {}).get("parts", ())
        return next((part for part in parts if part["cause"] == "slow_network" and part["hosts"]), None)

    found = job.until(part, "a slow network")
    assert (found["hosts"], found["ranks"]) == (["node-2"], [2])
    job.tell("finish")
    job.succeeds()
    assert "link of node-2 (data0, 10.2.0.3)" in seen(job)["message"] and "STALL" not in job.output


@extended
def test_a_late_rank_is_not_taken_for_a_slow_link(launch, network):
    late = STEPS.replace("time.sleep(0.02)", "time.sleep(0.1 if rank == 2 else 0.02)")
    job = start(launch, network(4), late, SIZE=1_000_000, FR_OTEL_STALL_SECONDS=15)
    job.wait_for("SLOW")
    job.tell("finish")
    found = seen(job.succeeds())
    assert found["culprits"] == [2] and not any(part["hosts"] for part in found["lost_time"]["parts"])


@extended
def test_an_op_that_crawls_over_a_living_link_is_moving(launch, network):
    hosts = network(3)
    job = start(launch, hosts, SIZE=1_000_000, FR_OTEL_ABORT_SECONDS=5, FR_OTEL_STALL_SECONDS=5)
    with between_steps(job):
        hosts.throttle(1, "2mbit")
        hosts.isolate(1, percent=1)
        job.tell("finish")
    job.succeeds()
    assert "PAUSED" in job.output and "STALL" not in job.output
