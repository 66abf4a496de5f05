"""Shrink Python source that travels inside a command, without changing what it does."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

_Span = tuple[int, int, str]


def minify(source: str) -> str:
    """Drop docstrings, comment lines and functions' annotations, and narrow the indentation.

    It edits the text: ast.unparse would write what only the compiling Python may be able to
    read. Strings that span lines are not kept intact, so travelling code has none.
    """
    text = source.encode()
    starts = [0, *(found.end() for found in re.finditer(b"\n", text))]

    def span(first: ast.AST, last: ast.AST) -> tuple[int, int]:
        end_line, end_column = last.end_lineno or 0, last.end_col_offset or 0  # type: ignore[attr-defined]
        return starts[first.lineno - 1] + first.col_offset, starts[end_line - 1] + end_column  # type: ignore[attr-defined]

    def cuts(node: ast.AST) -> Iterator[_Span]:
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            yield *span(node.body[0], node.body[0]), "pass" * (len(node.body) == 1)
        if isinstance(node, ast.arg) and node.annotation:
            yield *span(node, node), node.arg
        if isinstance(node, ast.FunctionDef) and node.returns:
            start, end = span(node.returns, node.returns)
            if text[:start].endswith(b" -> "):
                yield start - len(" -> "), end, ""

    found = [cut for node in ast.walk(ast.parse(source)) for cut in cuts(node)]
    for start, end, replacement in sorted(found, reverse=True):
        text = text[:start] + replacement.encode() + text[end:]
    lines = (line for line in text.decode().splitlines() if line.strip()[:1] not in ("", "#"))
    return re.sub(r"(?m)^(?:    )+", lambda indent: " " * (len(indent[0]) // 4), "\n".join(lines))
