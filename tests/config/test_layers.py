from pathlib import Path

import pytest

import trainpool
from tests.samples.pipelines import nested, planned, simple, with_task
from trainpool.config.layers import with_overrides


def plan(*blocks, sets=(), pipeline=simple):
    layers = [{"distributed_training": block} for block in blocks]
    first = {"target": "vertex", "distributed_training": {"enabled_for_node_names": ["train"]}}
    overrides = [f"distributed_training.{assignment}" for assignment in sets]
    return trainpool.plan(
        pipeline, with_overrides(trainpool.load_config(first, *layers), overrides)
    )


def task(*blocks, **options):
    return plan(*blocks, **options).tasks[0]


@pytest.mark.parametrize(
    ("blocks", "replicas"),
    [
        ([], 1),
        ([{"worker_pool": {"replica_count": 3}}], 4),
        ([{"worker_pool": {"replica_count": 0}, "primary_pool": {"replica_count": 1}}], 1),
        ([{"replicas": 4, "worker_pool": {"replica_count": 3}}], 4),
        ([{"replicas": 8}, {"worker_pool": {"replica_count": 1}}], 2),
        ([{"worker_pool": {"replica_count": 7}}, {"replicas": 2}], 2),
        ([{"replicas": 8}, {"replicas": None}], 1),
        ([{"tasks": {"train": {"replicas": 3}, "tr*": {"replicas": 5}}, "replicas": 2}], 3),
        ([{"tasks": {"t*": {"replicas": 3}, "tr*": {"replicas": 5}}}], 5),
        ([{"tasks": {"train": {"replicas": 8}}}, {"replicas": 2}], 2),
        ([{"replicas": 2, "tasks": {"train": {"replicas": 8}}}, {"tasks": {"train": None}}], 2),
        ([{"replicas": 8, "enabled": False}], 1),
    ],
)
def test_replicas(blocks, replicas):
    assert task(*blocks).replicas == replicas


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"replicas": 4, "worker_pool": {"replica_count": 4}}, "4 workers make 5 replicas"),
        ({"primary_pool": {"replica_count": 2}}, "the primary pool has 1 replica"),
        ({"env": {"RANK": "0"}}, "env.RANK: trainpool sets or clears"),
        ({"env": {"A-B": "0"}}, "a variable's name takes"),
        ({"env": {"A": "0"}, "secret_env": {"A": "a"}}, "also in secret_env"),
        ({"tasks": {"train": {"tasks": {}}}}, "tasks.train.tasks: unknown key"),
    ],
)
def test_contradictions(block, message):
    with pytest.raises(trainpool.InputError, match=message):
        task(block)


def test_set_shrinks_every_selected_task():
    block = {"tasks": {"train*": {"replicas": 8, "worker_pool": {"nproc_per_node": 4}}}}
    tasks = plan(block, sets=["replicas=2", "nproc_per_node=1"], pipeline=nested).tasks
    assert [(t.world_size, t.origins["replicas"]) for t in tasks] == [(2, "--set")] * 3


def test_mappings_merge_lists_replace_and_null_resets():
    first = {"env": {"A": "1", "B": "2"}, "enabled_for_node_names": ["report"], "timeout": "1h"}
    second = {"env": {"B": None, "C": "3"}, "enabled_for_node_names": ["train"], "timeout": None}
    (only,) = plan(first, second).tasks
    assert (only.name, only.env) == ("train", {"A": "1", "C": "3"})
    assert "timeout" not in only.settings
    assert plan(first, None).tasks == []


def test_a_key_given_by_set_may_hold_dots():
    config = with_overrides(
        trainpool.load_config({"distributed_training": {"enabled_for_node_names": "train"}}),
        ["target=kubeflow", "distributed_training.kubeflow.labels.example.org/team=a"],
    )
    assert (
        trainpool.plan(simple, config).tasks[0].settings["kubeflow.labels.example.org/team"] == "a"
    )


def test_a_new_machine_type_resets_the_accelerator():
    t4 = {"machine_type": "n1-standard-8", "accelerator_type": "t4", "accelerator_count": 2}
    kept = task({"primary_pool": t4}, {"primary_pool": {"machine_type": "n1-standard-8"}})
    reset = task({"primary_pool": t4}, {"primary_pool": {"machine_type": "n1-standard-16"}})
    assert (kept.gpus, kept.world_size, reset.gpus) == (2, 2, 0)


def test_workers_take_the_primarys_hardware_and_it_takes_the_tasks():
    pipeline = with_task(
        lambda t: t.set_accelerator_type("NVIDIA_TESLA_T4").set_accelerator_limit(2)
    )
    found = task({"replicas": 3}, pipeline=pipeline)
    assert [(p.accelerator_type, p.nproc_per_node) for p in found.pools] == [
        ("NVIDIA_TESLA_T4", 2)
    ] * 2
    assert found.origins["primary_pool.accelerator_count"] == "task train"
    replaced = task({"primary_pool": {"machine_type": "e2-standard-4"}}, pipeline=pipeline)
    assert replaced.gpus == 0 and "replaces the task's own accelerator" in replaced.warnings[0]
    assert task({"primary_pool": {"accelerator_count": 0}}, pipeline=pipeline).gpus == 0


@pytest.mark.parametrize(
    ("change", "key", "override"),
    [
        (lambda t, size: t.set_cpu_limit(size), "primary_pool.cpu", {"primary_pool": {"cpu": 4}}),
        (lambda t, size: t.set_container_image(size), "image", {"image": "mine"}),
    ],
)
def test_a_run_time_parameter_is_refused_unless_overridden(change, key, override):
    with pytest.raises(
        trainpool.InputError, match=f"{key}: the task takes it from a pipeline param"
    ):
        task(pipeline=with_task(change))
    assert task(override, pipeline=with_task(change)).runs_as == "step"


def test_credentials_in_env_are_hidden_in_a_local_plan():
    env = {"HF_TOKEN": "abc123", "URL": "https://me:hunter2@example.org", "MAX_TOKENS": "5"}
    found = planned(env=env)
    assert found.env["MAX_TOKENS"] == "5"
    assert "abc123" not in str(found) and "hunter2" not in str(found)


def test_options_of_another_target_are_kept_and_ignored():
    block = {"vertex": {"strategy": "spot", "network": "${UNSET}"}, "service_account": "a@b.c"}
    found = planned("local", **block)
    assert found.runs_as == "step" and "no use for service_account" in found.notes[0]
    with pytest.raises(trainpool.InputError, match="vertex.network: the variable UNSET is not set"):
        planned("vertex", **block)


KEDRO = """\
project_id: ${oc.env:PROJECT,my-project}
region: europe-west4
run_config:
  image: example.org/kedro:${commit_id}
  root: my-bucket/runs
  experiment_name: theirs
  service_account: runner@my-project.iam.gserviceaccount.com
  network: {vpc: projects/123/global/networks/net, host_aliases: []}
  distributed_training:
    enabled_for_node_names: [train]
    enabled_for_tags: []
    primary_pool: {machine_type: n1-standard-4, replica_count: 1, accelerator_type: null}
    worker_pool:
      machine_type: n1-standard-8
      replica_count: 2
    base_output_directory: gs://my-bucket/out
"""


def test_kedro_vertexais_form():
    from trainpool.config.layers import merged

    Path("vertexai.yml").write_text(KEDRO)
    found = trainpool.plan(simple, "vertexai.yml")
    assert (found.target, found.tasks[0].replicas) == ("vertex", 3)
    assert [pool.machine_type for pool in found.tasks[0].pools] == [
        "n1-standard-4",
        "n1-standard-8",
    ]
    assert found.tasks[0].origins["replicas"] == "vertexai.yml:15"
    assert {
        p[1]: s.value for p, s in merged(trainpool.load_config("vertexai.yml"), "vertex").items()
    } == {
        "project": "my-project",
        "region": "europe-west4",
        "pipeline_root": "gs://my-bucket/runs",
        "service_account": "runner@my-project.iam.gserviceaccount.com",
        "network": "projects/123/global/networks/net",
    }
