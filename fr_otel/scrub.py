"""Hides the secrets in a job's text, such as an exception's message, and leaves the rest readable.

Call it once, where the text enters from a rank, a dump or a log. A secret whose end was cut off is hidden
too. The time is linear: each pattern either fails within a bounded length, or consumes what it has scanned.
"""

import functools
import os
import re

from fr_otel.text import printable

HIDDEN = "***"

# What follows is part of a value, up to a space, a quote or a line end that `repr` has escaped.
_BARE = r"""(?:[^\s"'<>\\]|\\(?![nrt"'\\]))"""
_QUOTE = r"""\\{0,3}["']"""

_URL = re.compile(rf"(?<=://){_BARE}+")
_HOST_AND_PORT = re.compile(r"(?:\[[\w:.%]*\]|[^:]*)(?::\d{0,5}(?![^\W_]).*)?")
# requests quotes a URL without its scheme and host, so a query counts wherever it stands.
_QUERY_VALUE = re.compile(rf"((?:[?&]|\\u0026)(?:amp;)?[\w.%\[\]-]{{1,64}}=)(?:(?!&){_BARE})+")

# A name is a secret's if it ends so, which `max_tokens`, `pad_token_id` and `tokenizer` do not.
_SECRET_NAME = (
    r"(?:(?:api|access|account|app|auth|client|encryption|licen[cs]e|master|private|secret|signing"
    r"|subscription)[_ -]?key(?:[_-]?id)?|(?-i:_KEY|_PASS|_PWD|_PAT|Pwd)|pass(?:word|wd|phrase)|secret|token"
    r"|credentials?|signature(?:provided)?|webhook(?:_url)?|auth|(?P<header>authorization|cookie))"
)
_NAME_HINTS = "key pass pwd _pat secret token credential signature webhook auth cookie".split()
_BETWEEN = rf"(?:{_QUOTE}\]?)?[ \t]{{0,40}}[:=][ \t]{{0,40}}|{_QUOTE}, ?(?=b?{_QUOTE})|>| "
_NAMED = re.compile(rf"{_SECRET_NAME}(?P<between>{_BETWEEN})", re.I)
_FLAG = re.compile(r"(?<![\w-])--?[\w-]{1,60}$")
_SPECIAL_TOKEN = re.compile(r"(?i)(?:bos|eos|pad|unk|sep|cls|mask|per|next)[_ ]token$")
_VALUE = re.compile(
    rf"""(?P<quote>(?:[(\[]|b(?={_QUOTE})){{0,2}}{_QUOTE})|(?:(?:Bearer|Basic|Token) )?(?:(?!&\w){_BARE})*""",
    re.I,
)
_REST_OF_HEADER = re.compile(r"""(?:[^\r\n"'\\]|(?<==)"[^"\n]{0,500}"|\\(?![nr"'\\]))*""")
_SCHEME = re.compile(r"(?i)(?:Bearer|Basic|Token|Digest|Negotiate) ")
_NO_SECRET = re.compile(r"(?:None|True|False|null|true|false)(?!\w)")
_PROSE = re.compile(r"[A-Za-z][a-z]{0,11} [A-Za-z]|\(")
_LOGIN_FLAG = re.compile(rf"""((?<![\w-])(?:-u|--user)(?:[ =]|["'], )["']?[\w.@-]{{1,64}}:){_BARE}+""")

# Each start of a well-known token, which stays, with what must follow it.
_SHAPES = {
    r"hf_": r"(?=[a-z0-9]{0,23}[A-Z]|[a-z0-9]{24})[A-Za-z0-9]{4}\w*",
    r"gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|nvapi-|wandb_v1_|ya29\.|pypi-Ag|AIza": r"[\w.-]{4,}",
    r"sk-|[sr]k_live_": r"(?=[a-z-]{0,20}[A-Z0-9_])[\w-]{8,}",
    r"AKIA|ASIA": r"[A-Z0-9]{6,}",
    r"eyJ": r"[\w-]{8}[\w.=-]*",
    r"[Bb]earer ": r"(?![a-z]{1,14}(?![\w~+/=-]|\.\w))[\w.~+/=-]+",
    r"hooks\.slack\.com/|discord\.com/api/webhooks/|api\.telegram\.org/bot": rf"{_BARE}+",
    r"PRIVATE KEY-----": r"(?:[\w\s+/=:,\\]|-(?!-))+",
}
_SHAPE = re.compile("|".join(f"({start}){rest}" for start, rest in _SHAPES.items()))
_SHAPE_START = re.compile("|".join(_SHAPES))
_INSIDE_A_WORD = re.compile(r"(?<=[A-Za-z0-9])(?<!\\[nrt])(?<!%[0-9A-F]{2})")
# A log is read line by line, and this is a line from the middle of a private key.
_LINE_OF_A_KEY = re.compile(r"(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9+/]{64}(?:[A-Za-z0-9+/]{6})?")
_SHORTEST_VARIABLE = 8


def scrubbed(text: str, limit: int = 500) -> str:
    """The text with no secrets, as one printable line of at most about `limit` characters."""
    return printable(scrub(text[: limit + 8192]), limit)


def scrub(text: str) -> str:
    """The text with HIDDEN in place of each secret. Doing it again changes nothing."""
    for value in _secret_variables():
        text = _without_value(text, value)
    if len(text) <= 70 and _LINE_OF_A_KEY.fullmatch(text):
        return HIDDEN
    if "://" in text:
        text = _URL.sub(lambda found: _without_login(found[0]), text)
    if "=" in text and ("?" in text or "&" in text):
        text = _QUERY_VALUE.sub(lambda found: found[1] + HIDDEN + _closing(found[0]), text)
    if "-u" in text:
        text = _LOGIN_FLAG.sub(rf"\1{HIDDEN}", text)
    lower = text.lower()
    if any(hint in lower for hint in _NAME_HINTS):
        text = _without_named_values(text)
    return _without_known_shapes(text)


def names_a_secret(variable: str) -> bool:
    return bool(re.search(rf"{_SECRET_NAME}$", variable, re.I))


@functools.cache
def _secret_variables() -> list[str]:
    """The values of this process's secret-looking variables, longest first. An agent has its ranks'."""
    values = {
        value.strip()
        for name, value in os.environ.items()
        # GOOGLE_APPLICATION_CREDENTIALS and its like name a file.
        if names_a_secret(name) and not (name.endswith("CREDENTIALS") and value.startswith("/"))
    }
    return sorted((value for value in values if len(value) >= _SHORTEST_VARIABLE), key=len, reverse=True)


def _without_value(text: str, value: str) -> str:
    text = text.replace(value, HIDDEN)
    start = text.rfind(value[:_SHORTEST_VARIABLE], max(0, len(text) - len(value)))
    was_cut = start >= 0 and value.startswith(text[start:].removesuffix("…"))
    return text[:start] + HIDDEN if was_cut else text


def _closing(value: str) -> str:
    """The punctuation of the sentence around a value."""
    return value[len(value.rstrip(".,;:)]}")) :][-3:]


def _without_login(addresses: str) -> str:
    """Takes what follows `://`, which may be a list of URLs or a chain of them."""
    return "://".join(map(_address_without_login, addresses.split("://")))


def _address_without_login(address: str) -> str:
    authority = re.split(r"[/?#,]", address, maxsplit=1)[0]
    host = authority.rpartition("@")[2]
    if not _HOST_AND_PORT.fullmatch(host) or ("@" in address and host.endswith(":")):
        # A password has a slash in it, or the text ends before its @ does.
        _, at, rest = address.rpartition("@")
        address = f"{HIDDEN}@{rest}" if at else HIDDEN
    elif "@" in authority:
        address = f"{HIDDEN}@{address[len(authority) - len(host) :]}"
    path, mark, query = address.partition("?")
    return (
        f"{path}?{HIDDEN}{_closing(query)}" if mark and query.strip(".,)") and "=" not in query else address
    )


def _without_named_values(text: str) -> str:
    parts: list[str] = []
    done = at = 0
    while found := _NAMED.search(text, at):
        start, at = _value_after(found)
        if at > start:
            parts += text[done:start], HIDDEN
            done = at
    return "".join(parts) + text[done:]


def _value_after(name: re.Match[str]) -> tuple[int, int]:
    """Where the secret after this name starts and ends. The two are the same if it has none."""
    text, between, start = name.string, name["between"], name.end()
    before = text[max(0, name.start() - 60) : name.start("between")]
    word, none = text[name.start() : name.start("between")].lower(), (start, start)
    if _SPECIAL_TOKEN.search(before) or _NO_SECRET.match(text, start):
        return none
    if between == ">" and not re.search(r"<\w*$", before):
        return none
    is_flag = bool(_FLAG.search(before))
    # A list of words is not a list of pairs, as a list of headers is.
    is_pair = "," in between and bool(re.search(rf"\(b?{_QUOTE}[\w-]*$", before))
    if (between == " " or "," in between) and (not (is_flag or is_pair) or text.startswith("--", start)):
        return none
    # `ExpiredToken: The token has expired`, and a function's `signature: (a, b)`.
    is_password = "pass" in word or word == "secret"
    if between == ": " and not (is_password or _SCHEME.match(text, start)) and _PROSE.match(text, start):
        return none
    value = _VALUE.match(text, start)
    assert value
    if quote := value["quote"]:
        start = value.end()
        # A login is a pair, whose second half is the password.
        closer = {"(": ")", "[": "]"}.get(quote[0]) or quote.lstrip("b")
        end = text.find(closer, start)
        while end > 0 and text[end - 1] == "\\":
            end = text.find(closer, end + 1)
        end = len(text) if end < 0 else end - (closer in ")]" and end > start)
    else:
        value = (name["header"] and _REST_OF_HEADER.match(text, start)) or value
        end = value.end() - len(_closing(value[0]))
    scheme = _SCHEME.match(text, start, end)
    return scheme.end() if scheme else start, end


def _without_known_shapes(text: str) -> str:
    parts: list[str] = []
    done = at = 0
    while start := _SHAPE_START.search(text, at):
        at = start.end()
        if not _INSIDE_A_WORD.match(text, start.start()) and (found := _SHAPE.match(text, start.start())):
            parts += text[done:at], HIDDEN
            done = at = found.end()
    return "".join(parts) + text[done:]
