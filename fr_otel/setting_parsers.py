"""Reads a setting's text as people type it. A parser's ValueError says what the value must be."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from fr_otel.text import printable

SECONDS = {
    "ms msec millisecond milliseconds": 0.001,
    "s sec secs second seconds": 1,
    "m min mins minute minutes": 60,
    "h hr hrs hour hours": 3600,
    "d day days": 86400,
}
MEGABYTES = {
    "k kb": 1e-3,
    "m mb": 1,
    "g gb": 1e3,
    "ki kib": (1 << 10) / 1e6,
    "mi mib": (1 << 20) / 1e6,
    "gi gib": (1 << 30) / 1e6,
}
_AMOUNT = r"(\d{1,12}(?:\.\d{0,9})?|\.\d{1,9}) ?([a-z]+) ?"
SIGNAL_PATH = r"/v1/(?:traces|metrics|logs)/?$"


def switch(text: str) -> bool:
    if text.lower() in ("1", "true", "on", "yes"):
        return True
    if text.lower() in ("0", "false", "off", "no"):
        return False
    raise ValueError("1, true, on, yes, 0, false, off or no")


def unquoted(text: str) -> str:
    """Takes the quotes off a value, since `docker --env-file` leaves them on."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] + text[-1] in ('""', "''", "“”") else text


def with_units(units: Mapping[str, float], scale: float = 1) -> Callable[[str], float]:
    """Reads `90`, `90s` and `1m30s`. A number with a unit is multiplied by `scale` too."""
    factors = {name: factor for spellings, factor in units.items() for name in spellings.split()}

    def read(text: str) -> float:
        if not re.fullmatch(f"(?:{_AMOUNT})+", text.lower()):
            return float(text)
        parts = re.findall(_AMOUNT, text.lower())
        return round(scale * sum(float(amount) * factors.get(unit, math.nan) for amount, unit in parts), 9)

    return read


def number(
    low: float, high: float, wanted: str, kind: Callable[[str], float] = float
) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise ValueError(wanted)
        return value

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(" or ".join(choices))
        return text.lower()

    return parse


def names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"""[\s,;"']+""", text)))


def descriptions(text: str) -> tuple[str, ...]:
    """Reads a list of groups.

    A group's description may have spaces in it, so a list with only spaces is read in both ways.
    """
    whole = [name for part in text.split(",") if (name := part.strip().strip("\"'"))]
    return tuple(dict.fromkeys(whole if "," in text else (*names(text), *whole)))


def exporters(*known: str) -> Callable[[str], tuple[str, ...]]:
    return lambda text: tuple(map(one_of(*known, "none"), names(text)))


def path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def folder(text: str) -> str:
    if re.match(r"[A-Za-z][\w+.-]*://", text):
        raise ValueError("a folder on a mounted file system, and not a URL")
    variable = re.search(r"\$(?:\w*[A-Za-z]\w*|\{\w+\}|\([A-Z_]+\))", text)
    if variable and not (os.path.isabs(text) and os.path.isdir(text)):
        raise ValueError(f"written out in full: no shell has expanded {printable(variable[0], 40)}")
    return path(text)


def endpoint(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in url
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("an address such as http://collector:4318")
    return text


def general_endpoint(text: str) -> str:
    return re.sub(SIGNAL_PATH, "", endpoint(text))


def export_timeout(text: str) -> float:
    """Reads an export's timeout.

    From 100 on a bare number is milliseconds; see `Settings.export_timeout_s`.
    """
    value = with_units(SECONDS)(text)
    return value * 1000 if text[-1].isalpha() and value >= 100 else value


def header_value(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise ValueError("one line of ASCII")
    return text


def token(text: str) -> str:
    """Reads a bearer token, also where the whole header or its value was pasted."""
    token = re.sub(r"(?i)^(authorization:\s*)?bearer\s+", "", text.strip("\ufeff\"'").strip())
    if not re.fullmatch(r"[!-~]+", token):
        raise ValueError("one word of ASCII")
    return token


def full_url(text: str) -> str:
    if "://" not in text:
        raise ValueError("a URL that begins with https://")
    return endpoint(text)


seconds = number(0.1, 1e9, "a number of seconds, 0.1 or more", with_units(SECONDS))
protocol = one_of("grpc", "http/protobuf")
