"""The bytes of somebody's dump to plain data of checked types. Nothing is imported, called or evaluated.

A pickle can still cost any amount of time and memory without a single global, so bytes from a file belong
in a process with limits: see `fr_otel.sources.dumps.worker`.
"""

import io
import json
import math
import pickle
import re
from typing import Any, NoReturn

from fr_otel.model.errors import InputError
from fr_otel.model.record import Frame
from fr_otel.scrub import scrub
from fr_otel.text import MOST_RANKS, printable

MOST_BYTES = 512 << 20
MOST_LEVELS = 32
_MOST_TENSORS = 1 << 16
_MOST_DIMENSIONS = 64
_LONGEST_TEXT = 4096

NOT_A_DUMP = "is not a Flight Recorder dump"

_KEYS = ("entries", "pg_config", "pg_status")
_COUNTS = ("pg_id", "collective_seq_id", "seq_id", "p2p_seq_id", "op_id", "time_created_ns")
_MEASURES = ("time_discovered_started_ns", "time_discovered_completed_ns", "timeout_ms", "duration_ms")
_JSON_KEY = re.compile(r'"(entries|pg_config|pg_status|nccl_comm_state|comm_lib_version)"\s*:')
_RANKS = re.compile(r"\[[\d,\s]*\]", re.ASCII)


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(
            f"refers to {printable(f'{module}.{name}', 80)}; a dump holds only data, so it was not loaded"
        )


def _text(head: bytes) -> str:
    return head.decode(json.detect_encoding(head), "ignore")


def _is_pickle(head: bytes) -> bool:
    return head.startswith((b"\x80", b"}", b"(d"))


def could_be_a_dump(head: bytes) -> bool:
    return _is_pickle(head) or _text(head[:4096]).lstrip().startswith("{")


def mentions_dump_keys(head: bytes) -> bool:
    """Returns whether a dump's keys occur. In JSON they must be keys, since a log may have any word."""
    if _is_pickle(head):
        return any(key.encode() in head for key in (*_KEYS, "comm_state"))
    return bool(_JSON_KEY.search(_text(head)))


def decode(data: bytes) -> dict[str, Any]:
    """Returns the top level of a pickled or JSON dump. An error's text continues a sentence about it."""
    if not data or data.isspace():
        raise InputError("is empty")
    if len(data) > MOST_BYTES:
        raise InputError(f"is larger than the limit of {MOST_BYTES >> 20} MiB")
    if not could_be_a_dump(data):
        raise InputError(NOT_A_DUMP)
    try:
        # Without a buffer to look ahead in, the unpickler calls `read` for each opcode of torch's protocol.
        top = (
            _DataOnly(io.BufferedReader(io.BytesIO(data), 1 << 16)).load()
            if _is_pickle(data)
            else json.loads(data)
        )
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"is nested more than {MOST_LEVELS} levels deep") from None
    except MemoryError:
        raise InputError("asks for far more memory than a dump of its size can") from None
    except Exception as error:  # The unpickler raises nearly anything on damaged input.
        raise InputError(f"is cut short or damaged ({printable(str(error), 100)})") from None
    if type(top) is not dict or sum(key in top for key in ("version", *_KEYS)) < 2:
        raise InputError(NOT_A_DUMP)
    if type(top.get("version", "")) is not str and "pg_config" not in top:
        raise InputError(NOT_A_DUMP)  # Many a manifest has a version and entries.
    _check_depth(top)
    return top


def _check_depth(top: dict[str, Any]) -> None:
    """Follows only the first and last item of each container: enough for a clear message on a nesting bomb.

    Safety does not rest on this. Every value that is used has its exact type checked.
    """
    level: list[Any] = list(top.values())
    for _ in range(MOST_LEVELS):
        containers = {id(item): item for item in level[:256] if type(item) in (list, tuple, dict) and item}
        level = []
        for container in containers.values():
            items = list(container.values()) if type(container) is dict else container
            level += (items[0], items[-1])
        if not level:
            return
    raise InputError(f"is nested more than {MOST_LEVELS} levels deep")


def damaged(field: str) -> InputError:
    return InputError(f"is damaged: its {field} is not of the kind that torch writes")


def _is_count(value: object) -> bool:
    return type(value) is int and -1 <= value < 1 << 64


def _is_text(value: object) -> bool:
    return type(value) is str and len(value) <= _LONGEST_TEXT


def _is_list(value: Any, most: int) -> bool:
    return type(value) in (list, tuple) and len(value) <= most


def _is_shape(value: Any) -> bool:
    return _is_list(value, _MOST_DIMENSIONS) and all(map(_is_count, value))


def entries(top: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the raw entries. Each must pass `check_entry` before its fields are believed."""
    found = top.get("entries") or []
    if type(found) is not list or not set(map(type, found)) <= {dict}:
        raise damaged("list of entries")
    return found


def check_entry(raw: dict[str, Any]) -> None:
    get = raw.get
    if not _is_count(get("record_id")):
        raise damaged("record_id")
    for key in _COUNTS:
        if key in raw and not _is_count(raw[key]):
            raise damaged(key)
    for key in _MEASURES:
        value = get(key)
        if value is not None and not (
            type(value) in (int, float) and abs(value) < 1e30 and math.isfinite(value)
        ):
            raise damaged(key)
    for key in ("profiling_name", "state"):
        if not _is_text(get(key) or ""):
            raise damaged(key)
    if type(get("retired", False)) is not bool:
        raise damaged("retired")
    group = get("process_group") or ("", "")
    if not (_is_list(group, 2) and len(group) == 2 and all(map(_is_text, group))):
        raise damaged("process_group")
    for keys, valid in (
        (("input_sizes", "output_sizes"), _is_shape),
        (("input_dtypes", "output_dtypes"), _is_text),
    ):
        for key in keys:
            items = get(key) or ()
            if not (_is_list(items, _MOST_TENSORS) and all(map(valid, items))):
                raise damaged(key)


def frames(raw: dict[str, Any]) -> list[Frame]:
    """Returns an entry's Python frames, innermost first. They only decorate, so odd ones are left out."""
    found = raw.get("frames")
    return [
        Frame(frame["name"], frame["filename"], frame["line"])
        for frame in (found if _is_list(found, 10_000) and found else ())
        if type(frame) is dict
        and _is_text(frame.get("name"))
        and _is_text(frame.get("filename"))
        and _is_count(frame.get("line"))
        and frame["filename"].endswith((".py", ">"))
    ]


def _table(top: dict[str, Any], key: str) -> dict[Any, Any]:
    table = top.get(key) or {}
    if type(table) is not dict or not all(_is_text(name) or _is_count(name) for name in table):
        raise damaged(key)
    return table


def groups(top: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Returns each group's description and ranks as text, by its name, or in format 1.4 by its id."""
    found = {}
    for name, config in _table(top, "pg_config").items():
        desc, ranks = (
            (config.get("desc", ""), config.get("ranks", "[]")) if type(config) is dict else ("", config)
        )
        if _is_list(ranks, MOST_RANKS) and all(map(_is_count, ranks)):
            ranks = str(list(ranks))
        elif type(ranks) is str and not ranks.startswith("["):
            ranks = f"[{ranks}]"  # As early torchcomms writes them.
        if not (_is_text(desc) and type(ranks) is str and _RANKS.fullmatch(ranks)):
            raise damaged("pg_config")
        found[str(name)] = (scrub(desc), ranks)
    return found


def parse_ranks(text: str) -> tuple[int, ...]:
    try:
        ranks = tuple(json.loads(text))
    except ValueError:
        raise damaged("pg_config") from None
    if max(ranks, default=0) >= MOST_RANKS or len(set(ranks)) != len(ranks):
        raise damaged("pg_config")
    return ranks


def statuses(top: dict[str, Any]) -> dict[int, tuple[int, int]]:
    """Returns for each pg_id the numbers of the last op enqueued and the last completed."""
    found = {}
    for pg_id, status in _table(top, "pg_status").items():
        if type(status) is not dict:
            raise damaged("pg_status")
        values = [pg_id, *(status.get(f"last_{key}_collective", -1) for key in ("enqueued", "completed"))]
        if not all(_is_count(v) or (type(v) is str and re.fullmatch(r"-1|[0-9]{1,20}", v)) for v in values):
            raise damaged("pg_status")
        found[int(values[0])] = (int(values[1]), int(values[2]))
    return found


def version(top: dict[str, Any]) -> tuple[int, ...]:
    """Returns the version as a tuple. One that cannot be read counts as later than any."""
    text = top.get("version")
    match = re.match(r"([0-9]{1,6})\.([0-9]{1,6})", text) if type(text) is str else None
    return (int(match[1]), int(match[2])) if match else (1_000_000,)
