"""See, from inside a task's Pythons, which files and services its code uses.

`install` makes a site hook of this file and `left_out`, so at the start it imports nothing that
Python has not loaded already.
"""

from __future__ import annotations

import _thread
import os
import stat
import sys

from .left_out import REFUSAL, LeftOut, callers, is_installed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# How a file is known: by its being there, its bytes, its size and time, or a folder's names.
THERE, BYTES, TIME, NAMES = "there", "bytes", "time", "names"
WRITTEN, SERVICE, UNKNOWN = "written", "service", "unknown"
# For each process. Past the first two, files are known by their sizes and times.
_HASHED_BYTES, _HASHED_FILES, _MOST_FILES = 16 << 20, 1000, 20_000
# For all together, since a data loader starts new workers for each epoch.
_MOST_LOGGED = 8 << 20
_SYSTEM = (
    *("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/var/run/", "/bin/", "/lib/", "/lib64/"),
    *("/usr/bin/", "/usr/lib", "/usr/share/", "/usr/local/cuda"),
)
# Which argument is the path. The last one is the folder that it starts from, or -1.
_CHANGES = {"os.mkdir": 0, "os.remove": 0, "os.rename": 1, "os.link": 1}
_EVENTS = {
    *(*_CHANGES, "open", "os.truncate", "os.listdir", "os.scandir", "sqlite3.connect"),
    *("subprocess.Popen", "os.exec", "glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob"),
    "socket.connect",
}
# What these connect to has logs, other ranks, packages, a base model or files with checksums.
_NO_DATA = (
    *("mlflow.", "wandb.", "comet_ml.", "neptune.", "clearml.", "aim.", "sentry_sdk.", "debugpy."),
    *("google.auth.", "google.cloud.aiplatform.", "xgboost.", "pip.", "huggingface_hub."),
    *("torch.hub.", "torchvision.", "sklearn.", "tiktoken."),
)
# Data comes from the Hub too, but this request is sent for local files as well.
_NO_DATASET = "datasets.load.increase_load_count"


def install(folder: str, log: str | None, own: list[str], absent: dict[str, Any]) -> str:
    """Returns what to put on the Pythons' path.

    `log` gets a line for each file outside the folders `own`. `absent` has, for each copy of a
    source, the remedies for the files that were left out, or the folder that has them all.
    """
    from ..system import site_hook

    code = site_hook.joined(sys.modules[LeftOut.__module__], sys.modules[__name__])
    return site_hook.install(folder, code, log, [*own, folder], absent)


def refusal(folder: str) -> str:
    """Why a Python has stopped itself, or nothing."""
    if not os.path.exists(f"{folder}/{REFUSAL}"):
        return ""
    with open(f"{folder}/{REFUSAL}", errors="replace") as file:
        return file.read()


def state_of(path: str, kind: str) -> str:
    """Empty where nothing is there."""
    try:
        found = os.stat(path)
        if kind == THERE:
            return THERE
        if kind == TIME or (kind == BYTES and found.st_size > _HASHED_BYTES):
            return f"{TIME} {found.st_size} {found.st_mtime_ns}"
        import hashlib

        if kind == NAMES:
            names = sorted(n for n in os.listdir(path) if n[0] != "." and n != "__pycache__")
            return f"{NAMES} {hashlib.sha256(ascii(names).encode()).hexdigest()[:32]}"
        with open(path, "rb") as file:
            return f"{BYTES} {hashlib.sha256(file.read()).hexdigest()[:32]}"
    except OSError:
        return ""


class _Watched:
    """`os.stat`, which has no audit event. As a function, pathlib would bind it as a method."""

    def __init__(self, original: Any, watcher: _Watcher) -> None:
        self.__wrapped__, self._watcher = original, watcher
        self.__name__, self.__module__ = original.__name__, "os"

    def __call__(self, path: Any, *args: Any, **options: Any) -> Any:
        caller, is_folder, is_other = sys._getframe().f_back, False, False
        # To ask for a full name or the place of a copy is to ask for nothing to read.
        for frame in filter(None, (caller, caller and caller.f_back)):
            name, module = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
            is_folder |= name == "isdir" or (name == "is_dir" and module.startswith("pathlib"))
            is_other |= module == "shutil" or (name == "resolve" and module.startswith("pathlib"))
        if options.get("dir_fd") is None and not is_other:
            watcher = self._watcher
            watcher.on(watcher.left_out.tested_as_folder if is_folder else watcher.looked_for, path)
        return self.__wrapped__(path, *args, **options)

    def __reduce__(self) -> str:
        return str(self.__name__)


class _Watcher:
    def __init__(self, log: str | None, own: list[str], absent: dict[str, Any]) -> None:
        self._log, self.left_out = log, LeftOut(absent, os.path.dirname(__file__))
        self._compiled = sys.pycache_prefix and os.path.abspath(sys.pycache_prefix)
        own = [*own, self._compiled] if self._compiled else own
        caches = os.path.expanduser("~/.")
        self._skipped = (
            *_SYSTEM,
            *(f"{at}/" for each in own for at in (each, os.path.realpath(each))),
            *(f"{at}/{name}/" for at in (sys.prefix, sys.base_prefix) for name in ("lib", "bin")),
            *([] if os.getcwd().startswith(caches) else [caches]),
        )
        self._seen: set[tuple[str, str]] = set()
        # A data loader opens the same files in every epoch.
        self._opened: set[str] = set()
        self._busy: set[int] = set()
        self._hashed, self._is_full = 0, False

    def on_event(self, event: str, args: Any) -> None:
        if event == "open":
            is_new = args[2] & (os.O_CREAT | os.O_WRONLY)
            if is_new or type(args[0]) is not str or args[0] not in self._opened:
                self.on(self._written if is_new else self._read, args[0])
                is_fixed = type(args[0]) is str and args[0].startswith("/") and not is_new
                if is_fixed and len(self._opened) < _MOST_FILES:
                    self._opened.add(args[0])
        elif event in _CHANGES:
            # shutil.rmtree gives bare names, which are not those in the working directory.
            if args[-1] == -1:
                self.on(self._made if event == "os.mkdir" else self._written, args[_CHANGES[event]])
        elif event == "os.truncate":
            self.on(self._written, args[0])
        elif event in ("os.listdir", "os.scandir"):
            self.on(self._listed, args[0] or ".")
        elif event == "glob.glob":
            self.on(self.left_out.matched, args[0])
        elif event == "pathlib.Path.glob" or event == "pathlib.Path.rglob":
            pattern = f"{args[0]}/{'**/' if 'rglob' in event else ''}{args[1]}"
            self.on(self.left_out.matched, pattern)
        elif event == "socket.connect":
            self._connected(*args)
        elif event == "sqlite3.connect":
            # No event tells whether it is written to, but MLflow's own store always is.
            is_log = str(args[0]).endswith("mlflow.db")
            self.on(self._written if is_log else self._read, args[0])
        else:
            # What another program reads cannot be seen, but it is given the names.
            folder = args[2] if event == "subprocess.Popen" else None
            for word in args[1] if isinstance(args[1], (list, tuple)) else ():
                self.on(self._given, word, folder)

    def find_spec(self, name: str, path: Any = None, _target: Any = None) -> None:
        """It is asked last, and so only for a module that is missing."""
        for folder in sys.path if path is None else path:
            for ending in (".py", "/__init__.py"):
                self.on(self.left_out.needed, f"{folder or '.'}/{name.rpartition('.')[2]}{ending}")

    def on(self, handler: Any, path: Any, folder: Any = None) -> None:
        thread = _thread.get_ident()
        if thread in self._busy or isinstance(path, int):
            return
        self._busy.add(thread)
        try:
            handler(os.path.abspath(os.path.join(os.fsdecode(folder or ""), os.fsdecode(path))))
        except (OSError, TypeError, ValueError):
            return  # The call itself will say what is wrong with it.
        finally:
            self._busy.discard(thread)

    def looked_for(self, path: str) -> None:
        self.left_out.tested(path)
        if self._is_new(path, THERE) and not os.path.isdir(path):
            self._note(path, state_of(path, THERE))

    def _read(self, path: str) -> None:
        if path.endswith(".pyc"):
            folder, name = os.path.split(path)
            home = folder.removesuffix("/__pycache__").removeprefix(self._compiled or "")
            path = f"{home}/{name.partition('.')[0]}.py" if home != folder else path
        self.left_out.needed(path)
        inside = path.rpartition("-packages/")[2] if is_installed(path) else ""
        if self._log and inside.endswith(".py") and "/" not in inside.removesuffix("/__init__.py"):
            # One file stands for an installed package.
            return self._note(path, state_of(path, TIME))
        if self._is_new(path, BYTES):
            found = os.stat(path) if os.path.exists(path) else None
            if found and not stat.S_ISREG(found.st_mode):
                return
            self._hashed += max(found.st_size, _HASHED_BYTES // _HASHED_FILES) if found else 0
            self._note(path, state_of(path, BYTES if self._hashed <= _HASHED_BYTES else TIME))

    def _given(self, path: str) -> None:
        if os.path.isfile(path):
            self._read(path)

    def _connected(self, connection: Any, address: Any) -> None:
        from _socket import SOCK_STREAM

        if not (self._log and connection.type == SOCK_STREAM and isinstance(address, tuple)):
            return
        place = f"{address[0]}:{address[1]}"
        if (place, SERVICE) in self._seen:
            return
        calls = callers()[0]
        harmless = _NO_DATASET if any(call.startswith("datasets.") for call in calls) else _NO_DATA
        if not any(call.startswith(harmless) for call in calls):
            self._seen.add((place, SERVICE))
            self.on(lambda _: self._note(place, SERVICE), os.sep)

    def _listed(self, path: str) -> None:
        # Python lists these to import, which is seen by the file.
        if "importlib" in sys._getframe(4).f_code.co_filename:
            return
        self.left_out.listed(path)
        if self._is_new(path, NAMES):
            self._note(path, state_of(path, NAMES))

    def _made(self, path: str) -> None:
        self.left_out.made(path)
        if not os.path.exists(path):
            self._written(path)

    def _written(self, path: str) -> None:
        self.left_out.written(path)
        if "/__pycache__" not in path and self._is_new(path, WRITTEN):
            self._note(path, WRITTEN)

    def _is_new(self, path: str, kind: str) -> bool:
        # What it writes still matters then, or its outputs would pass for data that has changed.
        has_room = len(self._seen) < 2 * _MOST_FILES if kind == WRITTEN else not self._is_full
        if not (self._log and has_room) or (path, kind) in self._seen:
            return False
        within = f"{path}/"
        if within.startswith(self._skipped) or is_installed(within) or "/torchinductor_" in path:
            return False
        self._seen.add((path, kind))
        return True

    def _note(self, path: str, state: str) -> None:
        with open(str(self._log), "ab", 0) as file:
            file.write(os.fsencode(f"{state}:{path}\0"))
            if not self._is_full and (len(self._seen) > _MOST_FILES or file.tell() > _MOST_LOGGED):
                self._is_full = True
                file.write(f"{UNKNOWN}:\0".encode())


def start(log: str | None, own: list[str], absent: dict[str, Any]) -> None:
    watcher = _Watcher(log, own, absent)
    for name in ("stat", "access"):
        original = getattr(os, name)
        setattr(os, name, _Watched(original, watcher))
        for each in ("dir_fd", "effective_ids", "fd", "follow_symlinks"):
            if original in (functions := getattr(os, f"supports_{each}")):
                functions.add(getattr(os, name))
    # Before Python 3.11 pathlib keeps the original, and an editable install imports it early.
    if accessor := getattr(sys.modules.get("pathlib"), "_NormalAccessor", None):
        accessor.stat = os.stat

    # Python calls this for each id() too, and a method would make that three times as dear.
    def audit(event: str, args: Any) -> None:
        if event in _EVENTS:
            watcher.on_event(event, args)

    sys.addaudithook(audit)
    if absent:
        sys.meta_path.append(watcher)
