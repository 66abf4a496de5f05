"""SeaweedFS, the S3 server that Kubeflow Pipelines installs, on a network with no way out."""

import contextlib
import json
import subprocess
import uuid

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.rigs.network import Host
from tests.rigs.processes import ROOT, require, rig_env, wait_for

WEED = ROOT / ".venv/seaweedfs/bin/weed"
URL = "http://127.0.0.1:9000"
_ACTIONS = {"admin": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
# Its parts talk through sockets with fixed names in /tmp, where two servers would mix them up.
_OWN_TMP = """mount --bind "$1" "$2/weed"; mount --rbind "$2" /tmp; cd /tmp; shift 2
exec ./weed server "$@"
"""


def env(user="admin"):
    """Explicit test credentials, so that no client looks for any."""
    return {
        "AWS_ENDPOINT_URL": URL,
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": f"{user}-secret",
        "no_proxy": "127.0.0.1",
    }


class S3(contextlib.ExitStack):
    def start(self, folder):
        require(WEED.exists(), "SeaweedFS: install micromamba, and run `make servers`")
        self.host = Host("workstation")
        self.callback(self.host.close)
        identities = [
            {"name": n, "credentials": [{"accessKey": n, "secretKey": f"{n}-secret"}], "actions": a}
            for n, a in _ACTIONS.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        options = ["-ip=127.0.0.1", "-dir=/tmp", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
        options += ["-s3", "-s3.port=9000", "-s3.config=/tmp/s3.json"]
        # Or it waits 15 s for other masters.
        options += ["-master.peers=none"]
        # After its first vacuum, at 15 minutes, the server has been seen to keep a core busy.
        options += ["-master.garbageThreshold=2"]
        (folder / "weed").touch()
        command = ["unshare", "-m", "sh", "-ec", _OWN_TMP, "sh", WEED, folder, *options]
        with (folder / "log").open("w") as log:
            server = subprocess.Popen(
                self.host.wrap(command), stderr=log, stdout=log, env=rig_env()
            )
        self.callback(server.wait)
        self.callback(server.kill)
        keys = {"aws_access_key_id": "admin", "aws_secret_access_key": "admin-secret"}
        once = Config(retries={"total_max_attempts": 1})
        self._client = boto3.client("s3", "us-east-1", endpoint_url=URL, config=once, **keys)
        wait_for(self._is_ready, (folder / "log").read_text)
        return self

    def _is_ready(self):
        with contextlib.suppress(BotoCoreError, ClientError):
            if not self._call("list_buckets")["Buckets"]:
                self._call("create_bucket", Bucket="mlpipeline")
            return self.put("minio://mlpipeline/ready", b"x" * 10_000)

    def _call(self, method, **arguments):
        return self.host.call(lambda: getattr(self._client, method)(**arguments))

    def new_store(self):
        return f"minio://mlpipeline/{uuid.uuid4().hex}"

    def put(self, uri, data):
        return self._call("put_object", Bucket="mlpipeline", Key=_key(uri), Body=data)

    def objects(self, uri):
        """By the rest of their names."""
        listed = self._call("list_objects_v2", Bucket="mlpipeline", Prefix=_key(uri))
        return {
            name.removeprefix(_key(uri)): self._call("get_object", Bucket="mlpipeline", Key=name)[
                "Body"
            ].read()
            for name in (item["Key"] for item in listed.get("Contents", []))
        }

    def download(self, uri, path):
        for rest, data in self.objects(uri).items():
            (path / rest.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            (path / rest.lstrip("/")).write_bytes(data)


def _key(uri):
    return uri.split("/", 3)[3]
