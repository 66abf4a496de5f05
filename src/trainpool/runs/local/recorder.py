"""Write the record of a pipeline's local run, with no secret in it."""

import json
import threading
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from trainpool.packaging.credentials import WITHHELD
from trainpool.results import RunResult
from trainpool.runs import json_files
from trainpool.runs.local import record
from trainpool.runs.local.folder import RunFolder
from trainpool.runs.request import REQUEST, Request, without
from trainpool.runtime.system.secrets import forms_of, hidden

# trainpool finds things by these.
_PLACES = ("uri", "run_dir", "folder", "path", "id", "task")


class Recorder:
    def __init__(self, first: RunResult, request: Request, secrets: Collection[str]) -> None:
        self._secrets, self._writing = secrets, threading.Lock()
        self._forms = forms_of(secrets)
        self.folder = RunFolder(self.scrubbed(first.to_dict()))
        with self.folder.warning_once():
            json_files.write(self.folder.path / REQUEST, without(secrets, asdict(request)))

    def save(self, result: RunResult) -> None:
        self.folder.save(self.scrubbed(result.to_dict()))

    def note(self, entry: record.Entry) -> None:
        line = json.dumps(
            {"version": json_files.FORMAT, **self.scrubbed(asdict(entry))}, default=str
        )
        path = self.folder.path / record.EXECUTIONS
        with self._writing, self.folder.warning_once(), open(path, "a") as file:
            # After a line that was cut short, another would make the file unreadable.
            file.write(f"{line}\n" * self.folder.is_writable)

    def scrubbed(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {
                k: item if k in _PLACES and isinstance(item, str) else self.scrubbed(item)
                for k, item in value.items()
            }
        if isinstance(value, list):
            return [self.scrubbed(item) for item in value]
        for secret in self._secrets if isinstance(value, str) else ():
            value = value.replace(secret, WITHHELD)
        return value

    def masked(self, lines: bytes) -> bytes:
        """For a task that is not selected, and so has no runtime to hide them."""
        return hidden(lines, self._forms)
