"""The columns that the inputs ask for, and `prompt_template`, which makes one text of several."""

from __future__ import annotations

import string
from collections.abc import Mapping, Sequence
from typing import Any

from ...training.recipe import BadInput
from .cells import as_text, fold, is_empty


def called(names: Sequence[str], wanted: str) -> list[str]:
    """The one with just that name, or else those that are spelled alike."""
    return [wanted] if wanted in names else [name for name in names if fold(name) == fold(wanted)]


class Template:
    def __init__(self, text: str) -> None:
        try:
            # A shell and a form pass a line break as these two characters.
            self._parts = list(string.Formatter().parse(text.replace("\\n", "\n")))
            self.fields = [name for _, name, _, _ in self._parts if name is not None]
            if text and not (self.fields and all(self.fields)):
                raise ValueError("name a column between the braces")
            if any(form or conversion for _, _, form, conversion in self._parts):
                raise ValueError("only a column's name can stand between braces")
        except ValueError as error:
            raise BadInput(
                f"prompt_template: {error}. An example is {{title}}: {{body}}. Double a brace "
                "that is text."
            ) from None

    def wanted(self, named: Mapping[str, str], usual: Mapping[str, str], made: str) -> Any:
        """The names that each role's column may have. The `{field}`s take the place of `made`."""
        roles = {role: [name] if name else usual[role].split() for role, name in named.items()}
        if self.fields:
            del roles[made]
        return {**roles, **{f"{{{name}}}": [name] for name in self.fields}}

    def filled(self, values: Mapping[str, Any]) -> str:
        """`values` are by role."""
        cells = {name: as_text(values[f"{{{name}}}"]) for name in self.fields}
        if all(map(is_empty, cells.values())):
            raise BadInput(f"{' and '.join(cells)} is empty. Fill it in, or remove the row.")
        return "".join(text + cells.get(name or "", "") for text, name, _, _ in self._parts)
