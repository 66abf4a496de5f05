"""Run KFP's `pip install` prelude and the user's requirements once for the replica."""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from .. import variables
from ..errors import Problem
from ..specs.workload import Environment
from ..system import processes
from ..system.logs import Lines, warn, write

_DUMP = (
    "import json,os,sys\n"
    "json.dump([sys.executable,dict(os.environ)],os.fdopen(int(sys.argv[1]),'w'))"
)
_NAME = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(\[.*\])?\s*([<>=!~@].*)?")


def split_prelude(command: Sequence[str]) -> tuple[str | None, list[str]]:
    """Separate the install script from the command that it goes on to run."""
    if (
        len(command) > 3
        and list(command[:2]) == ["sh", "-c"]
        and "-m pip install" in command[2]
        and command[2].rstrip().endswith('&& "$0" "$@"')
    ):
        return command[2], list(command[3:])
    return None, list(command)


def requirements(prelude: str) -> list[str]:
    found = []
    for arguments in re.findall(r"-m pip install (.*?)(?:&&|$)", prelude, re.M):
        words = iter(shlex.split(arguments))
        for word in words:
            if word in ("--index-url", "--extra-index-url", "--trusted-host"):
                next(words, None)
            elif not word.startswith("-"):
                found.append(word)
    return found


def listed_in(text: str) -> list[str]:
    """The packages in a requirements file, as the compiler writes it: one on each line."""
    return [line.partition(" --")[0] for line in text.splitlines() if line[:1].isalnum()]


def versions(wanted: Sequence[str]) -> dict[str, str | None]:
    """What is installed. Paths, URLs and markers cannot be judged without pip."""
    from importlib import metadata

    found: dict[str, str | None] = {}
    for requirement in wanted:
        named = _NAME.fullmatch(requirement)
        if named and ";" not in requirement and not named.group(1).endswith((".whl", ".tar.gz")):
            try:
                found[requirement] = metadata.version(named.group(1))
            except metadata.PackageNotFoundError:
                found[requirement] = None
    return found


def require(wanted: Sequence[str]) -> None:
    missing = [requirement for requirement, version in versions(wanted).items() if not version]
    if missing:
        remedy = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        raise Problem(
            f"it needs {', '.join(missing)}, which this Python lacks, and nothing is installed at "
            f"start-up here. Run: {remedy}"
        )


def install(prelude: str | None, environment: Environment) -> Environment:
    if prelude is None:
        return environment
    if variables.skips_install(environment.variables):
        require(requirements(prelude))
        return environment
    return _after(["sh", "-c", prelude, "python3"], _for_pip(environment), "install")


def install_file(path: str, folder: str, environment: Environment) -> None:
    if variables.skips_install(environment.variables):
        with open(path, encoding="utf-8") as file:
            return require(listed_in(file.read()))
    pip = shlex.join([environment.python, *variables.PIP_INSTALL, path])
    script = f'cd {shlex.quote(folder)} && {pip} && "$0" "$@"'
    _after(["sh", "-c", script, environment.python], _for_pip(environment), "install")


def _for_pip(environment: Environment) -> Environment:
    """A container is thrown away. A machine where trainpool starts the replicas is the user's."""
    if variables.RUN_DIR in environment.variables or variables.REPLICA in environment.variables:
        return environment
    allowed = {variables.PIP_OVERRIDE: "1", "PIP_ROOT_USER_ACTION": "ignore"}
    return Environment(environment.python, {**allowed, **environment.variables})


def source(script: str, environment: Environment) -> Environment:
    command = ["bash", "-c", 'set -a; . "$0" && exec "$@"', script, environment.python]
    return _after(command, environment, "setup")


def with_usable_network(environment: Environment) -> Environment:
    """Google's script forces a plugin that needs libibverbs, which PyTorch's images lack."""
    own = dict(environment.variables)
    if own.get("NCCL_NET") == "gIB":
        from ctypes.util import find_library

        folders = own.get("LD_LIBRARY_PATH", "").split(":")
        is_there = any(os.path.exists(f"{folder}/libibverbs.so.1") for folder in folders)
        if not (is_there or find_library("ibverbs")):
            warn("NCCL cannot use this machine's RDMA. Install libibverbs1 in the image.")
            own["NCCL_NET"] = "Socket"
    return Environment(environment.python, own)


def _after(command: list[str], before: Environment, label: str) -> Environment:
    """Run a script that ends by starting Python, and return the environment that it left.

    KFP's prelude may activate a new virtual environment. The result comes back through an
    unnamed file, since it can hold secrets.
    """
    with tempfile.TemporaryFile("w+") as result:
        guarded = [*processes.module_command("system.guard"), *command]
        with subprocess.Popen(
            [*guarded, "-c", _DUMP, str(result.fileno())],
            env={**before.variables, variables.LIFELINE: "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[result.fileno()],
            start_new_session=True,
        ) as child:
            assert child.stdout
            lines, tail = Lines(f"[{label}] "), b""
            while data := os.read(child.stdout.fileno(), 1 << 16):
                write(2, lines.feed(data))
                tail = (tail + data)[-2000:]
            write(2, lines.flush())
            code = child.wait()
        result.seek(0)
        text = result.read()
    if code or not text:
        last = "\n".join(tail.decode(errors="replace").splitlines()[-12:])
        raise Problem(f"its {label} script {processes.describe_exit(code)}:\n{last}")
    return Environment(*json.loads(text))
