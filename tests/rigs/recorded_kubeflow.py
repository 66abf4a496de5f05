"""Replays what a real Kubeflow Pipelines answered, from the files in `kubeflow_answers`.

Each file has one run, as a status and a body for each request's path. Long texts are cut.
"""

import gzip
import json
from pathlib import Path

from tests.rigs.web import Service

_FOLDER = Path(__file__).with_name("kubeflow_answers")
RUNS = sorted(str(path.relative_to(_FOLDER))[:-8] for path in _FOLDER.glob("*/*.json.gz"))


class Recorded(Service):
    """The first of the runs is the one that is asked about. Whatever was not recorded is a 404."""

    def __init__(self, *names, host=None, port=0):
        super().__init__(host, port)
        runs = [json.loads(gzip.decompress((_FOLDER / f"{n}.json.gz").read_bytes())) for n in names]
        self.answers = {path: answer for run in runs for path, answer in run.items()}
        self.runs = [next(iter(run.values()))["body"] for run in runs]
        self.run = self.runs[0]
        self.run_id = self.run["run_id"]

    def body(self, ending):
        return next(each["body"] for path, each in self.answers.items() if path.endswith(ending))

    def forget(self, part):
        self.answers = {path: each for path, each in self.answers.items() if part not in path}

    @property
    def workflow(self):
        text = self.body(f"/v1beta1/runs/{self.run_id}")["pipeline_runtime"]["workflow_manifest"]
        return json.loads(text)

    def launcher_flags(self):
        """What KFP's launcher had before a step's own command, with the `--`."""
        outputs = [node.get("outputs", {}) for node in self.workflow["status"]["nodes"].values()]
        given = [each for output in outputs for each in output.get("parameters", [])]
        patch = next(p["value"] for p in given if p["name"] == "pod-spec-patch" and p.get("value"))
        command = json.loads(patch)["containers"][0]["command"]
        return command[1 : command.index("--") + 1]

    def answer(self, call):
        if call.path.endswith("/healthz"):
            return 200, {}
        if call.path == "/apis/v2beta1/runs":
            return 200, {"runs": sorted(self.runs, key=lambda run: run["created_at"])[::-1]}
        found = self.answers.get(call.path + ("?view=FULL" if "view" in call.query else ""))
        return (found["status"], found["body"]) if found else (404, {"message": "Not Found"})
