"""Stands in for Google's APIs. It parses each request with Google's own protos."""

import base64
import json
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.protobuf.json_format import ParseDict
from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineSpec

from tests.rigs.web import Service

PARENT = "projects/the-project/locations/europe-west4"


def _error(status, message):
    return status, {"error": {"code": status, "message": message}}


class GoogleCloud(Service):
    def __init__(self, host):
        super().__init__(host)
        self.host, self.jobs, self.contexts, self.secrets = host, {}, {}, {}
        # Each poll takes the next state, and the last one stays.
        self.states = ["RUNNING", "SUCCEEDED"]
        # Statuses with which creations fail. A negative one comes after the job was made.
        self.failures = []
        self.buckets = {"the-project-pipelines"}

    def env(self):
        """Explicit test credentials, so that no client looks for any."""
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        account = {"type": "service_account", "client_email": "test@example.invalid"}
        account |= {"private_key": key.decode(), "token_uri": f"{self.url}/token"}
        Path("account.json").write_text(json.dumps(account))
        return {
            "GOOGLE_APPLICATION_CREDENTIALS": "account.json",
            "STORAGE_EMULATOR_HOST": self.url,
            "NO_GCE_CHECK": "true",
            "HOME": str(Path.cwd()),
            "no_proxy": "127.0.0.1",
        }

    def answer(self, call):
        name = call.path.partition("/v1/")[2]
        if call.path.endswith("/token"):
            return 200, {"access_token": "test-token", "expires_in": 3600}
        if call.path.startswith("/storage/"):
            return (
                (200, {}) if name.removeprefix("b/") in self.buckets else _error(404, "no bucket")
            )
        if name.endswith(":access"):
            assert call.headers["authorization"] == "Bearer test-token"
            found = self.secrets.get(name.removesuffix(":access"))
            return (
                (200, {"payload": {"data": base64.b64encode(found).decode()}})
                if found
                else _error(403, "")
            )
        if "/metadataStores" in name:
            return self._metadata(call, name)
        if name.endswith(":cancel"):
            self.states = ["CANCELLED"]
            return 200, {}
        if call.method == "POST":
            return self._create(call, name)
        return self._poll(name) if name in self.jobs else _error(404, "no such job")

    def _create(self, call, collection):
        from google.cloud.aiplatform_v1.types import CustomJob, PipelineJob

        kind = PipelineJob if collection.endswith("pipelineJobs") else CustomJob
        job = json.loads(kind.to_json(kind.from_json(call.body), use_integers_for_enums=False))
        ParseDict(job.get("pipelineSpec", {}), PipelineSpec())
        job["name"] = f"{collection}/{call.query.get('pipelineJobId', len(self.jobs) + 1)}"
        failure = self.failures.pop(0) if self.failures else 0
        if job["name"] in self.jobs:
            return _error(409, "it exists")
        if failure <= 0:
            self.jobs[job["name"]] = job
        return _error(abs(failure), "as the test asked") if failure else (200, job)

    def _poll(self, name):
        state = self.states.pop(0) if self.states[1:] else self.states[0]
        if isinstance(state, int):
            return _error(state, "as the test asked")
        error = (
            {"error": {"code": 3, "message": "replica 1 exited with 1"}}
            if state == "FAILED"
            else {}
        )
        if "customJobs" in name:
            return 200, {**self.jobs[name], "state": f"JOB_STATE_{state}", **error}
        run = {
            "name": f"{PARENT}/metadataStores/default/contexts/run",
            "schemaTitle": "system.PipelineRun",
        }
        self.contexts[run["name"]] = run
        tasks = [{"taskName": "train", "parentTaskId": "1", "state": state, **error}]
        detail = {"taskDetails": tasks, "pipelineRunContext": run}
        return 200, {**self.jobs[name], "state": f"PIPELINE_STATE_{state}", "jobDetail": detail}

    def _metadata(self, call, name):
        if call.method == "POST" and name.endswith("/contexts"):
            name = f"{name}/{call.query['contextId']}"
            self.contexts[name] = {**json.loads(call.body), "name": name}
        if "/contexts/" in name and ":" not in name:
            return (
                (200, self.contexts[name]) if name in self.contexts else _error(404, "no context")
            )
        return 200, {} if ":" in name else {"name": name}
