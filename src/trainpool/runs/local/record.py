"""Read the record of a local run.

`run.json` is written when the run starts and when it ends. In between, `executions.jsonl` gains a
line whenever an execution starts or ends.
"""

import fcntl
import functools
import os
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from pydantic import AwareDatetime, TypeAdapter, ValidationError

from trainpool.results import FINAL_STATES, Artifact, RunResult, State, TaskExecution, timestamp
from trainpool.runs import json_files
from trainpool.runs.local.folder import LOCK, RESULT

T = TypeVar("T")
EXECUTIONS = "executions.jsonl"
_DIED = "the process that ran it died, or its machine went down, before the run had ended."


@dataclass(frozen=True)
class Fingerprint:
    """What decides whether a later run can use an execution's outputs or checkpoints."""

    code: str
    # Digests by input.
    inputs: dict[str, str]
    # Digests of what a text input names on this machine; empty where there is nothing.
    files: dict[str, str]
    # What cannot be known to be the same in another run.
    touched: list[str] = field(default_factory=list)
    # The states of the files that it used, and digests of the shell's variables that it names.
    read: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    outputs: str = ""
    # The folder, below `runs`, of the execution.
    folder: str = ""
    world_size: int = 1
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    execution: TaskExecution
    fingerprint: Fingerprint | None = None


def read_result(folder: Path) -> RunResult:
    """As things stand: a run whose process is gone has failed."""
    result = _read_result(folder)
    if result and (result.state in FINAL_STATES or _is_held(folder / LOCK)):
        return result
    # It may have ended since it was read.
    result = _read_result(folder) or _with_times(_unrecorded(folder), folder)
    if result.state in FINAL_STATES:
        return result
    logs = [folder, folder / EXECUTIONS, *folder.glob("*/output.log")]
    last = max(filter(None, map(_modified, logs)), default=None)
    return replace(result, state="failed", error=_DIED, finished=last)


def read_entries(folder: Path) -> list[Entry]:
    """The latest of each execution."""
    path, entries = folder / EXECUTIONS, {}
    # A line with no end is still being written.
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        entry = validated(Entry, json_files.parse(line, path), path)
        for time in filter(None, (entry.execution.started, entry.execution.finished)):
            validated(AwareDatetime, time, path)
        outputs = with_artifacts(entry.execution.outputs)
        entries[entry.execution.id] = Entry(
            replace(entry.execution, outputs=outputs), entry.fingerprint
        )
    return list(entries.values())


def with_artifacts(outputs: dict[str, Any]) -> dict[str, Any]:
    def restored(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"uri", "metadata"}:
            return Artifact(**value)
        return [restored(item) for item in value] if isinstance(value, list) else value

    return {name: restored(value) for name, value in outputs.items()}


def validated(kind: type[T], fields: Any, path: Path) -> T:
    try:
        found: T = adapter(kind).validate_python(fields)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        raise json_files.damaged(
            path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from None
    return found


@functools.cache
def adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _read_result(folder: Path) -> RunResult | None:
    fields = json_files.read(folder / RESULT)
    if fields is None:
        return None
    result = validated(RunResult, fields, folder / RESULT)
    for time in filter(None, (result.started, result.finished)):
        validated(AwareDatetime, time, folder / RESULT)
    return _with_times(result, folder)


def _unrecorded(folder: Path) -> RunResult:
    """The first release left only a verdict for `launch`, and nothing for a run that died."""
    verdicts = [] if (folder / "kfp.log").exists() else list(folder.glob("*/verdict.json"))
    verdict = json_files.read(verdicts[0]) if verdicts else None
    if verdict is None:
        error = "its folder does not say how it ended. Its process may have died."
        return RunResult("failed", "", {}, {}, error)
    state: State = "failed" if verdict.get("code") else "succeeded"
    name = verdicts[0].parent.name
    return RunResult(state, "", {}, {}, verdict.get("report") or None, pipeline=name)


def _with_times(result: RunResult, folder: Path) -> RunResult:
    """The first release recorded none. The folder may also have been moved."""
    if result.started is None:
        finished = _modified(folder / RESULT)
        started = _modified(folder / ".bin") or finished
        result = replace(result, started=started, finished=finished)
    return replace(result, id=folder.name, run_dir=str(folder))


def _modified(path: Path) -> str | None:
    if not os.path.exists(path):
        return None
    return timestamp(datetime.fromtimestamp(path.stat().st_mtime, timezone.utc))


def _is_held(lock: Path) -> bool:
    try:
        with open(lock) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        # Also on a file system that has no locks, where nothing shows that it died.
        return True
    return False
