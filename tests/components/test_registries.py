"""Each registry: MLflow's own server, and stand-ins that Google's and Kubeflow's clients read."""

import json
import os
import shutil
import sys
import uuid
from pathlib import Path
from unittest import mock

import pytest
from kfp import dsl

import trainpool
from tests.rigs import mlflow_server
from tests.rigs.google_cloud import BUCKET, PARENT
from tests.rigs.kubeflow_registry import KubeflowRegistry
from tests.rigs.marks import repeats
from tests.rigs.network import Host
from tests.rigs.processes import trainpool as command
from tests.rigs.project import write_files
from tests.rigs.s3 import env as s3_env
from tests.samples.nightly import nightly
from trainpool.compiler.registry_rules import Refusal
from trainpool.components import register_model
from trainpool.components.registry import mlflow_format, step
from trainpool.components.registry.base import Request

pytestmark = [pytest.mark.slow, mlflow_server.TOGETHER]
COMMIT = "0123456789abcdef0123456789abcdef01234567"
RUN = f"{PARENT}/pipelineJobs/nightly-1"
ORIGIN = {"pipeline": "nightly", "commit": COMMIT, "dirty": False}


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "KF_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(sys, "argv", [])
    # Where a platform mounts its bucket.
    for name in ("GCS", "MINIO"):
        mount = f"kfp.dsl.types.artifact_types._{name}_LOCAL_MOUNT_PREFIX"
        monkeypatch.setattr(mount, f"{os.getcwd()}/")
    write_files("bucket/model", {"weights": "1", "more/notes": "2"})


@pytest.fixture
def url(request):
    return mlflow_server.shared(request)


@pytest.fixture
def name():
    return f"tickets-{uuid.uuid4().hex[:8]}"


def register(run=RUN, platform="vertex", model="gs://bucket/model", **inputs):
    """The step's function, with the inputs that the compiler adds."""
    origin = json.dumps({**ORIGIN, "platform": platform})
    added = {"trainpool_run": run, "trainpool_first_run": run, "trainpool_origin": origin}
    sys.argv[:] = ["", "--executor_input", json.dumps({"inputs": {"parameterValues": added}})]
    metrics = dsl.Metrics(metadata={"f1": 0.5, "by label": {"a@b": 1}, "note": "text"})
    model = model if isinstance(model, dsl.Model) else dsl.Model(uri=model)
    defaults = {key: each.default for key, each in register_model.component_spec.inputs.items()}
    return step.run({**defaults, "alias": "champion", "model": model, "metrics": metrics, **inputs})


class Mlflow:
    writes = ("runs/create", "weights", "model-versions/create", "/alias", "set-tag")

    def __init__(self, url, name):
        self.server, self._name = mlflow_server.Gateway(url), name
        self.client = mlflow_server.client(url)

    def register(self, **inputs):
        return register(name=self._name, registry="mlflow", address=self.server.url, **inputs)

    def lose_answer(self, ending):
        self.server.faults.append((ending, -400 if ending != "model-versions/create" else -503))

    def count(self):
        return len(self.client.search_model_versions(f"name = '{self._name}'"))

    def champion(self):
        version = self.client.get_model_version_by_alias(self._name, "champion")
        tags, run = version.tags, self.client.get_run(version.run_id)
        assert (tags["trainpool.commit"], tags["trainpool.dirty"]) == (COMMIT, "false")
        assert (run.data.metrics["f1"], run.data.metrics["by label.a_b"]) == (0.5, 1)
        assert run.info.status == "FINISHED"
        return version.version, float(tags["trainpool.score"]), tags["trainpool.run"]

    def forget_score(self):
        self.client.delete_model_version_tag(self._name, "1", "trainpool.score")


class Kubeflow:
    writes = ("registered_models", "model_versions", "artifacts", "models/1", "versions/2")

    def __init__(self):
        self.server = KubeflowRegistry()

    def register(self, **inputs):
        given = {"name": "tickets", "registry": "kubeflow", "address": self.server.url}
        return register(platform="kubeflow", model="minio://bucket/model", **given, **inputs)

    def lose_answer(self, ending):
        self.server.faults.append((ending, -503))

    def count(self):
        assert len(self.server.kept["artifacts"]) == len(self.server.kept["model_versions"])
        return len(self.server.kept["model_versions"])

    def champion(self):
        from model_registry import ModelRegistry

        port = int(self.server.address.partition(":")[2])
        client = ModelRegistry("http://127.0.0.1", port, author="", user_token="test")
        number = client.get_registered_model("tickets").custom_properties["alias.champion"]
        facts = client.get_model_version("tickets", number).custom_properties
        artifact = client.get_model_artifact("tickets", number)
        assert (facts["trainpool.commit"], facts["f1"]) == (COMMIT, 0.5)
        assert (artifact.uri, artifact.model_source_kind) == ("s3://bucket/model", "kfp")
        return number, facts["trainpool.score"], artifact.model_source_id

    def forget_score(self):
        del self.server.kept["model_versions"]["2"]["customProperties"]["trainpool.score"]


class Vertex:
    writes = (":upload", ":mergeVersionAliases", "@1")

    def __init__(self, monkeypatch):
        from tests.rigs.google_models import GoogleModels

        self.server = GoogleModels(Host("step"))
        for key, value in self.server.env().items():
            monkeypatch.setenv(key, value)

    def register(self, **inputs):
        given = {"name": "tickets", "registry": "vertex", "serving_image": "serving:1"}
        return self.server.host.call(lambda: register(address=self.server.url, **given, **inputs))

    def lose_answer(self, ending):
        self.server.faults.append(("PATCH" if "@" in ending else "POST", ending, -503))

    def count(self):
        return len(self.server.models[f"{PARENT}/models/tickets"])

    def champion(self):
        from google.auth.credentials import AnonymousCredentials
        from google.cloud.aiplatform_v1 import ModelServiceClient

        options = {"credentials": AnonymousCredentials(), "transport": "rest"}
        client = ModelServiceClient(client_options={"api_endpoint": self.server.url}, **options)
        name = f"{PARENT}/models/tickets@champion"
        model = self.server.host.call(lambda: client.get_model(name=name))
        facts = json.loads(model.version_description)
        assert (model.labels["trainpool-commit"], facts["metrics"]["f1"]) == (COMMIT, 0.5)
        assert (model.artifact_uri, model.container_spec.image_uri) == (
            "gs://bucket/model",
            "serving:1",
        )
        return model.version_id, float(facts["score"]), model.pipeline_job

    def forget_score(self):
        self.server.models[f"{PARENT}/models/tickets"][0]["versionDescription"] = "The first."


@pytest.fixture
def registry(request, name, monkeypatch):
    if request.param is Mlflow:
        made = Mlflow(request.getfixturevalue("url"), name)
    else:
        made = Vertex(monkeypatch) if request.param is Vertex else Kubeflow()
    with made.server:
        yield made
    if request.param is Vertex:
        made.server.host.close()


EACH = [Mlflow, Vertex, Kubeflow]


@pytest.mark.parametrize("registry", EACH, indirect=True)
def test_only_a_better_model_is_registered(registry, capsys):
    scores = [0.89, 0.9, 0.9, 0.93, 0.92, 0.94, 0.94]
    nights = [
        registry.register(run=f"{RUN}{n}", score=s, threshold=0.9) for n, s in enumerate(scores)
    ]
    assert nights == [(bool(version), version) for version in ["", "1", "", "2", "", "3", ""]]
    assert registry.champion() == ("3", 0.94, f"{RUN}5") and registry.count() == 3
    said = capsys.readouterr().out
    assert "is not registered: its score 0.89 is below the threshold 0.9." in said
    assert "its score 0.92 does not beat the 0.93 of version 2" in said


@pytest.mark.parametrize("registry", EACH, indirect=True)
def test_a_step_that_dies_after_each_write_in_turn_makes_one_version(registry):
    for write in registry.writes:
        registry.lose_answer(write)
        with pytest.raises(SystemExit, match="as the test asked|503"):
            registry.register(score=0.9)
    assert registry.register(score=0.9) == registry.register(score=0.9) == (True, "1")
    assert registry.champion() == ("1", 0.9, RUN) and registry.count() == 1


@pytest.mark.parametrize("registry", EACH, indirect=True)
def test_a_worse_run_that_writes_last_gives_the_alias_back(registry, monkeypatch):
    from trainpool.components.registry import gate

    def with_a_rival(own):
        def overtaken(*arguments):
            del own.set_alias
            monkeypatch.setattr(gate, "register", plain)
            assert registry.register(run=f"{RUN}0", score=0.95) == (True, "2")
            own.set_alias(*arguments)

        own.set_alias = overtaken
        return plain(own)

    plain = gate.register
    monkeypatch.setattr(gate, "register", with_a_rival)
    assert registry.register(score=0.9) == (False, "1")
    assert registry.champion()[:2] == ("2", 0.95)


@pytest.mark.parametrize("registry", EACH, indirect=True)
def test_a_holder_with_no_score_is_not_replaced(registry):
    registry.register(score=0.9), registry.forget_score()
    with pytest.raises(SystemExit, match="version 1 .* no recorded score to beat. Give that"):
        registry.register(run=f"{RUN}0", score=0.95)
    assert registry.count() == 1


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"score": float("nan")}, "score: it is nan"),
        ({"model": "gs://bucket/nothing"}, "model: gs://bucket/nothing is empty"),
        ({"model": "gs://bucket/linked"}, "model: .*/linked/weights is a link to nothing"),
        ({}, "address: give the URL of an MLflow server"),
    ],
)
def test_mistakes_that_only_the_step_sees(inputs, message):
    os.mkdir("bucket/linked"), os.symlink("gone", "bucket/linked/weights")
    with pytest.raises(SystemExit, match=message):
        register(name="a", registry="mlflow", **inputs)


@pytest.mark.parametrize("registry", ["vertex", "kubeflow"])
def test_a_local_model_needs_an_address(registry, capsys):
    host, inputs = Host("workstation"), {"name": "a", "registry": registry, "serving_image": "a"}
    assert host.call(lambda: register(model="bucket/model", **inputs)) == (False, "")
    assert "only if `address` is given" in capsys.readouterr().out
    host.close()


def test_an_older_kubeflow_registry_with_the_pods_token(monkeypatch):
    Path("token").write_text("test\n")
    monkeypatch.setenv("KF_PIPELINES_SA_TOKEN_PATH", "token")
    with KubeflowRegistry(versions=["v1alpha3"]) as server:
        assert register(name="a", registry="kubeflow", address=server.url) == (True, "1")
    assert {call.headers["authorization"] for call in server.calls} == {"Bearer test"}


def test_a_server_that_leaves_its_files_on_the_steps_disk_is_refused(url, name):
    mlflow_server.client(url).create_experiment(name, os.path.abspath("not/mounted/1"))
    with pytest.raises(SystemExit, match="on the step's own disk"):
        register(name=name, registry="mlflow", address=url)


@pytest.mark.repeat
def test_kubeflows_registry_is_found_in_the_cluster():
    from tests.rigs.processes import Started

    host = Host("pod")
    host.hosts_file.write_text("127.0.0.1 model-registry-service.kubeflow\n")
    code = "from trainpool.components.registry import base, step\n"
    code += "with step.connected(base.Request('a', 'kubeflow')) as found: print(found.read())"
    with KubeflowRegistry(host, 8080) as server:
        Started(host.wrap([sys.executable, "-c", code]), {"no_proxy": "*"}).ends_with(0)
    assert server.seen("GET", "/registered_model")
    host.close()


@pytest.mark.repeat
@pytest.mark.parametrize("registry", [Vertex], indirect=True)
def test_a_local_run_uploads_its_model_for_vertex(registry):
    cloud = registry.server
    given = {"registry": "vertex", "address": f"{cloud.url}/{PARENT}", "rates": ["0.95"]}
    with pytest.raises(trainpool.InputError, match="Set `store` or vertex.pipeline_root"):
        cloud.host.call(lambda: trainpool.run(nightly, {}, given))
    cloud.host.call(lambda: trainpool.run(nightly, {"store": f"gs://{BUCKET}/own"}, given))
    (version,) = cloud.models[f"{PARENT}/models/tickets"]
    assert cloud.stored(f"{version['artifactUri']}/weights") == b"0.95"
    assert "champion" in version["versionAliases"] and not version["pipelineJob"]


@pytest.mark.repeat
def test_two_nights_and_a_retry(url, name, monkeypatch):
    def night(*arguments, code=0):
        return command(*arguments, "--json").ends_with(code)

    from tests.samples import nightly as sample

    run = ["run", sample.__file__, "--cache", "--param", f"name={name}", "--param"]
    with mlflow_server.Gateway(url, token="secret") as gateway:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", gateway.url)
        with pytest.raises(trainpool.InputError, match="401.* MLFLOW_TRACKING_TOKEN"):
            trainpool.run(nightly, {})
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "secret")
        gateway.faults.append(("model-versions/create", -503))
        assert "Traceback" not in night(*run, 'rates=["0.95", "nan"]', code=1).output
        assert night("retry", "last").json["outputs"] == {"registered": True, "version": "1"}
        second = night(*run, 'rates=["0.95"]').json
    assert second["outputs"] == {"registered": False, "version": ""}
    assert "does not beat the 0.95" in second["tasks"]["register-model"]["warnings"][0]
    assert Path(download(url, name), "weights").read_text() == "0.95"


@pytest.mark.repeat
def test_under_steps(url, name, monkeypatch):
    write_files("project", {"a.py": ""})
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "a-secret")
    given = {"name": name, "rates": ["0.95"]}
    with mlflow_server.Gateway(url, token="a-secret") as gateway:
        own = {"env": {"MLFLOW_TRACKING_URI": gateway.url}}
        own["secret_env"] = {"MLFLOW_TRACKING_TOKEN": "mlflow/token"}
        config = {
            "steps": {"*": {"source": "project", "image": "localhost/a"}, "register-model": own}
        }
        trainpool.compile(nightly, {**config, "target": "kubeflow"}, "p.yaml", given)
        assert "python:3.11-slim" not in Path("p.yaml").read_text()
        assert not trainpool.run("p.yaml", {}).outputs["registered"] and not gateway.calls
        assert trainpool.run(nightly, config, given).outputs["registered"]


def download(url, name):
    import mlflow

    with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=url):
        return mlflow.artifacts.download_artifacts(f"models:/{name}@champion", dst_path="download")


@pytest.fixture
def loaded(url, name, monkeypatch):
    """Registers a model, removes its files, and loads it with MLflow."""
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)

    def load(model="model"):
        assert register(name=name, registry="mlflow", model=model, score=1) == (True, "1")
        shutil.rmtree(getattr(model, "path", model))
        shutil.rmtree("base", ignore_errors=True)
        return mlflow.pyfunc.load_model(f"models:/{name}@champion")

    return load


def test_files_that_mlflow_cannot_load_come_back_whole(url, name, capsys):
    register(name=name, registry="mlflow", address=url)
    folder = Path(download(url, name))
    assert [(folder / each).read_text() for each in ("weights", "more/notes")] == ["1", "2"]
    assert "can only be downloaded" in capsys.readouterr().out


def test_a_pickle_beside_another_is_not_taken_for_the_whole_model(capsys):
    write_files("model", {"model.pkl": b"\x80 a scaler", "best_model.pkl": b"\x80 sklearn.tree"})
    request = Request("a", "mlflow", model=dsl.Model(uri="model"))
    assert dict(mlflow_format.arranged(request, Path())[0]).keys() == request.files.keys()
    assert "can only be downloaded" in capsys.readouterr().out


@pytest.mark.repeat
def test_an_adapters_base_is_fetched_from_its_bucket(s3, monkeypatch):
    uri = s3.new_store().replace("minio://", "s3://")
    for each in ("config.json", "model.safetensors", "checkpoint-1/optimizer.pt"):
        s3.put(f"{uri}/{each}", each.encode())
    for variable, value in s3_env("reader").items():
        monkeypatch.setenv(variable, value)

    def arranged(base, scratch):
        adapter = json.dumps({"task_type": "CAUSAL_LM", "base_model_name_or_path": base})
        write_files("model", {"adapter_config.json": adapter, "tokenizer_config.json": ""})
        request = Request("a", "mlflow", model=dsl.Model(uri="model"))
        os.mkdir(scratch)
        return dict(s3.host.call(lambda: mlflow_format.arranged(request, Path(scratch)))[0])

    with pytest.raises(Refusal, match="base at s3://absent/a: .* Give this step the training's"):
        arranged("s3://absent/a", "first")
    files = arranged(f"{uri}/", "second")
    base = {name: path.read_text() for name, path in files.items() if name.startswith("base/")}
    assert base == {f"base/{each}": each for each in ("config.json", "model.safetensors")}
    assert '"model_binary": "base"' in files["MLmodel"].read_text()


def move_base_to_hub(adapter, revision, monkeypatch):
    """Into a cache of the Hub's, where a pinned revision is not the newest."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", os.path.abspath("hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.copytree("base", f"hub/models--team--base/snapshots/{COMMIT}")
    write_files("hub/models--team--base/refs", {"main": "f" * 40 if revision else COMMIT})
    path, own = Path(adapter, "adapter_config.json"), {"base_model_name_or_path": "team/base"}
    path.write_text(json.dumps({**json.loads(path.read_text()), **own, "revision": revision}))


@pytest.mark.repeat
@pytest.mark.parametrize(
    ("inputs", "hub"),
    [({}, [None]), ({}, [COMMIT]), ({}, []), ({"merge": True}, []), ({"method": "qlora"}, [])],
)
def test_a_finetuned_model_loads(loaded, inputs, hub, monkeypatch):
    import torch
    import transformers

    from tests.components import tiny_models

    base = tiny_models.save("llama")
    done = tiny_models.trained(base, learning_rate=0.01, epochs=3, samples=0, **inputs)
    own, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[1, 2, 3]])
    tuned, before = own(done["model"].path)(ids).logits, own(base)(ids).logits
    for revision in hub:
        move_base_to_hub(done["model"].path, revision, monkeypatch)
    model = loaded(done["model"])
    assert model.predict(["ab c"], {"max_new_tokens": 2})[0].startswith("ab c")
    logits = model.get_raw_model().model(ids).logits
    assert torch.allclose(logits, tuned, atol=1e-5) and not torch.allclose(
        logits, before, atol=0.01
    )


@pytest.mark.repeat
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_classifier_loads(loaded, method):
    from tests.components import test_classifier, tiny_models
    from trainpool.components import finetune_classifier
    from trainpool.components.llm.classifier import ClassifierRun

    base, rows = test_classifier.save_encoder(), test_classifier.ROWS[:6]
    given = {"data": test_classifier.write(), "method": method, "epochs": 8, "learning_rate": 0.01}
    done = tiny_models.trained(base, ClassifierRun, finetune_classifier, **given)
    found = loaded(done["model"]).predict([text for text, _ in rows])
    assert list(found["label"]) == [label for _, label in rows]


@pytest.mark.parametrize("how", ["mlflow", "nested", "pickle", "joblib", *repeats("json", "ubj")])
def test_what_a_script_saved_loads(loaded, how):
    import pickle

    import joblib
    import mlflow
    import numpy as np
    from sklearn.linear_model import LinearRegression

    rows = np.array([[0.0], [1.0], [2.0]])
    model = LinearRegression().fit(rows, [1, 3, 5])
    write_files("model", {} if how == "mlflow" else {"metrics.json": "{}"})
    if how in ("mlflow", "nested"):
        options = {"pip_requirements": [], "serialization_format": "pickle"}
        mlflow.sklearn.save_model(model, "model" if how == "mlflow" else "model/final", **options)
    elif how == "pickle":
        Path("model/model.pkl").write_bytes(pickle.dumps(model))
    elif how == "joblib":
        joblib.dump(model, "model/model.pkl")
    else:
        import xgboost

        model = xgboost.XGBRegressor(n_estimators=2).fit(rows, [1, 3, 5])
        model.save_model(f"model/model.{how}")
    assert list(loaded().predict(rows)) == list(model.predict(rows))
