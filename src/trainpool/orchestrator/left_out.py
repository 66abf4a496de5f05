"""Tell the user when a task has failed on a file that is in its source, but was not copied."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainpool.packaging import credentials, sources
from trainpool.packaging.archive import Archive
from trainpool.runtime.step.project import in_source, not_travelled

_MODULE = re.compile(r"No module named '([\w.]+)'|cannot import name '(\w+)' from '([\w.]+)'")
_PATH = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|([^\s'"]+[./][^\s'",:]*\w)""")


def hint(report: str, archives: Sequence[Archive]) -> str:
    """A line to add to the report, or nothing. `archives` are the task's sources."""
    # The frames name files that did travel.
    said = "\n".join(line for line in report.splitlines() if not line.startswith("    "))
    for archive in archives:
        if not (origin := archive.origin):
            continue
        for name in _named(said, origin):
            travelled = any(f"{each}/".startswith(f"{name}/") for each in archive.files)
            if travelled or not os.path.exists(origin / name):
                continue
            if why := sources.why_left_out(name, archive.left_out):
                remedy = _remedy(origin, name, why)
                return f"\n{name} is in the source, but was not copied: {why}. {remedy}"
            if len(archive.files) == 1:
                return f"\n{name} is beside the script, and was not copied. Pass `source` too."
    # A compiled file does not say where its source was.
    return "" if all(archive.origin for archive in archives) else not_travelled(report)


def _remedy(origin: Path, name: str, why: str) -> str:
    if why == sources.LEADS_OUTSIDE:
        return "Copy the file there."
    head = b""
    if os.path.isfile(origin / name):
        with contextlib.suppress(OSError), open(origin / name, "rb") as file:
            head = file.read(credentials.SEARCHED_BYTES)
    if credentials.by_name(name) or credentials.by_contents(name, head):
        return "Use secret_env."
    quoted = name if re.fullmatch(r"[\w./-]+", name) else json.dumps(name, ensure_ascii=False)
    return f"To send it: include: [{quoted}]"


def _named(text: str, origin: Path) -> Iterator[str]:
    names = [in_source("".join(groups)) for groups in _PATH.findall(text)]
    for missing, name, package in _MODULE.findall(text):
        path = (missing or f"{package}.{name}").replace(".", "/")
        names += [f"{at}{path}{end}" for at in ("", "src/") for end in (".py", "")]
    for name in map(os.path.normpath, names):
        if not name.startswith(("/", "..")) and name != ".":
            # A source that is a package is unpacked under its own name.
            yield from (name, name.removeprefix(f"{origin.name}/"))
