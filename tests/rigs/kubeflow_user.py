"""Gives commands in the test's own process, to the stand-in for KFP and with a clock of its own."""

import json
from pathlib import Path

from tests.rigs.vertex_user import BLOCK, Clock, give

# As a module, which is imported once. A file is run again for each command.
SAMPLES = "tests.samples.pipelines"
SUCCEEDED, FAILED = ("Succeeded", ""), ("Failed", "Error (exit code 1)")
RUNNING = ("Running", "")


class User:
    """Has a trainpool.yaml that names the stand-in, and a profile on it."""

    def __init__(self, api, monkeypatch, capsys):
        self.clock, self._capsys = Clock(), capsys
        for name in ("runs.handle", "targets.service", "targets.waiting"):
            monkeypatch.setattr(f"trainpool.{name}.time", self.clock)
        api.is_multi_user = True
        kubeflow = {"host": api.url, "namespace": "team"}
        config = {"target": "kubeflow", "kubeflow": kubeflow, "distributed_training": BLOCK}
        Path("trainpool.yaml").write_text(json.dumps(config, indent=1))

    def __call__(self, *arguments, code=0):
        return give(self._capsys, *arguments, code=code)

    def submit(self, sample="simple", *flags):
        return self("submit", f"{SAMPLES}:{sample}", *flags).stdout.strip()
