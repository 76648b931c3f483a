"""How a rank ended, from its hook's last message and its process's exit status. Either may be lacking."""

import os
import signal
from dataclasses import dataclass, replace

from fr_otel.model.snapshot import Ending, RankState
from fr_otel.recorder.context import frames
from fr_otel.scrub import scrubbed
from fr_otel.wire import Message

_CANCELS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A rank that destroys its group while an exception is in flight may yet catch it and start again.
_DOUBT_S = 3.0
# An exit status that comes this long after such a destroy is not blamed on that exception.
_RELATED_S = 10.0


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


@dataclass(slots=True)
class Departure:
    state: RankState
    ending: Ending
    at: float
    # The hook's reason: destroy, exit or stop. None where the process just died.
    reason: str | None = None
    # The ending that it will have if the exception in flight turns out to end the process.
    doubt: Ending | None = None
    status_known: bool = False
    # The exception that it had in hand when it destroyed its process group, whatever came of that.
    in_hand: Ending | None = None

    def in_doubt(self, now: float) -> bool:
        return self.doubt is not None and now - self.at < _DOUBT_S

    def hear_bye(self, bye: Message) -> None:
        self.reason = str(bye["reason"])
        raised = self.doubt
        if bye.get("exception"):
            exception, traceback = scrubbed(bye["exception"], 1000), frames(bye["traceback"])
            raised = replace(self.ending, exception=exception, traceback=traceback)
        if bye.get("interrupted"):
            self.state, self.ending, self.doubt = RankState.CANCELLED, raised or self.ending, None
        elif self.reason != "exit":
            self.doubt = self.in_hand = raised
        elif raised and bye.get("exception"):
            self.state, self.ending, self.doubt = RankState.CRASHED, raised, None

    def hear_status(self, status: int | None, now: float) -> None:
        if status is None:
            return
        self.status_known = True
        number = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
        code = None if number else os.WEXITSTATUS(status)
        doubt, self.doubt = self.doubt, None
        if self.state is RankState.ENDED and self.reason:
            # Launchers kill ranks that have finished, which Ray's leave with status 1; and torch can abort
            # while the interpreter shuts down.
            unrelated = self.reason != "exit" and (not doubt or now - self.at > _RELATED_S)
            if code == 0 or unrelated or (number and not doubt):
                self.ending = replace(self.ending, exit_code=code)
                return
            self.ending = doubt or self.ending
        elif self.reason:
            self.ending = replace(self.ending, exit_code=code)
            return
        self.ending = replace(self.ending, exit_code=code, signal=_signal_name(number) if number else None)
        if (number or (code or 0) - 128) in _CANCELS and not self.ending.exception:
            self.state = RankState.CANCELLED
        else:
            self.state = RankState.ENDED if code == 0 else RankState.CRASHED
