"""What a Python stack says: whose code it is, and whether the thread sits in a call to other ranks."""

import re
from collections.abc import Sequence

from fr_otel.model.record import Frame, Record, Status
from fr_otel.model.snapshot import RankSnapshot
from fr_otel.phases import phase_of

_LIBRARY = re.compile(r"(^|/)(torch|fr_otel|site-packages|dist-packages|lib/python3[.\dt]*)/|^<")
_TORCH = re.compile(r"(^|/)(torch|fr_otel)/")
_PLUMBING = re.compile(
    r"/lib/python3[.\dt]*/(?!(site|dist)-packages/)|/torchinductor_|^<(frozen|eval_with_key)"
)
_OURS = re.compile(r"(^|/)fr_otel/")
_DISTRIBUTED = re.compile(r"(^|/)(torch/distributed|fr_otel/hook)/")
_OP_CALL = re.compile(r"distributed_c10d\.py$|(^|/)fr_otel/hook/")
_ON_THE_WAY_OUT = re.compile(r"/(threading\.py:_shutdown|multiprocessing/util\.py:_exit_function)$")
_FOR_A_CHILD = re.compile(r"/(dataloader|subprocess)\.py$|/(multiprocess(ing)?|concurrent|joblib|datasets)/")
_INTERACTIVE = re.compile(r"/(ipykernel|IPython|ray/_private|monarch)/")
_CALL = re.compile(
    r"_?(i?send|i?recv|batch_isend_irecv|(monitored_)?barrier|broadcast|reduce|gather|scatter"
    r"|all_(reduce|gather|to_all)|new_process_group_helper|split_group|store_based_barrier)"
)


def in_distributed(stack: Sequence[Frame]) -> bool:
    """Whether the thread is inside torch.distributed. A bare `work.wait()` has no frame and is missed."""
    return bool(stack) and any(_DISTRIBUTED.search(frame.file) for frame in stack[: _depth(stack)])


def seen_blocked(rank: RankSnapshot) -> bool | None:
    """Whether the rank is inside torch.distributed; None where nothing says."""
    return in_distributed(rank.stack) if rank.stack else rank.in_distributed


def _depth(stack: Sequence[Frame]) -> int:
    # FSDP and pipelining call back into the model, so only the frames above the user's last one count.
    return next((i for i, frame in enumerate(stack[:3]) if not _TORCH.search(frame.file)), 3)


def blocking_call(stack: Sequence[Frame]) -> str | None:
    """The torch.distributed function that the thread waits in, if it is one that needs other ranks."""
    for frame in stack:
        if not _OURS.search(frame.file):
            waits = frame.file.endswith("distributed_c10d.py") and _CALL.match(frame.function)
            return frame.function if waits else None
    return None


def users_frames(stack: Sequence[Frame]) -> list[Frame]:
    """The frames outside installed packages; failing that, those outside torch."""
    return [frame for frame in stack if not _LIBRARY.search(frame.file)] or [
        frame for frame in stack if not _TORCH.search(frame.file) and not frame.file.startswith("<")
    ]


def site_in(stack: Sequence[Frame]) -> Frame | None:
    """The user's innermost line, with the phase of the step that the stack shows."""
    own = next(iter(users_frames(stack)), None)
    if own is None:
        return None
    inner = stack[: stack.index(own) + 1]
    return own._replace(
        phase=phase_of(f.function for f in stack if f in inner or "/torch/autograd/" in f.file)
    )


def call_path(stack: Sequence[Frame]) -> tuple[Frame, ...]:
    """Returns the frames, outermost first, without torch's, its generated code and Python's library."""
    return tuple(
        frame for frame in reversed(stack) if not (_TORCH.search(frame.file) or _PLUMBING.search(frame.file))
    )


def without_ours(stack: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in stack if not _OURS.search(frame.file)]


def place_in_code(stack: Sequence[Frame]) -> tuple[tuple[str, int], ...]:
    """Returns a key that is equal for ranks at the same place, whichever folder the code is in."""
    return tuple((frame.function, frame.line) for frame in without_ours(stack))


def issues_an_op(stack: Sequence[Frame]) -> bool:
    return any(frame.file.endswith("distributed_c10d.py") for frame in stack[:4])


def is_in_an_op(stack: Sequence[Frame]) -> bool:
    """Whether the thread is in the call of an op. The rest of torch.distributed also computes and writes."""
    return any(_OP_CALL.search(frame.file) for frame in stack[: _depth(stack)])


def is_in_ddp(stack: Sequence[Frame]) -> bool:
    """Whether the thread is in DDP's own code, which issues its collectives from C++."""
    return any(frame.file.endswith("torch/nn/parallel/distributed.py") for frame in without_ours(stack)[:1])


def is_leaving(rank: RankSnapshot) -> bool:
    """Whether its script has ended, or it has left the process group, and yet its process lives."""
    return rank.exiting or any(
        _ON_THE_WAY_OUT.search(f"{frame.file}:{frame.function}") for frame in rank.stack
    )


def waits_for_commands(rank: RankSnapshot) -> bool:
    """Whether the rank is a notebook or an actor, which lives on by design."""
    return any(_INTERACTIVE.search(frame.file) for frame in rank.stack)


def has_no_command(stack: Sequence[Frame]) -> bool:
    """Whether a notebook or an actor is between two commands."""
    return bool(stack) and all(_INTERACTIVE.search(frame.file) for frame in stack)


def with_site_of_wait(records: tuple[Record, ...], stack: Sequence[Frame], alone: bool) -> tuple[Record, ...]:
    """Gives the op that still blocks its line from the stack, since the hook notes that only on return.

    `alone` says that no other thread issues ops.
    """
    site = site_in(stack)
    if not (site and _TORCH.search(stack[0].file)):
        return records
    theirs = (
        r for r in reversed(records) if r.status is Status.OPEN and (alone or r.name == stack[0].function)
    )
    wait = next(theirs, None)
    if wait is None or wait.site:
        return records
    return tuple(record._replace(site=site) if record is wait else record for record in records)


def waits_for_a_child(stack: Sequence[Frame]) -> bool:
    return any(_FOR_A_CHILD.search(frame.file) for frame in _library_calls(stack))


def is_in_a_socket(stack: Sequence[Frame]) -> bool:
    return any(frame.file.endswith(("/socket.py", "/ssl.py", "/http/client.py")) for frame in stack[:1])


def waits_for_a_thread(stack: Sequence[Frame]) -> bool:
    """Whether it is in one of Python's waits between threads, or waits for autograd's threads."""
    return any(frame.file.endswith(("/threading.py", "/autograd/graph.py")) for frame in stack[:1])


def _library_calls(stack: Sequence[Frame]) -> Sequence[Frame]:
    """The frames inside the user's last. Those outside it may be of whatever started the rank."""
    own = users_frames(stack)
    return stack[: stack.index(own[0])] if own and not _LIBRARY.search(own[0].file) else stack
