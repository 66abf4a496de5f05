"""A rehearsal fails what its platform would fail, and leaves real buckets alone."""

import http.server
import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from kfp import dsl, kubernetes

import trainpool
from tests.rigs.marks import repeats
from tests.rigs.network import Host, require_namespaces
from tests.rigs.processes import Started, survivors
from tests.samples.pipelines import IMAGE, config
from trainpool.targets import mounts, private_root

START = """\
import json, os, pathlib, sys, time
code, data, model, answer = sys.argv[1], *map(pathlib.Path, sys.argv[2:])
rank, found = os.environ.get("RANK"), None
model.mkdir(exist_ok=True)
exec(code)
answer.write_text(json.dumps(found))
"""
# Rank 1 looks once rank 0 has written, which it learns through a folder that the test shares.
LOOK = """
places = [model, data, pathlib.Path(), pathlib.Path.home(), pathlib.Path(os.environ["TMPDIR"])]
places += map(pathlib.Path, {more})
while rank == "1" and not os.path.exists({written!r}):
    time.sleep(0.02)
seen = [str(at) for at in places if (at / "from-0").exists()]
for at in places:
    (at / f"from-{{rank}}").touch()
open({written!r}, "w").close()
(model / f"seen-{{rank}}").write_text(json.dumps([seen, (data / "rows").read_text(), str(model)]))
(model / "both").write_text(rank)
"""
CLIENTS = """
import boto3, requests
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

own = os.environ["STORE"]
s3 = boto3.client("s3", "us-east-1", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
blob = storage.Client("test", AnonymousCredentials()).bucket("b").blob("model")
uploads = [
    lambda: boto3.client("s3", "us-east-1").put_object(Bucket="b", Key="model", Body=b"x"),
    lambda: s3.put_object(Bucket="b", Key="model", Body=bytes(1 << 21)),
    lambda: blob.upload_from_string("x"),
    lambda: boto3.client("s3", "us-east-1", endpoint_url=own).put_object(Bucket="b", Key="model"),
    lambda: storage.Client("test", AnonymousCredentials(), client_options={"api_endpoint": own})
    .bucket("b").blob("model").upload_from_string("x"),
    # As Azure's client sends it.
    lambda: requests.put(f"{own}/b/model", b"x", headers={"x-ms-version": "2025-01-05"}),
]
for upload in uploads:
    try:
        upload()
    except Exception as error:
        print(error)
"""


@dsl.container_component
def train(
    code: str,
    data: dsl.Input[dsl.Dataset],
    model: dsl.Output[dsl.Model],
    answer: dsl.OutputPath(str),
):
    command = ["python3", "-c", START, code, data.path, model.path, answer]
    return dsl.ContainerSpec(image=IMAGE, command=command)


def compile_for(target, **block):
    Path("data").mkdir()
    Path("data/rows").write_text("rows")

    @dsl.pipeline
    def twice(code: str, data: str):
        imported = dsl.importer(data, dsl.Dataset).output
        selected = train(code=code, data=imported).set_env_variable("OWN", "the task's")
        if target == "kubeflow":
            kubernetes.use_secret_as_env(selected, "team", {"key": "FROM_THE_CLUSTER"})
        if not block.get("replicas"):
            train(code=code, data=imported).set_env_variable("OWN", "the task's").after(selected)

    trainpool.compile(twice, config(target, launcher="direct", **block), "x.yaml")


def rehearse(code):
    return trainpool.run("x.yaml", {}, {"code": code, "data": "data"}).tasks


def command(code):
    parameters = ["--param", f"code={code}", "--param", "data=data"]
    return ["-m", "trainpool", "run", "x.yaml", *parameters]


@pytest.fixture
def host():
    made = Host("workstation")
    yield made
    made.close()


@pytest.mark.parametrize("has_mounts", [True, False])
def test_the_pods_of_kubeflow_share_no_disk(has_mounts, monkeypatch):
    if has_mounts:
        require_namespaces()
    else:
        monkeypatch.setattr(mounts, "are_allowed", lambda: False)
    compile_for("kubeflow", replicas=2)
    more = ["/tmp", "/gcs"] if has_mounts else []
    outputs = rehearse(LOOK.format(more=more, written=os.path.abspath("written")))["train"].outputs
    model = Path(outputs["model"].uri)
    first, second = (json.loads((model / f"seen-{rank}").read_text()) for rank in range(2))
    assert first[:2] == second[:2] == [[], "rows"]
    assert (first[2] == second[2]) == has_mounts
    assert [(model / name).read_text() for name in ("both", "both.replica-1")] == ["0", "1"]
    assert os.listdir("data") == ["rows"] and outputs["answer"] == "null"


def test_what_a_failed_pod_wrote_is_kept():
    compile_for("kubeflow", replicas=2)
    with pytest.raises(trainpool.RunFailed, match="failed on rank 1.*ZeroDivisionError"):
        rehearse("if rank == '1': (model / 'half').touch(); 1 / 0")
    assert Path(".trainpool/runs/0001/train/outputs/model/half").exists()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), *repeats((signal.SIGINT, 130))])
def test_the_pods_end_with_the_run(number, code):
    compile_for("kubeflow", replicas=2)
    running = Started([sys.executable, *command("print('training'); time.sleep(600)")])
    running.says("] training", 2).signal(number)
    assert "Traceback" not in running.ends_with(code).output and not survivors()


@pytest.mark.parametrize(
    ("target", "secret"), [("kubeflow", "hub/token"), *repeats(("vertex", "hub-token"))]
)
def test_a_step_has_only_the_variables_that_it_declares(target, secret, monkeypatch):
    for name in ("IN_THE_SHELL", "HF_TOKEN", "FROM_THE_CLUSTER"):
        monkeypatch.setenv(name, "of-the-shell")
    compile_for(target, env={"MODE": "fast"}, secret_env={"HF_TOKEN": secret})
    names = ["IN_THE_SHELL", "HF_TOKEN", "FROM_THE_CLUSTER", "MODE", "OWN"]
    tasks = rehearse(f"found = [n for n in {names} if n in os.environ], os.environ['HOME']")
    selected, other = (json.loads(tasks[name].outputs["answer"]) for name in ("train", "train-2"))
    cluster = ["FROM_THE_CLUSTER"] if target == "kubeflow" else []
    assert (selected[0], other[0]) == (["HF_TOKEN", *cluster, "MODE", "OWN"], ["OWN"])
    assert os.path.expanduser("~") not in (selected[1], other[1])


@pytest.mark.parametrize("target", ["vertex", *repeats("kubeflow")])
def test_mounted_buckets_are_not_written_to(target, host):
    for name in ("real/b/saved", "root", "bucket"):
        Path(name).mkdir(parents=True)
    bucket = os.path.abspath("bucket")
    host.run("sh", "-c", f"mount -t tmpfs mountpoint-s3 {bucket}; echo rows > {bucket}/rows")
    compile_for(target, **({"checkpoint_dir": "gs://b/saved"} if target == "vertex" else {}))
    code = f"""os.makedirs("/gcs/b", exist_ok=True); open("/gcs/b/model", "w").close()
os.system("cat {bucket}/rows; touch {bucket}/model $TRAINPOOL_CHECKPOINT_DIR")"""
    real = [json.dumps({"/gcs": os.path.abspath("real")}), os.path.abspath("root")]
    run = [sys.executable, "-I", private_root.__file__, *real, *command(code)]
    said = Started(host.wrap(run)).ends_with(0).output
    assert said.count("Read-only file system") == said.count("rows\n") == 2
    assert [str(path) for path in sorted(Path("real").rglob("*"))] == ["real/b", "real/b/saved"]
    assert Path(".trainpool/gcs/b/model").exists()


def test_without_private_mounts_a_mounted_bucket_stops_it(monkeypatch):
    monkeypatch.setattr(mounts, "are_allowed", lambda: False)
    monkeypatch.setattr(mounts, "_mounted_buckets", lambda: ["/gcs"])
    compile_for("vertex")
    with pytest.raises(trainpool.RunFailed, match="could write to the bucket at /gcs.*Unmount"):
        rehearse("")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "block"), [("kubeflow", {"replicas": 2}), *repeats(("vertex", {"replicas": 1}))]
)
def test_storage_clients_reach_no_bucket_although_they_have_credentials(target, block, host):
    requests = []

    class Bucket(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)
            return super().parse_request()

    with host.call(lambda: http.server.HTTPServer(("127.0.0.1", 0), Bucket)) as real:
        threading.Thread(target=real.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{real.server_port}"
        keys = {"AWS_ACCESS_KEY_ID": "test-key-id", "AWS_SECRET_ACCESS_KEY": "test-secret"}
        env = {"AWS_ENDPOINT_URL": url, "STORAGE_EMULATOR_HOST": url, "STORE": url}
        secrets = dict.fromkeys(keys, "store/key" if target == "kubeflow" else "key")
        compile_for(target, env=env, secret_env=secrets, **block)
        run = host.wrap([sys.executable, *command(f"if rank == '0': exec({CLIENTS!r})")])
        said = Started(run, {**keys, "no_proxy": "127.0.0.1"}).ends_with(0).output
        real.shutdown()
    # With an endpoint of its own, Google's client may still read the bucket's description.
    assert all(line.startswith(b"GET /storage/v1/b/b?") for line in requests)
    assert sum("rehearsal reaches no bucket" in line for line in said.splitlines()) == 6
