"""Fits text to a terminal, and takes a full screen that is always given back."""

import contextlib
import os
import select
import shutil
import signal
import sys
import termios
import time
import tty
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

RED, YELLOW, GREEN, BLUE, BOLD, FAINT, ALARM = "1;31", "33", "32", "36", "1", "2", "1;97;41"

NARROWEST = 40
_RESIZE_CHECK_S = 0.2


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def painter(colour: bool) -> Callable[[str, str], str]:
    return lambda text, code: f"\x1b[{code}m{text}\x1b[0m" if colour and code and text else text


def _columns(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def width_of(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_columns, text))


def _fitting(text: str, width: int) -> str:
    used = 0
    for index, character in enumerate(text):
        used += _columns(character)
        if used > width:
            return text[:index]
    return text


def clip(text: str, width: int) -> str:
    return text if width_of(text) <= width else _fitting(text, width - 1) + "…"


def wrap(text: str, width: int, indent: int) -> list[str]:
    """Breaks text into lines, at spaces where it can. Lines after the first are indented."""
    lines = []
    while width_of(text) > width:
        head = _fitting(text, width + 1)
        cut = head.rfind(" ", indent + 1)
        line = head[:cut] if cut > 0 else _fitting(text, width)
        lines.append(line.rstrip())
        text = " " * indent + text[len(line) :].lstrip()
    return [*lines, text]


def columns(rows: Sequence[Sequence[str]], width: int, longest: int = 28) -> list[str]:
    """Aligns rows under the heads in the first. Empty columns are left out, and the last takes the rest."""
    used = [index for index in range(len(rows[0])) if any(row[index] for row in rows[1:])]
    widths = {index: min(longest, max(width_of(row[index]) for row in rows)) for index in used[:-1]}
    lines = []
    for row in rows:
        cells = [clip(row[index], room) for index, room in widths.items()]
        cells = [
            cell + " " * (room - width_of(cell)) for cell, room in zip(cells, widths.values(), strict=True)
        ]
        lines.append(clip("  ".join([*cells, row[used[-1]]]).rstrip(), width))
    return lines


class Screen:
    def __init__(self, keys: int | None) -> None:
        self._keys = keys

    def show(self, frame: Callable[[int, int], Sequence[str]], seconds: float) -> bool:
        """Draws `frame(width, height)`, and again on a resize. Returns False if the user wants to leave."""
        until, drawn = time.monotonic() + seconds, None
        while True:
            size = shutil.get_terminal_size()
            if size != drawn:
                drawn = size
                lines = frame(size.columns, size.lines)[: size.lines]
                sys.stdout.write("\x1b[H" + "\n".join(f"\x1b[2K{line}" for line in lines))
                sys.stdout.write("\n\x1b[J" if len(lines) < size.lines else "")
                sys.stdout.flush()
            left = until - time.monotonic()
            keys = [] if self._keys is None else [self._keys]
            for ready in select.select(keys, [], [], max(0.0, min(left, _RESIZE_CHECK_S)))[0]:
                typed = os.read(ready, 64)
                if not typed or b"q" in typed.lower():
                    return False
            if left <= 0:
                return True


@contextlib.contextmanager
def full_screen() -> Iterator[Screen]:
    keys = sys.stdin.fileno() if sys.stdin and sys.stdin.isatty() else None
    before = None if keys is None else termios.tcgetattr(keys)

    def take() -> None:
        if keys is not None:
            tty.setcbreak(keys)
        print("\x1b[?1049h\x1b[?25l", end="", flush=True)

    def give_back() -> None:
        print("\x1b[?25h\x1b[?1049l", end="", flush=True)
        if keys is not None and before is not None:
            termios.tcsetattr(keys, termios.TCSADRAIN, before)

    def suspend(*_: object) -> None:
        give_back()
        os.kill(os.getpid(), signal.SIGSTOP)
        take()

    handlers = {
        signal.SIGTERM: signal.signal(signal.SIGTERM, signal.default_int_handler),
        signal.SIGTSTP: signal.signal(signal.SIGTSTP, suspend),
    }
    try:
        take()
        yield Screen(keys)
    finally:
        give_back()
        for number, handler in handlers.items():
            signal.signal(number, handler)
