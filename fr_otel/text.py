"""Making users' text safe to show or to use as a name, and the short forms of numbers."""

import hashlib
import re
import time
from collections.abc import Iterable, Sequence

# The largest world that any input may describe.
MOST_RANKS = 1 << 20
_LONGEST_LIST = 60
# In a group's key, it comes before the number of the attempt's default group, from the second on.
REMAKE = "~"


def printable(text: str, limit: int = 500) -> str:
    """Returns one line with no control characters, so that it cannot drive a terminal or break an encoder."""
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def file_name(text: str) -> str:
    """Returns one path component. Text that had to be changed gets a hash, so that two names never meet."""
    safe = re.sub(r"[^A-Za-z0-9._-]", "_", text).lstrip(".-")[:80]
    if safe and safe == text:
        return safe
    return f"{safe}-{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}".lstrip("-")


def names_attempt(wanted: str | None, attempt: str) -> bool:
    """Returns whether `wanted` is the attempt's id, or the number that this begins with. None names any."""
    return wanted in (None, attempt, attempt.partition("-")[0])


def is_host_name(text: str) -> bool:
    """Returns whether it is safe on a command line, since a job can call its host anything."""
    return re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]*", text) is not None


def utc(time_ns: int, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return time.strftime(form, time.gmtime(min(max(time_ns, 0) // 10**9, 1 << 33)))


def without_remake(key: str) -> str:
    """A group's key as it was in the attempt's first world. Series go by that, and so continue."""
    return re.sub(rf"{REMAKE}\d+", "", key, count=1) if REMAKE in key else key


def group_name(description: str, key: str) -> str:
    """What the log, the traces, the alerts and the dashboards all call a process group."""
    return description if description not in ("", "undefined") else f"group {without_remake(key)}"


def duration(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 1:
        return f"{seconds * 1e3:.0f} ms"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def rank_ranges(ranks: Iterable[int]) -> str:
    """Writes ranks in a few characters, however many they are: `0-7`, `1,3`, or `0-4088:8` for every 8th."""
    left = sorted(ranks)
    parts = []
    first = 0
    while first < len(left):
        last = first + 1
        stride = left[last] - left[first] if last < len(left) else 0
        while last + 1 < len(left) and left[last + 1] - left[last] == stride:
            last += 1
        if last - first >= (2 if stride == 1 else 4):
            parts.append(f"{left[first]}-{left[last]}" + (f":{stride}" if stride > 1 else ""))
            first = last + 1
        else:
            parts.append(str(left[first]))
            first += 1
    return ",".join(parts)


def ranks_shortly(ranks: Iterable[int]) -> str:
    ranks = sorted(ranks)
    text = rank_ranges(ranks)
    if len(text) > _LONGEST_LIST:
        return f"{text[:_LONGEST_LIST].rpartition(',')[0]},… ({len(ranks)} in all)"
    return text


def ranks_in_words(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks_shortly(ranks)}"


def listed(names: Iterable[str], more: int = 0) -> str:
    """Returns the first three names, and how many others there are. `more` are not among the names."""
    names = list(names)
    more += len(names[3:])
    return ", ".join(names[:3]) + (f" and {more} more" if more else "")


def members_in_words(members: Sequence[int]) -> str:
    return ", ".join(map(str, members)) if len(members) <= 4 else ranks_shortly(members)


def parse_rank_ranges(text: str) -> tuple[int, ...]:
    """The inverse of `rank_ranges`. Raises ValueError on anything else."""
    ranks: list[int] = []
    for part in filter(None, text.split(",")):
        match = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7})(?::([1-9]\d{0,6}))?)?", part)
        if not match:
            raise ValueError(f"not a list of ranks: {printable(text, 60)!r}")
        ranks += range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if len(ranks) > MOST_RANKS:
            raise ValueError(f"more than {MOST_RANKS} ranks")
    return tuple(ranks)
