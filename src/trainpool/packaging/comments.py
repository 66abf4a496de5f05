"""Leave the comments out of our own code when it travels."""

import ast

_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


def without_comments(source: str) -> str:
    """Docstrings and lines of comment become empty, so that every line keeps its number."""
    lines, in_strings = source.split("\n"), set[int]()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant | ast.JoinedStr):
            in_strings.update(range(node.lineno, node.end_lineno or 0))
        # A docstring that is a whole body has to stay.
        if isinstance(node, _DOCUMENTED) and node.body[1:] and ast.get_docstring(node):
            for number in range(node.body[0].lineno - 1, node.body[0].end_lineno or 0):
                lines[number] = ""
    return "\n".join(
        "" if line.lstrip().startswith("#") and number not in in_strings else line
        for number, line in enumerate(lines)
    )
