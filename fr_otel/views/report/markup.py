"""HTML in which every string is escaped, unless `tag` made it."""

import html
from collections.abc import Iterable, Sequence

# Browsers slow down on longer tables.
MOST_ROWS = 2048
_FILTER_FROM = 13


class Markup(str):
    """Text that is already HTML."""


def join(parts: Iterable[object]) -> Markup:
    return Markup(
        "".join(p if isinstance(p, Markup) else html.escape(str(p)) for p in parts if p is not None)
    )


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`class_="a"` gives `class="a"`, `data_x` gives `data-x`, and None leaves a child or attribute out."""
    shown = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{shown}>" + ("" if name in ("input", "meta") else f"{join(children)}</{name}>"))


def hint(text: str) -> Markup:
    return tag("p", text, class_="hint")


def table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> Markup:
    """A head that starts with `#` is that of a column of numbers. Columns that are empty are left out."""
    shown = rows[:MOST_ROWS]
    used = [i for i in range(len(heads)) if any(row[i] not in (None, "") for row in shown)]
    classes = ["n" if head.startswith("#") else None for head in heads]
    head = tag("tr", *(tag("th", heads[i].lstrip("#"), class_=classes[i]) for i in used))
    body = (tag("tr", *(tag("td", row[i], class_=classes[i]) for i in used)) for row in shown)
    search = tag("input", type="search", class_="filter", placeholder="Filter rows", aria_label="Filter rows")
    return join(
        [
            search if len(shown) >= _FILTER_FROM else None,
            tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scroll"),
            hint(f"The first {len(shown):,} of {len(rows):,} rows.") if len(rows) > len(shown) else None,
        ]
    )
