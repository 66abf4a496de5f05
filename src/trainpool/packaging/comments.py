"""Leave the comments out of our own code when it travels.

To parse it would take a third of a compilation, so a test does that, for each file that travels.
"""

import re

_TOKEN = re.compile(
    r"""
      ^\ *(?P<comment>\#.*)
    # A docstring opens the file or a block. One that is a whole body has to stay.
    | (?:\A|(?<=:\n))(?P<indent>\ *)
      (?P<docstring>"{3}(?:[^"\\]|\\.|"(?!""))*"{3})(?=\n+(?P=indent)\S)
    # Other strings and comments are matched only so that nothing in them is taken for code.
    | (?s:"{3}(?:[^\\]|\\.)*?"{3}|'{3}(?:[^\\]|\\.)*?'{3})
    | "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' | \#.*
    """,
    re.VERBOSE | re.MULTILINE,
)


def without_comments(source: str) -> str:
    """Docstrings and lines of comment become empty, so that every line keeps its number."""

    def kept(token: re.Match[str]) -> str:
        return "\n" * token[0].count("\n") if token["comment"] or token["docstring"] else token[0]

    return _TOKEN.sub(kept, source)
