"""Draws one trace in the terminal, as a trace viewer would."""

from collections.abc import Callable, Sequence

from fr_otel.catalog import attributes as names
from fr_otel.commands.demo.receiver import Span
from fr_otel.text import duration
from fr_otel.views.terminal import BLUE, FAINT, RED, YELLOW

_CELLS = 30
_LOOKS = {"stuck": ("=", YELLOW), "absent": (".", RED)}


def seconds(span: Span) -> float:
    return (span.end_ns - span.start_ns) / 1e9


def waterfall(trace: Sequence[Span], paint: Callable[[str, str], str]) -> list[str]:
    spans = sorted(trace, key=lambda span: (span.is_child, span.name))
    begin = min(span.start_ns for span in spans)
    cell_ns = max(max(span.end_ns for span in spans) - begin, 1) / _CELLS
    width = max(len(span.name) for span in spans) + 2
    seq = spans[0].attributes.get(names.SEQ)
    lines = [paint(f"trace {spans[0].trace_id}, collective #{seq}", FAINT)]
    for span in spans:
        state = str(span.attributes.get(names.STATE))
        mark, colour = _LOOKS.get(state, ("#", BLUE))
        first = min(round((span.start_ns - begin) / cell_ns), _CELLS - 1)
        cells = max(round((span.end_ns - begin) / cell_ns) - first, 1)
        bar = " " * first + paint(mark * cells, colour) + " " * (_CELLS - first - cells)
        name = f"{'  ' if span.is_child else ''}{span.name}"
        lines.append(
            f"{name:<{width}} |{bar}| {'' if state == 'absent' else duration(seconds(span)):>6}".rstrip()
        )
    return lines
