"""Builds HTML in which every string is escaped, unless `tag` made it."""

import html
from collections.abc import Iterable, Sequence

from fr_otel.text import rank_ranges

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
    """Makes an element. `class_` gives `class`, `data_x` gives `data-x`, and None leaves anything out."""
    shown = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{shown}>" + ("" if name in ("input", "meta") else f"{join(children)}</{name}>"))


def hint(text: str) -> Markup:
    return tag("p", text, class_="hint")


def table(
    heads: Sequence[str],
    rows: Sequence[Sequence[object]],
    ranks: Sequence[Iterable[int]] | None = None,
    total: int | None = None,
) -> Markup:
    """Makes a table, with a filter if it is long. Columns that are empty are left out.

    A head that starts with `#` is that of a column of numbers. `ranks` has for each row the ranks that it is
    about, for the filter. `total` also counts the rows that are not given.
    """
    shown, total = rows[:MOST_ROWS], total or len(rows)
    used = [i for i in range(len(heads)) if any(row[i] not in (None, "") for row in shown)]
    classes = ["n" if head.startswith("#") else None for head in heads]
    head = tag("tr", *(tag("th", heads[i].lstrip("#"), class_=classes[i]) for i in used))
    long = len(shown) >= _FILTER_FROM
    body = (
        tag(
            "tr",
            *(tag("td", row[i], class_=classes[i]) for i in used),
            data_ranks=rank_ranges(ranks[index]) if ranks and long else None,
        )
        for index, row in enumerate(shown)
    )
    # On a narrow screen each cell shows its column's head.
    labels = "".join(f"--head{n}:'{heads[i].lstrip('#')}';" for n, i in enumerate(used, 1))
    made = tag("table", tag("thead", head), tag("tbody", *body), style=labels)
    if not long:
        return tag("div", made, class_="wide")
    example = "Filter: rank 3, or any words" if ranks else "Filter by any words"
    search = tag("input", type="search", class_="filter", placeholder=example, aria_label="Filter rows")
    cut = f"The last {total - len(shown):,} of {total:,} rows are left out of this file, and of the filter."
    return join(
        [
            tag("div", search, tag("output", f"{len(shown):,} rows"), class_="search"),
            tag("div", made, class_="scroll", tabindex=0),
            hint(cut) if total > len(shown) else None,
        ]
    )
