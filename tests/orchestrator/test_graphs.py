"""Local runs of whole pipelines."""

import os
import random
from pathlib import Path
from typing import NamedTuple

import kfp
import pytest
from kfp import dsl

import trainpool
from tests.rigs.processes import owned
from tests.rigs.processes import trainpool as command
from tests.samples.pipelines import IMAGE, config, nested, report, simple, train


def direct(**block):
    return config(**{"replicas": 2, "launcher": "direct", **block})


def test_loops_conditions_exit_handlers_and_sub_pipelines():
    result = trainpool.run(nested, direct(enabled_for_node_names="train*"))
    assert {name: (task.state, task.world_size) for name, task in result.tasks.items()} == {
        "train": ("succeeded", 2),
        "train-2": ("succeeded", 2),
        "report": ("succeeded", 1),
    }
    assert {"train-2", "train-2.2", "train", "train.2"} <= set(os.listdir(result.run_dir))
    assert trainpool.run(nested, {}, {"flag": False}).tasks["train-2"].state == "skipped"


@dsl.component(base_image=IMAGE)
def measure(n: int) -> NamedTuple("Outputs", [("accuracy", float), ("sizes", list)]):
    return 0.99, list(range(n))


@dsl.component(base_image=IMAGE)
def total(values: list) -> int:
    return sum(values)


@pytest.mark.parametrize(("n", "expected"), [(3, 3), (0, 0)])
def test_conditions_and_loops_over_named_outputs(n, expected):
    @dsl.pipeline
    def gated() -> int:
        measured = measure(n=n)
        with dsl.If(measured.outputs["accuracy"] > 0.9):
            train()
        with dsl.ParallelFor(measured.outputs["sizes"]) as size:
            each = report(value=size)
        return total(values=dsl.Collected(each.output)).output

    result = trainpool.run(gated, {})
    assert (result.tasks["train"].state, result.outputs["Output"]) == ("succeeded", expected)


@dsl.component(base_image=IMAGE)
def flaky(marker: str) -> str:
    import os

    if not os.path.exists(marker):
        open(marker, "w").close()
        raise OSError("the first attempt fails")
    return "second"


@dsl.component(base_image=IMAGE)
def record(status: dsl.PipelineTaskFinalStatus):
    with open("status", "w") as file:
        file.write(status.state)


@dsl.container_component
def show(made: int, outer: int, inner: int):
    return dsl.ContainerSpec(IMAGE, ["echo", "given", made, outer, inner])


def test_a_loop_keeps_the_values_that_come_from_outside_it(capsys):
    @dsl.pipeline
    def looping():
        made = report(value=7).output
        with dsl.ParallelFor([1, 2]) as outer, dsl.ParallelFor([30]) as inner:
            show(made=made, outer=outer, inner=inner)

    trainpool.run(looping, {})
    given = [line for line in capsys.readouterr().err.splitlines() if "given" in line]
    assert sorted(given) == [
        "show[0.0: inner=30, outer=1] | given 7 1 30",
        "show[1.0: inner=30, outer=2] | given 7 2 30",
    ]


def test_a_retry_replaces_the_attempt_before_it():
    @dsl.pipeline
    def retried() -> str:
        return flaky(marker="marker").set_retry(1).output

    result = trainpool.run(retried, {})
    assert (result.outputs["Output"], result.tasks["flaky"].state) == ("second", "succeeded")
    assert result.tasks["flaky"].time.lost_s > 0
    assert trainpool.get_run("last").status().tasks["flaky"].time == result.tasks["flaky"].time


def test_a_failure_raises_after_the_exit_handler_has_run():
    @dsl.pipeline
    def handled():
        with dsl.ExitHandler(record()):
            report().after(flaky(marker="marker"))

    with pytest.raises(trainpool.RunFailed, match="OSError: the first attempt fails") as caught:
        trainpool.run(handled, direct(enabled_for_node_names="record"))
    states = {name: task.state for name, task in caught.value.result.tasks.items()}
    assert states == {"flaky": "failed", "report": "skipped", "record": "succeeded"}
    assert Path("status").read_text() == "FAILED"


def test_an_output_that_rank_0_did_not_write_is_a_failure():
    @dsl.component(base_image=IMAGE)
    def train(value: dsl.OutputPath(str)):
        import os

        if os.environ["RANK"] == "1":
            with open(value, "w") as file:
                file.write("from the wrong rank")

    with pytest.raises(trainpool.RunFailed, match="it wrote no value for value"):
        trainpool.run(train, direct())


@dsl.component(base_image=IMAGE)
def echo(texts: list, text: str, data: dsl.Output[dsl.Dataset]):
    import json
    import os

    os.makedirs(data.path, exist_ok=True)
    with open(f"{data.path}/{os.environ.get('RANK')}", "w") as file:
        json.dump([texts, text], file)


_PIECES = [
    *"\"'\\\n\t\r $`%é日😀{}#",
    "$HOME",
    "$$",
    "$(id)",
    "${local_rank}",
    "$local_rank",
    "python3",
]
_PIECES += [
    "/kfp-workspace",
    "{{$}}",
    "{{$.inputs.parameters['text']}}",
    '{"Concat": ["a"]}',
    "\\u00e9",
]


@pytest.mark.parametrize(
    ("target", "launcher", "seed"),
    [
        ("local", "direct", 1),
        ("vertex", "direct", 2),
        pytest.param("vertex", "torchrun", 3, marks=pytest.mark.slow),
    ],
)
def test_any_text_arrives_unchanged_on_every_rank(target, launcher, seed):
    import json

    chance = random.Random(seed)
    texts = ["".join(chance.choices(_PIECES, k=chance.randrange(12))) for _ in range(300)]
    text = "".join(chance.sample(_PIECES, len(_PIECES)))
    settings = config(target, enabled_for_node_names="echo", replicas=2, launcher=launcher)
    trainpool.compile(echo, settings, "echo.yaml")
    folder = Path(
        trainpool.run("echo.yaml", {}, {"texts": texts, "text": text}).outputs["data"].uri
    )
    assert [json.loads((folder / rank).read_text()) for rank in "01"] == [[texts, text]] * 2


def test_f_strings_and_importers():
    @dsl.component(base_image=IMAGE)
    def train(data: dsl.Input[dsl.Dataset], label: str) -> str:
        with open(data.path) as file:
            return f"{label} {file.read()}"

    @dsl.pipeline
    def imported(n: int = 3) -> str:
        data = dsl.importer(os.path.abspath("rows.txt"), dsl.Dataset)
        return train(data=data.output, label=f"n={n}").output

    Path("rows.txt").write_text("rows")
    assert trainpool.run(imported, direct()).outputs == {"Output": "n=3 rows"}


def test_a_containerized_python_component():
    Path("kfp_config.ini").write_text("[Components]\ntrain = built.py\n")
    Path("built.py").write_text(
        "import os\nfrom kfp import dsl\n"
        "@dsl.component(base_image='python:3.11', target_image='mine')\n"
        "def train() -> str:\n    return os.environ['RANK'] + '/' + os.environ['WORLD_SIZE']\n"
    )
    done = command(
        "run",
        "built.py:train",
        "--json",
        "--set",
        f"distributed_training={direct()['distributed_training']}",
    )
    assert done.ends_with(0).json["outputs"] == {"Output": "0/2"}


def test_what_is_missing_is_said_before_anything_starts(monkeypatch):
    @dsl.component(base_image=IMAGE, packages_to_install=["kfp-server-api", "not-installed>=2"])
    def train():
        pass

    for settings in ({}, direct()):
        with pytest.raises(trainpool.InputError, match="-m pip install 'not-installed>=2'$"):
            trainpool.run(train, settings)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with pytest.raises(trainpool.InputError, match="export HF_TOKEN"):
        trainpool.run(simple, direct(secret_env={"HF_TOKEN": "hf-token"}))
    with pytest.raises(trainpool.InputError, match="--set distributed_training.replicas=2"):
        trainpool.run(simple, config(replicas=5000, nproc_per_node=8))
    assert not os.path.exists(".trainpool")


def test_a_killed_replica_is_started_again():
    Path("p.py").write_text(
        "from kfp import dsl\n@dsl.component(base_image='python')\ndef train():\n"
        "    import os, time\n    print('up')\n"
        "    time.sleep(600 * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))\n"
    )
    block = direct(max_restarts=1)["distributed_training"]
    running = command("run", "p.py:train", "--json", "--set", f"distributed_training={block}")
    running.says("up", times=2)
    (primary,) = [p for p in owned() if p.environ().get("_TRAINPOOL_REPLICA", "").startswith("0 ")]
    primary.kill()
    task = running.ends_with(0).json["tasks"]["train"]
    assert task["restarts"] == 1 and task["time"]["lost_s"] > 0


def test_an_importer_takes_a_parameter_and_can_copy_into_the_workspace():
    @dsl.component(install_kfp_package=False)
    def describe(data: dsl.Input[dsl.Dataset]) -> str:
        with open(data.path) as file:
            return f"{file.read()} {data.metadata['by']} {'/workspace/.artifacts/' in data.path}"

    config = dsl.PipelineConfig(workspace=dsl.WorkspaceConfig(size="1Gi"))

    @dsl.pipeline(pipeline_config=config)
    def pipeline(uri: str, who: str) -> str:
        data = dsl.importer(uri, dsl.Dataset, metadata={"by": who}, download_to_workspace=True)
        return describe(data=data.output).output

    Path("rows.txt").write_text("rows")
    result = trainpool.run(pipeline, None, {"uri": "rows.txt", "who": "me"})
    assert result.outputs == {"Output": "rows me True"}


@dsl.container_component
def save(model: dsl.Output[dsl.Model], a: int, b: int = 0):
    return dsl.ContainerSpec(IMAGE, ["sh", "-c", 'printf "$1$2" > "$0"', model.path, a, b])


@dsl.container_component
def load(model: dsl.Input[dsl.Model], text: dsl.OutputPath(str)):
    return dsl.ContainerSpec(IMAGE, ["cp", model.path, text])


def test_models_from_two_loops_and_a_condition_are_one_list_to_loop_over():
    @dsl.pipeline
    def sweep() -> list[dsl.Model]:
        with dsl.ParallelFor([2, 1, 3]) as a, dsl.ParallelFor([5]) as b, dsl.If(a > 1):
            saved = save(a=a, b=b)
        return dsl.Collected(saved.output)

    @dsl.pipeline
    def whole() -> list[str]:
        with dsl.ParallelFor(sweep().output) as model:
            loaded = load(model=model)
        return dsl.Collected(loaded.output)

    assert trainpool.run(whole, {}).outputs == {"Output": ["25", "35"]}
    with pytest.raises(trainpool.InputError, match="cannot loop over artifacts"):
        trainpool.plan(whole, {"target": "kubeflow"})


def test_one_of_gives_the_model_of_the_branch_that_ran():
    odd = 'it\'s "a" \\ && !true'

    @dsl.pipeline
    def choose(large: bool = False, text: str = odd) -> str:
        with dsl.If(large == True):  # noqa: E712
            first = save(a=1)
        with dsl.Elif(text == odd):
            second = save(a=2)
        with dsl.Else():
            third = save(a=3)
        return load(model=dsl.OneOf(first.output, second.output, third.output)).output

    if kfp.__version__.startswith("2.17."):
        # It does not escape the text, so a platform could not read the condition either.
        with pytest.raises(trainpool.InputError, match="Compile it with a newer KFP"):
            trainpool.run(choose, {})
    else:
        assert trainpool.run(choose, {}).outputs == {"Output": "20"}


def test_a_task_that_ignores_a_failure_and_those_after_it_run():
    @dsl.pipeline
    def tolerant():
        failing = flaky(marker="marker")
        report().after(train(epochs=1).after(failing).ignore_upstream_failure())
        total(values=[]).after(failing)

    with pytest.raises(trainpool.RunFailed) as caught:
        trainpool.run(tolerant, {})
    states = [task.state for _, task in sorted(caught.value.result.tasks.items())]
    assert states == ["failed", "succeeded", "skipped", "succeeded"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("producerTask: train", "producerTask: other", "waits for other"),
        (
            "outputParameterKey: Output\n                producerTask",
            "outputParameterKey: x\n                producerTask",
            "is x of train",
        ),
        ("componentInputParameter: epochs", "componentInputParameter: x", "not passed x down"),
        (
            "      train:\n",
            "      train:\n        dependentTasks: [report]\n",
            "wait for each other",
        ),
        (
            "      train:\n",
            "      train:\n        triggerPolicy: {condition: a b}\n",
            "no valid CEL",
        ),
    ],
)
def test_a_graph_that_a_platform_would_refuse_never_starts(old, new, message):
    trainpool.compile(simple, {}, "p.yaml")
    Path("p.yaml").write_text(Path("p.yaml").read_text().replace(old, new))
    with pytest.raises(trainpool.InputError, match=message):
        trainpool.run("p.yaml", {})
    assert not os.path.exists(".trainpool")
