"""Stop a Python that looks for a file which the project has, and its copy lacks.

This is a part of the site hook that `file_use` makes, and so imports as little.
"""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REFUSAL = "refusal"
# Inputs are looked for at the start. Later it is likely an output, and a stop would be dear.
_FOLDERS_FOR_S = 120
# These take the name of a folder that is not there for one on the Hub.
_LOADERS = (".from_pretrained", ".load_dataset")


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def callers() -> tuple[list[str], Any]:
    """The libraries' functions through which the task's own code has come here, and its frame."""
    frame: Any = sys._getframe()
    standard, calls = ("<frozen ", os.path.dirname(os.__file__)), []
    while frame:
        code = frame.f_code
        if code.co_filename.startswith(standard) or is_installed(code.co_filename):
            calls.append(f"{frame.f_globals.get('__name__')}.{code.co_name}")
        elif frame.f_globals is not globals():
            break
        frame = frame.f_back
    return calls, frame


class LeftOut:
    def __init__(self, absent: dict[str, Any], folder: str) -> None:
        """`absent` is as for `file_use.install`, and `folder` gets the reason for a stop."""
        self._absent, self._folder, self._began = absent, folder, time.monotonic()
        # A file that the code has made itself is no longer the project's, nor is its folder.
        self._replaced: set[str] = set()
        self._own_folders: set[str] = set()
        self._walks_all = False
        # The remedy for each folder that has a left-out file.
        self._folders = {
            f"{root}/{name[:at]}": (name[: at + 1], remedy)
            for root, names in absent.items()
            for name, remedy in (names.items() if isinstance(names, dict) else ())
            for at, letter in enumerate(name)
            if letter == "/"
        }

    def needed(self, path: str) -> None:
        if text := self._why_missing(path):
            self._stop(text)

    def tested(self, path: str) -> None:
        """A test that comes before its removal asks for no file."""
        if self._why_missing(path) and not _goes_on_with(callers()[1], ("remove(", "unlink(")):
            self.needed(path)
        self.tested_as_folder(path)

    def tested_as_folder(self, path: str) -> None:
        if path not in self._folders or path in self._own_folders or os.path.exists(path):
            return
        calls, frame = callers()
        is_direct = all(call.startswith(("genericpath.", "pathlib.")) for call in calls)
        is_plain = is_direct and not any(call.endswith((".mkdir", "glob")) for call in calls)
        is_early = time.monotonic() - self._began < _FOLDERS_FOR_S
        is_input = is_plain and not _goes_on_with(frame, ("mkdir", "makedirs", "rmtree"))
        if (is_early and is_input) or any(call.endswith(_LOADERS) for call in calls):
            self._stop(_refusal(*self._folders[path]))

    def listed(self, path: str) -> None:
        if not self._is_in_a_copy(path):
            return
        calls = callers()[0]
        # Libraries list folders for ends of their own, and a glob is judged by its pattern.
        if all(call.endswith(("walk", ".iterdir")) for call in calls):
            self._walks_all |= path in self._absent and any("walk" in call for call in calls)
            self.matched(f"{path}/*")

    def matched(self, pattern: str) -> None:
        """To search the whole project, or to list its own output, asks for no left-out file."""
        is_all = pattern.endswith("*")
        if is_all and (self._walks_all or os.path.dirname(pattern) in self._own_folders):
            return
        for root, names in self._absent.items():
            wanted = pattern.removeprefix(f"{root}/")
            if wanted == pattern or wanted.startswith("**") or (is_all and "/" not in wanted):
                continue
            for name in names if isinstance(names, dict) else ():
                found = _found_by(wanted, name)
                if found and not os.path.exists(f"{root}/{found}"):
                    self.needed(f"{root}/{name}")

    def made(self, folder: str) -> None:
        if self._is_in_a_copy(folder):
            self._own_folders.add(folder)

    def written(self, path: str) -> None:
        self.made(os.path.dirname(path))
        if self._remedy(path):
            self._replaced.add(path)

    def _stop(self, text: str) -> None:
        with open(f"{self._folder}/{REFUSAL}.{os.getpid()}", "w", errors="replace") as file:
            file.write(text)
        os.replace(file.name, f"{self._folder}/{REFUSAL}")
        # An exception could be caught, and the code would go on without the file.
        os._exit(1)

    def _is_in_a_copy(self, path: str) -> bool:
        return path.startswith(tuple(self._absent))

    def _why_missing(self, path: str) -> str:
        text = self._remedy(path)
        return text if text and path not in self._replaced and not os.path.exists(path) else ""

    def _remedy(self, path: str) -> str:
        for root, names in self._absent.items():
            name = path.removeprefix(f"{root}/")
            if name != path and (remedy := _remedy_in(names, name)):
                return _refusal(name, remedy)
        return ""


def _refusal(name: str, remedy: str) -> str:
    is_plain = all(letter.isalnum() or letter in "./_-" for letter in name)
    remedy = remedy.replace("{}", name if is_plain else repr(name))
    return f"its code looks for {name} of the project, which was not copied: {remedy}"


def _goes_on_with(frame: Any, words: tuple[str, ...]) -> bool:
    """In the line that it is at, or the next three."""
    import linecache

    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :] if frame else []
    return any(word in line for line in lines[:4] for word in words)


def _found_by(pattern: str, name: str) -> str:
    """The file, or the folder around it, that the pattern would have found at home."""
    from fnmatch import fnmatchcase

    # A folder stands for its files where they were too many to list.
    if name.endswith("/") and pattern.startswith(name):
        return name
    found = name if "**" in pattern else "/".join(name.split("/")[: pattern.count("/") + 1])
    is_listed = "/." not in f"/{found}" or "/." in f"/{pattern}"
    is_deep_enough = "**" in pattern or found.count("/") == pattern.count("/")
    is_found = is_listed and is_deep_enough and fnmatchcase(found, pattern.replace("**/", "*"))
    return found if is_found else ""


def _remedy_in(names: Any, name: str) -> str:
    if isinstance(names, str):
        is_there = os.path.isfile(f"{names}/{name}") and name[0] != "."
        return "only the script was. Pass its folder as `source` too." if is_there else ""
    # A folder stands for its files where they were too many to list.
    around = (name[: at + 1] for at, letter in enumerate(name) if letter == "/")
    folders = around if "." in os.path.basename(name) else ()
    return str(next((names[each] for each in (name, *folders) if each in names), ""))
