import json
import re

import pytest
from google.protobuf.json_format import ParseDict
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from kfp import compiler, dsl, kubernetes
from kfp.kubernetes.kubernetes_executor_config_pb2 import KubernetesExecutorConfig

import trainpool
from tests.rigs.kubernetes.backend import compiled
from tests.rigs.processes import ROOT
from tests.samples.pipelines import config, planned, simple, train, with_task
from trainpool.ir import files
from trainpool.ir.archives import is_producer
from trainpool.runtime.entrypoints.launcher_step import read_request
from trainpool.runtime.kubernetes.job import fill, sizes
from trainpool.runtime.specs.task import Policy
from trainpool.targets.kubeflow.compiling.steps import job_stem, usual_request


def task_of(pipeline, **block):
    (task,) = [
        t for t in compiled(pipeline, {"tasks": {"train": {}}, **block}).tasks if t.name == "train"
    ]
    ParseDict(task.kubernetes, KubernetesExecutorConfig())
    return task


def candidates(task):
    return read_request(task.container["command"][-2], usual_request())["candidates"]


def pod_of(task, **values):
    (candidate,) = [c for c in candidates(task) if c["title"] == "Job"]
    return fill(candidate["manifest"], values)["spec"]["template"]["spec"]


def with_gpu(task):
    task.set_accelerator_type("nvidia.com/gpu").set_accelerator_limit(2).set_memory_request("1G")
    kubernetes.add_node_selector(task, "gpu", "a100")
    kubernetes.add_toleration(task, "gpu", "Exists")
    kubernetes.set_image_pull_secrets(task, ["registry"])


def test_one_replica_is_a_standard_step_with_shared_memory_and_secrets():
    task = task_of(
        with_task(with_gpu), secret_env={"HF_TOKEN": "hf/token"}, kubeflow={"labels": {"a": "b"}}
    )
    assert task.container["resources"]["accelerator"]["count"] == "2"
    assert "memoryLimit" not in task.container["resources"]
    own = task.kubernetes
    assert [(m["mountPath"], m["medium"]) for m in own["emptyDirMounts"]] == [
        ("/dev/shm", "Memory")
    ]
    assert own["secretAsEnv"][0]["keyToEnv"] == [{"secretKey": "token", "envVar": "HF_TOKEN"}]
    assert own["podMetadata"] == {"labels": {"a": "b"}} and own["nodeSelector"]


def test_the_launcher_holds_no_gpu():
    task = task_of(with_task(with_gpu), replicas=2, kubeflow={"launcher_image": "own:1"})
    assert "accelerator" not in task.container["resources"]
    assert sorted(task.kubernetes) == ["imagePullSecret", "podMetadata"]
    assert task.container["image"] == "own:1"
    pod = pod_of(task, pull_secrets=[{"name": "registry"}, {"name": "the account's"}])
    assert pod["containers"][0]["resources"] == {
        "limits": {"nvidia.com/gpu": "2"},
        "requests": {"memory": "1G"},
    }
    assert len(pod["imagePullSecrets"]) == 2


def test_the_launcher_has_requests_and_a_place_and_is_not_evicted():
    launcher = {
        "launcher_cpu": "500m",
        "launcher_memory": "2G",
        "launcher_node_selector": {"pool": "steady"},
        "launcher_tolerations": [{"key": "steady", "value": True, "effect": "noschedule"}],
    }
    own = with_task(lambda task: kubernetes.add_pod_annotation(task, "a", "b"))
    task = task_of(own, replicas=2, kubeflow=launcher)
    assert task.container["resources"] == {
        "cpuRequest": 0.5,
        "resourceCpuRequest": "0.5",
        "memoryRequest": 2,
        "resourceMemoryRequest": "2G",
    }
    assert task.kubernetes["podMetadata"]["annotations"] == {
        "a": "b",
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }
    # The steps that write its archives must find a node too.
    for step in [task, *filter(is_producer, task.pipeline.tasks)]:
        assert step.kubernetes["nodeSelector"] == {"labels": {"pool": "steady"}}
        assert step.kubernetes["tolerations"] == [
            {"key": "steady", "operator": "Equal", "value": "true", "effect": "NoSchedule"}
        ]
    assert not {"nodeSelector", "tolerations"} & pod_of(task).keys()
    (note,) = planned("kubeflow", kubeflow={"launcher_cpu": 1}).notes
    assert note == "a standard step has no use for kubeflow.launcher_cpu"


def test_a_kind_that_pod_security_may_refuse_is_tried_where_no_other_is_left():
    task = task_of(simple, replicas=2, kubeflow={"kind": "pytorchjob"})
    (candidate,) = candidates(task)
    assert list(candidate["if_restricted"]) == ["warnings"]


def test_the_rarer_settings():
    def change(task):
        kubernetes.add_ephemeral_volume(task, "scratch", "/scratch", ["ReadWriteOnce"], "5Gi")
        kubernetes.empty_dir_mount(task, "memory", "/dev/shm", "Memory", "2Gi")
        kubernetes.add_node_affinity(task, [{"key": "zone", "operator": "In", "values": ["a"]}])
        kubernetes.add_toleration_json(task, {"key": "a", "toleration_seconds": 5})
        kubernetes.add_toleration_json(task, [{"key": "b"}])
        kubernetes.set_security_context(task, run_as_user=1000)
        kubernetes.set_image_pull_policy(task, "Always")

    pod = pod_of(task_of(with_task(change), replicas=2))
    (container,) = pod["containers"]
    assert (container["imagePullPolicy"], container["securityContext"]) == (
        "Always",
        {"runAsUser": 1000},
    )
    assert [m["name"] for m in container["volumeMounts"] if m["mountPath"] == "/dev/shm"] == [
        "memory"
    ]
    assert pod["tolerations"] == [{"key": "a", "tolerationSeconds": 5}, {"key": "b"}]
    assert "5Gi" in str(pod["volumes"]) and "'values': ['a']" in str(
        pod["affinity"]["nodeAffinity"]
    )
    with pytest.raises(
        trainpool.InputError, match="(?s)Use kind: pytorchjob.*cannot express imagePullPolicy"
    ):
        task_of(with_task(change), replicas=2, kubeflow={"kind": "trainjob"})


def test_a_value_from_outside_a_loop_reaches_the_launcher():
    @dsl.pipeline
    def looped(claim: str):
        with dsl.ParallelFor([1, 2]):
            kubernetes.mount_pvc(train(), claim, "/data")

    bound = task_of(looped, replicas=2).spec["inputs"]["parameters"]
    assert bound["trainpool-pod-0"] == {"componentInputParameter": "pipelinechannel--claim"}


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"kubeflow": {"kind": "job"}, "worker_pool": {"cpu": 2}}, "cannot express a worker_pool"),
        ({"kubeflow": {"kind": "job", "runtime": "mine"}}, "cannot express kubeflow.runtime"),
        ({"kubeflow": {"labels": {"a": "b c"}}}, "kubeflow.labels.a: "),
        ({"kubeflow": {"queue": "Big Queue"}}, "is no Kubernetes name"),
        ({"kubeflow": {"launcher_node_selector": {"a": "b c"}}}, "launcher_node_selector.a: "),
        ({"kubeflow": {"launcher_tolerations": [{"value": "a"}]}}, "in item 1, give a key"),
        ({"kubeflow": {"launcher_tolerations": [{"effect": "Never"}]}}, "not one of NoSchedule"),
        ({"kubeflow": {"launcher_tolerations": [{"operator": "Exists", "value": 1}]}}, "any value"),
        ({"secret_env": {"A": "hf-token"}}, "a Secret's name and key"),
        ({"checkpoint_dir": "/tmp/c"}, "on no volume that outlasts a pod"),
        ({"primary_pool": {"machine_type": "big"}}, "Set cpu and memory instead"),
        ({"primary_pool": {"accelerator_type": "l4"}}, "it needs accelerator_count"),
    ],
)
def test_mistakes(block, message):
    with pytest.raises(trainpool.InputError, match=message):
        planned("kubeflow", replicas=2, **block)


def test_sizes():
    def large(kib):
        return with_task(lambda task: task.set_env_variable("LARGE", "x" * (kib << 10)))

    assert "may refuse more than 55" in planned("kubeflow", large(55), replicas=2).warnings[0]
    with pytest.raises(trainpool.InputError, match="Kubeflow takes 120"):
        planned("kubeflow", large(120), replicas=2)
    assert (
        not trainpool.plan(ROOT / "pipelines/digits.py", ROOT / "config/kubeflow.yaml")
        .tasks[0]
        .warnings
    )


@seed(1)
@settings(deadline=None)
@given(st.text())
def test_any_task_name_gives_a_valid_job_name(name):
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,27}", job_stem(name))


@pytest.mark.parametrize("replicas", [1, 2])
def test_distribute_and_compiling_again(replicas):
    settings = config("kubeflow", replicas=replicas)
    step = trainpool.distribute(train, settings)
    compiler.Compiler().compile(dsl.pipeline(lambda: step() and None, name="outer"), "stock.yaml")
    with open("stock.yaml") as file:
        (task,) = [task for task in files.parse(file.read(), "").tasks if task.env]
    assert ("/dev/shm" in json.dumps(task.kubernetes)) == (replicas == 1)
    trainpool.compile(simple, settings, "a.yaml")
    trainpool.compile("a.yaml", settings, "b.yaml")
    with open("a.yaml") as first, open("b.yaml") as second:
        assert first.read() == second.read()


@pytest.mark.parametrize("workers", [0, 4])
def test_a_parameter_fills_each_kind_as_that_number_would(workers):
    def manifests(count):
        task = task_of(simple, worker_pool={"replica_count": count}, service_account="a")
        return [fill(c["manifest"], sizes(1 + workers, Policy())) for c in candidates(task)]

    filled = manifests({"parameter": "workers"})
    assert filled == manifests(workers)
    assert {each["kind"] for each in filled} == {"TrainJob", "PyTorchJob", "Job"}
    assert filled[0]["spec"]["trainer"]["numNodes"] == 1 + workers
