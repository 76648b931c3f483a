"""Puts the report together: the verdict first, then the evidence for it."""

import base64
import hashlib
from importlib.resources import files

from fr_otel import __version__
from fr_otel.messages import wording
from fr_otel.messages.message import Row
from fr_otel.text import printable
from fr_otel.views.overview import Overview, Role, Tone
from fr_otel.views.report import goodput, graph, heat_map, links, op_tables, parting, stacks, tables, timeline
from fr_otel.views.report.markup import Markup, hint, join, tag

_MOST_CELLS = 16_384
_NUMBERED_CELLS = 64
# A row of the grid has this many cells, or a multiple, as the screen allows.
_LEAST_A_ROW = 16


def _asset(name: str) -> Markup:
    return Markup((files(__package__) / name).read_text(encoding="utf-8"))


def _verdict(view: Overview, attempts: goodput.Attempts) -> Markup:
    rows = list(view.message.rows)
    rows += [Row("goodput", (text,))] if (text := goodput.summary(attempts)) else []
    lines = (
        tag(
            "p",
            tag("span", "" if number else row.label, class_="label"),
            tag("span", line),
            class_="row" + " cause" * (row is rows[0] and not number and view.tone is not Tone.GOOD),
        )
        for row in rows
        for number, line in enumerate(row.lines)
    )
    return tag(
        "section",
        tag("h1", tag("span", view.message.title, class_="badge"), " ", view.message.summary),
        tag("p", f"verdict: {view.verdict.kind.value}, {view.verdict.confidence.value}", class_="kind"),
        *lines,
        _grid(view),
        id="verdict",
        class_=view.tone.value,
    )


def _legend(view: Overview, role: Role, count: int, numbered: bool) -> Markup:
    """Counts the ranks of one role. Where the cells have no numbers, names them unless they are most."""
    text = f" {count:,} {view.label(role)}"
    if not numbered and 2 * count < len(view.roles):
        text += f": {wording.ranks(rank for rank, own in enumerate(view.roles) if own is role)}"
    return tag("span", tag("i", role.mark, class_=role.name.lower()), text)


def _grid(view: Overview) -> Markup:
    numbered = len(view.roles) <= _NUMBERED_CELLS
    cells = []
    for rank, role in enumerate(view.roles[:_MOST_CELLS]):
        snapshot = view.indexed.ranks.get(rank)
        host = f" on {printable(snapshot.host, 80)}" if snapshot and snapshot.host else ""
        text = f"{rank} {role.mark}" if numbered else role.mark
        first = None if numbered or rank % _LEAST_A_ROW else rank
        title = f"rank {rank}{host}: {view.label(role)}"
        cells.append(tag("i", text, class_=role.name.lower(), title=title, data_first=first))
    legend = [_legend(view, role, count, numbered) for role, count in view.counts()]
    return join(
        [
            tag("div", *cells, class_="grid numbered" if numbered else "grid"),
            hint(f"The first {_MOST_CELLS:,} ranks.") if len(view.roles) > _MOST_CELLS else None,
            tag("p", *legend, tag("output", id="cell"), class_="legend"),
        ]
    )


def _sections(view: Overview, attempts: goodput.Attempts) -> list[tuple[str, str, Markup]]:
    """Returns the id, title and content of each section that has something to show."""
    sections = [
        ("parted", "Where the ranks parted", parting.section(view)),
        ("links", "Links", links.section(view)),
        ("timeline", "Timeline", timeline.section(view)),
        ("work", "Work by rank", heat_map.section(view)),
        ("graph", "Who waits for whom", graph.section(view)),
        ("goodput", "Goodput", goodput.section(attempts, view.job.attempt)),
        ("stacks", "Stacks", stacks.section(view)),
        ("ranks", "Ranks", tables.ranks(view)),
        ("groups", "Groups", tables.groups(view)),
        ("collectives", "Collectives", op_tables.section(view)),
        ("counters", "Wait counters", tables.counters(view)),
    ]
    return [(key, title, content) for key, title, content in sections if content]


def render(view: Overview, attempts: goodput.Attempts | None = None) -> str:
    """Returns the whole page. `attempts` says where the time of the job's run went."""
    script = join([_asset("timeline.js"), _asset("filter.js"), _asset("grid.js")])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Should escaping ever fail, the browser still runs no other script and fetches nothing.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    sections = _sections(view, attempts or {})
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", view.message.headline),
        tag("style", _asset("report.css")),
    )
    body = tag(
        "body",
        tag("nav", tag("b", "fr-otel"), *(tag("a", title, href=f"#{key}") for key, title, _ in sections)),
        _verdict(view, attempts or {}),
        *(tag("section", tag("h2", title), content, id=key) for key, title, content in sections),
        tag("footer", f"Made by fr-otel {__version__}."),
        tag("script", script),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"
