"""A step's shares: what a rank makes of its stack, and what the primary makes of all ranks."""

import itertools
import json
import time
from pathlib import Path

import pytest

from tests.rigs.processes import overrides, trainpool
from tests.rigs.vertex_user import give
from trainpool.runtime.group.slow_rank import SlowRank
from trainpool.runtime.group.step_time import StepTime

PARTS = ("computing", "data", "communicating", "waiting")


def summary(*ranks, steps=10):
    """Each rank is one step's states, which are reported a few at a time and some of them twice."""
    made, facts = StepTime(len(ranks)), {"count": steps + 1, "span_s": steps * 0.5}
    whole = ["ccccbb" + states.capitalize() * steps + "Cbbbbbbb" for states in ranks]
    for end in [*range(3, len(whole[0]), 7), len(whole[0])]:
        for rank, states in enumerate(whole):
            made.on_samples({str(rank): [None, 1000 + end, states[:end][-20:], facts]})
    return made.summary(8)


@pytest.mark.parametrize(
    ("ranks", "shares"),
    [
        (["ccdb", "ccpb"], [0.5, 0.25, 0.25, 0]),
        (["cbbb", "cccb"], [0.5, 0, 0.25, 0.25]),
        # Each waits as much as the other, and no data moves meanwhile.
        (["cbcc", "cccb"], [0.75, 0, 0, 0.25]),
        (["cbbb", "cbbc"], [0.375, 0, 0.625, 0]),
        (["cbbb", "cbcc"], [0.5, 0, 0.375, 0.125]),
        (["c b ", "cdbd"], [0.5, 0, 0.5, 0]),
        (["cnnc", "ccnn"], [0.5, 0, 0.5, 0]),
        (["cnnn", "cccn"], [0.5, 0, 0.25, 0.25]),
    ],
    ids=[
        "even",
        "a slow rank",
        "in turns",
        "one leaves first",
        "a barrier follows",
        "ticks left out",
        "NCCL's late states",
        "NCCL, slow",
    ],
)
def test_only_the_time_between_the_first_and_the_last_step_is_divided(ranks, shares):
    step = summary(*ranks)
    assert [step[part] for part in PARTS] == shares
    assert (step["seconds"], step["outside_s"]) == (0.5, 2.5)
    assert (step["overlapped"] is None) == ("n" in ranks[0])


def test_what_hides_behind_the_computing_is_computing():
    step = summary("cooob", "ccoob", steps=20)
    assert (step["computing"], step["overlapped"], step["communicating"]) == (0.8, 0.4, 0.2)


def test_the_reports_of_many_ranks_take_no_look_at_all_the_others():
    ranks, step_time, slow_rank = 8192, StepTime(8192), SlowRank()
    slow_rank.on_start([8] * (ranks // 8))
    began = time.process_time()
    for second, rank in itertools.product((1, 2), range(ranks)):
        totals, facts = [2 * second, second, second], {"count": 3, "span_s": 2}
        step_time.on_samples({str(rank): [totals, 20 * second, "Cb" * 10 * second, facts]})
        slow_rank.on_waits({str(rank): totals})
    # A look at all ranks for each report takes over ten seconds.
    assert time.process_time() - began < 3 and step_time.summary(2)["communicating"] == 0.5


def test_too_few_ticks_give_no_shares_and_no_steps_give_nothing():
    assert summary("cb", "cb", steps=3).keys() == {"count", "seconds", "outside_s"}
    assert StepTime(2).summary(100) is None


TRAIN = """\
from kfp import dsl

@dsl.component(base_image="python:3.11")
def train(source: str, optimized: bool = True):
    import json, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    spent = {"data": 0, "computing": 0}

    def pause(part, seconds):
        since = time.monotonic()
        time.sleep(seconds)
        spent[part] += time.monotonic() - since

    def get_batch():
        pause("data", 0.06)
        return torch.ones(1, 100)

    def batches():
        for _ in range(25):
            pause("data", 0.06)
            yield torch.ones(1, 100)

    class Samples:
        __len__ = lambda self: 25
        __getitem__ = lambda self, index: get_batch()

    sources = {
        "loader": torch.utils.data.DataLoader(Samples()),
        "generator": batches(),
        "function": range(25),
    }
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 100, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def steps():
        for batch in sources[source]:
            loss = model(get_batch() if source == "function" else batch).sum()
            pause("computing", 0.03 + 0.1 * dist.get_rank())
            loss.backward()
            if optimized:
                optimizer.step()
            yield

    began = time.monotonic()
    for _ in steps():
        pass
    whole = time.monotonic() - began
    with open(f"truth-{dist.get_rank()}.json", "w") as file:
        json.dump({"seconds": whole / 25, **{k: v / whole for k, v in spent.items()}}, file)
    dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        "source=loader",
        pytest.param("source=generator", marks=pytest.mark.repeat),
        pytest.param("source=function optimized=false", marks=pytest.mark.repeat),
    ],
)
def test_unedited_code_from_its_run_to_a_forecast(given, capsys):
    Path("p.py").write_text(TRAIN)
    group = overrides(enabled_for_node_names="train", replicas=2, launcher="direct")
    group += ["--set=prices.per_hour.default=36", *(f"--param={each}" for each in given.split())]
    task = trainpool("run", "p.py:train", *group, "--json").ends_with(0).json["tasks"]["train"]
    step, truths = task["step"], [json.loads(Path(f"truth-{n}.json").read_text()) for n in "01"]
    assert (step["count"], step["batch"]) == (25, None)
    # DDP also broadcasts its buckets' order once.
    assert step["bytes"] == pytest.approx(100 * 100 * 4, abs=20)
    assert sum(step[part] for part in PARTS) == pytest.approx(1)
    for part in "data", "computing":
        assert step[part] == pytest.approx(sum(truth[part] for truth in truths) / 2, abs=0.12)
    assert step["waiting"] > step["communicating"]
    assert 0 < task["cost_of_waiting"] < task["cost"] <= 72 / 3600 * sum(task["time"].values())

    said = give(capsys, "status", "last").stdout
    assert "39.1 KiB exchanged; computing" in said and "Estimated cost: " in said
    give(capsys, "report", "last", "-o", "r.html")
    assert '<i class="waiting" style="width:' in Path("r.html").read_text()
    larger = [*group, *overrides(replicas=4), "--like=last"]
    (planned,) = give(capsys, "plan", "p.py:train", *larger, "--json").json["tasks"]
    by_size = {each["replicas"]: each for each in planned["forecast"]}
    assert by_size.keys() >= {2, 4, 8} and by_size[4]["seconds"] < by_size[2]["seconds"]
    took_s = task["time"]["setup_s"] + task["time"]["running_s"]
    assert by_size[2]["seconds"] == pytest.approx(took_s, abs=0.3)
    assert "<- planned" in give(capsys, "plan", "p.py:train", *larger).stdout
