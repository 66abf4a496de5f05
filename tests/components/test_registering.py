"""`pick_best` and `register_model` in a pipeline: what is compiled, checked first, and paired."""

import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from kfp import dsl

import trainpool
from tests.rigs.kubeflow_registry import KubeflowRegistry
from tests.rigs.processes import ROOT, Started
from tests.rigs.project import track, write_files
from tests.rigs.vertex_backend import container_of, executor_input, read_ir, resolve
from tests.samples.nightly import nightly, train
from trainpool.compiler.registering import origin_of, run_here, tasks
from trainpool.compiler.rewrite import rewrite
from trainpool.components import finetune_classifier, pick_best, register_model
from trainpool.components.registry import picking, preflight
from trainpool.ir import first_run, loading

SELECTED = {"distributed_training": {"enabled_for_node_names": ["train"], "launcher": "direct"}}


def registering(**inputs):
    @dsl.pipeline
    def pipeline():
        tuned = train(rate="1")
        given = {"name": "tickets", "registry": "mlflow", "score": tuned.outputs["Output"]}
        register_model(model=tuned.outputs["model"], **{**given, **inputs})

    return pipeline


def register_files(**inputs):
    """With no training before it."""

    @dsl.pipeline
    def pipeline():
        model = dsl.importer(os.path.abspath("model"), dsl.Model).output
        register_model(model=model, name="tickets", score=1, **inputs)

    write_files("model", {"weights": "1"})
    return trainpool.run(pipeline, {}).tasks["register-model"]


VERTEX = {"registry": "vertex", "serving_image": "serving:1"}


@pytest.mark.parametrize(
    ("inputs", "target", "message"),
    [
        ({"registry": "MLflow"}, "local", "registry: 'MLflow' is not one of mlflow"),
        ({"goal": "maximize"}, "local", "goal: 'maximize' is neither"),
        ({"name": "team/tickets"}, "local", "name: the registry cannot take"),
        ({"name": ""}, "local", "name: the registry cannot take"),
        ({"alias": "Latest"}, "local", "alias: the registry cannot take"),
        ({"score": None, "threshold": 0.9}, "local", "threshold: there is no `score`"),
        ({"address": "mlflow.example.com"}, "local", "address: give MLflow's in full"),
        ({"address": "sqlite:///a.db"}, "kubeflow", "on the step's own disk"),
        ({"registry": "vertex"}, "vertex", "serving_image: .* Name one"),
        ({**VERTEX, "name": "Tickets"}, "vertex", "name: .* a-z"),
        ({**VERTEX, "alias": "my_best"}, "vertex", "alias: the registry cannot take"),
        (VERTEX, "kubeflow", "address: .* projects/PROJECT"),
        ({"registry": "kubeflow"}, "vertex", "address: give the URL"),
    ],
)
def test_constants_are_checked_by_plan(inputs, target, message):
    with pytest.raises(trainpool.InputError, match=f"task register-model: .*{message}"):
        trainpool.plan(registering(**inputs), {"target": target})


def test_parameters_are_checked_once_they_are_known():
    @dsl.pipeline
    def pipeline(name: str = "", registry: str = "none"):
        model = train(rate="1").outputs["model"]
        with dsl.If(registry != "none"):
            register_model(model=model, name=name, registry=registry)

    trainpool.plan(pipeline, {})
    trainpool.plan(pipeline, {}, {"registry": "kubeflow"})
    with pytest.raises(trainpool.InputError, match="name: the registry cannot take ''"):
        trainpool.run(pipeline, {}, {"registry": "kubeflow"})
    with pytest.raises(trainpool.InputError, match="task pick-best: goal: 'best'"):
        trainpool.run(nightly, {}, {"goal": "best"})
    assert not Path(".trainpool/runs").exists()


def test_a_registry_that_is_down_stops_a_local_run_before_it_trains():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(trainpool.InputError, match="Connection refused. Check `address`") as no:
            trainpool.run(nightly, {}, {"registry": "kubeflow", "address": address})
    assert "hunter2" not in str(no.value) and not Path(".trainpool/runs").exists()


def ask_before_submitting(address):
    pipeline = loading.load(registering(registry="kubeflow", address=address, alias="best"))[0]
    rewrite(pipeline, trainpool.load_config({"target": "kubeflow"}), "compile")
    preflight.check(pipeline, {}, is_local=False)


def test_for_a_platform_a_registry_that_does_not_answer_here_is_not_refused(caplog):
    with mock.patch("socket.getaddrinfo", side_effect=AssertionError):
        ask_before_submitting("http://registry.team.svc.cluster.local:8080")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ask_before_submitting(f"http://127.0.0.1:{closed.getsockname()[1]}")
    (said,) = caplog.messages
    assert "may fail after the training" in said and "Connection refused" in said


@pytest.mark.slow
def test_for_a_platform_a_holder_that_cannot_be_compared_is_refused(caplog):
    with KubeflowRegistry() as server:
        ask_before_submitting(server.url)
        register_files(registry="kubeflow", address=server.url, alias="best", goal="min")
        with pytest.raises(trainpool.InputError, match="was judged with the goal min"):
            ask_before_submitting(server.url)
    assert "not checked" not in caplog.text


@pytest.mark.slow
def test_a_local_run_with_an_address():
    with KubeflowRegistry() as server:
        task = register_files(registry="kubeflow", address=server.url, threshold=1)
    assert task.outputs == {"registered": True, "version": "1"}
    (version,) = server.kept["model_versions"].values()
    assert version["customProperties"]["trainpool.run"]["string_value"] == "pipeline-0001"


def test_the_commit_is_compiled_into_that_task_alone():
    def commit():
        git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.invalid"]
        subprocess.run([*git, "commit", "-qm", "a", "--allow-empty"], cwd="project", check=True)
        return subprocess.check_output(
            [*git, "rev-parse", "HEAD"], cwd="project", text=True
        ).strip()

    def compiled(name):
        trainpool.compile("project/nightly.py", {"target": "kubeflow"}, f"project/{name}")
        ir = read_ir(f"project/{name}")
        bound = ir["root"]["dag"]["tasks"]["register-model"]["inputs"]["parameters"]
        return json.loads(bound.pop("trainpool_origin")["runtimeValue"]["constant"]), ir

    os.mkdir("project"), shutil.copy(ROOT / "tests/samples/nightly.py", "project")
    track("project")
    first, (origin, rest) = commit(), compiled("a.yaml")
    assert (origin["commit"], origin["dirty"]) == (first, False)
    compiled("b.yaml")
    assert Path("project/a.yaml").read_bytes() == Path("project/b.yaml").read_bytes()
    Path("project/new.py").touch()
    second = commit()
    assert compiled("c.yaml") == ({**origin, "commit": second, "dirty": True}, rest)


def test_it_is_never_cached():
    @dsl.pipeline
    def eager():
        model = train(rate="1").outputs["model"]
        register_model(model=model, name="a", registry="mlflow").set_caching_options(True)

    trainpool.compile(eager, {"target": "vertex"}, "p.yaml")
    for pipeline in (loading.load(nightly)[0], loading.load("p.yaml")[0]):
        first_run.pin(pipeline, "one")
        task = next(task for task in pipeline.tasks if task.name == "register-model")
        assert not task.spec["cachingOptions"].get("enableCache")
    assert first_run.of(pipeline, "another") == "one"


@pytest.mark.parametrize("target", ["vertex", "kubeflow"])
def test_a_sweep_of_classifiers_compiles(target):
    @dsl.pipeline
    def tickets(data: str, rates: list = [1e-5, 5e-5]):
        with dsl.ParallelFor(rates) as rate:
            tuned = finetune_classifier(data=data, learning_rate=rate)
        models, scores = (dsl.Collected(tuned.outputs[name]) for name in ("model", "f1"))
        best = pick_best(models=models, scores=scores).outputs
        register_model(model=best["model"], score=best["score"], name="a", registry="mlflow")

    block = {"enabled_for_node_names": ["finetune-classifier"], "replicas": 2}
    steps = {"register-model": {"env": {"MLFLOW_TRACKING_URI": "https://mlflow.example.com"}}}
    settings = {"target": target, "steps": steps, "distributed_training": block}
    plan = trainpool.compile(tickets, settings, "p.yaml")
    assert plan.notes == []


def test_lists_that_a_platform_may_order_differently_are_refused():
    def sweep(scores_of):
        def pipeline():
            with dsl.ParallelFor(["1", "2"]) as rate:
                tuned = train(rate=rate)
            pick_best(models=dsl.Collected(tuned.outputs["model"]), scores=scores_of())

        return dsl.pipeline(pipeline)

    def of_another_loop():
        with dsl.ParallelFor(["1", "2"]) as rate:
            return dsl.Collected(train(rate=rate).outputs["Output"])

    with pytest.raises(trainpool.InputError, match="come from different loops"):
        sweep(of_another_loop)
    with pytest.raises(trainpool.InputError, match="in different orders"):
        trainpool.plan(sweep(lambda: [0.1, 0.2]), {"target": "vertex"})


@pytest.mark.slow
def test_the_compiled_steps_pair_lists_that_arrive_in_different_orders():
    trainpool.compile(nightly, {"target": "vertex"}, "p.yaml")
    ir, pairs, models = read_ir("p.yaml"), [], []
    # The rig looks for a task at the top.
    ir["root"]["dag"]["tasks"] |= ir["components"]["comp-for-loop-1"]["dag"]["tasks"]

    def run(name, given):
        container = container_of(ir, name)
        command = resolve([*container["command"], *container["args"]], given)
        # Less KFP's pip install.
        Started(command[3:] if command[0] == "sh" else command).ends_with(0)

    for score in (0.2, 0.9, 0.5):
        write_files(f"model-{score}", {"weights": str(score)})
        step, model = "trainpool-check-pair-of-scores", {"model": os.path.abspath(f"model-{score}")}
        given = executor_input(ir, step, f"pair-{score}", {"score": score}, model)
        run(step, given)
        pairs.append(json.loads(Path(f"pair-{score}/pair").read_text()))
        models.insert(1, {**given["inputs"]["artifacts"]["model"]["artifacts"][0], "type": {}})
    given = executor_input(ir, "pick-best", os.path.abspath("best"), {"scores": pairs})
    given["inputs"]["artifacts"]["models"] = {"artifacts": models}
    assert [each["uri"][-3:] for each in models] == ["0.2", "0.5", "0.9"]
    run("pick-best", given)
    written = json.loads(Path("best/executor_output.json").read_text())["parameterValues"]
    assert written == {"score": 0.9, "index": 1} and Path("best/model/weights").read_text() == "0.9"


def pick(scores, goal="max", count=3):
    write_files(".", {f"{number}.pkl": str(number) for number in range(count)})
    best = dsl.Model(uri="best")
    models = [dsl.Model(uri=f"{number}.pkl") for number in range(count)]
    return *picking.run(models or None, scores, goal, best), best.uri, Path(best.path).read_text()


def test_which_is_best(capsys):
    assert pick([float("nan"), 1, 1]) == (1.0, 1, "best.pkl", "1")
    assert "NaN or infinite score: 0." in capsys.readouterr().out
    assert pick([[3, float("-inf")], [2]], "min") == (2.0, 2, "best.pkl", "2")
    assert pick({"model": "0.pkl", "score": 0.0}, count=1)[:2] == (0.0, 0)


def test_the_copy_does_not_claim_a_preview_that_lies_beside_the_original():
    Path("0.pkl").touch()
    best, own = dsl.Model(uri="best"), {"rate": 1, "_kfp_preview": {"storage": "sibling"}}
    picking.run([dsl.Model(uri="0.pkl", metadata=own)], [1], "max", best)
    assert best.metadata == {"rate": 1}


@pytest.mark.parametrize(
    ("scores", "count", "message"),
    [
        ([], 0, "the sweep is empty"),
        ([1, 2], 3, "3 models and 2 scores"),
        ([float("nan")] * 3, 3, "each is NaN"),
        ([1, None, 2], 3, "None is no number"),
        ([{"model": "another", "score": 1}], 1, "not those that were scored"),
    ],
)
def test_a_sweep_with_no_best(scores, count, message):
    with pytest.raises(SystemExit, match=message):
        pick(scores, count=count)


@pytest.mark.slow
@pytest.mark.repeat
def test_nested_loops_with_the_score_from_a_second_task():
    @dsl.component(base_image="python:3.11-slim")
    def evaluate(model: dsl.Input[dsl.Model], bonus: int) -> int:
        return int(model.metadata["rate"]) + bonus

    @dsl.pipeline
    def pipeline():
        with dsl.ParallelFor([0, 10]) as bonus, dsl.ParallelFor(["2", "1"]) as rate:
            model = train(rate=rate).outputs["model"]
            score = evaluate(model=model, bonus=bonus).output
        pick_best(models=dsl.Collected(model), scores=dsl.Collected(score))

    result = trainpool.run(pipeline, {})
    best = result.tasks["pick-best"].outputs
    assert (best["score"], best["index"], best["model"].metadata) == (12, 2, {"rate": "2"})
    assert sorted(result.tasks) == ["evaluate", "pick-best", "train"]


@pytest.mark.slow
@pytest.mark.repeat
@pytest.mark.parametrize(("rates", "message"), [([], "sweep is empty"), (["nan"], "each is NaN")])
def test_a_run_says_that_its_sweep_has_no_best(rates, message):
    with pytest.raises(trainpool.RunFailed, match=f"(?s)pick-best failed.*{message}"):
        trainpool.run(nightly, {}, {"rates": rates, "registry": "kubeflow"})


@pytest.mark.parametrize(
    ("address", "typed", "is_dry"),
    [
        ("http://a", [], True),
        ("", ["address"], True),
        ("http://a", ["address"], False),
        ("http://127.0.0.1:5000", [], False),
        ("sqlite:///mlflow.db", [], False),
        ("http://localhost.example.com", [], True),
    ],
)
def test_only_a_typed_or_local_address_lets_a_rehearsal_write(address, typed, is_dry):
    trainpool.compile(nightly, {"target": "vertex"}, "p.yaml", {"address": "http://production"})
    pipeline = loading.load("p.yaml")[0]
    run_here(pipeline, trainpool.load_config({}), {"address": address}, typed)
    assert origin_of(tasks(pipeline)[0]).get("dry", False) == is_dry


@pytest.mark.slow
@pytest.mark.repeat
@pytest.mark.parametrize("target", ["kubeflow", "vertex"])
def test_a_rehearsal_leaves_the_files_own_registry_alone(target):
    def rehearse(**parameters):
        result = trainpool.run("p.yaml", {}, parameters)
        return result.outputs["registered"], " ".join(result.tasks["register-model"].warnings)

    with KubeflowRegistry() as trial:
        given = {"registry": "kubeflow", "address": "http://production.invalid", "rates": ["0.95"]}
        trainpool.compile(nightly, {"target": target, **SELECTED}, "p.yaml", given)
        registered, said = rehearse(registry="mlflow")
        assert not registered and re.search("not registered: a rehearsal writes", said)
        assert rehearse(address=trial.url)[0] and len(trial.kept["model_versions"]) == 1
