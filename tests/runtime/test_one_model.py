"""Ranks that train models of their own fail the task, and every way of sharing one passes."""

import json
from pathlib import Path

import pytest

from tests.rigs.marks import repeats
from tests.rigs.processes import BIN, Started
from trainpool.runtime.group.one_model import OneModel

# One start of torch tries many ways, each with a watcher of its own as the probe would make it.
WAYS = """\
import json, sys, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from trainpool.runtime.ranks.exchanges import Exchanges
from trainpool.runtime.ranks.probe import _collectives

dist.init_process_group("gloo")
rank = dist.get_rank()

def train(wrap=lambda m: m, before_step=lambda *_: None, after_step=lambda *_: None, width=1):
    model = torch.nn.Linear(width, 1)
    for p in model.parameters():
        dist.broadcast(p.data, 0)
    wrapped = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 31):
        optimizer.zero_grad()
        loss = wrapped(torch.full((4, width), rank / width)).square().mean()
        loss.backward()
        before_step(model, loss)
        optimizer.step()
        after_step(model, step)
    dist.barrier()

def log(model, loss):
    dist.all_reduce(loss.detach())
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

def by_hand(model, loss):
    for p in model.parameters():
        dist.all_reduce(p.grad)

def average(model, step):
    if step == 30:
        flat = parameters_to_vector(model.parameters()).detach()
        dist.all_reduce(flat)
        vector_to_parameters(flat / 2, model.parameters())

def pass_on(model, loss):
    dist.recv(torch.zeros(1), 0) if rank else dist.send(loss.detach().reshape(1), 1)

def bypassed(model):
    model.kept = [DistributedDataParallel(model)]
    return model

def fsdp(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

def row_parallel(model):
    from torch.distributed.nn import all_reduce
    return lambda rows: all_reduce(model(rows).flatten())

ways = {
    "nothing": {},
    "a loss for the log": {"before_step": log},
    "a mapping for the log": {"width": 4000, "after_step": lambda m, n: dist.all_gather_object([0, 0], {"step": n})},
    "DDP that is not called": {"wrap": bypassed},
    "DDP": {"wrap": DistributedDataParallel},
    "FSDP": {"wrap": fsdp, "width": 4},
    "by hand": {"before_step": by_hand},
    "a late average": {"after_step": average, "width": 4000},
    "pipeline": {"before_step": pass_on, "width": 4000},
    "tensor": {"wrap": row_parallel, "width": 4000},
}
found = {}
for name, options in ways.items():
    watcher = Exchanges(lambda text: found.update({name: text.split()[0]}), _collectives)
    watcher.on_group(True)
    train(**options)
    last = found[name]
    watcher._set("together")
    found[name] = last
json.dump(found, open(f"found-{rank}.json", "w"))
dist.destroy_process_group()
"""
TRAINS = """\
import sys, time, torch
how, pause_s = sys.argv[1], float(sys.argv[2])
if how == "group":
    torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(1, 1)
model(torch.ones(1)).sum().backward()
if how == "saves":
    model.state_dict()
elif how != "attributes":
    torch.optim.SGD(model.parameters(), 0.1).step()
time.sleep(pause_s)
if how == "group":
    torch.distributed.destroy_process_group()
"""


def launch(script, *arguments, flags=()):
    Path("train.py").write_text(script)
    common = [BIN / "trainpool", "launch", "--replicas=2", "--launcher=direct", *flags]
    return Started([*common, "train.py", *arguments])


@pytest.mark.slow
def test_each_way_of_sharing_a_model_is_told_from_a_log():
    launch(WAYS, flags=["--independent-ranks"]).ends_with(0)
    for rank in range(2):
        found = json.loads(Path(f"found-{rank}.json").read_text())
        assert list(found.values()) == ["apart"] * 4 + ["together"] * 6, found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "pause_s", "cause"),
    [
        ("steps", 3600, "have formed no process group together"),
        ("group", 0, "have exchanged no gradients or weights"),
        *repeats(("saves", 0, "have formed no process group together")),
    ],
)
def test_ranks_that_train_apart_fail(how, pause_s, cause):
    said = launch(TRAINS, how, str(pause_s), flags=["--max-restarts=1"]).ends_with(1).stderr
    assert cause in said and "DistributedDataParallel" in said and "restarting" not in said


@pytest.mark.parametrize(
    ("how", "flags"), repeats(("steps", ["--independent-ranks"]), ("attributes", []))
)
def test_separate_models_on_purpose_and_gradients_without_training_pass(how, flags):
    launch(TRAINS, how, "0", flags=flags).ends_with(0)


@pytest.mark.parametrize(
    ("states", "remedy"),
    [
        (["alone lightning"] * 2, "num_nodes"),
        (["apart accelerate.accelerator"] * 2, "accelerator.prepare()"),
        (["alone torch", "backward torch"], "init_process_group"),
        (["stepped jax", "derived jax"], "jax.distributed.initialize()"),
        (["fitted xgboost"] * 2, "CommunicatorContext"),
        (["derived jax"] * 2, None),
        (["fitted xgboost"], None),
        (["fitted xgboost", "fitted xgboost", "backward torch"], None),
        (["alone torch"], None),
        (["apart torch", "joined torch"], None),
        (["apart torch", "apart torch", "together torch"], None),
    ],
)
def test_the_verdict_on_the_ranks_states(states, remedy):
    judge = OneModel()
    judge.on_states({str(rank): state for rank, state in enumerate(states)})
    assert not judge.problem(has_ended=False)
    problem = judge.problem(has_ended=True)
    assert remedy in problem if remedy else not problem
