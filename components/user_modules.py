"""Find the user's own modules that some code imports, and pack them."""

import ast
import functools
import importlib.util
import json
import logging
import os
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from trainpool.errors import InputError
from trainpool.packaging import archive, project, sources
from trainpool.packaging.project import Packed
from trainpool.runtime.step.project import MODULES, ArchiveRef

# A pipeline's file imports these, and cannot itself be imported on a replica.
PIPELINE_LIBRARIES = ("kfp", "trainpool")


class Import(NamedTuple):
    module: str
    # Whether it runs as soon as the file that has it is imported.
    at_once: bool
    place: str


def imports_in(tree: ast.AST, package: str, file: str, at_once: bool = True) -> Iterator[Import]:
    for node in ast.iter_child_nodes(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [home, *(f"{home}.{alias.name}" for alias in node.names)]
        yield from (Import(name, at_once, f"{file}:{getattr(node, 'lineno', 0)}") for name in names)
        test = ast.unparse(node.test) if isinstance(node, ast.If) else ""
        if "TYPE_CHECKING" not in test:
            later = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Try)
            yield from imports_in(
                node, package, file, at_once and not later and "__main__" not in test
            )


class UserModules:
    """Modules that are not Python's, not installed from an index, and not listed to install."""

    def __init__(self, packages: Collection[str], exclude: list[str], include: list[str]) -> None:
        self._packages = {canonicalize_name(re.split(r"[^\w.-]", name)[0]) for name in packages}
        self._exclude, self._include = exclude, include
        self._file = functools.cache(self._find_file)
        self._imports = functools.cache(self._read_imports)

    def is_users(self, module: str) -> bool:
        return self._root(module.partition(".")[0]) is not None

    def is_listed(self, module: str) -> bool:
        top = module.partition(".")[0]
        return not self._packages.isdisjoint([canonicalize_name(top), _built_here().get(top)])

    def is_pipeline(self, module: str) -> bool:
        return any(self._reaching([module], PIPELINE_LIBRARIES))

    def reached(self, wanted: Iterable[Import]) -> list[str]:
        """Those modules, and all that the user's among them may import."""
        return [each.module for each in self._reached(wanted, only_at_once=False)]

    def pack(self, wanted: Iterable[Import], source: Packed | None, cut: set[str]) -> Packed | None:
        """Whole packages, less the files in `cut`, and less what `source` makes importable."""
        reached = self.reached(wanted)
        for found in self._reaching([each.module for each in wanted], ["trainpool"]):
            raise InputError(
                f"{found.place}: your functions need this file, but it imports trainpool, which "
                "the replicas lack. Move what they use to a module that does not."
            )
        files: dict[str, str] = {}
        for top in dict.fromkeys(name.partition(".")[0] for name in reached):
            own = {name for name in reached if name.partition(".")[0] == top and self._file(name)}
            needed = {self._name(name): str(self._file(name)) for name in own}
            if needed and not (source and _has(source, needed)):
                whole = {name: path for name, path in self._package(top) if path not in cut}
                files |= whole | needed
        for pattern in self._include:
            if not any(map(sources.matching([pattern]).match_file, files)):
                raise InputError(
                    f"include: {pattern} is in none of the packages that your functions import. "
                    "Pass `source` too, and give its path from there."
                )
        unwanted = sources.matching(self._exclude)
        files = {name: path for name, path in files.items() if not unwanted.match_file(name)}
        if not files:
            return None
        packed = archive.pack_files(files.items())
        return Packed(packed, ArchiveRef(packed.digest, MODULES, [MODULES], packed.fingerprint))

    def _reaching(self, modules: list[str], libraries: Collection[str]) -> Iterator[Import]:
        reached = self._reached([Import(name, True, "") for name in modules], only_at_once=True)
        return (each for each in reached if each.place and each.module in libraries)

    def _reached(self, wanted: Iterable[Import], only_at_once: bool) -> Iterator[Import]:
        waiting, seen = list(wanted), set()
        while waiting:
            found = waiting.pop()
            parts = found.module.split(".")
            for name in (".".join(parts[: n + 1]) for n in range(len(parts))):
                if name not in seen:
                    seen.add(name)
                    yield found._replace(module=name)
                    waiting += [i for i in self._imports(name) if i.at_once or not only_at_once]

    def _read_imports(self, module: str) -> list[Import]:
        path = self._file(module)
        if path is None or path.suffix != ".py":
            return []
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        try:
            return list(imports_in(ast.parse(path.read_bytes()), package, os.path.relpath(path)))
        except (SyntaxError, ImportError) as error:
            raise InputError(f"{os.path.relpath(path)}: it cannot be imported: {error}.") from None

    def _find_file(self, module: str) -> Path | None:
        top, *rest = module.split(".")
        root = self._root(top)
        if root is None or not rest:
            return Path(root.origin) if root and root.origin else None
        stems = [Path(folder, *rest) for folder in root.submodule_search_locations or []]
        paths = (path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py")))
        return next((path for path in paths if path.is_file()), None)

    def _name(self, module: str) -> str:
        """Its place in the archive."""
        path = self._file(module)
        assert path
        folder = module if path.name == "__init__.py" else module.rpartition(".")[0]
        return f"{folder.replace('.', '/')}/{path.name}".lstrip("/")

    def _package(self, top: str) -> Iterator[tuple[str, str]]:
        """With its data files. A folder with no __init__.py may be anything, and is not taken."""
        path = self._file(top)
        if path and path.name == "__init__.py":
            exclude, include = (_within(top, given) for given in (self._exclude, self._include))
            listing = project.list_source(path.parent, exclude, include)
            if listing.note:
                logging.getLogger("trainpool").warning("%s: %s", path.parent, listing.note)
            yield from ((f"{top}/{name}", str(path.parent / name)) for name in listing.files)

    def _root(self, top: str) -> ModuleSpec | None:
        is_known = top in (*sys.stdlib_module_names, *PIPELINE_LIBRARIES, "__main__")
        if is_known or self.is_listed(top):
            return None
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return None
        places = [spec.origin, *(spec.submodule_search_locations or [])] if spec else []
        real = [os.path.realpath(place) for place in places if place and os.path.exists(place)]
        is_installed = any(place.startswith(_installed()) for place in real)
        return spec if real and (not is_installed or top in _built_here()) else None


def _has(source: Packed, needed: dict[str, str]) -> bool:
    ref, origin = source.ref, source.archive.origin
    assert origin
    roots = [origin / os.path.relpath(at, ref.folder) for at in ref.import_path]
    return all(
        os.path.relpath(os.path.realpath(path), origin) in source.archive.files
        and any((root / name).resolve() == Path(path).resolve() for root in roots)
        for name, path in needed.items()
    )


def _within(top: str, patterns: list[str]) -> list[str]:
    """Those that start in a package's folder, from there."""
    found = (re.fullmatch(rf"(!?)\.?/?{re.escape(top)}(/.+)", pattern) for pattern in patterns)
    return [each[1] + each[2] for each in found if each]


@functools.cache
def _installed() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    folders += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


@functools.cache
def _built_here() -> dict[str, str]:
    """For each module that `pip install FOLDER` gave, with or without -e, its package's name."""
    found: dict[str, str] = {}
    for each in metadata.distributions():
        if "dir_info" in json.loads(each.read_text("direct_url.json") or "{}"):
            tops = [file.parts[0].removesuffix(".py") for file in each.files or []]
            tops += (each.read_text("top_level.txt") or "").split()
            found |= dict.fromkeys(tops, canonicalize_name(each.name))
    return found
