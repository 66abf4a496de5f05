"""Gather warnings about the data, so that each is said once, with its first place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ...training.recipe import BadInput

# Takes a warning about the file or the row at hand.
Note = Callable[[str], None]


class Notes:
    def __init__(self) -> None:
        self.found: dict[str, tuple[str, int]] = {}

    def add(self, text: str, place: str = "", count: int = 1) -> None:
        first, before = self.found.get(text, (place, 0))
        self.found[text] = first, before + count

    def lines(self) -> list[str]:
        lines = []
        for text, (place, count) in self.found.items():
            more = f" and {count - 1:,} more" if count > 1 else ""
            lines.append(f"{place}{more}: {text}" if place else text)
        return lines


@contextlib.contextmanager
def about(place: str) -> Iterator[None]:
    """Put the row's place before what is wrong with it."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None
    except UnicodeError:
        raise BadInput(
            f"{place}: it has half of a character, such as an emoji that was cut. Remove that."
        ) from None
    except (ValueError, TypeError, RecursionError) as error:
        raise BadInput(
            f"{place}: a value has a form that is not known: {error}. Mend it."
        ) from None
