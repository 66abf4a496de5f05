"""One page with no script and no link, as the KFP and Vertex UIs can show it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

_STYLE = (
    "body{font:14px sans-serif;margin:2em;color:#222;background:#fff}"
    "table{border-collapse:collapse}td,th{border:1px solid #ccc;padding:6px;"
    "text-align:left;vertical-align:top;white-space:pre-wrap}"
)


def page(facts: Mapping[str, Any], curves: Mapping[str, Any], tables: Mapping[str, Any]) -> str:
    """Curves and tables are by their titles, and a table's first row is its header."""
    parts = [
        f'<!doctype html><meta charset="utf-8"><title>Fine-tuning</title><style>{_STYLE}</style>',
        "<h1>Fine-tuning</h1>",
        _table([[k, f"{v:.6g}" if isinstance(v, float) else v] for k, v in facts.items()]),
        *(f"<h2>{title}</h2>{_chart(title, curve)}" for title, curve in curves.items()),
        *(f"<h2>{title}</h2>{_table(rows[1:], rows[0])}" for title, rows in tables.items()),
    ]
    return "\n".join(parts)


def _table(rows: Sequence[Sequence[Any]], header: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Sequence[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + line("th", header) + "".join(line("td", row) for row in rows) + "</table>"


def _chart(title: str, curve: Sequence[Any]) -> str:
    steps, top = curve[-1][0], max(loss for _, loss in curve) or 1
    points = [(50 + 560 * step / steps, 220 - 200 * loss / top) for step, loss in curve]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points + points[-1:])
    return (
        f'<svg width="640" height="250" role="img" aria-label="{title} by step">'
        '<path d="M50 20V220H610" fill="none" stroke="#888"/>'
        f'<polyline points="{line}" fill="none" stroke="#1a73e8" stroke-width="2" '
        'stroke-linecap="round"/><g text-anchor="end">'
        f'<text x="44" y="25">{top:.2f}</text><text x="44" y="225">0</text>'
        f'<text x="610" y="240">step {steps}</text></g></svg>'
    )
