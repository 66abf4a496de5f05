"""The digits pipeline's result in one process, which every other way of running it must match."""

import json
import subprocess
import tempfile

from tests.rigs.processes import BIN, ROOT

PIPELINE = str(ROOT / "pipelines" / "digits.py")
EPOCHS = 6
_KNOWN = {}


def reference():
    if not _KNOWN:
        with tempfile.TemporaryDirectory() as folder:
            command = [BIN / "trainpool", "run", PIPELINE, "--json", "--param", f"epochs={EPOCHS}"]
            _KNOWN.update(json.loads(subprocess.check_output(command, cwd=folder))["outputs"])
    return _KNOWN


def check(outputs):
    assert outputs["accuracy"] >= 0.95
    assert abs(outputs["loss"] - reference()["loss"]) < 1e-5
