import re

import pytest
from kfp import dsl

import trainpool
from tests.rigs.processes import ROOT
from tests.samples.pipelines import planned
from trainpool.components import finetune
from trainpool.components.builder import TORCH_IMAGE


def image(torch, cuda):
    return f"pytorch/pytorch:{torch}-cuda{cuda}-cudnn9-runtime"


def gpu(name, count=1):
    return {"accelerator_type": name, "accelerator_count": count}


@pytest.mark.parametrize(
    ("target", "used", "pool", "warning"),
    [
        ("vertex", image("2.8.0", "12.8"), gpu("p4"), "cannot run on NVIDIA_TESLA_P4.*cuda12.6"),
        ("kubeflow", image("2.8.0", "12.8"), gpu("p100"), "cannot run on NVIDIA_TESLA_P100"),
        ("vertex", TORCH_IMAGE, {"machine_type": "a4x-highgpu-4g"}, "has Arm CPUs"),
        ("vertex", TORCH_IMAGE, {"machine_type": "c4a-standard-8"}, "has Arm CPUs"),
        ("vertex", image("2.11.0", "12.8"), gpu("v100"), "cannot run on NVIDIA_TESLA_V100"),
        ("vertex", image("2.8.0", "12.6"), gpu("b200", 8), "cannot run on NVIDIA_B200.*cuda13.0"),
        ("vertex", TORCH_IMAGE, gpu("v100"), None),
        ("vertex", image("2.8.0", "12.6"), gpu("p4"), None),
        ("vertex", "my/own:1", gpu("p4"), None),
        ("local", image("2.8.0", "12.8"), gpu("p4"), None),
    ],
)
def test_hardware_that_the_image_cannot_use(target, used, pool, warning):
    reserved = {"reservation_affinity_type": "any_reservation"}
    task = planned(target, image=used, replicas=2, primary_pool=pool, vertex=reserved)
    found = [text for text in task.warnings if used in text]
    assert len(found) == bool(warning) and all(re.search(warning, text) for text in found)


def test_a_task_that_is_not_selected_is_checked_too():
    @dsl.component(base_image=image("2.10.0", "12.8"))
    def evaluate():
        pass

    @dsl.pipeline
    def stock():
        evaluate().set_accelerator_type("NVIDIA_TESLA_P4").set_accelerator_limit(1)
        evaluate().set_env_variable("PIP_BREAK_SYSTEM_PACKAGES", "1")

    hardware, pip = trainpool.plan(stock, {"target": "vertex"}).notes
    assert "cannot run on NVIDIA_TESLA_P4" in hardware
    assert pip.startswith("evaluate: ") and "PEP 668" in pip


@pytest.mark.parametrize(("pool", "cuda"), [(gpu("v100"), "12.6"), (gpu("b200", 8), "13.0")])
def test_the_default_image_has_the_tested_torch_and_runs_on_its_gpus(pool, cuda):
    block = {"enabled_for_node_names": "*", "replicas": 2, "primary_pool": pool}
    block["vertex"] = {"reservation_affinity_type": "any_reservation"}
    (task,) = trainpool.plan(finetune, {"target": "vertex", "distributed_training": block}).tasks
    (tested,) = re.findall("torch==(.*)", (ROOT / "constraints.txt").read_text())
    assert task.image == image(tested, cuda)
    assert not [text for text in task.warnings if "pytorch" in text]


@pytest.mark.parametrize("name", ["digits", "script", "starter", "classify", "finetune"])
def test_pip_can_install_in_every_step_of_the_bundled_pipelines(name):
    plan = trainpool.plan(ROOT / "pipelines" / f"{name}.py", {"target": "kubeflow"})
    assert not [note for note in plan.notes if "PEP 668" in note]
