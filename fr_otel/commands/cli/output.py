"""Writes a command's file, whole or not at all."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from fr_otel.model.errors import InputError
from fr_otel.text import printable


def name_of(run: str | None, target: str) -> str:
    """The run's name, or else that of the folder or archive of dumps."""
    name = "stdin" if target == "-" else Path(os.path.realpath(os.path.expanduser(target))).name
    return run or printable(re.sub(r"\.(zip|tgz|tar(\.\w+)?|out|err|log)$", "", name), 200) or "dumps"


def write_output(path: str, parts: Iterable[str]) -> None:
    """Writes the parts to `path`, or to standard output if that is `-`."""
    encoded = (part.encode(errors="backslashreplace") for part in parts)
    if path == "-":
        sys.stdout.buffer.writelines(encoded)
        return
    final = os.path.realpath(os.path.expanduser(path))
    # A device or a pipe must not be replaced by a file.
    special = os.path.exists(path) and not os.path.isfile(path)
    draft = path if special else f"{final}.{os.getpid()}.tmp"
    try:
        with open(draft, "wb") as file:
            file.writelines(encoded)
        if not special:
            os.replace(draft, final)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {printable(path)}: {error.strerror}") from None
    finally:
        if not special:
            with contextlib.suppress(OSError):
                os.unlink(draft)
