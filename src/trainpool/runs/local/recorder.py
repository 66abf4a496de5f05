"""Write the record of a pipeline's local run, with no secret in it."""

import json
import threading
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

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
            if self.folder.is_writable:
                file.write(f"{line}\n")

    def scrubbed(self, value: Any) -> Any:
        return without(self._secrets, value, _PLACES)

    def masked(self, lines: bytes) -> bytes:
        """For a task that is not selected, and so has no runtime to hide them."""
        return hidden(lines, self._forms)
