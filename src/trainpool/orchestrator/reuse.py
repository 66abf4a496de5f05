"""Take a task's outputs or checkpoints from an earlier run, for `run --cache` and `retry`."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from trainpool.errors import TrainpoolError, listing
from trainpool.ir.pipeline import Task
from trainpool.orchestrator import digests, executor_io
from trainpool.orchestrator.executor_io import TypedArtifact
from trainpool.results import RunResult, TaskExecution
from trainpool.runs import json_files
from trainpool.runs.local import record
from trainpool.runs.local.record import Entry, Fingerprint
from trainpool.runtime.specs.task import HIDDEN
from trainpool.runtime.step import kept_files, native_reads, sameness
from trainpool.runtime.step.file_use import BYTES, UNKNOWN, state_of
from trainpool.runtime.step.left_out import is_installed
from trainpool.runtime.step.sameness import digest
from trainpool.runtime.system.folders import is_under, link_or_copy

_LOG = logging.getLogger("trainpool")
_CHECKPOINTS = "outputs/trainpool-checkpoints"
_OF_THE_RUN, _WORKSPACE = "{{$.pipeline_", "{{$.workspace_path}}"


class Use(NamedTuple):
    """What shows which files an execution has used."""

    logs: list[Path]
    command: str
    # The text of those in its archives.
    scripts: str
    since: float
    is_here: bool


def fingerprint(
    task: Task, code: str, arguments: Mapping[str, Any], variables: Iterable[str]
) -> Fingerprint:
    own = _own(task, arguments)
    inputs = {name: digest(_by_content(value)) for name, value in own.items()}
    files = sameness.behind({name: _with_uris(value) for name, value in own.items()})
    unknown = [f"what {name.strip()} names" for name, state in files.items() if state == UNKNOWN]
    return Fingerprint(code, inputs, files, unknown, variables=_values_of(variables))


def concluded(
    task: Task, before: Fingerprint, arguments: Mapping[str, Any], use: Use, outputs: Any
) -> Fingerprint:
    """A path that the task has written to is its own output, and not its data."""
    used = sameness.Used.from_logs(use.logs)
    for log in use.logs:
        log.unlink(missing_ok=True)
    own = [name for name, value in _own(task, arguments).items() if used.wrote_to(value)]
    doubts = [f"what {name} names" for name in own if before.files.get(name)]
    doubts += used.outside[:1]
    if used.is_in_doubt:
        doubts.append("a file that it read")
    users = _users(used.read)
    read = used.read if use.is_here else {}
    if users and not use.is_here:
        doubts.append("what it read on the hosts")
    paths = digests.files_named(use.command, users)
    for path in sorted(path for path in paths if path not in read and not used.has(path)):
        if os.path.getmtime(path) < use.since:
            read[path] = state_of(path, BYTES)
        else:
            doubts.append(path)
    reach = native_reads.Reach(f"{use.command}\n{use.scripts}", os.getcwd())
    for path, state in reach.states(used, use.since).items():
        if state == UNKNOWN:
            doubts.append(path)
        else:
            read[path] = state
    return replace(
        before,
        files={name: state for name, state in before.files.items() if name not in own},
        touched=[*before.touched, *doubts],
        read=read,
        variables=before.variables | _variables_named_in(read),
        outputs=digest(_by_content(outputs)),
    )


class Reuse:
    def __init__(self, cache: bool, retry_of: str | None) -> None:
        self._runs, self._uses_cache = json_files.home() / "runs", cache
        # Newest first. A retry of a retry may have ended before it came to a task.
        self._earlier: dict[tuple[str, tuple[int, ...]], list[Entry]] = {}
        self._first: RunResult | None = None
        while retry_of and (self._runs / retry_of).is_dir():
            for entry in reversed(record.read_entries(self._runs / retry_of)):
                place = entry.execution.path, tuple(entry.execution.index)
                self._earlier.setdefault(place, []).append(entry)
            self._first = record.read_result(self._runs / retry_of)
            before = self._first.retry_of
            retry_of = before if before and int(before) < int(retry_of) else None

    def first_run(self, this: RunResult) -> str:
        """The same for a run and its retries."""
        first = self._first or this
        return digest([first.id, first.started, os.getcwd()])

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
                "%s: not reused, as %s since run %s", execution.label, why, run_of(candidates[0][0])
            )
        return None

    def adopt(self, task: Task, old: Fingerprint, place: str) -> tuple[dict[str, Any], Fingerprint]:
        """Give this run outputs of its own, so that the earlier one may be deleted."""
        source, folder = self._runs / old.folder / "outputs", self._runs / place / "outputs"
        # Without a model, a checkpoint may be all that it has made.
        has_model = kept_files.has_model(executor_io.offered(task, source))
        spare = shutil.ignore_patterns(Path(_CHECKPOINTS).name) if has_model else None
        shutil.copytree(source, folder, symlinks=True, ignore=spare, copy_function=link_or_copy)
        if (written := folder / "executor_output.json").exists():
            was, now = (json.dumps(f"{each}/")[1:-1] for each in (source, folder))
            text = json.dumps(json.loads(written.read_bytes())).replace(was, now)
            written.unlink()
            written.write_text(text)
        outputs = self._read(task, folder)
        own = replace(old, folder=place, outputs=digest(_by_content(outputs)))
        self.remember(task, own)
        return outputs, own

    def bring_checkpoints(self, execution: TaskExecution, now: Fingerprint, folder: Path) -> None:
        """Those in `checkpoint_dir` are found by the runtime itself."""
        for old in self._before(execution, "failed", "cancelled", "running"):
            saved = self._runs / old.folder / _CHECKPOINTS
            if not (saved.is_dir() and any(saved.iterdir())):
                continue
            # A file that is gone cannot be what it trains on.
            files = {name: state for name, state in now.files.items() if state}
            if changes := _changes(old, replace(now, files=files)):
                _LOG.warning(
                    "%s starts afresh, as %s changed. Its checkpoints are in %s.",
                    *(execution.label, listing(changes), os.path.relpath(saved)),
                )
            else:
                _LOG.info("%s: taking the checkpoints of run %s", execution.label, run_of(old))
                # A copy, since code may write over a file, and the old run may be retried again.
                shutil.copytree(saved, folder / _CHECKPOINTS, symlinks=True)
            return

    def remember(self, task: Task, done: Fingerprint) -> None:
        with contextlib.suppress(OSError):
            json_files.write(json_files.make_folder("cache") / _key(task, done), asdict(done))

    def _before(self, execution: TaskExecution, *states: str) -> list[Fingerprint]:
        entries = self._earlier.get((execution.path, tuple(execution.index)), [])
        return [e.fingerprint for e in entries if e.fingerprint and e.execution.state in states]

    def _cached(self, task: Task, now: Fingerprint) -> Iterator[Fingerprint]:
        path = json_files.home() / "cache" / _key(task, now)
        # An entry that cannot be read only costs a run of the task.
        with contextlib.suppress(TrainpoolError):
            if fields := json_files.read(path):
                old = record.validated(Fingerprint, fields, path)
                # Equal items of one loop are each meant to run.
                if run_of(old) != run_of(now):
                    yield old

    def _read(self, task: Task, folder: Path) -> dict[str, Any]:
        return executor_io.read_outputs(task, {"outputs": executor_io.offered(task, folder)})

    def _is_intact(self, task: Task, old: Fingerprint) -> bool:
        folder = self._runs / old.folder / "outputs"
        try:
            outputs = self._read(task, folder)
        except TrainpoolError:
            return False
        return folder.is_dir() and digest(_by_content(outputs)) == old.outputs


def _changes(old: Fingerprint, now: Fingerprint, strict: bool = False) -> list[str]:
    """`strict` is for another run. A retry goes on with what cannot be looked behind."""
    inputs = [
        n for n in sorted({*old.inputs, *now.inputs}) if old.inputs.get(n) != now.inputs.get(n)
    ]
    changes = ["its code"] if old.code != now.code else []
    changes += [f"its input {name.removeprefix('pipelinechannel--')}" for name in inputs]
    files = sameness.differing(old.files, now.files, strict)
    changes += [f"the file in {name.strip()}" for name in files if name not in inputs]
    if not changes:
        changes += map(os.path.relpath, sameness.changed_files(old.read, strict)[:3])
    if strict:
        # Also those that were not set then.
        values = now.variables | _values_of(old.variables) | _variables_named_in(old.read)
        changes += [f"${n}" for n, value in values.items() if old.variables.get(n) != value]
        changes += [] if changes else [f"{what} may have" for what in old.touched[:1]]
    return changes


def _users(read: Mapping[str, str]) -> list[str]:
    return [path for path, state in read.items() if state and not is_installed(path)]


def _values_of(variables: Iterable[str]) -> dict[str, str]:
    return {name: digest(os.getenv(name)) for name in sorted(variables)}


def _variables_named_in(read: Mapping[str, str]) -> dict[str, str]:
    return _values_of(digests.variables_named(map(native_reads.script_text, _users(read))))


def _own(task: Task, arguments: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: definition.get("defaultValue") for name, definition in task.inputs.items()}
    values |= {name: value for name, value in arguments.items() if value is not None}
    return {name: value for name, value in values.items() if not name.startswith(HIDDEN)}


def run_of(fingerprint: Fingerprint) -> str:
    return fingerprint.folder.partition("/")[0]


def _key(task: Task, fingerprint: Fingerprint) -> str:
    return f"{digest([task.path, fingerprint.code, fingerprint.inputs])}.json"


def _by_content(value: Any) -> Any:
    if isinstance(value, TypedArtifact):
        state = sameness.of_path(value.uri, is_under(value.uri, [str(json_files.home() / "runs")]))
        # What cannot be compared is the same only where it is.
        is_by_place = state == UNKNOWN or "://" in value.uri
        return [value.uri if is_by_place else state, value.metadata]
    if isinstance(value, Mapping):
        return {key: _by_content(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_by_content(item) for item in value]
    # Protobuf has one kind of number.
    return float(value) if type(value) is int else value


def _with_uris(value: Any) -> Any:
    """An artifact on this machine is known by its contents already."""
    if isinstance(value, TypedArtifact):
        return value.uri if "://" in value.uri else None
    return list(map(_with_uris, value)) if isinstance(value, list) else value
