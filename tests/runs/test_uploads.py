"""The stores' own clients, against SeaweedFS and a Cloud Storage emulator."""

import contextlib
import hashlib
import json
import shutil
import socket
import threading
from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.rigs import s3 as s3_rig
from tests.rigs.google_cloud import BUCKET
from tests.rigs.kubeflow_api import Pipelines
from tests.rigs.processes import BIN, Started
from tests.rigs.project import noise, write_files
from tests.samples.pipelines import IMAGE, config, simple
from trainpool.ir.pipeline import Pipeline

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stores")]


@pytest.fixture(autouse=True)
def source():
    write_files("source", {"a.py": "", "weights": noise(1 << 20)})


def importers(spec):
    executors = Pipeline(spec).executors.items()
    return {label: own["importer"]["artifactUri"] for label, own in executors if "importer" in own}


@pytest.fixture
def kubeflow(s3, monkeypatch):
    for name, value in s3_rig.env().items():
        monkeypatch.setenv(name, value)
    with Pipelines(s3.host) as api:
        api.store = s3.new_store()
        api.config = [config("kubeflow", replicas=2, source="source")]
        api.config.append({"store": api.store, "kubeflow": {"host": api.url}})

        def submit(pipeline=simple, more={}, parameters=None):
            s3.host.call(lambda: trainpool.submit(pipeline, [api.config, more], parameters))
            return api.runs[-1]

        api.submit = submit
        yield api


def test_submit_stores_everything_once(kubeflow, s3, caplog):
    caplog.set_level("INFO", "trainpool")
    spec = kubeflow.submit()["pipeline_spec"]["pipeline_spec"]
    stored = s3.objects(kubeflow.store)
    assert {kubeflow.store + name for name in stored} == {
        u["constant"] for u in importers(spec).values()
    }
    assert all(
        name == f"/{hashlib.sha256(data).hexdigest()}.archive" for name, data in stored.items()
    )
    assert len(stored) == caplog.text.count("uploaded") == 2 and len(json.dumps(spec)) < 12_000
    assert kubeflow.submit()["pipeline_spec"]["pipeline_spec"] == spec
    assert caplog.text.count("uploaded") == 2
    Path("source/a.py").write_text("changed")
    kubeflow.submit()
    assert caplog.text.count("uploaded") == 3


def test_compile_then_upload(kubeflow, s3):
    trainpool.compile(simple, kubeflow.config, "x.yaml")
    (archive,) = Path("x.code").iterdir()
    Path("x.code").rename("away")
    with pytest.raises(trainpool.InputError, match="Keep x.code/ .* The store lacks it too"):
        kubeflow.submit("x.yaml")
    Path("away").rename("x.code")
    command = s3.host.wrap([BIN / "trainpool", "upload", "x.yaml", "--json"])
    uri = f"{kubeflow.store}/{archive.name}"
    assert Started(command).ends_with(0).json == {"uploaded": [uri], "present": []}
    assert s3.objects(kubeflow.store)[f"/{archive.name}"] == archive.read_bytes()
    shutil.rmtree("x.code")
    assert s3.host.call(lambda: trainpool.upload("x.yaml", {})).present == [uri]
    assert kubeflow.submit("x.yaml") and len(kubeflow.runs) == 1


def test_an_altered_object_starts_no_run(kubeflow, s3):
    kubeflow.submit()
    for name, data in s3.objects(kubeflow.store).items():
        s3.put(kubeflow.store + name, data[::-1])
    with pytest.raises(trainpool.TrainpoolError, match="altered or cut short.* aws s3 rm s3://ml"):
        kubeflow.submit()
    assert len(kubeflow.runs) == 1


@pytest.mark.parametrize(
    ("env", "store", "message"),
    [
        (s3_rig.env("reader"), "minio://mlpipeline/a", r"refused the upload \(AccessDenied\)"),
        (s3_rig.env("nobody"), "s3://mlpipeline/a", "refused the upload .* AWS_ACCESS_KEY_ID"),
        (
            {"AWS_ENDPOINT_URL": None},
            "minio://mlpipeline/a",
            "(?s)set AWS_ENDPOINT_URL.*port-forward",
        ),
        ({"AWS_SECRET_ACCESS_KEY": None}, "s3://mlpipeline/a", "no credentials were found"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, "s3://mlpipeline/a", "cannot be reached"),
        ({}, None, "(?s)set `store`.*port-forward.*minio://mlpipeline/trainpool"),
    ],
    ids=["read only", "unknown key", "no address", "no key", "down", "no store"],
)
def test_a_store_that_cannot_be_used_starts_no_run(kubeflow, monkeypatch, env, store, message):
    for name, value in env.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    with pytest.raises(trainpool.TrainpoolError, match=message):
        kubeflow.submit(more={"store": store})
    assert not kubeflow.runs


@contextlib.contextmanager
def cutting(host, after):
    """A way to the S3 server on which a connection breaks after so many bytes."""

    def copy(source, destination, left):
        with contextlib.suppress(OSError):
            while left > 0 and (data := source.recv(1 << 16)):
                destination.sendall(data)
                left -= len(data)
        for end in (source, destination):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def serve():
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", 9000))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=copy, args=(*pair, after), daemon=True).start()

    with host.call(lambda: socket.create_server(("127.0.0.1", 0))) as listener:
        host.call(lambda: threading.Thread(target=serve, daemon=True).start())
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def test_an_upload_that_is_cut_short_leaves_nothing_in_the_way(kubeflow, s3, monkeypatch):
    with cutting(s3.host, 300_000) as url, monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(trainpool.TrainpoolError, match="cut short.* Nothing was started"):
            kubeflow.submit()
    assert not kubeflow.runs and all(len(d) < 100_000 for d in s3.objects(kubeflow.store).values())
    kubeflow.submit()
    assert len(s3.objects(kubeflow.store)) == 2


@dsl.component(base_image=IMAGE)
def train(data: dsl.Input[dsl.Dataset]):
    pass


@dsl.pipeline
def inner(path: str):
    train(data=dsl.importer(path, dsl.Dataset).output)


@dsl.pipeline
def importing(given: str, default: str = "b.csv"):
    train(data=dsl.importer("a b.csv", dsl.Dataset).output)
    train(data=dsl.importer("s3://elsewhere/a.csv", dsl.Dataset).output)
    inner(path=given)
    inner(path=default)
    with dsl.ParallelFor([{"path": "c.csv"}, {"path": "s3://elsewhere/d.csv"}]) as item:
        inner(path=item.path)


def test_local_paths_of_importers_are_uploaded(kubeflow, s3, caplog):
    folder = {"rows/x/1.csv": "1", "rows/2.csv": "2", "rows/.env": "A=1", ".gitignore": "*.csv"}
    write_files(".", {"a b.csv": "a", "b.csv": "b", "c.csv": "c", **folder})
    sent = kubeflow.submit(importing, parameters={"given": "rows/"})
    spec, given = sent["pipeline_spec"]["pipeline_spec"], sent["runtime_config"]["parameters"]
    tasks, named = spec["root"]["dag"]["tasks"], importers(spec)
    uri = named["exec-importer"]["constant"]
    assert uri.endswith("/a b.csv") and s3.objects(uri) == {"": b"a"}
    assert tasks["importer"]["inputs"]["parameters"]["uri"]["runtimeValue"]["constant"] == uri
    assert named["exec-importer-2"]["constant"] == "s3://elsewhere/a.csv"
    assert s3.objects(given["given"]) == {"/2.csv": b"2", "/x/1.csv": b"1"}
    assert s3.objects(given["default"]) == {"": b"b"} and "left out rows/.env" in caplog.text
    first, second = json.loads(tasks["for-loop-2"]["parameterIterator"]["items"]["raw"])
    assert s3.objects(first["path"]) == {"": b"c"} and second == {"path": "s3://elsewhere/d.csv"}
    Path("rows/2.csv").write_text("3")
    again = kubeflow.submit(importing, parameters={"given": "rows"})["runtime_config"]["parameters"]
    assert again["default"] == given["default"] and again["given"] != given["given"]


@pytest.fixture
def vertex(cloud, monkeypatch):
    for name, value in cloud.env().items():
        monkeypatch.setenv(name, value)
    run = {"project": "the-project", "region": "europe-west4", "api_endpoint": cloud.url}

    def submit(more={}, **block):
        settings = [
            config("vertex", **block),
            {"vertex": {**run, "pipeline_root": f"gs://{BUCKET}/"}},
        ]
        cloud.host.call(lambda: trainpool.submit(simple, [settings, more]))
        return [
            uri["constant"]
            for uri in importers([*cloud.jobs.values()][-1]["pipelineSpec"]).values()
        ]

    return submit


def test_vertex_stores_under_the_pipeline_root(vertex, cloud):
    # Larger than one request, so that the client sends it in parts.
    Path("source/weights").write_bytes(noise(17 << 20))
    uris = vertex(source="source")
    for uri in uris:
        assert (
            uri
            == f"gs://{BUCKET}/trainpool/{hashlib.sha256(cloud.stored(uri)).hexdigest()}.archive"
        )
    assert vertex(source="source") == uris
    assert [call.query["ifGenerationMatch"] for call in cloud.seen("POST", "/o")] == ["0", "0"]
    cloud.put(uris[0], b"cut")
    with pytest.raises(trainpool.TrainpoolError, match=f"gcloud storage rm {uris[0]}"):
        vertex(source="source")
    assert len(cloud.jobs) == 2


def test_a_submitter_who_may_not_upload_can_still_run_what_is_small(vertex, cloud, caplog):
    cloud.upload_failure = 403
    assert vertex() == [] and "carried in the pipeline instead" in caplog.text
    for more, block in [({}, {"source": "source"}), ({"store": f"gs://{BUCKET}/own"}, {})]:
        with pytest.raises(trainpool.TrainpoolError, match="roles/storage.objectCreator"):
            vertex(more, **block)
    assert len(cloud.jobs) == 1


def test_a_store_on_vertex_must_be_a_bucket_that_exists(vertex, cloud):
    with pytest.raises(trainpool.InputError, match="gcloud storage buckets create gs://absent"):
        vertex({"store": "gs://absent/a"})
    with pytest.raises(trainpool.InputError, match="store: Vertex reads Cloud Storage only"):
        vertex({"store": "s3://a/b"})
    assert not cloud.jobs
