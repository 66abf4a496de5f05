"""Take a task's outputs or checkpoints from an earlier run, for `run --cache` and `retry`."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainpool.errors import TrainpoolError, listing
from trainpool.ir.pipeline import Task
from trainpool.orchestrator import digests, executor_io
from trainpool.orchestrator.executor_io import TypedArtifact
from trainpool.results import TaskExecution
from trainpool.runs import record, storage
from trainpool.runs.record import Entry, Fingerprint
from trainpool.runtime.specs.task import HIDDEN

_LOG = logging.getLogger("trainpool")
_CHECKPOINTS = "outputs/trainpool-checkpoints"
_OF_THE_RUN, _WORKSPACE = "{{$.pipeline_", "{{$.workspace_path}}"


def fingerprint(task: Task, code: str, arguments: Mapping[str, Any]) -> Fingerprint:
    own = _own(task, arguments)
    inputs = {name: digests.digest(_by_content(value)) for name, value in own.items()}
    return Fingerprint(code, inputs, _files(own))


def concluded(
    task: Task, before: Fingerprint, arguments: Mapping[str, Any], outputs: Mapping[str, Any] | None
) -> Fingerprint:
    """A file that came into being meanwhile is the task's own output."""
    after = _files(_own(task, arguments))
    changed = [name for name, old in before.files.items() if after[name] != old]
    return replace(
        before,
        files={name: old for name, old in before.files.items() if name not in changed},
        touched=[name for name in changed if before.files[name]],
        outputs=digests.digest(_by_content(outputs)),
    )


class Reuse:
    def __init__(self, cache: bool, retry_of: str | None) -> None:
        self._runs, self._uses_cache = storage.home() / "runs", cache
        # Newest first. A retry of a retry may have ended before it came to a task.
        self._earlier: dict[tuple[str, tuple[int, ...]], list[Entry]] = {}
        while retry_of and (self._runs / retry_of).is_dir():
            for entry in reversed(record.read_entries(self._runs / retry_of)):
                place = entry.execution.path, tuple(entry.execution.index)
                self._earlier.setdefault(place, []).append(entry)
            before = record.read_result(self._runs / retry_of).retry_of
            retry_of = before if before and int(before) < int(retry_of) else None

    def match(
        self, task: Task, execution: TaskExecution, now: Fingerprint, arguments: Mapping[str, Any]
    ) -> Fingerprint | None:
        """An execution that succeeded with the same code and inputs."""
        text = json.dumps([task.command, task.inputs, arguments], default=str)
        # A new run has an empty workspace, and an exit task belongs to every run.
        if _WORKSPACE in text or "strategy" in task.spec.get("triggerPolicy", {}):
            return None
        candidates = [(old, _changes(old, now)) for old in self._before(execution, "succeeded")]
        may_cache = task.spec.get("cachingOptions", {}).get("enableCache")
        if self._uses_cache and may_cache and _OF_THE_RUN not in text:
            candidates += [
                (old, _changes(old, now, strict=True)) for old in self._cached(task, now)
            ]
        for old, changes in candidates:
            if not changes and self._is_intact(task, old):
                return old
        if candidates:
            why = f"{listing(candidates[0][1] or ['its outputs'])} changed"
            _LOG.info(
                "%s: not reused, as %s since run %s", execution.label, why, _run(candidates[0][0])
            )
        return None

    def adopt(self, task: Task, old: Fingerprint, place: str) -> tuple[dict[str, Any], Fingerprint]:
        """Give this run outputs of its own, so that the earlier one may be deleted."""
        source, folder = self._runs / old.folder / "outputs", self._runs / place / "outputs"
        spare = shutil.ignore_patterns(Path(_CHECKPOINTS).name)
        shutil.copytree(source, folder, symlinks=True, ignore=spare, copy_function=_link_or_copy)
        if (written := folder / "executor_output.json").exists():
            was, now = (json.dumps(f"{each}/")[1:-1] for each in (source, folder))
            text = json.dumps(json.loads(written.read_bytes())).replace(was, now)
            written.unlink()
            written.write_text(text)
        outputs = self._read(task, folder)
        own = replace(old, folder=place, outputs=digests.digest(_by_content(outputs)))
        self.remember(task, own)
        return outputs, own

    def bring_checkpoints(self, execution: TaskExecution, now: Fingerprint, folder: Path) -> None:
        """Those in `checkpoint_dir` are found by the runtime itself."""
        for old in self._before(execution, "failed", "cancelled", "running"):
            saved = self._runs / old.folder / _CHECKPOINTS
            if not (saved.is_dir() and any(saved.iterdir())):
                continue
            # A file that is gone cannot be what it trains on.
            if changes := _changes(
                old, replace(now, files={k: v for k, v in now.files.items() if v})
            ):
                _LOG.warning(
                    "%s starts afresh, as %s changed. Its checkpoints are in %s.",
                    *(execution.label, listing(changes), os.path.relpath(saved)),
                )
            else:
                _LOG.info("%s: taking the checkpoints of run %s", execution.label, _run(old))
                # A copy, since code may write over a file, and the old run may be retried again.
                shutil.copytree(saved, folder / _CHECKPOINTS, symlinks=True)
            return

    def remember(self, task: Task, done: Fingerprint) -> None:
        with contextlib.suppress(OSError):
            storage.write(storage.make_folder("cache") / _key(task, done), asdict(done))

    def _before(self, execution: TaskExecution, *states: str) -> list[Fingerprint]:
        entries = self._earlier.get((execution.path, tuple(execution.index)), [])
        return [e.fingerprint for e in entries if e.fingerprint and e.execution.state in states]

    def _cached(self, task: Task, now: Fingerprint) -> Iterator[Fingerprint]:
        path = storage.home() / "cache" / _key(task, now)
        # An entry that cannot be read only costs a run of the task.
        with contextlib.suppress(TrainpoolError):
            if fields := storage.read(path):
                old = record.validated(Fingerprint, fields, path)
                # Equal items of one loop are each meant to run.
                yield from [old] * (_run(old) != _run(now))

    def _read(self, task: Task, folder: Path) -> dict[str, Any]:
        return executor_io.read_outputs(task, {"outputs": executor_io.offered(task, folder)})

    def _is_intact(self, task: Task, old: Fingerprint) -> bool:
        folder = self._runs / old.folder / "outputs"
        try:
            outputs = self._read(task, folder)
        except TrainpoolError:
            return False
        return folder.is_dir() and digests.digest(_by_content(outputs)) == old.outputs


def _link_or_copy(source: str, path: str) -> None:
    try:
        os.link(source, path)
    except OSError:
        shutil.copy2(source, path)


def _changes(old: Fingerprint, now: Fingerprint, strict: bool = False) -> list[str]:
    """Unless `strict`, only the files count that were there, and that it left as they were."""
    inputs = [
        n for n in sorted({*old.inputs, *now.inputs}) if old.inputs.get(n) != now.inputs.get(n)
    ]
    files = [n for n, d in old.files.items() if (d or strict) and now.files.get(n, d) != d]
    return [
        *["its code"] * (old.code != now.code),
        *(f"its input {name.removeprefix('pipelinechannel--')}" for name in inputs),
        *(f"the file in {name}" for name in files + old.touched * strict if name not in inputs),
    ]


def _own(task: Task, arguments: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: definition.get("defaultValue") for name, definition in task.inputs.items()}
    values |= {name: value for name, value in arguments.items() if value is not None}
    return {name: value for name, value in values.items() if not name.startswith(HIDDEN)}


def _run(fingerprint: Fingerprint) -> str:
    return fingerprint.folder.partition("/")[0]


def _key(task: Task, fingerprint: Fingerprint) -> str:
    return f"{digests.digest([task.path, fingerprint.code, fingerprint.inputs])}.json"


def _by_content(value: Any) -> Any:
    if isinstance(value, TypedArtifact):
        return [digests.of_path(value.uri) or value.uri * ("://" in value.uri), value.metadata]
    if isinstance(value, Mapping):
        return {key: _by_content(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_by_content(item) for item in value]
    # Protobuf has one kind of number.
    return float(value) if type(value) is int else value


def _files(arguments: Mapping[str, Any]) -> dict[str, str]:
    """For each input that has text, a digest of the files that this names."""
    found = {name: list(map(digests.of_path, _texts(value))) for name, value in arguments.items()}
    return {name: digests.digest(own) * any(own) for name, own in found.items() if own}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield os.path.expanduser(value) if value.isprintable() else ""
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
