"""The failed pods of a run, kept in `.trainpool` because KFP's retry deletes them.

Each has a JSON file with Argo's node, and its log beside that.
"""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import IO

from trainpool.targets.kubeflow.client.nodes import Node

FORMAT = 1
# Not its inputs and outputs, which may hold credentials.
_KEPT = ("id", "name", "type", "templateName", "phase", "message", "startedAt", "finishedAt")


class SavedPods:
    def __init__(self, run_id: str) -> None:
        self._home = Path(".trainpool").absolute()
        self.folder = self._home / "retried" / run_id
        self._unreadable: set[Path] = set()

    def keep(self, node: Node, log: IO[bytes] | None) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self._home / ".gitignore").write_text("*\n")
        fields = {key: node.fields[key] for key in _KEPT if key in node.fields}
        if "outputs" in node.fields:
            fields["outputs"] = {}
        record = {"version": FORMAT, "pod": node.pod, "was_terminated": node.was_terminated}
        # A reader finds a whole file or none.
        draft = self.folder / f".draft-{os.urandom(4).hex()}"
        try:
            if log:
                with open(draft, "wb") as file:
                    shutil.copyfileobj(log, file)
                draft.replace(self.log(node.id))
            draft.write_text(json.dumps({**record, "node": fields}, indent=2) + "\n")
            draft.replace(self.folder / f"{node.id}.json")
        finally:
            draft.unlink(missing_ok=True)

    def has(self, pod_id: str) -> bool:
        return os.path.exists(self.folder / f"{pod_id}.json")

    def log(self, pod_id: str) -> Path:
        return self.folder / f"{pod_id}.log"

    def nodes(self) -> list[Node]:
        """A damaged file gets only a warning, since `cancel` must still read the run's state."""
        found = []
        for path in sorted(set(self.folder.glob("*.json")) - self._unreadable):
            try:
                found.append(_read(path))
            except (OSError, ValueError, LookupError, TypeError, AttributeError):
                self._unreadable.add(path)
                logging.getLogger("trainpool").warning(
                    "%s is damaged or from a newer release, so that attempt is left out. Upgrade "
                    "trainpool, or remove the file. Any log is beside it.",
                    os.path.relpath(path),
                )
        return found


def _read(path: Path) -> Node:
    record = json.loads(path.read_bytes())
    node = Node(record["node"], record["pod"], record["was_terminated"])
    texts = all(isinstance(node.fields.get(key) or "", str) for key in _KEPT)
    if record["version"] > FORMAT or node.id != path.stem or not (texts and node.fields["name"]):
        raise ValueError
    node.state, node.time("startedAt"), node.time("finishedAt")
    return node
