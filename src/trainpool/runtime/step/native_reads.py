"""The files that a compiled library may have read, since no audit hook sees it open them."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..system.claims import LOCK
from ..system.folders import is_under
from .file_use import NAMES, THERE, TIME, UNKNOWN, state_of
from .left_out import is_installed
from .sameness import Used

_TABLES = "parquet pq arrow feather ipc orc csv tsv jsonl ndjson"
# By the name under which each is imported.
_ENDINGS = {
    **dict.fromkeys(("pyarrow", "polars", "duckdb"), f"{_TABLES} duckdb"),
    **dict.fromkeys(("h5py", "tables", "netCDF4"), "h5 hdf5 hdf nc mat"),
    **dict.fromkeys(("xgboost", "lightgbm", "catboost"), "ubj cbm model bin libsvm svm csv"),
    **dict.fromkeys(("soundfile", "torchaudio"), "wav flac mp3 ogg"),
    **dict.fromkeys(("cv2", "torchvision", "av", "decord"), "jpg jpeg png tif tiff mp4 avi"),
    "safetensors": "safetensors",
    "sentencepiece": "model",
    "tensorflow": "tfrecord tfrecords",
    "onnxruntime": "onnx",
    "lmdb": "mdb lmdb",
}
WEIGHTS = (".safetensors", ".ubj", ".cbm", ".model", ".onnx")
_PATH = re.compile(r"""["'=\s]((?:/|\.\./|~/)[\w./-]+)""")
_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9_]+\b")
SCRIPTS, SEARCHED = (".py", ".sh"), 1 << 20
_SETTINGS = (".yaml", ".yml", ".toml", ".json", ".cfg", ".ini")
# Code names these for other ends than its data.
_SYSTEM = re.compile(r"/+(tmp/*|(bin|dev|etc|lib|proc|sys|usr)(/.*)?|)")
_MOST_FILES = 50_000


def endings_of(used: Used) -> set[str]:
    """Of the formats of the libraries that were imported."""
    kinds = (_ENDINGS.get(name, "") for name in used.imported)
    return {f".{ending}" for kind in kinds for ending in kind.split()}


class Reach(NamedTuple):
    """Where a task's files may be: in its working folder, and in those that its code names."""

    command: str
    folder: str
    # Its copies of the project, in which no log shows what it has read.
    copies: Sequence[str] = ()
    # Folders that hold none of its data.
    own: Sequence[str] = ()

    def states(self, used: Used, since: float) -> dict[str, str]:
        """UNKNOWN is for what has changed since the task began, or is too much to look through."""
        if not (endings := tuple(endings_of(used))):
            return {}
        read = {path: state for path, state in used.read.items() if not is_installed(path)}
        files, states = [path for path, state in read.items() if state == THERE], {}
        code = [*filter(read.get, read), *(path for at in self.copies for path in _files(at, ()))]
        # A container may start in /.
        for folder in {self.folder, *_named([self.command, *map(_text, code)])} - {"/"}:
            found = list(itertools.islice(_files(folder, self.own), _MOST_FILES + 1))
            if found[_MOST_FILES:]:
                return {f"a file in {folder}": UNKNOWN}
            files += found
        for path in (path for path in files if path.lower().endswith(endings)):
            if read.get(path, "") in ("", THERE) and not used.has(path):
                states[path] = UNKNOWN if is_newer(path, since) else state_of(path, TIME)
        # A dataset may be a folder, which gains a part.
        for folder in {os.path.dirname(path) for path in states} - {self.folder}:
            states[folder] = state_of(folder, NAMES)
        return states


def is_newer(path: str, since: float) -> bool:
    """Or gone."""
    try:
        return os.path.getmtime(path) >= since
    except OSError:
        return True


def variables_named(texts: Iterable[str]) -> set[str]:
    """Of those that are set."""
    return {name for text in texts for name in _VARIABLE.findall(text)} & os.environ.keys()


def script_text(path: str) -> str:
    return _text(path) if path.endswith(SCRIPTS) else ""


def _text(path: str) -> str:
    if path.endswith(SCRIPTS + _SETTINGS) and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            return file.read(SEARCHED if path.endswith(SCRIPTS) else 1 << 16)
    return ""


def _named(texts: list[str]) -> Iterator[str]:
    """A name may go on with a variable, as in /data/part-{n}."""
    variables = (f" {os.environ[name]}" for name in variables_named(texts))
    words = {word for text in (*texts, *variables) for word in _PATH.findall(text)}
    paths = (os.path.abspath(os.path.expanduser(word)) for word in words)
    named = (path if os.path.isdir(path) else os.path.dirname(path) for path in paths)
    return (path for path in named if not _SYSTEM.fullmatch(path))


def _files(top: str, own: Sequence[str]) -> Iterator[str]:
    for at, folders, names in os.walk(top, followlinks=True):
        is_aside = not {"pyvenv.cfg", LOCK}.isdisjoint(names) or is_installed(f"{at}/")
        if is_under(at, own):
            is_aside, names = True, []
        folders[:] = [name for name in folders if name[0] != "." and not is_aside]
        # A folder counts too, so that a loop of links comes to an end.
        yield from (at, *(os.path.join(at, name) for name in names))
