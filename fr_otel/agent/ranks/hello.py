"""A rank's first message, with its types checked."""

from dataclasses import dataclass

from fr_otel.runfolder import codec
from fr_otel.text import MOST_RANKS
from fr_otel.wire import Message


@dataclass(frozen=True, slots=True)
class Hello:
    rank: int
    world_size: int
    host: str
    pid: int
    # Provisional names, used until the ranks have agreed on them.
    run: str
    attempt: str
    node_key: str = ""
    # Where the ranks meet, such as tcp://host:port.
    point: str = ""
    local_rank: int | None = None
    # The ranks that this node should have, if the launcher's variables say.
    local_ranks: tuple[int, ...] = ()
    node_rank: int | None = None
    one_host: bool = False
    launcher_pid: int = 0
    attributes: tuple[tuple[str, str], ...] = ()
    torch: str = ""
    nccl: str = ""
    records_p2p: bool = False
    ring_size: int = 0
    # Where torchrun looks for the cause of its failure.
    error_file: str | None = None
    worker_socket: str | None = None
    since_ns: int = 0
    sent_until_ns: int = 0
    # How many attempts of this process no agent has heard of.
    skipped_attempts: int = 0
    # The process has yet to enter init_process_group.
    before_init: bool = False
    # The user or the scheduler has named the run, and the launcher or the process has had an earlier attempt.
    is_named: bool = True
    is_restart: bool = False
    notes: tuple[str, ...] = ()

    @property
    def store_port(self) -> int | None:
        port = self.point.rpartition(":")[2]
        return int(port) if port.isdecimal() else None


def read_hello(message: Message) -> Hello:
    attributes = [list(pair) for pair in dict(message.get("attributes", {})).items()]
    hello = codec.decode(Hello, {**message, "attributes": attributes})
    if not (0 <= hello.rank < hello.world_size <= MOST_RANKS and 0 < hello.pid < 1 << 31):
        raise ValueError(f"rank {hello.rank} of {hello.world_size}, pid {hello.pid}")
    return hello
