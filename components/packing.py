"""Make lightweight components that bring ordinary modules along.

KFP's own embedded files carry the time of compiling, so no two compilations would agree and the
cache would never hit.
"""

from __future__ import annotations

import ast
import base64
import functools
import io
import tarfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from kfp import dsl

from trainpool.minify import minify

# Google's, the registry's or PyTorch's own image can take its place through `image`.
TORCH_IMAGE = "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime"
PYTHON_IMAGE = "python:3.11-slim"

_UNPACK = """\
import base64 as _base64, io as _io, sys as _sys, tarfile as _tarfile, tempfile as _tempfile
import zlib as _zlib
_files = _tempfile.TemporaryDirectory(prefix='component-')
with _tarfile.open(fileobj=_io.BytesIO(_zlib.decompress(_base64.b64decode({archive!r})))) as _tar:
    _tar.extraction_filter = getattr(_tarfile, 'data_filter', None)
    _tar.extractall(_files.name)
_sys.path.insert(0, _files.name)
"""


def own_modules(*names: str, without: Iterable[str] = ()) -> dict[str, bytes]:
    """Modules or folders of this package, to be importable under their usual names."""
    root = Path(__file__).parent
    files = {"trainpool/__init__.py": b"", "trainpool/components/__init__.py": b""}
    for name in names:
        for path in sorted((root / name).glob("*.py")) or [root / f"{name}.py"]:
            if (inside := path.relative_to(root).as_posix()) not in without:
                files[f"trainpool/components/{inside}"] = _minified(path)
    return files


@functools.cache
def _minified(path: Path) -> bytes:
    return minify(path.read_text(encoding="utf-8")).encode()


def archive(files: Mapping[str, bytes], executable: Iterable[str] = ()) -> bytes:
    """The same files give the same bytes."""
    buffer, runnable = io.BytesIO(), set(executable)
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, data in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755 if name in runnable else 0o644
            tar.addfile(entry, io.BytesIO(data))
    return zlib.compress(buffer.getvalue(), 9)


def make_component(
    function: Callable[..., Any], name: str, packed: bytes, **component_options: Any
) -> Any:
    """`dsl.component`, with the files of an `archive` on the path while it runs."""
    component = dsl.component(function, **component_options)
    command = component.component_spec.implementation.container.command
    source = _without_docstring(command[-1])
    command[-1] = _UNPACK.format(archive=base64.b64encode(packed).decode()) + source
    component.name = component.component_spec.name = dsl.utils.maybe_rename_for_k8s(name)
    return component


def _without_docstring(source: str) -> str:
    """KFP has read the inputs' descriptions from it already, and room in a command is scarce."""
    (function,) = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    lines, docstring = source.split("\n"), function.body[0]
    if ast.get_docstring(function):
        del lines[docstring.lineno - 1 : docstring.end_lineno]
    return "\n".join(lines)
