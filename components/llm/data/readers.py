"""Read a file's rows one by one. An artifact has no extension, so the contents tell the format."""

from __future__ import annotations

import bz2
import gzip
import itertools
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from ...training.recipe import BadInput
from . import json_rows, tables
from .notes import Notes

# Where a row is, for messages, and its columns.
Row = tuple[str, dict[str, Any]]
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_DAMAGE = (OSError, EOFError, SyntaxError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_JSON = re.compile(r'^[ \t]*(\[\s*)*\{\s*"', re.M)
_NOT_ROWS = "this is not a format that is read. Save it as JSONL, CSV, Parquet or .xlsx."
_NOT_TEXT = 'this is not UTF-8 text. Save the file as UTF-8 ("CSV UTF-8" in Excel), or as .xlsx.'


@dataclass(frozen=True)
class Reader:
    # Whether these names are columns that can be trained on, which tells a header from a title.
    fits: Callable[[Sequence[str]], bool]
    notes: Notes
    # Given a table's schema, an edit for each of its rows.
    editor: Callable[[Any], Any] | None = None
    # Whether a workbook's test and validation sheets are the ones to read.
    held_out: bool = False

    def rows(self, path: Path, label: str, lines: bool = True) -> Iterator[Row]:
        """`lines` says whether a .txt file may be plain text."""
        count = 0
        try:
            for row in self._rows(path, label, lines):
                count += 1
                yield row
        except (*_DAMAGE, pyarrow.ArrowInvalid) as error:
            raise BadInput(
                f"{label}: it is unreadable, damaged or cut short: {error}. Copy or save it again."
            ) from None
        if not count:
            self.notes.add(f"{label}: no rows were taken from it.")

    def arrow_rows(self, batches: Iterable[Any], label: str) -> Iterator[Row]:
        numbers = itertools.count(1)
        for batch in batches:
            edit = self.editor(batch.schema) if self.editor else dict
            for row in _decoded(batch):
                cells = {name: _without_nulls(row[name]) for name in row}
                yield f"{label}, row {next(numbers)}", edit(cells)

    def _rows(self, path: Path, label: str, lines: bool) -> Iterator[Row]:
        with open(path, "rb") as file:
            opener = _OPENERS.get(file.read(3), open)
        with opener(path, "rb") as file:
            start = file.read(4)
            file.seek(0)
            if start == b"PAR1":
                yield from self.arrow_rows(parquet.ParquetFile(file).iter_batches(1000), label)
            elif start in (b"\xff" * 4, b"ARRO") and b"\0" in file.peek(8)[:8]:
                file.read(8 if start == b"ARRO" else 0)
                yield from self.arrow_rows(pyarrow.ipc.open_stream(file), label)
            elif start == b"PK\x03\x04":
                if "xl/workbook.xml" not in zipfile.ZipFile(file).namelist():
                    raise BadInput(f"{label}: {_NOT_ROWS}")
                yield from tables.workbook(file, label, self.fits, self.notes, self.held_out)
            else:
                with opener(path, "rt", encoding=json.detect_encoding(start)) as text:
                    try:
                        yield from self._text(text, path.name.lower(), label, lines)
                    except UnicodeError:
                        text.seek(0)
                        text.reconfigure(errors="replace")
                        line = next((n for n, each in enumerate(text, 1) if "\ufffd" in each), 1)
                        raise BadInput(f"{label}:{line}: {_NOT_TEXT}") from None

    def _text(self, file: Any, name: str, label: str, lines: bool) -> Iterator[Row]:
        def again() -> Any:
            file.seek(0)
            if file.read(1) != "\ufeff":
                file.seek(0)
            return file

        head = again().read(1 << 16)
        if "\0" in head:
            raise BadInput(f"{label}: {_NOT_TEXT}")
        plain = ".txt" in name
        dialect = None if _JSON.match(head.lstrip()) else tables.dialect(head, self.fits, plain)
        if not dialect and (_JSON.search(head) or re.search(r"\.(nd)?jsonl?(\.\w{2,3})?$", name)):
            yield from json_rows.read(again(), label, self.fits, self.notes)
        elif dialect or not plain or tables.has_tabs(head):
            yield from tables.separated(again, dialect, label, self.fits, self.notes)
        elif lines:
            self.notes.add("it is read as plain text, with a row on each line.", label)
            for number, line in enumerate(again(), 1):
                if line.strip():
                    yield f"{label}:{number}", {"text": line.rstrip("\n")}


def _decoded(batch: Any) -> Any:
    if "arrow.json" not in str(batch.schema):
        return batch.to_pylist()
    import datasets

    return datasets.Dataset(pyarrow.table(batch))


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
