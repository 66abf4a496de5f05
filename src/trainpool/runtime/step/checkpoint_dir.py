"""Choose the folder that ranks get as TRAINPOOL_CHECKPOINT_DIR."""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
from collections.abc import Mapping
from typing import Any

from .. import variables
from ..specs.workload import Checkpoints
from ..system import claims
from ..system.logs import say, warn
from . import sameness
from .checkpoint_key import Key
from .file_use import UNKNOWN
from .placeholders import local_path

# The bundled trainers take this file for a sign that the folder outlasts the execution.
_RECORD, _FORMAT = ".trainpool-inputs.json", 2


class Training:
    """The folder under `checkpoint_dir` of one training, which this process holds.

    Its name says what the task was given. Its record says what was behind that, and whether the
    training has finished. Where that forbids resuming, the folder stays and a numbered twin is
    taken, as it is while an identical execution runs.
    """

    def __init__(
        self, home: str, key: Key, values: Mapping[str, Any], run: str, execution: str
    ) -> None:
        """`values` may name files. `run` is the same for a run and its retries."""
        self._key, self._values, self._run, self._execution = key, values, run, execution
        self._behind = sameness.behind(values)
        wanted, first = os.path.join(home, key.name), os.path.join(home, key.first_name)
        # A folder of the first release stays in use, until the contents of its inputs change.
        is_first_in_use = os.path.isdir(first) and _record(first).get("key", key.name) == key.name
        if is_first_in_use and not os.path.isdir(wanted):
            wanted = first
        elif not os.path.isdir(wanted) and os.path.isdir(home) and os.listdir(home):
            warn(f"checkpoints start afresh in {wanted}. {_difference(home, key)}")
        self.checkpoints = self._claim(wanted)
        old = _record(self.checkpoints.folder)
        self._fields = {
            "version": _FORMAT,
            "key": key.name,
            "parts": key.parts,
            "behind": old.get("behind", self._behind),
            "read": old.get("read", {}),
            "run": run,
            "execution": execution,
            "finished": False,
        }
        self._save()

    def note(self, used: sameness.Used) -> None:
        """A path that the task writes to is not what it trains on."""
        behind, read = self._fields["behind"], self._fields["read"]
        own = {name for name, value in self._values.items() if used.wrote_to(value)}
        self._fields["behind"] = {name: state for name, state in behind.items() if name not in own}
        self._fields["read"] = {p: s for p, s in {**used.read, **read}.items() if not used.has(p)}
        self._save()

    def finish(self) -> None:
        self._fields["finished"] = True
        self._save()

    def release(self) -> None:
        claims.release(str(self.checkpoints.witness))

    def _save(self) -> None:
        path = os.path.join(self.checkpoints.folder, _RECORD)
        with open(f"{path}.new", "w") as file:
            json.dump(self._fields, file)
        os.replace(file.name, path)

    def _claim(self, wanted: str) -> Checkpoints:
        twins = sorted(glob.glob(f"{glob.escape(wanted)}-[0-9]*"), key=lambda at: (len(at), at))
        old = [folder for folder in (wanted, *twins) if os.path.isdir(folder)]
        numbered = (f"{wanted}-{number}" for number in itertools.count(2))
        new = (folder for folder in itertools.chain([wanted], numbered) if folder not in old)
        passed = ""
        for folder in itertools.chain(old, new):
            os.makedirs(folder, exist_ok=True)
            if why := self._why_not(folder):
                passed = f"The training in {folder} {why}."
            elif witness := claims.claim(folder):
                # It may have finished since it was looked at.
                if not self._why_not(folder):
                    break
                claims.release(witness)
            else:
                say(f"another run is using {folder}")
        if passed and folder not in old:
            say(f"checkpoints start afresh in {folder}. {passed}")
        return Checkpoints(folder, witness)

    def _why_not(self, folder: str) -> str:
        old = _record(folder)
        # A platform has restarted the job, or admitted it again.
        if not old or old.get("execution") == self._execution:
            return ""
        if old.get("version", 1) > _FORMAT:
            return "is of a newer trainpool"
        is_same_run = old.get("run") == self._run
        if old.get("finished") and not is_same_run:
            return "has finished"
        if UNKNOWN in self._behind.values() and not is_same_run:
            names = [name.strip() for name, state in self._behind.items() if state == UNKNOWN]
            return f"is of another run, and what {names[0]} names may have changed"
        if "behind" not in old and any(self._behind.values()):
            return "does not say what its files held"
        changed = sameness.differing(old.get("behind", {}), self._behind, False)
        changed += sameness.changed_files(old.get("read", {}), False)
        return f"was made before {changed[0]} changed" if changed else ""


def beside_outputs(executor_input: Mapping[str, Any]) -> Checkpoints:
    outputs = os.path.dirname(local_path(executor_input["outputs"]["outputFile"]))
    folder = os.path.join(outputs, "trainpool-checkpoints")
    os.makedirs(folder, exist_ok=True)
    return Checkpoints(folder)


def mounted(folder: str) -> str:
    path = local_path(folder)
    stand_in = os.environ.get(variables.GCS_ROOT)
    is_missing = path.startswith(("/gcs/", "/mnt/nfs/")) and not os.path.isdir(path)
    if stand_in and (is_missing or folder.startswith("gs://")):
        return os.path.join(stand_in, path.removeprefix("/gcs/").lstrip("/"))
    return os.path.abspath(os.path.expanduser(path))


def _record(folder: str) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, _RECORD)) as file:
        return dict(json.load(file))
    return {}


def _difference(home: str, key: Key) -> str:
    """From the folder beside it that is most alike, and among those the newest."""

    def changes(folder: str) -> list[str]:
        old = _record(folder).get("parts")
        return (
            [
                f"{name} ({old[name]}, now {new})" if isinstance(new, (int, float)) else name
                for name, new in key.parts.items()
                if old.get(name, new) != new
            ]
            if old
            else []
        )

    folders = sorted(glob.glob(f"{glob.escape(home)}/*"), key=os.path.getmtime, reverse=True)
    nearest = min(folders or [home], key=lambda folder: len(changes(folder)) or 1000)
    how = "pass that as resume_from" if "resume_from" in key.parts else "copy its files here"
    what = ", ".join(changes(nearest)) or "its code or its inputs"
    return f"{nearest} differs in {what}. To go on from there, {how}."
