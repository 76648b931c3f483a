"""After the last rank exits, closes stderr and later ends the agent, even if its loop is blocked."""

import os
import threading
import time
from collections.abc import Callable

from fr_otel import stderr
from fr_otel.agent.shutdown import Phase, longest_until_s

_MARGIN_S = 6
CLOSE_STDERR_S = int(longest_until_s(Phase.AWAITING_STATUS)) + _MARGIN_S
EXIT_S = int(longest_until_s(Phase.DONE)) + _MARGIN_S


def start(all_gone: Callable[[], bool]) -> None:
    """Ends the agent some time after `all_gone` says that no process which ever connected is alive."""

    def count() -> None:
        # Sleeps are counted, not the clock, so that time spent suspended adds nothing.
        alone_s = 0
        while alone_s < EXIT_S:
            time.sleep(1)
            alone_s = alone_s + 1 if all_gone() else 0
            if alone_s == CLOSE_STDERR_S:
                stderr.close()
        os._exit(1)

    threading.Thread(target=count, name="fr-otel-exit-guard", daemon=True).start()
