"""Whether an exception came from an op, so that a peer may be its cause, and whether two are the same."""

import re
from collections.abc import Sequence

from fr_otel.model.record import Frame

# These are for text without white space, since a log's wrapped line may have lost or gained some.
_CLASS = re.compile(r"(?:[\w.]{1,200}\.)?(\w{1,80})(?:\((?:[\w.]{1,200}\.)?(\w{1,80})\))?(?::|$)")
_TORCHS_OWN = re.compile(r"Dist(Backend|Network|Store)?Error$")
# torch also raises these for an op's failure, as any other code may for a reason of its own.
_GENERAL = re.compile(r"(Runtime|Accelerator|Timeout)Error$")
# Only a back end says these. An op can fail at a line with no frame of torch's, such as `work.wait()`.
_BACK_ENDS_WORDS = re.compile(
    r"gloo/transport|NCCL(error|Error|communicator|operationfailed)|Watchdogcaught|monitoredBarrier"
    r"|Timedoutwaiting\d+msfor|Applicationtimeoutcausedpairclosure|Operationtimedoutafter\d+ms"
    r"|Detectedmismatchbetweencollectives|DDPexpectssamemodel|Gloo.{0,40}failed|instorebasedbarrier"
    # A peer's failure can show on this rank's GPU.
    r"|peerGPUmemory"
)
# Any library says these of its own sockets, so they count only where torch's code was running.
_SOCKETS_WORDS = re.compile(r"Connection(closed|reset)bypeer|SocketTimeout|Brokenpipe")
_IN_TORCH = re.compile(r"(^|/)torch/(distributed|autograd|futures|nn/parallel)/")
_OURS = re.compile(r"(^|/)fr_otel/")
# An op passes these on, but no peer and no network brings them about.
_FROM_ITS_GPU = re.compile(r"(CUDA|HIP)error(?!.*peerGPU)|unhandledcudaerror|Cudafailure")
_MISUSE = re.compile(
    r"ncclInvalid(Usage|Argument)|,invalid(usage|argument)|DuplicateGPU|failedto(listen|bind)"
)
_CANCELLED = re.compile(r"KeyboardInterrupt|SignalException|killedbysignal:(Terminated|Interrupt|Hangup)")
_TIMED_OUT = re.compile(r"[Tt]imed?out|(failedtopass|reached)monitoredBarrier")
# torch.distributed.checkpoint raises this on every rank when any has failed.
_RELAYED = re.compile(r"CheckpointException ranks:dict_keys\(\[([\d, ]{1,1500})")
# What differs between two ranks' texts of one error: numbers, sizes, addresses, names and paths.
_PARTICULARS = re.compile(r"0x[\da-f]+|\d[\d.]* ?(?:[KMG]i?B|bytes)?|'[^']*'|\"[^\"]*\"|/\S+")
_COMPARED = 80


def squeezed(text: str) -> str:
    return "".join(text[:2000].split())


def is_from_its_gpu(text: str) -> bool:
    return bool(_FROM_ITS_GPU.search(squeezed(text)))


def is_misuse(text: str) -> bool:
    """Whether torch or NCCL has refused what the rank asked of it."""
    return bool(_MISUSE.search(squeezed(text)))


def is_from_an_op(exception: str, traceback: Sequence[Frame]) -> bool:
    """The exception's class decides, then where it was raised, and its text only where these cannot.

    An empty `traceback`, or a text that begins with no class, means that the source does not have it.
    """
    text = squeezed(exception)
    if _FROM_ITS_GPU.search(text) or _MISUSE.search(text):
        return False
    found = _CLASS.match(text)
    # Ray puts the class of a task's exception in brackets after its own.
    name = (found[2] or found[1]) if found else ""
    if _TORCHS_OWN.search(name):
        return True
    if name.endswith(("Error", "Exception")) and not _GENERAL.match(name):
        return False
    innermost = next((frame for frame in traceback if not _OURS.search(frame.file)), None)
    in_torch = _IN_TORCH.search(innermost.file) if innermost else name == "RuntimeError"
    return bool(_BACK_ENDS_WORDS.search(text) or (in_torch and _SOCKETS_WORDS.search(text)))


def is_cancel(text: str) -> bool:
    return bool(_CANCELLED.search(squeezed(text)))


def says_timeout(text: str) -> bool:
    return bool(_TIMED_OUT.search(squeezed(text)))


def is_another_ranks(text: str, rank: int) -> bool:
    found = _RELAYED.search(text[:2000])
    return found is not None and str(rank) not in re.findall(r"\d+", found[1])


def first_line(text: str) -> str:
    # The agent stores the text with its line ends escaped.
    return re.split(r"\n|\\n", text.strip())[0][:300]


def kind_of(exception: str) -> str:
    """A text that is equal for the same error on different ranks."""
    return squeezed(_PARTICULARS.sub("", first_line(exception)))[:_COMPARED]
