"""Pack a user's folder, and decide how it is put on the ranks' import path."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainpool.errors import TrainpoolError
from trainpool.packaging import absent, sources
from trainpool.packaging.archive import Archive, pack_files
from trainpool.packaging.reports import is_report
from trainpool.packaging.sources import Listing
from trainpool.runtime.step.project import SOURCE, ArchiveRef

_IMPORTS_SRC = re.compile(rb"(?m)^\s*(from|import) src\b")
_CONFIG = re.compile(
    rb"distributed_training|target: *(vertex|kubeflow|ssh)"
    rb"|\bsteps:(?s:.{,2000}?)\b(source|requirements|(secret_)?env|image):"
)
_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class Packed:
    archive: Archive
    ref: ArchiveRef


def list_source(folder: Path, exclude: Sequence[str], include: Sequence[str]) -> Listing:
    """Less compiled pipelines, or each compilation would hold the one before it."""
    listing, named = sources.list_folder(folder, exclude, include, True), sources.matching(include)
    for name in _yaml_files(listing):
        if _head(folder / name).startswith(sources.COMPILED) and not named.match_file(name):
            listing.unwanted[name] = "a compiled pipeline"
            del listing.files[name]
    for name in [n for n in listing.files if is_report(folder / n) and not named.match_file(n)]:
        listing.unwanted[name] = "a report of trainpool's"
        del listing.files[name]
    return listing


def pack_source(folder: Path, listing: Listing, role: str, include: Sequence[str] = ()) -> Packed:
    """A change to trainpool's config is no change to the code, and must not orphan checkpoints."""
    named = sources.matching(include)
    configs = [
        n for n in _yaml_files(listing) if not named.match_file(n) and _is_config(folder / n)
    ]
    left_out = listing.left_out | dict.fromkeys(configs, absent.CONFIG)
    names = [name for name in listing.files if name not in configs]
    # The config's keys do not act on a component's own source.
    key = "add {} to the component's `%s`" if role == SOURCE else "%s: [{}]"
    about = absent.describe(folder, left_out, listing.exclude, key)
    archive = pack_files(((name, f"{folder}/{name}") for name in names), about)
    archive.origin, archive.left_out = folder.resolve(), dict(sorted(left_out.items()))
    place, import_path = role, [role]
    if "__init__.py" in names and archive.origin.name.isidentifier():
        place = f"{role}/{archive.origin.name}"
        # On the path, a package's own types.py or logging.py would take the place of Python's.
        shadows = {re.sub(r"(/__init__)?\.py$", "", n) for n in names} & sys.stdlib_module_names
        import_path = [role] if shadows else [place, role]
    if has_src_layout(folder, names):
        import_path.append(f"{place}/src")
    return Packed(archive, ArchiveRef(archive.digest, place, import_path, archive.fingerprint))


def has_src_layout(folder: Path, names: Iterable[str]) -> bool:
    """Not where `src` is itself the package: its datasets.py would shadow the library's."""
    modules = [name for name in names if name.endswith(".py")]
    return (
        any(name.startswith("src/") for name in modules)
        and "src/__init__.py" not in modules
        and not any(_IMPORTS_SRC.search(_head(folder / name)) for name in modules)
    )


def _yaml_files(listing: Listing) -> list[str]:
    return [name for name in listing.files if name.endswith((".yaml", ".yml"))]


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _has_our_keys(path: Path) -> bool:
    return bool(_CONFIG.search(_head(path).replace(b"\0", b"")))


def _is_config(path: Path) -> bool:
    """Other tools have a key of that name too, so the whole file must fit."""
    from trainpool.config.layers import check_file, config_files, load_config

    try:
        if _has_our_keys(path):
            check_file(path)
            return True
        extends = b"extends" in _head(path).replace(b"\0", b"")
        return extends and any(map(_has_our_keys, config_files(load_config(path))))
    except TrainpoolError:
        return False
