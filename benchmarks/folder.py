"""What agents ask of a shared file system.

python -m benchmarks.folder [--nodes 512]

The agents' real keepers take turns on a local folder, each with 8 ranks of a simulated job. In a real job a
turn comes every 2 s, and every 0.4 s around the stall threshold.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from tests.harness.cluster import Cluster, Fault, Layout
from tests.harness.crowd import PER_NODE, Node

CULPRIT = 13


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=512)
    count = parser.parse_args().nodes
    cluster = Cluster(Layout(PER_NODE, 4, count // 4), (Fault("sleep", CULPRIT),), "nccl")
    calm = cluster.live(age_s=1.0)
    with tempfile.TemporaryDirectory() as folder:
        leader, *others = nodes = [Node(folder, number) for number in range(count)]
        for node in nodes:
            node.turn(calm)
        for phase, job in (("calm", calm), ("stalled", cluster.live())):
            for node in nodes:
                node.use.clear()
            said = [node.turn(job) for node in others]
            # Taking turns is slow, and the first would by now look lost.
            for path in Path(folder).glob("*/*/nodes/*"):
                path.touch()
            began = time.process_time()
            said.append(leader.turn(job))
            print(f"{phase}: a turn of the leader takes {time.process_time() - began:.1f} s of CPU")
            for node in others:
                node.use.clear()
                node.turn(job)
            for who, group in (("the leader", [leader]), ("each other node", others)):
                use = {
                    key: statistics.mean(n.use[key] for n in group)
                    for key in ("writes", "written", "reads", "read")
                }
                print(
                    f"  {who} writes {use['writes']:.0f} files ({use['written'] / 1e3:.1f} kB) "
                    f"and reads {use['reads']:.0f} ({use['read'] / 1e3:.1f} kB)"
                )
            print(f"  would speak: {[(v.kind.value, v.culprits[:4]) for v in said if v]}")


if __name__ == "__main__":
    main()
