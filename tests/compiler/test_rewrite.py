from pathlib import Path

import pytest
import yaml
from google.protobuf.json_format import ParseDict
from kfp import compiler, components, dsl, kubernetes
from kfp.pipeline_spec import pipeline_spec_pb2

import trainpool
from tests.rigs.vertex_backend import container_of, payload_of, read_ir
from tests.samples.pipelines import config, nested, report, simple, train
from trainpool.config.per_task import Block
from trainpool.ir import files
from trainpool.ir.archives import is_added
from trainpool.ir.loading import from_object
from trainpool.planning.decide import decide
from trainpool.planning.selection import can_be_selected
from trainpool.targets import get_target


def stock(pipeline):
    compiler.Compiler().compile(pipeline, "stock.yaml")
    return Path("stock.yaml").read_text()


def compiled(pipeline, settings, path="out.yaml"):
    trainpool.compile(pipeline, settings, path)
    return Path(path).read_text()


def users_tasks(pipeline):
    return [task for task in pipeline.tasks if not is_added(task)]


def test_without_the_key_the_bytes_are_kfps():
    assert compiled(nested, {"target": "vertex"}) == stock(nested)


@pytest.mark.parametrize("target", ["local", "vertex"])
def test_only_selected_tasks_change(target):
    before = files.parse(stock(nested), "")
    settings = config(target, enabled_for_node_names="train-2", replicas=2)
    after = files.parse(compiled(nested, settings), "")
    for old, new in zip(before.tasks, users_tasks(after), strict=True):
        if old.name == "train-2":
            assert new.container != old.container
        elif not old.is_dag:
            assert (new.spec, new.component, new.container) == (
                old.spec,
                old.component,
                old.container,
            )


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("target", ["local", "vertex"])
def test_compiling_again_changes_nothing(target, replicas):
    settings = config(target, replicas=replicas, timeout="1h", checkpoint_dir="gs://b/c")
    first = compiled(nested, settings)
    stock(nested)
    assert compiled("stock.yaml", settings, "from-yaml.yaml") == first
    assert compiled("out.yaml", settings, "again.yaml") == first
    assert compiled("out.yaml", {}, "again.yaml") == first
    assert [t.replicas for t in trainpool.plan("out.yaml", {}).tasks] == [replicas] * 2
    components.load_component_from_file("out.yaml")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (config("vertex", replicas=2), "replicas: train was compiled with another value"),
        (config("vertex", env={"A": "1"}), "env.A: train was compiled with another value"),
        ({"target": "kubeflow"}, "compiled for vertex, not kubeflow"),
    ],
)
def test_config_that_contradicts_a_compiled_file_is_refused(settings, message):
    compiled(simple, config("vertex", replicas=3))
    with pytest.raises(trainpool.InputError, match=message):
        compiled("out.yaml", settings, "again.yaml")


@pytest.mark.parametrize(
    "default", [config(replicas=1), config(enabled_for_node_names="other"), {"target": "ssh"}]
)
def test_a_compiled_file_wins_over_a_config_that_was_not_named(default):
    compiled(simple, config("vertex", replicas=3))
    Path("trainpool.yaml").write_text(yaml.dump(default))
    plan = trainpool.plan("out.yaml")
    assert (plan.target, [task.replicas for task in plan.tasks]) == ("vertex", [3])
    said = "its own value for replicas (trainpool.yaml:3)" in plan.tasks[0].notes[-1]
    assert said == (default == config(replicas=1))
    with pytest.raises(trainpool.InputError, match="trainpool.yaml"):
        trainpool.plan("out.yaml", "trainpool.yaml")


def test_a_newer_format_is_refused():
    Path("new.yaml").write_text(compiled(simple, config()).replace("v3:local:", "v4:local:"))
    with pytest.raises(trainpool.InputError, match="format v4.* Upgrade"):
        trainpool.plan("new.yaml", {})


def test_two_tasks_with_different_sizes_and_machines():
    tasks = {
        "train": {"replicas": 2, "primary_pool": {"machine_type": "g2-standard-24"}},
        "report": {"replicas": 5, "primary_pool": {"machine_type": "e2-highmem-8"}},
    }
    compiled(simple, config("vertex", tasks=tasks))
    pools = {n: payload_of(read_ir("out.yaml"), n)["job_spec"]["worker_pool_specs"] for n in tasks}
    assert {
        n: (p[1]["replica_count"], p[1]["machine_spec"]["machine_type"]) for n, p in pools.items()
    } == {
        "train": (1, "g2-standard-24"),
        "report": (4, "e2-highmem-8"),
    }


@pytest.mark.parametrize("shared", ["component", "executor"])
def test_what_is_shared_is_cloned_with_its_second_document(shared):
    @dsl.pipeline
    def twice():
        for _ in range(2):
            kubernetes.add_node_selector(train(), "disk", "ssd")

    spec, platform = yaml.safe_load_all(stock(twice))
    del spec["deploymentSpec"]["executors"]["exec-train-2"]
    del platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]["exec-train-2"]
    spec["components"]["comp-train-2"]["executorLabel"] = "exec-train"
    if shared == "component":
        del spec["components"]["comp-train-2"]
        spec["root"]["dag"]["tasks"]["train-2"]["componentRef"]["name"] = "comp-train"
    Path("shared.yaml").write_text(yaml.dump_all([spec, platform]))
    first, second = users_tasks(files.parse(compiled("shared.yaml", config(replicas=2)), ""))
    assert "TRAINPOOL_REWRITE" in first.env
    assert second.container == container_of(spec, "train")
    assert first.kubernetes == second.kubernetes != {}


def test_a_container_without_a_command_is_refused():
    @dsl.container_component
    def train():
        return dsl.ContainerSpec(image="mine", args=["--fast"])

    with pytest.raises(trainpool.InputError, match="task train: its container has no `command`"):
        trainpool.plan(train, config())


def googles_pipelines():
    import google_cloud_pipeline_components as package

    paths = sorted(Path(package.__file__).parent.rglob("*_pipeline.yaml"))
    assert len(paths) > 10
    return [pytest.param(path, id=path.stem) for path in paths]


@pytest.mark.slow
@pytest.mark.parametrize("path", googles_pipelines())
def test_googles_large_pipelines(path):
    before = files.parse(path.read_text(), "")
    possible = [task for task in before.tasks if can_be_selected(task)]
    unfit = {
        t.name for t in possible if not t.container.get("command") or "gcp_res" in str(t.component)
    }
    names = sorted({task.name for task in possible} - unfit)[::2]
    if not names:
        pytest.skip("every container of this pipeline relies on its image's entrypoint")
    settings = config("vertex", enabled_for_node_names=names, replicas=2)
    after = files.parse(compiled(path, settings), "")
    ParseDict(after.spec, pipeline_spec_pb2.PipelineSpec())
    chosen = {task.path for task in trainpool.plan("out.yaml", {}).tasks}
    assert {path.rpartition("/")[2] for path in chosen} >= set(names)
    for old, new in zip(before.tasks, users_tasks(after), strict=True):
        if old.path in chosen:
            assert new.is_google_launcher
            for kind, bound in old.spec.get("inputs", {}).items():
                assert bound.items() <= new.spec["inputs"][kind].items()
        elif not old.is_dag:
            assert (new.spec, new.component, new.container) == (
                old.spec,
                old.component,
                old.container,
            )


def distributed_task(pipeline):
    (task,) = [t for t in files.parse(stock(pipeline), "").tasks if "TRAINPOOL_REWRITE" in t.env]
    return task


@pytest.mark.parametrize(("replicas", "is_job"), [(1, False), (3, True)])
def test_distribute_under_the_stock_compiler(replicas, is_job):
    step = trainpool.distribute(
        train, config("vertex", enabled_for_node_names=[], replicas=replicas)
    )

    @dsl.pipeline
    def uses_it() -> int:
        task = step(epochs=2).set_retry(3, backoff_duration="10s").set_caching_options(False)
        return report(value=task.output).output

    task = distributed_task(uses_it)
    assert task.is_google_launcher == is_job
    assert task.spec["retryPolicy"]["maxRetryCount"] == 3 and "retryPolicy" not in task.parent.spec
    assert not task.spec["cachingOptions"]
    assert set(step.component_spec.outputs) == {"Output"}


def test_settings_of_one_use_do_not_reach_another():
    step = trainpool.distribute(train, config("vertex", replicas=2))

    @dsl.pipeline
    def twice():
        step().set_retry(3)
        step()

    leaves = [task for task in users_tasks(files.parse(stock(twice), "")) if not task.is_dag]
    assert ["retryPolicy" in task.spec for task in leaves] == [True, False]


@pytest.mark.parametrize(
    ("what", "setter"),
    [
        (train, lambda task: task.set_env_variable("A", "1")),
        (train, lambda task: task.set_accelerator_limit(1)),
        (train, lambda task: task.set_memory_limit("1G")),
        (train, lambda task: kubernetes.add_node_selector(task, "a", "b")),
        (simple, lambda task: task.set_retry(1)),
    ],
)
def test_a_setting_that_cannot_reach_the_replicas_fails_loudly(what, setter):
    step = trainpool.distribute(what, config("vertex", replicas=2))
    with pytest.raises(
        (trainpool.TrainpoolError, ValueError), match="reach|primitive|miss its jobs"
    ):

        @dsl.pipeline
        def uses_it():
            setter(step())


@pytest.mark.parametrize("target", ["local", "vertex"])
def test_what_distribute_returns_runs(target):
    settings = config(target, replicas=2, launcher="direct")
    step, whole = trainpool.distribute(train, settings), trainpool.distribute(simple, settings)

    @dsl.pipeline
    def uses_them() -> int:
        return whole(epochs=step().output).output

    assert trainpool.run(uses_them, {}).outputs == {"Output": 4}
    assert trainpool.distribute(train, {}) is train


def test_compile_writes_the_parameters_as_defaults():
    for given, wanted in ((None, 3), ({"epochs": 4}, 4)):
        trainpool.compile(simple, {"parameters": {"epochs": 3}}, "p.yaml", given)
        assert trainpool.run("p.yaml", {}).parameters == {"epochs": wanted}


@pytest.mark.parametrize("name", ["local", "vertex", "kubeflow", "ssh"])
def test_a_targets_check_edits_no_decision(name):
    settings = trainpool.load_config(config(name, replicas=2, primary_pool={"cpu": 2}))
    target, task = get_target(name, settings), from_object(train).tasks[0]
    decision, same = (decide(task, Block(settings).resolve(["train"]), target) for _ in range(2))
    target.check(decision)
    assert decision == same
