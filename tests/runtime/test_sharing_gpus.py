from types import SimpleNamespace

import pytest

from trainpool.runtime.group.local import share_gpus


def shared(monkeypatch, visible, nprocs):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    said = []
    return share_gpus(nprocs, said.append), "\n".join(said)


@pytest.mark.parametrize(
    ("visible", "devices"), [("0,1,2", ["0", "1,2"]), ("a,b,c,d,e,f,g", ["a,b", "c,d,e,f"])]
)
def test_enough_gpus_are_divided_in_silence(monkeypatch, visible, devices):
    expected = [{"CUDA_VISIBLE_DEVICES": own} for own in devices]
    assert shared(monkeypatch, visible, [1, 2]) == (expected, "")


@pytest.mark.parametrize(
    ("visible", "nprocs", "devices", "on_each"),
    [
        ("0", [1, 1, 1], ["0", "0", "0"], "3"),
        ("0,1", [1, 2], ["0", "1,0"], "2"),
        ("a,b,c", [2, 2, 2], ["a,b", "c,a", "b,c"], "2"),
    ],
)
def test_replicas_share_too_few_gpus_as_if_on_hosts(monkeypatch, visible, nprocs, devices, on_each):
    envs, said = shared(monkeypatch, visible, nprocs)
    assert [env.pop("CUDA_VISIBLE_DEVICES") for env in envs] == devices
    assert len({env.pop("NCCL_HOSTID") for env in envs}) == len(nprocs)
    same = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "TRAINPOOL_RANKS_PER_GPU": on_each}
    assert envs == [same] * len(nprocs)
    assert f"{sum(nprocs)} ranks share" in said and 'CUDA_VISIBLE_DEVICES=""' in said


def test_the_cpu_is_used_where_one_replica_does_not_fit(monkeypatch):
    envs, said = shared(monkeypatch, "0", [1, 2])
    assert envs == [{"CUDA_VISIBLE_DEVICES": ""}] * 2 and "using the CPU" in said


def test_the_cpu_can_be_asked_for(monkeypatch):
    assert shared(monkeypatch, "", [1, 1]) == ([{}, {}], "")


@pytest.mark.slow
def test_fine_tuning_counts_on_its_share_of_a_gpu(monkeypatch):
    import torch

    from trainpool.components.llm.model.memory import free_bytes

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (60 << 30, 80 << 30))
    assert free_bytes(torch.device("cuda")) == 60 << 30
    for name, value in shared(monkeypatch, "0", [1, 1, 1])[0][0].items():
        monkeypatch.setenv(name, value)
    assert free_bytes(torch.device("cuda")) == 20 << 30


@pytest.mark.slow
def test_fine_tuning_counts_on_its_share_of_this_machines_memory(monkeypatch):
    import psutil
    import torch

    from trainpool.components.llm.model.memory import free_bytes

    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=6000))
    monkeypatch.setenv("WORLD_SIZE", "6")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for primary, share in [("10.0.0.1", 3000), ("127.0.0.1", 1000)]:
        monkeypatch.setenv("MASTER_ADDR", primary)
        assert free_bytes(torch.device("cpu")) == share
