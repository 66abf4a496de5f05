"""Read CSV files and workbooks, whose header may stand under a title."""

from __future__ import annotations

import csv
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...training.recipe import BadInput
from .notes import Notes
from .number_formats import shown
from .splits import split_of

Fits = Callable[[Sequence[str]], bool]
_Lines = Iterator[tuple[str, Sequence[Any]]]
_Rows = Iterator[tuple[str, dict[str, Any]]]
_SEPARATORS = ",\t;|"
# The header is among this many lines that are not empty.
_TOP = 20


def dialect(head: str, fits: Fits, plain: bool) -> dict[str, Any] | None:
    """How to part the cells, if a line near the top is a header that fits."""
    tried = [(line, s) for line in _top(head) for s in sorted(_SEPARATORS, key=line.count)[::-1]]
    cells = [next(csv.reader([line], delimiter=s, skipinitialspace=True)) for line, s in tried]
    # In plain text, any line might have the word `text` between two commas.
    found = _header(cells, fits, len(_SEPARATORS) if plain else None)
    if found is None:
        return None
    line, separator = tried[found]
    # A space may be part of an answer, so it is dropped only if the header is spaced too.
    spaced = line.count(f"{separator} ") == line.count(separator) > 0
    return {"delimiter": separator if separator in line else ",", "skipinitialspace": spaced}


def _header(lines: Sequence[Any], fits: Fits, within: int | None = None) -> int | None:
    """A title may be one word that fits, so a line that takes two columns to fit comes first."""
    found = [number for number, cells in enumerate(lines) if fits(_names(cells))]
    pairs = [n for n in found if not any(fits([name]) for name in _names(lines[n]))]
    return next(iter(pairs or [n for n in found if n < (within or len(lines))]), None)


def has_tabs(head: str) -> bool:
    """Whether it is a table all the same."""
    lines = _top(head)
    return len(lines) > 1 and all("\t" in line.strip() for line in lines[1:-1] or lines[-1:])


def separated(again: Callable[[], Any], how: Any, label: str, fits: Fits, notes: Notes) -> _Rows:
    """`again` gives the file from its start."""
    csv.field_size_limit(2**31 - 1)
    how = how or {"delimiter": max(_SEPARATORS, key=again().read(200).count)}

    def lines(**options: Any) -> _Lines:
        reader, line = csv.reader(again(), strict=True, **how, **options), 1
        try:
            for cells in reader:
                yield f"{label}:{line}", cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise BadInput(
                f'{label}:{line}: not valid CSV: {error}. Write a quote as "".'
            ) from None

    quoting: int = csv.QUOTE_MINIMAL
    if how["delimiter"] == "\t":
        # Spreadsheets quote the cells of such a file, and most programs do not.
        try:
            deque(lines(), 0)
        except BadInput:
            quoting = csv.QUOTE_NONE
            notes.add("its quotes do not enclose cells, so they are read as text.", label)
    return _under_header(lines(quoting=quoting), fits, notes)


def workbook(file: Any, label: str, fits: Fits, notes: Notes, held_out: bool) -> _Rows:
    import openpyxl

    def lines(sheet: Any) -> _Lines:
        # The size that a sheet states may be too small.
        sheet.reset_dimensions()
        for number, cells in enumerate(sheet.rows, 1):
            place = f"{label}, sheet {sheet.title}, row {number}"
            yield place, [text(cell, place) for cell in cells]

    def text(cell: Any, place: str) -> str | None:
        if cell.value is None or cell.value in openpyxl.cell.cell.ERROR_CODES:
            return None
        try:
            # Excel escapes the first half of a line break.
            return shown(cell.value, cell.number_format).replace("_x000D_", "")
        except (ValueError, ArithmeticError, LookupError):
            raise BadInput(
                f"{place}: the format {cell.number_format} of {cell.coordinate} is not known. "
                'Choose another, or save the sheet as "CSV UTF-8".'
            ) from None

    sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    fitting = [
        sheet
        for sheet in visible
        if any(fits(_names(cells)) for _, cells in itertools.islice(_filled(lines(sheet)), _TOP))
    ] or visible[:1]
    used = [sheet for sheet in fitting if (split_of(sheet.title) != "train") == held_out]
    if fitting and not (used or held_out):
        raise BadInput(
            f"{label}: by its name, the sheet {fitting[0].title} is not for training, and no other "
            "has rows. To train on it, rename it."
        )
    for sheet in sheets:
        if sheet in (used or fitting):
            yield from _under_header(lines(sheet), fits, notes)
        else:
            notes.add(f"the sheet {sheet.title} is not used.", label)


def _under_header(lines: _Lines, fits: Fits, notes: Notes) -> _Rows:
    lines = _filled(lines)
    top = list(itertools.islice(lines, _TOP))
    if not top:
        return
    found = _header([cells for _, cells in top], fits)
    # Failing that, the wider of the first two lines, whose names the error then lists.
    first = len(top[0][1]) < len(top[:2][-1][1]) if found is None else found
    for place, _ in top[:first]:
        notes.add("this is above the header, and is not used.", place)
    place, header = top[first][0], _names(top[first][1])
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise BadInput(f"{place}: two columns are called {repeated[0]}. Rename one.")
    names = [name or f"number {number}" for number, name in enumerate(header, 1)]
    for place, cells in itertools.chain(top[first + 1 :], lines):
        if found is not None and any(_names(cells[len(header) :])):
            raise BadInput(
                f"{place}: {len(cells)} cells under the {len(header)} columns {', '.join(names)}. "
                "Name each column, and quote a cell that holds the separator."
            )
        if _names(cells) != header:
            yield place, dict(itertools.zip_longest(names, cells[: len(names)]))


def _top(head: str) -> list[str]:
    return [line for line in head.split("\n") if line.strip(_SEPARATORS + " ")][:_TOP]


def _names(cells: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def _filled(lines: _Lines) -> _Lines:
    return ((place, cells) for place, cells in lines if any(_names(cells)))
