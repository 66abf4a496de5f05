import hashlib
import importlib.util
import json
import os
import re
import runpy
import shutil
from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.rigs.project import write_files
from tests.samples.pipelines import IMAGE, config
from trainpool.components import builder, finetune, script_component
from trainpool.ir.loading import from_object
from trainpool.runtime.step.checkpoint_dir import Training
from trainpool.runtime.step.checkpoint_key import Key
from trainpool.runtime.step.install import split_prelude


@dsl.component(base_image=IMAGE)
def make(text: str, data: dsl.Output[dsl.Dataset]):
    with open(data.path, "w") as file:
        file.write(text)


@dsl.component(base_image=IMAGE)
def train(rate: float, data: dsl.Input[dsl.Dataset]) -> str:
    import os

    return os.environ["TRAINPOOL_CHECKPOINT_DIR"]


@dsl.pipeline
def once(rate: float = 0.1, text: str = "rows") -> str:
    return train(rate=rate, data=make(text=text).output).output


def folder(parameters=None, pipeline=once, **block):
    """Less the number of a twin, which each new run gets once a training has finished."""
    found = trainpool.run(pipeline, config(launcher="direct", **block), parameters).outputs[
        "Output"
    ]
    return re.sub(r"-\d$", "", found) if isinstance(found, str) else found


def test_by_default_it_belongs_to_one_execution():
    first, second = folder(), folder()
    assert "/runs/0001/train/" in first and "/runs/0002/train/" in second


def test_with_checkpoint_dir_a_rerun_finds_it_and_other_inputs_do_not():
    first = folder(checkpoint_dir="saved")
    assert Path(first).parent == Path("saved/train").absolute()
    assert folder(checkpoint_dir="saved", replicas=2) == first
    assert folder({"rate": 0.2}, checkpoint_dir="saved") != first
    assert folder({"text": "other rows"}, checkpoint_dir="saved") != first


def looping(items):
    @dsl.pipeline
    def loop() -> list[str]:
        data = make(text="rows").output
        # The task does not take the item, so its inputs are the same each time.
        with dsl.ParallelFor(items, parallelism=1), dsl.ParallelFor([0]):
            task = train(rate=0.1, data=data)
        return dsl.Collected(task.output)

    return loop


def test_iterations_of_a_loop_never_share_one():
    first, second = folder(pipeline=looping([1, 2]), checkpoint_dir="saved")
    assert first != second
    with pytest.raises(trainpool.InputError, match="repeats an item"):
        folder(pipeline=looping([1, 1]), checkpoint_dir="saved")


def test_identical_executions_at_one_time_do_not_share_one():
    both = [Training("saved", Key("a", "a", {}), {}, run, run, "log") for run in "12"]
    assert [each.checkpoints.folder for each in both] == ["saved/a", "saved/a-2"]
    for each in both:
        each.release()


def test_a_new_folder_beside_others_is_announced_with_its_cause():
    def warnings(**parameters):
        settings = config(launcher="direct", checkpoint_dir="saved")
        return " ".join(trainpool.run(once, settings, parameters).tasks["train"].warnings)

    assert warnings() == warnings() == ""
    assert "differs in rate (0.1, now 0.2). To go on" in warnings(rate=0.2)
    assert "differs in data. To go on" in warnings(rate=0.2, text="other rows")


@dsl.pipeline
def imported(uri: str) -> str:
    return train(rate=0.1, data=dsl.importer(uri, dsl.Dataset).output).output


def test_an_input_counts_by_its_contents_and_not_by_its_uri():
    def of(name, text):
        write_files(name, {"part": text})
        return folder({"uri": name}, imported, checkpoint_dir="saved")

    assert of("a", "rows") == of("b", "rows") != of("a", "sowr")


def test_a_folder_of_the_first_release_is_used_until_the_contents_change():
    """That release knew a file by its path, size and time."""

    def of(text):
        Path("rows").write_text(text)
        os.utime("rows", (0, 1))
        return Path(folder({"uri": "rows"}, imported, checkpoint_dir="saved")).name

    command = split_prelude(from_object(imported).tasks[-1].command)[1]
    inputs = [{"rate": 0.1}, {"data": [[{}, "rows", "", [4, 1.0]]]}]
    text = json.dumps(["train", command, *inputs], sort_keys=True)
    first = hashlib.sha256(text.encode()).hexdigest()[:16]
    os.makedirs(f"saved/train/{first}")
    assert of("rows") == of("rows") == first != of("sowr")


def folder_of(component, **inputs):
    """The ranks need not get far for the folder to be made."""
    shutil.rmtree("saved", ignore_errors=True)
    write_files("early", {"sitecustomize.py": "import os\n'RANK' in os.environ and os._exit(1)"})
    block = {"launcher": "direct", "checkpoint_dir": "saved"}
    block["env"] = {"PYTHONPATH": str(Path("early").absolute())}
    with pytest.raises(trainpool.RunFailed):
        trainpool.run(component, config(enabled_for_node_names="*", **block), inputs)
    return next(Path("saved").glob("*/*")).name


def test_a_bundled_components_folder_is_the_same_in_every_release():
    """Never change these names: users' checkpoints lie under them."""
    Path("a.py").write_text("print('a')")
    assert folder_of(script_component("a.py", parameters={"n": 1})) == "db5531c23c3304b5"
    if importlib.util.find_spec("peft"):
        assert folder_of(finetune, data="gs://b/rows") == "ceb5a4d5a02bfc8f"
        assert folder_of(finetune, data="gs://b/rows", report_to="wandb") == "ceb5a4d5a02bfc8f"


def test_it_follows_the_users_code_and_not_ours():
    def made(own, signature="seed: int = 0", code="finetune"):
        name = f"c{len(signature)}.py"
        Path(name).write_text(f"def train({signature}):\n    pass\n")
        function = runpy.run_path(name)["train"]
        return builder.make_component(function, "train", {"own.py": own}, code, base_image=IMAGE)

    first = folder_of(made(b"old"))
    assert folder_of(made(b"new", "seed: int = 0, method: str = 'lora'"), seed=0) == first
    assert folder_of(made(b"old"), seed=1) != first != folder_of(made(b"old", code="other"))
