"""Reads from a file's name which rank and host it belongs to, since no dump says so."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from fr_otel.text import MOST_RANKS

Rule = Callable[[str], int | None]

_ENDINGS = r"gz|bz2|xz|zst|tar|tgz|zip|json|pkl|pickle|bin|dump|bak|old|orig"
_DECORATION = re.compile(rf"(\.({_ENDINGS})| ?\(\d+\)|[ _-]+copy( \d+)?)+(?=$|/)", re.I)
_DAY = r"20\d\d(?P<dash>[-_.]?)(0[1-9]|1[0-2])(?P=dash)[0-3]\d"
_CLOCK = r"[0-2]\d(?P<colon>[-_.:]?)[0-5]\d(?P=colon)[0-5]\d(\.\d{3,9})?(Z|\+\d\d:?\d\d)?|[0-2]\d[-:]?[0-5]\d"
_TIME = re.compile(rf"(?<!\d)({_DAY}([T_ -]({_CLOCK}))?|1\d{{9}}(\d{{3}})*(\.\d{{3,9}})?)(?!\d)")
_ADDRESS = re.compile(r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)")
_NUMBER = re.compile(r"[0-9]+")
_RANK = r"(?<!local)(?<!local.)(?<!node.)rank[_=-]?([0-9]+)"
_AFTER_RANK = re.compile(_RANK, re.I)
# `rank_3`, `rank3.node07`, `rank_3/trace`; but `rank_4711_3` can be read in two ways.
_ONLY_AFTER_RANK = re.compile(rf"{_RANK}(?=[/._-]*$|[/._-]+[a-z])", re.I)

_HOST = re.compile(
    rf"{_ADDRESS.pattern}|([a-z0-9]+-)*(node|host|worker|master|nid|dgx|compute|ip)-?\d[a-z0-9.-]*", re.I
)
_NO_HOST = re.compile(
    r"(pid|step|iter|epoch|local|rank|attempt|try|run|job|dump|trace|fr|gpu|cuda|dev|[tpdce]p|pg|nccl|gloo)"
    r"[a-z]*\d*|[0-9a-f-]+|[^a-z].*|.*[^a-z0-9.-].*",
    re.I,
)


def _bare(name: str) -> str:
    return _TIME.sub("", _DECORATION.sub("", name[-400:]))


def _rank(digits: str | None) -> int | None:
    return int(digits) if digits and len(digits) < 10 and int(digits) < MOST_RANKS else None


def _from_the_end(place: int) -> Rule:
    def rule(name: str) -> int | None:
        numbers = _NUMBER.findall(_bare(name))
        return _rank(numbers[-place] if len(numbers) >= place else None)

    return rule


def _labelled(label: re.Pattern[str]) -> Rule:
    def rule(name: str) -> int | None:
        folder, _, base = _ADDRESS.sub("ip", _bare(name)).rpartition("/")
        for part in (base, folder):
            if numbers := label.findall(part) or _NUMBER.findall(part):
                return _rank(numbers[-1])
        return None

    return rule


# torch appends the rank to a prefix. Other tools put a host's name after it, or a step, or a pid.
usual = _labelled(_ONLY_AFTER_RANK)


def _after_rank(name: str) -> int | None:
    numbers = _AFTER_RANK.findall(_ADDRESS.sub("ip", _bare(name)))
    return _rank(numbers[-1]) if numbers else usual(name)


def choose_rule(names: Sequence[str], fits: Callable[[int, int], bool]) -> Rule:
    """Chooses the reading that gives the most files a rank of their own that `fits(index, rank)`."""

    def merit(rule: Rule) -> tuple[int, bool, int, int]:
        ranks = [r for index, name in enumerate(names) if (r := rule(name)) is not None and fits(index, r)]
        highest = max(ranks, default=0)
        # Where the dumps do not list their groups, a few high numbers are more likely steps or pids.
        return len(ranks), highest < 16 * len(names) + 64, len(set(ranks)), -highest

    best = max((usual, _after_rank), key=merit)
    fitting, low, distinct, _ = merit(best)
    for rule in () if low and distinct == len(names) else map(_from_the_end, range(1, 6)):
        # Two files for one rank differ in some other number, which must not be taken for the rank.
        likely = len(names) > (2 if fitting and low else 1) and 0 in map(rule, names)
        if likely and merit(rule)[2] == len(names):
            return rule
    return best


def is_plain(rule: Rule, name: str) -> bool:
    """Whether a reader of the name would take it for the same rank."""
    return rule(name) == _after_rank(name)


def hosts(names: Mapping[int, str]) -> dict[int, str]:
    """Finds for each rank the part of its file's name that is a host's, if there is one."""

    def parts(rank: int, name: str) -> list[str]:
        folder, _, base = _bare(name).rpartition("/")
        if not _AFTER_RANK.search(_ADDRESS.sub("ip", name)):
            base = re.sub(r"[.-]([0-9]+)$", lambda last: "" if _rank(last[1]) == rank else last[0], base)
        found = re.split(r"[/_ =]", _AFTER_RANK.sub("_", _ADDRESS.sub(r"_\g<0>_", f"{folder}/{base}")))
        return [part.strip(".-") for part in reversed(found) if part.strip(".-")]

    split = {rank: parts(rank, name) for rank, name in sorted(names.items())}
    # A host of any name shows in that some ranks share it and others do not.
    if len({len(own) for own in split.values()}) == 1:
        for column in zip(*split.values(), strict=True):
            counts = Counter(column)
            if 1 < len(counts) < len(column) and not any(map(_NO_HOST.fullmatch, counts)):
                return dict(zip(split, column, strict=True))
    found = {rank: next(filter(_HOST.fullmatch, own), None) for rank, own in split.items()}
    return {rank: host for rank, host in found.items() if host}


def shape(name: str) -> str:
    """Returns what the names of one set of dumps have in common."""
    return _NUMBER.sub("#", _DECORATION.sub("", name.rpartition("/")[2][-400:]))


def named_like_a_dump(name: str) -> bool:
    folder, _, base = _bare(name).rpartition("/")
    numbered = re.search(r"(rank|trace|dump|^fr_).*[0-9][_.-]*$", base, re.I)
    in_own_folder = _AFTER_RANK.search(folder) and re.fullmatch(r"[\w-]*(trace|dump)", base, re.I)
    return bool(numbered or in_own_folder) and "/._" not in f"/{name}"
