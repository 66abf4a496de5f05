"""Choose the folder that ranks get as TRAINPOOL_CHECKPOINT_DIR."""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

from .. import variables
from ..specs.workload import Checkpoints
from ..system import claims
from ..system.logs import say, warn
from ..system.processes import in_thread
from . import sameness
from .checkpoint_key import Key
from .file_use import TIME, UNKNOWN
from .native_reads import WEIGHTS, Reach, endings_of, is_newer
from .placeholders import local_path

# The bundled trainers take this file for a sign that the folder outlasts the execution.
_RECORD, _FORMAT = ".trainpool-inputs.json", 2
_NOTE_EVERY_S = 5.0
# A later run compares what a search has found before it starts, and must not wait longer for that.
_LONGEST_SEARCH_S = 20.0


class Training:
    """The folder under `checkpoint_dir` of one training, which this process holds.

    Its name says what the task was given. Its record says what was behind that, and whether the
    training has finished. Where that forbids resuming, the folder stays and a numbered twin is
    taken, as it is while an identical execution runs.
    """

    def __init__(
        self,
        home: str,
        key: Key,
        values: Mapping[str, Any],
        run: str,
        execution: str,
        log: str,
        is_launch: bool = False,
        reach: Reach | None = None,
    ) -> None:
        """`values` may name files, and `log` is that of `file_use`.

        `run` is the same for a run and its retries. A launch has none, and may name an earlier one.
        """
        self._key, self._values, self._run, self._execution = key, values, run, execution
        self._behind, self._is_launch = sameness.behind(values), is_launch
        wanted, first = os.path.join(home, key.name), os.path.join(home, key.first_name)
        # A folder of the first release stays in use, until the contents of its inputs change.
        is_first_in_use = os.path.isdir(first) and _record(first).get("key", key.name) == key.name
        if is_first_in_use and not os.path.isdir(wanted):
            wanted = first
        elif not os.path.isdir(wanted) and os.path.isdir(home) and os.listdir(home):
            warn(f"checkpoints start afresh in {wanted}. {_difference(home, key)}")
        self.checkpoints = self._claim(wanted)
        old = _record(self.checkpoints.folder)
        self._at_start = {"behind": old.get("behind", self._behind), "read": old.get("read", {})}
        self._fields: dict[str, Any] = {"version": _FORMAT, "key": key.name, "parts": key.parts}
        self._fields.update(self._at_start)
        # The formats that its compiled libraries read, those searched for, the files found, one
        # that changed meanwhile, and what came from a database or a web service.
        for name in ("formats", "searched", "reached", "changed", "outside"):
            self._fields[name] = old.get(name, {} if name == "reached" else [])
        self._since = self._fields["since"] = old.get("since", time.time())
        self._reach = reach or Reach("", os.getcwd(), own=[home])
        self._log, self._noted_bytes, self._is_held = log, 0, True
        self._saving, self._released = threading.Lock(), threading.Event()
        # A job id that is in every launch's command, as torchrun's often is, must resume nothing.
        is_own = not is_launch or old.get("run") == run
        self._save(run=run if is_own else execution, execution=execution, finished=False)
        self._follower, self._searcher = in_thread(self._follow), in_thread(self._search)

    def finish(self) -> None:
        """A pipeline's task may still fail after this, and its retry then resumes."""
        self._save(finished=True, run="" if self._is_launch else self._run)

    def release(self) -> None:
        self._released.set()
        self._follower.join()
        self._searcher.join(0 if self._fields["finished"] else 2)
        with self._saving:
            self._is_held = False
        claims.release(str(self.checkpoints.witness))

    def _follow(self) -> None:
        """As it goes, since the training that needs resuming is often one that was killed."""
        is_last = False
        while not is_last:
            is_last = self._released.wait(_NOTE_EVERY_S)
            with contextlib.suppress(OSError):
                if (size := os.path.getsize(self._log)) != self._noted_bytes:
                    self._note(sameness.Used.from_logs([self._log]))
                    self._noted_bytes = size

    def _note(self, used: sameness.Used) -> None:
        """A path that the task writes to is not what it trains on."""
        behind, read = self._at_start["behind"], {**used.read, **self._at_start["read"]}
        own = {name for name, value in self._values.items() if used.wrote_to(value)}
        self._save(
            behind={name: state for name, state in behind.items() if name not in own},
            read={path: state for path, state in read.items() if not used.has(path)},
            formats=sorted({*self._fields["formats"], *endings_of(used)}),
            outside=self._fields["outside"] or used.outside[:1],
        )

    def _search(self) -> None:
        """Apart from `_follow`, since it may be slow. Until it is done, the record is in doubt."""
        is_last, took_s = False, 0.0
        while not is_last:
            # It takes no more than a hundredth of the time.
            is_last = self._released.wait(max(_NOTE_EVERY_S, 100 * took_s))
            began = time.monotonic()
            with contextlib.suppress(OSError):
                used = sameness.Used.from_logs([self._log])
                found = self._reach.states(used, self._since)
                took_s = time.monotonic() - began
                if took_s > _LONGEST_SEARCH_S or not all(map(os.path.isabs, found)):
                    return self._save(searched=[])
                self._note_reached(found, used)

    def _note_reached(self, found: dict[str, str], used: sameness.Used) -> None:
        """New weights are its own. Any other change since it began may be its own, or new data."""
        old = self._fields["reached"]
        first = {path: state for path, state in old.items() if state.startswith(TIME)}
        files = {p: s for p, s in {**found, **first}.items() if s.startswith(TIME)}
        files = {
            p: s for p, s in files.items() if found.get(p) == s or not is_newer(p, self._since)
        }
        new_data = {p for p, s in found.items() if s == UNKNOWN and not p.endswith(WEIGHTS)}
        changed = [p for p in (first.keys() - files.keys()) | new_data if not used.has(p)]
        if changed and not self._fields["changed"]:
            self._save(changed=[min(changed)])
        # A folder that holds only its own files is not its data either.
        files.update({at: found[at] for at in set(map(os.path.dirname, files)) & found.keys()})
        searched = sorted({*self._fields["searched"], *endings_of(used)})
        if (files, searched) != (old, self._fields["searched"]):
            self._save(reached=files, searched=searched)

    def _save(self, **changed: Any) -> None:
        path = os.path.join(self.checkpoints.folder, _RECORD)
        with self._saving:
            if not self._is_held:
                return
            self._fields.update(changed)
            with open(f"{path}.new", "w") as file:
                json.dump(self._fields, file)
            os.replace(file.name, path)

    def _claim(self, wanted: str) -> Checkpoints:
        twins = sorted(glob.glob(f"{glob.escape(wanted)}-[0-9]*"), key=lambda at: (len(at), at))
        old = [folder for folder in (wanted, *twins) if os.path.isdir(folder)]
        # A restart or a retry goes back to its own, though an earlier one may be free by now.
        old.sort(key=lambda folder: _record(folder).get("run") != self._run)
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
        if old.get("is_damaged"):
            return "has a damaged record"
        if old.get("version", 1) > _FORMAT:
            return "is of a newer trainpool"
        is_same_run = old.get("run") == self._run
        if old.get("finished") and not is_same_run:
            return "has finished"
        doubts = [
            f"what {n.strip()} names" for n, state in self._behind.items() if state == UNKNOWN
        ]
        doubts += old.get("outside", [])
        doubts += [f"the data in {path}" for path in old.get("changed", [])]
        if not set(old.get("formats", [])) <= set(old.get("searched", [])):
            doubts.append("a file that a compiled library read")
        if doubts and not is_same_run:
            how = (
                f"`launch --job-id {old.get('run')}`" if self._is_launch else "`retry` of that run"
            )
            doubt = f"{doubts[0]} may have changed"
            return f"is of another run, and {doubt}. If it has not, {how} resumes it"
        if "behind" not in old and any(self._behind.values()):
            return "does not say what its files held"
        changed = sameness.differing(old.get("behind", {}), self._behind, False)
        changed += sameness.changed_files({**old.get("reached", {}), **old.get("read", {})}, False)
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
    try:
        with open(os.path.join(folder, _RECORD)) as file:
            return dict(json.load(file))
    except FileNotFoundError:
        return {}
    except (TypeError, ValueError):
        return {"is_damaged": True}


def _difference(home: str, key: Key) -> str:
    """From the folder beside it that is most alike, and among those the newest."""

    def changes(folder: str) -> list[str]:
        old = {}
        with contextlib.suppress(OSError):
            old = _record(folder).get("parts", {})
        return [
            f"{name} ({old[name]}, now {new})" if isinstance(new, (int, float)) else name
            for name, new in key.parts.items()
            if old.get(name, new) != new
        ]

    folders = sorted(glob.glob(f"{glob.escape(home)}/*"), key=os.path.getmtime, reverse=True)
    nearest = min(folders or [home], key=lambda folder: len(changes(folder)) or 1000)
    how = "pass that as resume_from" if "resume_from" in key.parts else "copy its files here"
    what = ", ".join(changes(nearest)) or "its code or its inputs"
    return f"{nearest} differs in {what}. To go on from there, {how}."
