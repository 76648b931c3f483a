"""Cuts the entries that finished long ago out of a pickled dump, since loading them is most of the work.

A pickle of torch's protocol names each of its memo's slots. So it still loads without some entries, unless
a later one refers to something that they define, and then it fails and does not load wrongly.
"""

import re
from bisect import bisect_right
from collections import Counter
from pickle import NEWFALSE, NEWTRUE
from typing import NamedTuple

from fr_otel.recorder.layouts import reference

# How many entries stay of each group, before the first one that is not retired.
_KEPT = 24
_FEWEST_WORTH_IT = 200
_NUMBER = rb"(?:K.|M..|J....)"
# A string, or one of the frames that torch shares between entries. A false match only keeps one entry more.
_DEFINITIONS = re.compile(rb"X..\0\0", re.S), re.compile(rb"u[qr]")


class Thinned(NamedTuple):
    data: bytes
    # How many entries it has, and how many it had.
    kept: int
    total: int
    # For each group that has lost some: the places of the _KEPT entries after the loss, among those kept.
    after_loss: list[list[int]]


def thinned(data: bytes) -> Thinned | None:
    """Cuts out the old entries. None where there is little to gain, or the layout is not torch's."""
    if not data.startswith(b"\x80\x02"):
        return None
    record_id, pg_id, retired = (reference(data, key) for key in ("record_id", "pg_id", "retired"))
    begins = re.compile(rb"\(%b%b%b(%b)" % (re.escape(record_id), _NUMBER, re.escape(pg_id), _NUMBER), re.S)
    # The first entry defines the keys, so it is not among these.
    matches = list(begins.finditer(data))
    starts = list(map(re.Match.start, matches))
    first_open = data.find(retired + NEWFALSE)
    old = max(0, bisect_right(starts, first_open if first_open >= 0 else len(data)) - 1)
    if old < _FEWEST_WORTH_IT or data.count(retired + NEWTRUE, starts[0], starts[old]) < old:
        return None
    groups = [match[1] for match in matches[:old]][::-1]
    counts = Counter(groups)
    tails = [_last_places(groups, group) for group, count in counts.items() if count > _KEPT]
    few = {group for group, count in counts.items() if count <= _KEPT}
    chosen = {old - 1 - back for back, group in enumerate(groups) if group in few} if few else set()
    chosen.update(*tails)
    for pattern in _DEFINITIONS:
        chosen.update(
            bisect_right(starts, m.start()) - 1 for m in pattern.finditer(data, starts[0], starts[old])
        )
    order = sorted(chosen)
    place_of = {index: place for place, index in enumerate(order, 1)}
    pieces = (data[starts[index] : starts[index + 1]] for index in order)
    return Thinned(
        b"".join((data[: starts[0]], *pieces, data[starts[old] :])),
        1 + len(order) + len(starts) - old,
        1 + len(starts),
        [[place_of[index] for index in tail] for tail in tails],
    )


def _last_places(newest_first: list[bytes], group: bytes) -> list[int]:
    backs = [-1]
    for _ in range(_KEPT):
        backs.append(newest_first.index(group, backs[-1] + 1))
    return [len(newest_first) - 1 - back for back in backs[1:]]
