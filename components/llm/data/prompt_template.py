"""Make one text from several columns."""

from __future__ import annotations

import string
from collections.abc import Mapping
from typing import Any

from ...training.recipe import BadInput
from .cells import as_text, is_empty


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

    def filled(self, values: Mapping[str, Any]) -> str:
        cells = {name: as_text(value) for name, value in values.items()}
        if all(map(is_empty, cells.values())):
            raise BadInput(f"{' and '.join(cells)} is empty. Fill it in, or remove the row.")
        return "".join(text + cells.get(name or "", "") for text, name, _, _ in self._parts)
