"""The runtime's archive, and the command that unpacks and starts it."""

import ast
import base64
import functools
import re
import zlib
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

from trainpool import runtime
from trainpool.packaging.archive import Archive, pack
from trainpool.packaging.comments import without_comments

_ROOT = Path(runtime.__file__).parent
# The working directory comes off the path: a user's queue.py must not shadow Python's.
_HEAD = """\
import sys
if sys.version_info<(3,9):sys.exit('trainpool needs Python 3.9+ in this image')
sys.path[:]=filter(None,sys.path)
"""
# The modules that one names: in a relative import, or as a process to start.
_NAMED = re.compile(r'(?m)^ *from (\.[\w.]*) import (.*)|module_command\("([\w.]+)"')


def boot_command(python: str, entry: str, archive: Archive, inline: bool) -> list[str]:
    """A command that calls `main` of a runtime module. It needs nothing but Python.

    Unless the archive is `inline`, the last argument must be an executor input that has it.
    """
    if inline:
        return [python, "-c", boot_source("from_text"), entry, archive.digest + archive.text]
    return [python, "-c", boot_source("from_input"), entry, archive.digest]


@functools.cache
def boot_source(fetch: str) -> str:
    """Python whose first arguments are the entry and the runtime's reference."""
    text = without_comments((_ROOT / "system/bootstrap.py").read_text())
    lines: list[str] = []
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef) and node.name in ("unpack", "start", fetch):
            lines += text.split("\n")[node.lineno - 1 : node.end_lineno]
    body = "\n".join(filter(None, lines))
    return f"{_HEAD}from typing import IO, Any\n{body}\nstart(*sys.argv[1:3],{fetch})\n"


@functools.cache
def program(path: str) -> str:
    """A module of the runtime that needs no other, as an argument for `python -c`."""
    return _HEAD + re.sub("\n+", "\n", without_comments((_ROOT / path).read_text()))


@functools.cache
def compressed(source: str) -> str:
    """The same Python in less room."""
    text = base64.b64encode(zlib.compress(source.removeprefix(_HEAD).encode(), 9)).decode()
    return f"{_HEAD}import base64,zlib;exec(zlib.decompress(base64.b64decode('{text}')))"


@functools.cache
def runtime_archive(
    *entries: str,
    without: tuple[str, ...] = (),
    more: tuple[tuple[str, str], ...] = (),
    comments: bool = False,
) -> Archive:
    """The entries and what they import, less modules that are imported late and never reached.

    `more` are the names and texts of other files. With `comments`, time counts more than room.
    """
    files: dict[str, str] = {}
    wanted = [f"entrypoints.{entry}" for entry in entries]
    while wanted:
        module = wanted.pop()
        package, _, last = module.rpartition(".")
        path = f"{module.replace('.', '/')}.py"
        if path not in files and last not in without and (_ROOT / path).is_file():
            text = files[path] = (_ROOT / path).read_text()
            wanted += ["__init__", f"{package}.__init__".lstrip("."), *_named_in(text, package)]
    if not comments:
        files = {path: without_comments(text) for path, text in files.items()}
    files.update({f"entrypoints/{name}": text for name, text in more})
    named = {f"trainpool_runtime/{name}": text.encode() for name, text in files.items()}
    return pack(named, level=5 if comments else 9)


def _named_in(text: str, package: str) -> Iterator[str]:
    """With some names that are no modules."""
    for home, names, started in _NAMED.findall(text):
        home = resolve_name(home, f"_.{package}".rstrip("."))[2:] if home else started
        yield from (home, *(f"{home}.{name}".lstrip(".") for name in names.split(", ")))
