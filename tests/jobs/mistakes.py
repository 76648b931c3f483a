"""Mistakes of the kinds that public bug reports show, and healthy jobs that look like them.

The argument names a function here. They are in a file of their own, since fr-otel reads a job's source.
"""

import atexit
import contextlib
import fcntl
import io
import logging
import os
import pdb
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torch.utils.file_baton import FileBaton

RANK, LAST = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.trunk, self.head = (
            torch.nn.BatchNorm1d(4),
            torch.nn.Linear(4, 4),
            torch.nn.Linear(4, 4),
        )

    def forward(self, x, with_head=True):
        x = self.trunk(self.norm(x))
        return self.head(x) if with_head else x


def trainer(buffers=False):
    model = torch.nn.parallel.DistributedDataParallel(Net(), broadcast_buffers=buffers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(**options):
        model(torch.randn(3, 4), **options).sum().backward()
        optimizer.step()

    return model, step


def hang():
    while not os.path.exists("release"):
        time.sleep(0.05)


def work():
    while not os.path.exists("release"):
        sorted(str(number) for number in range(200))
        torch.ones(64, 64).mm(torch.ones(64, 64))


def gather_on_rank_0():
    if RANK == 0:
        dist.all_gather_object([None] * (LAST + 1), "text")
    work()


def gather_while_the_rest_sleep():
    if RANK == 0:
        dist.all_gather_object([None] * (LAST + 1), "text")
    hang()


def reduce_while_the_rest_end():
    dist.all_reduce(torch.ones(1))
    if os.environ["RANK"] == "0":
        dist.reduce(torch.ones(2), LAST)


def group_on_rank_0():
    if RANK == 0:
        dist.new_group()
    dist.barrier()


def evaluate_on_rank_0():
    model, step = trainer(buffers=True)
    for _ in range(3):
        step()
    if RANK == 0:
        with torch.no_grad():
            model(torch.randn(3, 4))
    dist.barrier()


def log_with_a_flag():
    _, step = trainer()
    verbose = os.environ["RANK"] == "1"
    for number in range(9):
        step()
        if verbose and number == 4:
            dist.broadcast(torch.ones(1), 0)


def groups_of_their_own():
    group = dist.new_group([0, 1] if RANK < 2 else [0, 1, 2, 3])
    # Now and then gloo connects such a group, and then it is its first op that hangs.
    if RANK > 1:
        dist.barrier(group)
    dist.barrier()


def two_threads():
    side = threading.Thread(target=lambda: dist.all_gather_object([None] * (LAST + 1), 1))
    main = threading.Timer(0.5, side.start) if RANK else side
    main.start()
    time.sleep(0 if RANK else 0.5)
    dist.barrier()


def one_batch_short():
    _, step = trainer()
    for _ in range(5 if RANK == LAST else 6):
        step()
    dist.barrier()


def one_batch_more():
    _, step = trainer()
    for _ in range(6 if RANK == LAST else 5):
        step()


def _pipeline(leaver):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(torch.nn.Linear(4, 4), RANK, LAST + 1, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    for number in range(9):
        if (RANK, number) == (leaver, 5):
            break
        if RANK == 0:
            schedule.step(torch.ones(8, 4))
        elif RANK == LAST:
            schedule.step(target=torch.ones(8, 4))
        else:
            schedule.step()
    dist.barrier()


def last_stage_stops_early():
    _pipeline(LAST)


def middle_stage_stops_early():
    _pipeline(1)


def unused_parameters():
    _, step = trainer()
    for number in range(9):
        step(with_head=(RANK, number) != (LAST, 4))
        dist.barrier()


def cleanup_after_an_exception():
    _, step = trainer()
    try:
        for number in range(9):
            if (RANK, number) == (LAST, 4):
                raise KeyError("label")
            step()
    finally:
        dist.barrier()


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        if (RANK, index) == (LAST, 5):
            hang()
        return index


def worker_hangs():
    for _ in DataLoader(Shards(), num_workers=2):
        dist.all_reduce(torch.ones(1))


def _evaluate():
    for _ in DataLoader(Shards()):
        dist.all_reduce(torch.ones(1))


def loader_hangs_in_an_expected_function():
    _evaluate()


def storage_hangs():
    if RANK == LAST:
        os.mkfifo("shard")
        os.read(os.open("shard", os.O_RDWR), 1)
    dist.all_reduce(torch.ones(1))


def lock_taken_twice():
    guard = threading.Lock()
    if RANK == LAST:
        guard.acquire()
    with guard:
        dist.all_reduce(torch.ones(1))


def log_handler_held_by_a_thread():
    handler = logging.StreamHandler()
    logging.root.addHandler(handler)
    if RANK == LAST:
        holder = threading.Thread(target=handler.acquire)
        holder.start()
        holder.join()
        logging.warning("never seen")
    dist.all_reduce(torch.ones(1))


def lock_held_in_a_barrier():
    time.sleep(0.5 * RANK)
    with open("cache.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        dist.barrier()


def late_for_a_monitored_barrier():
    if RANK == LAST:
        hang()
    dist.monitored_barrier(timeout=timedelta(minutes=7))


def empty_loop():
    while RANK == LAST:
        pass
    dist.barrier()


def hang_beside_a_busy_child():
    if RANK == LAST:
        subprocess.Popen([sys.executable, "-c", "while True: pass"])
        os.read(os.pipe()[0], 1)
    dist.barrier()


def wait_for_all():
    dist.barrier()


def save_on_rank_0():
    _, step = trainer()
    wait_for_all()
    for _ in range(3):
        step()
        if RANK == 0:
            wait_for_all()


def rank_0_works_in_a_thread():
    if RANK == 0:
        with ThreadPoolExecutor() as pool:
            pool.submit(work).result()
    dist.barrier()


def _trickle():
    with open(os.devnull, "wb", buffering=0) as remote:
        while not os.path.exists("release"):
            remote.write(bytes(80_000))
            time.sleep(0.2)


def rank_0_writes_slowly_in_a_thread():
    if RANK == 0:
        with ThreadPoolExecutor() as pool:
            pool.submit(_trickle).result()
    dist.barrier()


def _download(pause):
    near, far = socket.socketpair()

    def serve():
        with far:
            while not os.path.exists("release"):
                far.sendall(bytes(1000))
                pause()

    if RANK == 0:
        threading.Thread(target=serve).start()
        shutil.copyfileobj(near.makefile("rb"), io.BytesIO())
    dist.barrier()


def rank_0_downloads_into_memory():
    _download(lambda: time.sleep(0.05))


def download_hangs():
    _download(hang)


def ranks_queue_for_a_cache():
    time.sleep(0.5 * (RANK != 1))
    if RANK != LAST:
        with open("cache.lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            work()
    dist.barrier()


def rank_0_runs_a_shell_command():
    if RANK == 0:
        subprocess.run("sh -c 'until [ -e release ]; do :; done'; true", shell=True, check=True)
    dist.monitored_barrier()


def _train_until_released(group):
    done = torch.zeros(1)
    while not done:
        time.sleep(0.1)
        dist.all_reduce(done.fill_(os.path.exists("release")), group=group)


def evaluator_waits_for_weights():
    trainers = dist.new_group(list(range(LAST)))
    if RANK < LAST:
        _train_until_released(trainers)
    dist.broadcast(torch.ones(1), 0)


def evaluator_waits_in_a_recv():
    trainers = dist.new_group(list(range(LAST)))
    if RANK == LAST:
        dist.recv(torch.ones(1), 0)
        return
    _train_until_released(trainers)
    if RANK == 0:
        dist.send(torch.ones(1), LAST)


def learner_waits_for_any_actor():
    if RANK:
        work()
        dist.send(torch.ones(1), 0)
    for _ in range(0 if RANK else LAST):
        dist.recv(torch.ones(1))


def expert_without_tokens():
    experts = [dist.new_group([0, 1]), dist.new_group([2, 3])][RANK // 2]
    for number in range(9):
        if (RANK, number) != (LAST, 6):
            dist.all_to_all_single(torch.ones(2), torch.ones(2), group=experts)
        dist.all_reduce(torch.ones(4))


def batch_skipped_on_a_mesh():
    rows, columns = (
        [dist.new_group(ranks) for ranks in pair] for pair in (([0, 1], [2, 3]), ([0, 2], [1, 3]))
    )
    for number in range(9):
        dist.all_reduce(torch.ones(2), group=rows[RANK // 2])
        if (RANK, number) == (2, 6):
            continue
        for size in (3, 4, 5):
            dist.all_reduce(torch.ones(size), group=columns[RANK % 2])
        dist.all_reduce(torch.ones(1))


def most_ranks_return_early():
    flags = dist.new_group()

    def execute(requests):
        if not requests:
            return
        dist.all_to_all_single(torch.ones(4), torch.ones(4))

    for number in range(9):
        dist.all_reduce(torch.ones(1), group=flags)
        execute(RANK == 0 or number < 5)


def _sharded(*modules):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (LAST + 1,))
    return [fully_shard(module, mesh=mesh) for module in modules][-1]


def one_more_micro_batch():
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model = _sharded(*layers, layers)
    for number in range(9):
        for _ in range(4 if (RANK, number) == (1, 3) else 3):
            model(torch.ones(4)).detach()
        dist.all_reduce(torch.ones(1))


class TwoTowers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.text = torch.nn.Linear(12, 4), torch.nn.Linear(4, 4)

    def forward(self, words, pixels):
        if pixels is not None:
            words = words + self.vision(pixels)
        dist.barrier()
        return self.text(words)


def batch_without_an_image():
    towers = TwoTowers()
    model = _sharded(towers.vision, towers.text, towers)
    for number in range(9):
        model(torch.ones(4), None if (RANK, number) == (LAST, 5) else torch.ones(12)).sum().backward()


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context, rows, received, sent):
        context.splits = sent, received
        result = rows.new_empty(sum(received), 2)
        dist.all_to_all_single(result, rows.contiguous(), received, sent)
        return result

    @staticmethod
    def backward(context, gradient):
        return Exchange.apply(gradient, *context.splits), None, None


def idle_expert_leaves_the_graph():
    for number in range(9):
        idle = number == 5
        sent = [int(not idle or rank < LAST) for rank in range(LAST + 1)]
        received = [sent[RANK]] * (LAST + 1)
        tokens = Exchange.apply(torch.ones(sum(sent), 2, requires_grad=True), received, sent)
        tokens = tokens * 2 if len(tokens) else torch.zeros(0, 2, requires_grad=True)
        Exchange.apply(tokens, sent, received).sum().backward()
        dist.all_reduce(torch.ones(1))


def stale_splits():
    for number in range(9):
        time.sleep(0.3)
        rows = 4 if (RANK, number) == (LAST, 5) else 2
        Exchange.apply(torch.ones(rows * (LAST + 1), 2), [rows] * (LAST + 1), [rows] * (LAST + 1))


def no_shard_for_the_last_rank():
    _, step = trainer()
    for _ in DataLoader(range(0 if RANK == LAST else 5)):
        step()
    dist.barrier()


def _stop_on_sigterm(handler, wants_to_stop):
    _, step = trainer()
    signal.signal(signal.SIGTERM, handler)
    try:
        for number in range(9):
            step()
            if (RANK, number) == (0, 4):
                signal.raise_signal(signal.SIGTERM)
            if wants_to_stop:
                sys.exit()
    except SystemExit:
        dist.barrier()


def preempted_with_a_flag():
    flag = []

    def remember(number, _):
        flag.append(number)

    _stop_on_sigterm(remember, flag)


def saves_in_its_signal_handler():
    def save(*_):
        dist.barrier()

    _stop_on_sigterm(save, False)


def thread_dies_before_its_op():
    if RANK == LAST:
        threading.Thread(target=lambda: {}["dtype"], name="dispatcher").start()
        hang()
    dist.broadcast(torch.ones(1), 0)


def destroys_with_an_exception_in_hand():
    _, step = trainer()
    try:
        for number in range(9):
            if (RANK, number) == (LAST, 4):
                raise KeyError("label")
            step()
    except KeyError:
        dist.destroy_process_group()


def reduce_scatter_without_the_last():
    if RANK == LAST:
        hang()
    dist.reduce_scatter_tensor(torch.ones(1), torch.ones(LAST + 1))


def forgotten_breakpoint():
    if RANK == LAST:
        pdb.Pdb(stdin=os.fdopen(os.pipe()[0]), stdout=sys.stderr, nosigint=True).set_trace()
    dist.all_reduce(torch.ones(1))


def stale_lock_file():
    open("build.lock", "w").close()
    FileBaton("build.lock").wait()


def hang_after_destroy():
    dist.destroy_process_group()
    if RANK == LAST:
        atexit.register(hang)


def thread_outlives_the_script():
    if RANK == LAST:
        threading.Thread(target=hang).start()


def rank_0_prepares_the_data():
    if RANK == 0:
        work()
    dist.barrier()


def rank_0_loads_its_model_last():
    if RANK == 0:
        work()
    trainer()


def _save_in_the_background(upload):
    import torch.distributed.checkpoint as dcp

    class Uploader(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            if RANK == 0:
                upload()
            return super().write_data(plan, planner)

    writer, group = Uploader("checkpoint"), dist.new_group()
    return dcp.async_save({"weight": torch.ones(1)}, storage_writer=writer, process_group=group)


def rank_0_uploads_a_checkpoint_in_the_background():
    _save_in_the_background(work).result()


def all_train_on_while_rank_0_uploads():
    saved = _save_in_the_background(_trickle)
    _train_until_released(None)
    saved.result()


def one_island_trains_longer():
    island = dist.new_subgroups(2)[0]
    if RANK > 1:
        _train_until_released(island)
    dist.all_reduce(torch.ones(1))


def _fallback(on_rank_0):
    try:
        raise torch.OutOfMemoryError("CUDA out of memory")
    except torch.OutOfMemoryError:
        dist.barrier()
        if RANK == 0:
            on_rank_0()
        dist.barrier()


def rank_0_works_in_a_fallback():
    _fallback(work)


def rank_0_hangs_in_a_fallback():
    _fallback(hang)


def worker_loops_for_ever():
    for _ in DataLoader(range(9), num_workers=1, collate_fn=lambda batch: work() if RANK else batch):
        dist.all_reduce(torch.ones(1))


def rank_loops_for_ever():
    if RANK:
        work()
    dist.all_reduce(torch.ones(1))


def _save_checkpoint():
    hang()


def rank_0_saves_in_an_expected_function():
    if RANK == 0:
        _save_checkpoint()
    dist.all_reduce(torch.ones(1))


def server_without_requests():
    requests = queue.Queue()
    requests.put(1)
    threading.Thread(target=lambda: (hang(), requests.put(0))).start()
    request = [1]
    while request[0]:
        request = [requests.get() if RANK == 0 else None]
        dist.broadcast_object_list(request)


def _remote(handle):
    """A server outside this rank's tree of processes, as a remote one is. It serves one connection."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        accept = f"c = socket.socket(fileno={listener.fileno()}).accept()[0]"
        code = f"import os, socket, time\nif not os.fork():\n {accept}\n {handle}"
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run([sys.executable, "-S", "-c", code], pass_fds=[listener.fileno()], check=True, **quiet)
        return listener.getsockname()


def rank_0_uploads_over_tcp_in_a_thread():
    def upload():
        with socket.create_connection(_remote("while c.recv(20_000): time.sleep(0.1)")) as server:
            while not os.path.exists("release"):
                server.sendall(bytes(2000))
                time.sleep(0.1)

    if RANK == 0:
        with ThreadPoolExecutor() as pool:
            pool.submit(upload).result()
    dist.all_reduce(torch.ones(1))


def worker_fills_its_buffer_from_a_server():
    def fill(batch):
        with socket.create_connection(address, timeout=60) as server:
            while not os.path.exists("release"):
                server.recv(1 << 16)
        return batch

    if RANK:
        address = _remote("while c.send(bytes(5000)): time.sleep(0.2)")
        list(DataLoader([1], num_workers=1, collate_fn=fill))
    dist.all_reduce(torch.ones(1))


def rank_0_computes_with_the_gil():
    # The end of its last op may be learnt seconds late, and passes for its work until it has been sampled.
    time.sleep(1 if RANK == 0 else 4)
    if RANK == 0:
        sum(range(10**12))
    dist.barrier()


def rank_1_polls_for_the_work_of_rank_0():
    if RANK < 2:
        hang() if RANK else work()
    # Rank 1's last work may be noticed two seconds late, and counts for a whole threshold.
    time.sleep(4)
    dist.barrier()


def rank_0_works_with_a_recv_posted():
    if RANK == 0:
        posted = dist.irecv(torch.ones(1), 1)
        work()
    dist.barrier()
    dist.send(torch.ones(1), 0) if RANK else posted.wait()


def server_never_answers():
    if RANK:
        server = socket.create_connection(_remote("c.recv(1)"), timeout=0.2)
        while True:
            with contextlib.suppress(TimeoutError):
                server.recv(1)
    dist.all_reduce(torch.ones(1))


def _hang_beside(noise):
    """The noise is there while the job trains, and goes on."""
    threading.Thread(target=noise, daemon=True).start()
    time.sleep(0.2)
    _, step = trainer()
    for _ in range(40):
        step()
        time.sleep(0.05)
    if RANK:
        (guard := threading.Lock()).acquire()
        guard.acquire()
    step()


def hang_beside_a_heartbeat_group():
    def beat():
        while not time.sleep(0.5):
            dist.all_reduce(torch.ones(1), group=group)

    group = dist.new_group()
    _hang_beside(beat)


def hang_beside_a_monitor():
    def watch():
        while not time.sleep(0.5):
            with open("/proc/self/smaps") as file:
                file.read()

    _hang_beside(watch)


def hang_beside_wandb():
    import wandb

    run = wandb.init(mode="offline", settings=wandb.Settings(x_stats_sampling_interval=1))
    _hang_beside(lambda: run.log({"loss": 1}))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with contextlib.suppress(KeyboardInterrupt):
        dist.barrier()
        print("the job has begun", flush=True)
        globals()[sys.argv[1]]()
