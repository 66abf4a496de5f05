"""The workers parameter and fallbacks, as far as a plan and a compiled file show them."""

import json
from pathlib import Path

import jsonschema
import pytest
from kfp import components, dsl

import trainpool
from tests.rigs import vertex_backend
from tests.rigs.vertex_user import give
from tests.samples.pipelines import config, nested, planned, report, simple, train
from trainpool.config.json_schema import json_schema

FILE = """\
distributed_training:
  enabled_for_node_names: [train]
  primary_pool: {machine_type: g2-standard-24}
  worker_pool:
    replica_count: {parameter: workers, default: 3}
  fallbacks:
    - {vertex: {strategy: flex_start}}
    - {replicas: 2, primary_pool: {machine_type: a2-highgpu-4g}}
    - primary_pool: {machine_type: g2-standard-8}
"""


def counted(default=3, name="workers", **pool):
    return {"worker_pool": {"replica_count": {"parameter": name, "default": default}, **pool}}


def plan_of(text=FILE, target="vertex", **parameters):
    Path("c.yaml").write_text(text)
    return trainpool.plan(simple, ["c.yaml", {"target": target}], parameters).tasks[0]


@dsl.pipeline
def declaring(workers: int = 5, name: str = "", spare: int = None):  # noqa: RUF013
    train()


@pytest.mark.parametrize("target", ["local", "vertex", "kubeflow"])
def test_the_plan_has_the_size_that_the_parameter_gives(target):
    settings = config(target, **counted(nproc_per_node=2))
    for given, size in [({}, (4, 7)), ({"workers": "1"}, (2, 3)), ({"workers": 9.0}, (10, 19))]:
        (task,) = trainpool.plan(simple, settings, given).tasks
        assert (task.replicas, task.world_size) == size
        assert (task.runs_as, task.workers_parameter) == ("job", "workers")


def test_the_pipelines_own_input_is_used():
    assert planned(pipeline=declaring, **counted(None)).replicas == 6
    plan = trainpool.plan(declaring, config(**counted(2)))
    assert plan.tasks[0].replicas == 3 and "replaces the pipeline's own, 5" in plan.notes[0]


def test_with_no_default_a_run_must_give_it():
    assert "workers has no value yet" in planned(**counted(None)).notes[-1]
    with pytest.raises(trainpool.InputError, match="workers"):
        trainpool.run(simple, config(**counted(None)))


def test_the_later_of_a_number_and_a_parameter_wins():
    number, parameter = config(replicas=2), config(**counted())
    (task,) = trainpool.plan(simple, [parameter, number]).tasks
    assert (task.replicas, task.workers_parameter) == (2, None)
    assert trainpool.plan(simple, [number, parameter]).tasks[0].replicas == 4
    with pytest.raises(trainpool.InputError, match="workers"):
        trainpool.run(simple, [parameter, number], {"workers": 1})
    assert planned(enabled=False, **counted()).runs_as == "step"


@pytest.mark.parametrize(
    ("block", "said"),
    [
        (counted(-1), "the default of workers: expected a whole number of 0 or more"),
        (counted(1.5), "the default of workers: expected a whole number"),
        (counted(name="my workers"), "`parameter` takes a name"),
        ({"worker_pool": {"replica_count": {"paramter": "n"}}}, "Did you mean parameter"),
        ({"primary_pool": counted()["worker_pool"]}, "Give the parameter to worker_pool"),
        ({**counted(), "replicas": 2}, "and so does `replicas`. Keep one"),
        (counted(name="name"), "input name is not an int"),
        (counted(None, "spare"), "input spare may be None"),
    ],
)
def test_a_wrong_parameter_in_the_config(block, said):
    with pytest.raises(trainpool.InputError, match=f"replica_count.*{said}"):
        planned(pipeline=declaring, **block)


def test_one_parameter_has_one_default():
    tasks = {"train": counted(1), "report": counted(2)}
    with pytest.raises(trainpool.InputError, match="workers has the default . at"):
        planned(tasks=tasks)


@pytest.mark.parametrize(
    ("target", "value", "said"),
    [
        ("local", -1, "0 or more, not -1"),
        ("kubeflow", 1.5, "whole number, not 1.5"),
        ("kubeflow", 100_000, "99,999"),
        ("vertex", 0, "an empty worker pool is not known to work"),
    ],
)
def test_a_wrong_value_is_refused_by_name(target, value, said):
    settings = config(target, **counted())
    trainpool.compile(simple, settings, "x.yaml")
    for pipeline, own in [(simple, settings), ("x.yaml", {})]:
        for verb in (trainpool.plan, trainpool.run)[: 1 + (pipeline == "x.yaml")]:
            with pytest.raises(trainpool.InputError, match=f"workers.*{said}"):
                verb(pipeline, own, {"workers": value})
    assert not Path(".trainpool/runs").exists()


def test_a_plan_refuses_a_misspelt_parameter():
    with pytest.raises(trainpool.InputError, match="no parameter wrkers"):
        trainpool.plan(simple, config(**counted()), {"wrkers": 1})


def test_a_compiled_file_is_sized_only_by_its_parameter():
    settings = config("vertex", **counted())
    trainpool.compile(simple, settings, "x.yaml")
    assert trainpool.plan("x.yaml", settings, {"workers": 7}).tasks[0].replicas == 8
    with pytest.raises(trainpool.InputError, match="Use --param workers=N"):
        trainpool.plan("x.yaml", config("vertex", replicas=2))


def test_on_vertex_every_use_waits_for_the_check():
    block = {"enabled_for_node_names": "train*", **counted()}
    ir = vertex_backend.compile_to_ir(nested, block)
    assert "workers" in components.load_component_from_file("compiled.yaml").component_spec.inputs
    tasks = ir["root"]["dag"]["tasks"]
    assert "trainpool-check-workers" in tasks["exit-handler-1"]["dependentTasks"]
    # Kubeflow would run an exit task once for each task that it depends on.
    assert tasks["report"]["dependentTasks"] == ["exit-handler-1"]


def test_a_task_that_is_not_selected_is_left_alone():
    @dsl.pipeline
    def two():
        train(), report()

    ir = vertex_backend.compile_to_ir(two, {"tasks": {"train": counted()}})
    assert "workers" not in json.dumps(ir["root"]["dag"]["tasks"]["report"])


def test_each_fallback_is_a_layer_on_the_first_choice():
    found = [
        (each.number, each.replicas, each.gpus, each.pools[-1].accelerator_type)
        for each in plan_of(workers=5).fallbacks
    ]
    assert found == [
        (1, 6, 12, "NVIDIA_L4"),
        (2, 2, 8, "NVIDIA_TESLA_A100"),
        (3, 6, 6, "NVIDIA_L4"),
    ]


def test_the_plan_shows_every_choice_also_of_a_compiled_file(capsys):
    plan_of()
    trainpool.compile(simple, ["c.yaml", {"target": "vertex"}], "x.yaml")
    said = give(capsys, "plan", "x.yaml").stdout
    assert "fallback 1: 4 x 2 = 8 on g2-standard-24, 2 NVIDIA_L4 (vertex.strategy=FLEX_S" in said
    assert "4 NVIDIA_TESLA_A100 (primary_pool.machine_type=a2-highgpu-4g replicas=2)" in said
    assert "detached or scheduled run" in said and "--param workers" in said


def test_a_target_takes_the_fallbacks_that_it_can_use():
    task = plan_of(target="kubeflow")
    assert [each.number for each in task.fallbacks] == [2, 3]
    assert "fallback 1 has only another target's keys, and is skipped" in task.notes
    task = plan_of(FILE.replace("g2-standard-8", "'${UNSET}'"), "local")
    assert not task.fallbacks and "the local target has no use for fallbacks" in task.notes


def test_fallbacks_make_one_replica_a_job_and_are_replaced_as_a_list():
    first = config("kubeflow", fallbacks=[{"replicas": 2}, {"replicas": 3}])
    assert trainpool.plan(simple, first).tasks[0].runs_as == "job"
    (task,) = trainpool.plan(simple, [first, config("kubeflow", fallbacks=[{"replicas": 4}])]).tasks
    assert [each.replicas for each in task.fallbacks] == [4]
    for none in ([], None):
        (task,) = trainpool.plan(simple, [first, config("kubeflow", fallbacks=none)]).tasks
        assert task.runs_as == "step"


@pytest.mark.parametrize(
    ("layer", "said"),
    [
        ("{replica: 2}", "Did you mean replicas"),
        ("{replicas: 0}", "1 or more"),
        ("{}", "item 4 is empty"),
        ("spot", "expected `key: value` lines"),
        ("{fallbacks: [{replicas: 1}]}", "has fallbacks of its own"),
        ("{checkpoint_dir: gs://b/c}", "all choices share this key"),
        ("{worker_pool: {replica_count: {parameter: n}}}", "a fallback takes a number"),
        ("{primary_pool: {machine_type: '${UNSET}'}}", "UNSET"),
        ("{primary_pool: {accelerator_count: 3}}", "(?s:.*)That is in fallback 4"),
    ],
)
def test_a_wrong_fallback_is_refused_with_its_line(layer, said):
    with pytest.raises(trainpool.InputError, match=f"c.yaml:10: .*{said}"):
        plan_of(f"{FILE}    - {layer}\n")


@pytest.mark.parametrize(
    ("value", "said"),
    [({"replicas": 2}, "expected a list"), ([{"replicas": 2}] * 11, "at most 10")],
)
def test_fallbacks_are_a_short_list(value, said):
    with pytest.raises(trainpool.InputError, match=f"fallbacks: .*{said}"):
        planned("vertex", fallbacks=value)


def test_a_credential_in_a_fallback_is_refused():
    settings = config("kubeflow", fallbacks=[{"env": {"API_TOKEN": "hunter2hunter2"}}])
    with pytest.raises(trainpool.InputError, match="env.API_TOKEN: this is a credential"):
        trainpool.plan(simple, settings)


def test_the_editors_schema_knows_both():
    block = {**counted(), "fallbacks": [{"vertex": {"strategy": "spot"}}]}
    jsonschema.validate({"distributed_training": block}, json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"distributed_training": {"fallbacks": [{"a": 1}]}}, json_schema())
