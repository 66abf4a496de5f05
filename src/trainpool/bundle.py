"""Pack the runtime into text that fits in a command."""

from __future__ import annotations

import ast
import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainpool import runtime
from trainpool.minify import minify
from trainpool.runtime.spec import FROM_TEXT, as_text

BUDGET = 40 * 1024

# No `$` and no `{{`: every layer between the compiler and the replica would act on them.
_BOOT = """\
import sys
if sys.version_info < (3, 9): sys.exit('trainpool needs Python 3.9 or newer in this image')
sys.path[:] = filter(None, sys.path)
import base64, os, tempfile, {codec}
folder = tempfile.mkdtemp(prefix='trainpool-')
os.mkdir(folder + '/trainpool_runtime')
packed = base64.b85decode(sys.argv.pop(1).translate(dict({table})))
for module in {codec}.decompress(packed).decode().split(chr(0)):
    name, source = module.split(' ', 1)
    with open(folder + '/trainpool_runtime/' + name + '.py', 'w') as file: file.write(source)
sys.path.append(folder)
from trainpool_runtime.{entry} import main
main(folder)
"""
# Run as processes or scripts of their own, so no import names them.
_STARTED = {
    "replica": ("keeper",),
    "ranks": ("rank",),
    "install": ("guard",),
    "kube_step": ("kube_node",),
    "host": ("main", "script"),
}


def boot_command(python: str, entry: str, without: frozenset[str] = frozenset()) -> list[str]:
    """A command that calls `main` of a runtime module. It needs nothing but Python."""
    return [python, "-c", boot_source(entry), bundle(entry, without)]


def boot_source(entry: str) -> str:
    """Python that takes the bundle from its first argument."""
    return _BOOT.format(entry=entry, codec=_codec(entry).__name__, table=list(FROM_TEXT.items()))


def _codec(entry: str) -> Any:
    """bz2 packs tighter, but some Pythons lack it. Only the launcher's image is ours to choose."""
    return importlib.import_module("bz2" if entry == "kube_step" else "zlib")


@functools.cache
def bundle(entry: str, without: frozenset[str]) -> str:
    """`entry` and what it imports, less modules that this role imports late and never reaches."""
    sources: dict[str, str] = {}
    wanted = ["__init__", entry]
    while wanted:
        name = wanted.pop()
        if name not in sources and name not in without:
            sources[name], imported = _module(name)
            wanted += [*imported, *_STARTED.get(name, ())]
    joined = "\0".join(f"{name} {source}" for name, source in sorted(sources.items()))
    return as_text(_codec(entry).compress(joined.encode("ascii"), 9))


@functools.cache
def _module(name: str) -> tuple[str, list[str]]:
    text = Path(runtime.__file__).with_name(f"{name}.py").read_text()
    return minify(text), list(_imports(ast.parse(text)))


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            yield from [node.module] if node.module else (alias.name for alias in node.names)
