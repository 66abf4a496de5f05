import pytest

import trainpool
from tests import contract
from tests.rigs.marks import repeats
from tests.rigs.network import require_namespaces

pytestmark = pytest.mark.slow
UNEVEN = {
    "replicas": 2,
    "primary_pool": {"nproc_per_node": 1},
    "worker_pool": {"nproc_per_node": 2},
}


@pytest.mark.parametrize(
    ("settings", "nprocs"),
    [
        ({"replicas": 2, "nproc_per_node": 2}, [2, 2]),
        (UNEVEN, [1, 2]),
        ({"replicas": 3, "enabled": False}, [1]),
    ],
    ids=["2x2", "1+2", "disabled"],
)
def test_local(settings, nprocs, monkeypatch):
    if settings is UNEVEN:
        # KFP then imports XGBoost in each rank, which must not pass for a training with it.
        monkeypatch.setenv("TRAINPOOL_TEST_PLAIN_PYTHON", "1")
    config = {"distributed_training": contract.block(**settings)}
    result = trainpool.run(contract.PIPELINE, config, {"text": contract.TEXT})
    contract.check(result.outputs, nprocs)
    assert result.tasks["group"].world_size == sum(nprocs)


@pytest.mark.parametrize(
    ("settings", "nprocs"),
    [
        ({"replicas": 2, "nproc_per_node": 2}, [2, 2]),
        *repeats(({"vertex": {"strategy": "standard"}}, [1])),
    ],
    ids=["2x2", "job-of-one"],
)
def test_vertex_rehearsal(settings, nprocs):
    config = {"target": "vertex", "distributed_training": contract.block(**settings)}
    plan = trainpool.compile(contract.PIPELINE, config, "vertex.yaml")
    assert [task.runs_as for task in plan.tasks] == ["job"] * 3
    contract.check(trainpool.run("vertex.yaml", None, {"text": contract.TEXT}).outputs, nprocs)


@pytest.mark.repeat
def test_kubeflow_rehearsal():
    require_namespaces()
    config = {"target": "kubeflow", "distributed_training": contract.block(replicas=2)}
    trainpool.compile(contract.PIPELINE, config, "kubeflow.yaml")
    contract.check(trainpool.run("kubeflow.yaml", None, {"text": contract.TEXT}).outputs, [1, 1])


@pytest.mark.gpu
@pytest.mark.repeat
@pytest.mark.parametrize("target", ["local", "vertex"])
def test_with_a_rank_on_each_replica_which_fits_on_one_gpu(target, on_gpu):
    config = {"target": target, "distributed_training": contract.block(replicas=3)}
    trainpool.compile(contract.PIPELINE, config, "compiled.yaml")
    outputs = trainpool.run("compiled.yaml", None, {"text": contract.TEXT}).outputs
    contract.check(outputs, [1, 1, 1])
    assert {own["backend"] for own in outputs["seen"]} == {"nccl" if on_gpu else "gloo"}
