"""Ways to take steps. Each op's size says which step it is in, so that a test can check its span."""

import sys

import torch
import torch.distributed as dist

import fr_otel


def mark(step):
    """An op of `step` + 1 elements; with None, of 1,000."""
    dist.all_reduce(torch.ones(1000 if step is None else step + 1))


def optimizer_of(kind=torch.optim.SGD):
    parameter = torch.zeros(1, requires_grad=True)
    parameter.grad = torch.ones(1)
    return kind([parameter], lr=0.1)


class Clipping(torch.optim.SGD):
    def step(self):
        super().step()


def several():
    """Two optimizers in each step, the first of which steps through its parent class."""
    second, first = optimizer_of(), optimizer_of(Clipping)
    mark(None)
    for step in range(1, 5):
        first.step()
        second.step()
        mark(step)
    # A second phase, whose optimizer takes over once the first has stood still for long enough.
    for _ in range(19):
        second.step()
    mark(24)


def resumed():
    optimizer = optimizer_of(torch.optim.Adam)
    state = {"step": torch.tensor(500.0), "exp_avg": torch.zeros(1), "exp_avg_sq": torch.zeros(1)}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: state}})
    mark(None)
    for step in (501, 502):
        optimizer.step()
        mark(step)


def explicit():
    optimizer = optimizer_of()
    mark(None)
    for step in (70, 80):
        fr_otel.step(step)
        optimizer.step()
        mark(step)
    fr_otel.step()
    mark(81)


def compiled():
    """Counting must not break the graph of a compiled optimizer step, nor make it compile again."""
    optimizer, graphs = optimizer_of(), []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    step = torch.compile(lambda: optimizer.step(), backend=backend)
    for number in range(1, 5):
        step()
        mark(number)
    print(f"{len(graphs)} graphs\n", end="", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
