"""Pack the runtime into text that fits in a command."""

from __future__ import annotations

import ast
import base64
import functools
import zlib
from collections.abc import Iterator
from pathlib import Path

from trainpool import runtime
from trainpool.minify import minify

BUDGET = 40 * 1024

# No `$` and no `{{`: every layer between the compiler and the replica would act on them.
_BOOT = """\
import sys
if sys.version_info < (3, 9): sys.exit('trainpool needs Python 3.9 or newer in this image')
sys.path[:] = filter(None, sys.path)
import base64, os, tempfile, zlib
folder = tempfile.mkdtemp(prefix='trainpool-')
os.mkdir(folder + '/trainpool_runtime')
for module in zlib.decompress(base64.b64decode(sys.argv.pop(1))).decode().split(chr(0)):
    name, source = module.split(' ', 1)
    with open(folder + '/trainpool_runtime/' + name + '.py', 'w') as file: file.write(source)
sys.path.append(folder)
from trainpool_runtime.{entry} import main
main(folder)
"""
# Run as processes or scripts of their own, so no import names them.
_STARTED = {"replica": ("keeper",), "ranks": ("rank",), "install": ("guard",)}


def boot_command(python: str, entry: str, without: frozenset[str] = frozenset()) -> list[str]:
    """A command that calls `main` of a runtime module. It needs nothing but Python."""
    return [python, "-c", _BOOT.format(entry=entry), bundle(entry, without)]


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
    return base64.b64encode(zlib.compress(joined.encode("ascii"), 9)).decode()


@functools.cache
def _module(name: str) -> tuple[str, list[str]]:
    text = Path(runtime.__file__).with_name(f"{name}.py").read_text()
    return minify(text), list(_imports(ast.parse(text)))


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            yield from [node.module] if node.module else (alias.name for alias in node.names)
