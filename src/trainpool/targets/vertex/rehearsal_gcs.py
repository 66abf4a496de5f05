"""Cloud Storage in a rehearsal: a watch for URIs that are taken for paths.

To `open` and `mkdir`, gs://b/model is the relative path gs:/b/model. On Vertex, that is on the
replica's own disk.
"""

from __future__ import annotations

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from trainpool.errors import listing
from trainpool.runtime.group.supervisor import Command
from trainpool.runtime.specs.verdict import Verdict
from trainpool.targets import mounts
from trainpool.targets.execution import Execution, Running

_LOG = logging.getLogger("trainpool")
_REMEDY = 'Where a path is needed, use the bucket\'s mount: uri.replace("gs://", "/gcs/", 1).'
_NOT_FOUND = re.compile(r"No such file|not exist|nonexistent|non-existent|NotFound", re.IGNORECASE)
_FOLDERS = ".uri-folders"
# Notes where such folders are made, since ranks may change their working directory.
_SITE = """\
import os, sys
def note(event, arguments):
    if event == "os.mkdir" and os.path.basename(os.fsdecode(arguments[0])) == "gs:":
        with open({record!r}, "ab") as file:
            file.write(os.fsencode(os.path.abspath(arguments[0])) + b"\\0")
sys.addaudithook(note)
sys.path.remove(os.path.dirname(__file__))
own = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError:
    sys.modules[__name__] = own
"""


def with_output_directory(commands: list[Command], uri: str, execution: Execution) -> list[Command]:
    """For a job with `base_output_directory`, whose AIP_* variables are URIs under it."""
    site = execution.record / ".uri-site"
    site.mkdir()
    text = _SITE.format(record=str(execution.record / _FOLDERS))
    (site / "sitecustomize.py").write_text(text, "utf-8")
    folder = execution.home / "gcs"
    (folder / uri.split("/")[2]).mkdir(parents=True, exist_ok=True)
    if mounts.are_allowed() or os.path.realpath("/gcs") == os.path.realpath(folder):
        _LOG.info("%s: /gcs is %s here", execution.task.name, os.path.relpath(folder))
    else:
        _LOG.warning(
            "%s: this machine allows no private mount, so code that rightly uses /gcs fails here. "
            "To rehearse it, run: sudo ln -s %s /gcs",
            *(execution.task.name, folder),
        )

    def changed(command: Command) -> Command:
        path = os.pathsep.join(filter(None, [str(site), command.env.get("PYTHONPATH")]))
        return replace(command, env={**command.env, "PYTHONPATH": path})

    return list(map(changed, commands))


@dataclass(frozen=True, eq=False)
class Watched:
    """Fails a task that would lose its files on Vertex, although it succeeded."""

    running: Running
    execution: Execution

    def stop(self, number: int) -> None:
        self.running.stop(number)

    def run(self) -> Verdict:
        verdict = self.running.run()
        if verdict.code:
            lines = verdict.report.splitlines()
            if any("gs:/" in line and _NOT_FOUND.search(line) for line in lines):
                hint = f"A gs:// URI, such as $AIP_MODEL_DIR, cannot be opened as a file. {_REMEDY}"
                return replace(verdict, report=f"{verdict.report}\n{hint}")
        elif lost := self._lost_files():
            report = (
                f"{self.execution.task.name} failed: it took a gs:// URI, such as $AIP_MODEL_DIR, "
                f"for a path, and wrote to a local folder: {listing(lost, 3)}. On Vertex the task "
                f"would succeed, and its files would vanish with the replica. {_REMEDY}"
            )
            return replace(verdict, code=1, report=report)
        return verdict

    def _lost_files(self) -> list[str]:
        record = self.execution.record
        noted = (record / _FOLDERS).read_bytes() if (record / _FOLDERS).exists() else b""
        folders = [Path(os.fsdecode(name)) for name in noted.split(b"\0") if name]
        folders.append(Path(self.execution.command.cwd or record, "gs:"))
        # What it wrote into its copy of the source is kept among these.
        folders += record.glob("outputs/**/gs:")
        # A library may leave an empty folder behind, and write to the bucket all the same.
        files = ((at, path) for at in folders for path in at.rglob("*") if path.is_file())
        return sorted({str(path.relative_to(at.parent)) for at, path in files})
