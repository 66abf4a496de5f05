"""Keep the user's own folders and shell from a rehearsal, so that it has only what travelled."""

import functools
import json
import os
import re
import site
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from trainpool.packaging import pins
from trainpool.runtime.group.supervisor import Command
from trainpool.runtime.system import site_hook
from trainpool.targets.execution import REHEARSED

# These stand for what the image has.
_IN_THE_IMAGE = ("kfp", "torch")
# How this machine runs Python and torch, and reaches the network.
_OF_THE_MACHINE = re.compile(
    r"_?TRAINPOOL_\w+|PATH|TMPDIR|LANG|LC_\w+|LD_(LIBRARY_PATH|PRELOAD)|DYLD_\w+|CC|CXX"
    r"|PYTHON(HOME|UNBUFFERED|NOUSERSITE|DONTWRITEBYTECODE|PYCACHEPREFIX)|(OMP|MKL)_NUM_THREADS"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_(HOME|DEVICE_ORDER)|HF_(ENDPOINT|HUB_OFFLINE)"
    r"|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
)
_HIDE = """\
import sys
def start(hidden):
    sys.path[:] = [at for at in sys.path if at.removesuffix(".finder.__path_hook__") not in hidden]
    sys.meta_path[:] = [f for f in sys.meta_path if getattr(f, "__module__", "") not in hidden]
"""


def isolated(command: Command, record: Path, packages: list[str]) -> Command:
    """Less the import paths that lead to projects, unless one is among the task's `packages`."""
    entries = filter(os.path.isabs, command.env.get("PYTHONPATH", "").split(os.pathsep))
    path = [entry for entry in entries if any(Path(entry).glob("*.dist-info"))]
    wanted = {canonicalize_name(name) for name in [*pins.names(packages), *_IN_THE_IMAGE]}
    hidden = [each for name, ways in _editable().items() if name not in wanted for each in ways]
    if hidden:
        path.insert(0, site_hook.install(str(record / ".site"), _HIDE, hidden))
    (record / "work").mkdir()
    env = {name: value for name, value in command.env.items() if _OF_THE_MACHINE.fullmatch(name)}
    env |= {**_new_home(record / ".home", command.env), "PYTHONPATH": os.pathsep.join(path)}
    return Command(command.arguments, {**env, REHEARSED: "1"}, str(record / "work"))


def _new_home(folder: Path, shell: Mapping[str, str]) -> dict[str, str]:
    """The user's has logins. Only packages and downloaded models are taken from it."""
    folder.mkdir()
    cache = shell.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = shell.get("HF_HUB_CACHE") or f"{shell.get('HF_HOME') or f'{cache}/huggingface'}/hub"
    env = {"HOME": str(folder), "HF_HUB_CACHE": os.path.abspath(os.path.expanduser(hub))}
    return {**env, "PYTHONUSERBASE": site.getuserbase()} if site.ENABLE_USER_SITE else env


@functools.cache
def _editable() -> dict[str, list[str]]:
    """For each `pip install -e`, the folders and the modules through which it is found."""
    found: dict[str, list[str]] = {}
    for each in metadata.distributions():
        origin = json.loads(each.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            own = found[canonicalize_name(each.name)] = []
            for file in (file for file in each.files or [] if file.suffix in (".pth", ".py")):
                own.append(file.stem)
                if file.suffix == ".pth":
                    own += file.read_text().splitlines()
    return found
