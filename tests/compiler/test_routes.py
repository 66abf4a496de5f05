"""How archives appear in a compiled file."""

import hashlib
import os
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict
from kfp import compiler, components, dsl, kubernetes, local
from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineSpec

import trainpool
from tests.packaging.test_source_key import running
from tests.packaging.test_source_key import train as run_code
from tests.rigs.processes import BIN, ROOT
from tests.rigs.project import noise, write_files
from tests.samples.pipelines import IMAGE, config, nested, report, simple, train, with_task
from trainpool.components import finetune, finetune_classifier, script_component, train_digits
from trainpool.ir import archives, files

CLOUDS = ["vertex", "kubeflow"]
STORE = {"store": "gs://bucket/code"}


def compiled(pipeline, *settings):
    trainpool.compile(pipeline, list(settings), "x.yaml")
    return files.parse(Path("x.yaml").read_text(), "")


def routes(plan):
    return {archive.role: archive.route for archive in plan.archives}


def sweep(count):
    @dsl.pipeline
    def loop():
        with dsl.ParallelFor(list(range(count))) as seed:
            finetune(data="gs://bucket/rows.jsonl", seed=seed)

    return loop


@pytest.mark.parametrize("target", CLOUDS)
def test_each_archive_appears_once_and_reaches_every_depth(target):
    write_files("source", {"a.py": ""})
    pipeline = compiled(
        nested, config(target, enabled_for_node_names="*", replicas=2, source="source")
    )
    ParseDict(pipeline.spec, PipelineSpec())
    components.load_component_from_file("x.yaml")
    producers = [t for t in pipeline.tasks if archives.is_producer(t)]
    assert [(task.parent, task.name.split("-")[1]) for task in producers] == [
        (None, "runtime"),
        (None, "source"),
    ]
    for task in (task for task in pipeline.tasks if task.name in ("train", "train-2")):
        for producer in producers:
            name = f"trainpool-{producer.name[-12:]}"
            top, *inner = [*task.ancestors, task]
            assert (
                top.spec["inputs"]["artifacts"][name]["taskOutputArtifact"]["producerTask"]
                == producer.name
            )
            assert producer.name in top.spec["dependentTasks"]
            assert all(
                t.spec["inputs"]["artifacts"][name] == {"componentInputArtifact": name}
                for t in inner
            )
            assert all(name in t.component["inputDefinitions"]["artifacts"] for t in [top, *inner])


@pytest.mark.parametrize("target", CLOUDS)
def test_a_rewritten_task_adds_at_most_6_kib(target):
    def added(count):
        many = dsl.pipeline(lambda: [train(epochs=n) for n in range(count)] and None, name="many")
        compiled(many, config(target, enabled_for_node_names="*", replicas=4))
        compiler.Compiler().compile(many, "stock.yaml")
        return os.path.getsize("x.yaml") - os.path.getsize("stock.yaml")

    assert added(2) - added(1) <= 6 << 10


@pytest.mark.parametrize("target", CLOUDS)
@pytest.mark.parametrize("replicas", [1, 2])
def test_no_bundled_component_draws_a_warning(target, replicas):
    Path("a.py").touch()
    for component in (finetune, finetune_classifier, train_digits, script_component("a.py")):
        plan = trainpool.plan(
            component, config(target, enabled_for_node_names="*", replicas=replicas)
        )
        assert not plan.notes + plan.tasks[0].warnings and set(routes(plan).values()) == {"carried"}


def test_a_function_that_linux_cannot_pass_is_refused():
    @dsl.container_component
    def train():
        return dsl.ContainerSpec(image=IMAGE, command=["python3", "-c", "pass\n" * 30_000])

    with pytest.raises(trainpool.InputError, match="150,000 bytes.* Move the code to a module"):
        trainpool.plan(train, config("vertex"))


def test_a_long_function_leaves_the_command_and_other_tasks_alone():
    def with_body(seed):
        body = "".join(f"    a{n} = {noise(30, seed + n).hex()!r}\n" for n in range(1500))
        Path(f"p{seed}.py").write_text(
            "from kfp import dsl\nfrom tests.samples.pipelines import report\n"
            f"@dsl.component(base_image='python:3.11')\ndef train() -> int:\n{body}    return 7\n"
            "@dsl.pipeline(name='p')\ndef p() -> int:\n    report()\n    return train().output\n"
        )
        block = config("vertex", enabled_for_node_names="*", replicas=2, launcher="direct")
        return {
            task.name: (task.spec, task.container) for task in compiled(f"p{seed}.py", block).tasks
        }

    first, second = with_body(0), with_body(5000)
    assert len(str(second["train"])) < 6000 and first["train"] != second["train"]
    same = sorted(name for name in first if first[name] == second.get(name))
    assert [name[:17] for name in same] == ["report", "trainpool-runtime"]
    assert trainpool.run("x.yaml", {}).outputs == {"Output": 7}


@pytest.mark.parametrize("target", CLOUDS)
def test_only_what_does_not_fit_is_stored_and_the_folder_follows_the_file(target):
    write_files(".", {"source/big": noise(200_000), "x.code/notes.txt": ""})
    settings = [config(target, source="source"), STORE]
    plan = trainpool.compile(simple, settings, "x.yaml")
    assert routes(plan) == {"source": "stored", "runtime": "carried"}
    (stored,), first = Path("x.code").glob("*.archive"), Path("x.yaml").read_text()
    assert (
        plan.archives[0].uri
        == f"gs://bucket/code/{hashlib.sha256(stored.read_bytes()).hexdigest()}.archive"
    )
    os.utime("source/big", (0, 0))
    assert compiled(simple, settings) and Path("x.yaml").read_text() == first
    assert trainpool.plan("x.yaml", {}).archives == plan.archives
    Path("source/big").write_text("small")
    assert routes(trainpool.compile(simple, settings, "x.yaml"))["source"] == "carried"
    assert os.listdir("x.code") == ["notes.txt"]


@pytest.mark.parametrize("target", CLOUDS)
def test_the_room_that_plan_gives_is_there(target):
    def source_of(size):
        write_files("source", {"big": noise(size)})
        return trainpool.plan(simple, [config(target, source="source"), STORE]).archives[0]

    room = source_of(1000).room_bytes
    assert (source_of(room).route, source_of(2 * room).route) == ("carried", "stored")


@pytest.mark.parametrize(
    ("target", "remedy"),
    [
        ("vertex", "Set `store` or vertex.pipeline_root"),
        ("kubeflow", "(?s)set `store`.*port-forward"),
    ],
)
def test_a_large_source_needs_a_store(target, remedy):
    write_files("source", {"big": noise(900_000)})
    with pytest.raises(trainpool.InputError, match=remedy):
        trainpool.plan(simple, config(target, source="source"))
    with pytest.raises(trainpool.InputError, match="KFP's own compiler cannot store it"):
        trainpool.distribute(train, [config(target, source="source"), STORE])


def test_an_altered_file_is_refused():
    text = archives.producers_in(compiled(simple, config("vertex"))).popitem()[1].text
    Path("x.yaml").write_text(Path("x.yaml").read_text().replace(text[100:120], "A" * 20))
    with pytest.raises(trainpool.InputError, match="the archive in it was altered"):
        trainpool.plan("x.yaml", {})


def test_the_carrying_step_needs_no_new_registry():
    def change(task):
        kubernetes.set_image_pull_secrets(task, ["registry"])
        kubernetes.add_node_selector(task, "gpu", "a100")

    def carrier(target, pipeline=simple, **block):
        return (
            archives.producers_in(compiled(pipeline, config(target, **block))).popitem()[1].carrier
        )

    assert carrier("vertex", image="pytorch/pytorch").image == "python:3.11-slim"
    own = carrier("kubeflow", with_task(change), image="registry.example/own:1")
    assert own.image == "registry.example/own:1"
    assert list(own.kubernetes) == ["imagePullSecret"]


@pytest.mark.parametrize("wrapped", [False, True], ids=["a task", "a pipeline"])
def test_an_exit_task_depends_on_nothing_new(wrapped, capsys):
    write_files("source", {"net.py": "print('imported')", "big": noise(200_000 * wrapped)})

    @dsl.pipeline
    def guarded():
        with dsl.ExitHandler((running if wrapped else run_code)(code="import net")):
            report()

    settings = [config("kubeflow", source="source", launcher="direct", replicas=2), STORE]
    top = compiled(guarded, settings).spec["root"]["dag"]["tasks"]
    assert top["running" if wrapped else "train"]["dependentTasks"] == ["exit-handler-1"]
    trainpool.run("x.yaml", {})
    assert capsys.readouterr().err.count("] imported") == 2
    if not wrapped:
        Path("source/big").write_bytes(noise(200_000))
        with pytest.raises(trainpool.InputError, match="Call it in a @dsl.pipeline of its own"):
            compiled(guarded, settings)


def test_an_exit_job_on_vertex_takes_its_archives_as_inputs_and_needs_no_store(capsys):
    write_files("source", {"net.py": "print('imported')", "big": noise(60_000)})

    @dsl.pipeline
    def guarded():
        with dsl.ExitHandler(run_code(code="import net")):
            report()

    settings = config("vertex", source="source", launcher="direct", replicas=2)
    plan = trainpool.compile(guarded, settings, "x.yaml")
    # Not even a warning: the runtime alone must stay below what Vertex may refuse.
    assert {archive.route for archive in plan.archives} == {"carried"}
    assert not plan.notes and not plan.tasks[0].warnings
    trainpool.run("x.yaml", {})
    assert capsys.readouterr().err.count("] imported") == 2


def test_what_distribute_repeats_is_compiled_once():
    step = trainpool.distribute(train, config("kubeflow", replicas=2))
    pipeline = compiled(dsl.pipeline(lambda: [step() for _ in range(2)] and None, name="twice"))
    assert sum(len(str(executor)) > 20_000 for executor in pipeline.executors.values()) == 1


@pytest.mark.slow
def test_what_distribute_returns_runs_under_kfp_local(monkeypatch):
    monkeypatch.setattr(local.config.LocalExecutionConfig, "instance", None)
    monkeypatch.setenv("TRAINPOOL_SKIP_INSTALL", "1")
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    local.init(local.SubprocessRunner(use_venv=False))
    step = trainpool.distribute(train, config(replicas=2, launcher="direct"))

    @dsl.pipeline
    def stock() -> int:
        return step(epochs=3).output

    assert stock().output == 6


@pytest.mark.parametrize(("executions", "kib"), [(1, 548), (2, 1017), (3, 1487)])
def test_the_workflows_estimate_agrees_with_the_figures_worked_out_from_argos_source(
    executions, kib
):
    from trainpool.runtime.specs.task import as_text

    @dsl.container_component
    def large():
        return dsl.ContainerSpec(image=IMAGE, command=["echo", as_text(noise(44_000))])

    @dsl.pipeline
    def loop(items: list):
        with dsl.ParallelFor(items):
            large()

    plan = trainpool.plan(loop, {"target": "kubeflow"}, {"items": list(range(executions))})
    assert plan.workflow_bytes / 1024 == pytest.approx(kib, rel=0.03)
    assert any("where Argo allows 1 MiB" in note for note in plan.notes) == (executions > 1)


def test_a_sweep_of_fine_tunings_fits_the_workflow_with_its_descriptions():
    settings = config("kubeflow", enabled_for_node_names="finetune", replicas=2)
    plan = trainpool.compile(sweep(20), settings, "x.yaml")
    assert plan.workflow_bytes < 900 << 10 and not plan.notes
    assert set(routes(plan).values()) == {"carried"}
    (task,) = [t for t in compiled("x.yaml").tasks if t.name == "finetune"]
    assert "description" in task.inputs["seed"]
    assert "It would stop midway" in trainpool.plan(sweep(2000), settings).notes[0]


def test_the_digits_run_takes_a_third_of_the_workflow():
    plan = trainpool.plan(ROOT / "pipelines/digits.py", ROOT / "config/kubeflow.yaml")
    assert plan.workflow_bytes < 300 << 10


def test_a_project_of_400_kib_is_held_once_and_needs_no_store(capsys):
    code = {"net.py": "print(len(open('big', 'rb').read()), 'bytes')", "big": noise(400 << 10)}
    write_files("source", code)

    @dsl.pipeline
    def loop(items: list = list(range(12))):
        with dsl.ParallelFor(items):
            run_code(code="import net")
        finetune(data="gs://bucket/rows.jsonl")

    settings = config(
        "kubeflow", enabled_for_node_names="*", source="source", launcher="direct", replicas=2
    )
    pipeline = compiled(loop, settings)
    components.load_component_from_file("x.yaml")
    plan = trainpool.plan("x.yaml", {})
    assert plan.workflow_bytes < 900 << 10 and not plan.notes
    for producer in archives.producers_in(pipeline).values():
        (holder,) = [t for t in pipeline.tasks if producer.text in " ".join(t.command)]
        assert holder.parent.spec["triggerPolicy"] == {"condition": "false"}

    trainpool.compile(running, settings, "x.yaml")
    trainpool.run("x.yaml", {}, {"code": "import net"})
    assert capsys.readouterr().err.count("] 409600 bytes") == 2


def test_a_component_that_is_not_selected_gives_up_its_archives_only_for_want_of_room(capsys):
    write_files("source", {"a.py": "print(len(open('big', 'rb').read()))", "big": noise(30_000)})
    script = script_component("a.py", source="source", name="script")

    def repeated(count):
        @dsl.pipeline
        def loop(items: list = list(range(count))):
            with dsl.ParallelFor(items):
                script()

        return trainpool.compile(loop, {"target": "kubeflow"}, "x.yaml")

    assert set(routes(repeated(1)).values()) == {"inline"}
    plan = repeated(5)
    assert set(routes(plan).values()) == {"carried"} and not plan.notes
    trainpool.run("x.yaml", {}, {"items": [1]})
    assert "| 30000" in capsys.readouterr().err


def test_archives_that_together_pass_the_workflows_limit_are_stored_or_refused():
    many = dsl.pipeline(lambda: [train() for _ in range(5)] and None, name="many")
    names = ["train", *(f"train-{n}" for n in range(2, 6))]
    for seed, name in enumerate(names):
        write_files(name, {"big": noise(200_000, seed)})
    settings = config("kubeflow", tasks={name: {"source": name} for name in names})
    with pytest.raises(trainpool.InputError, match="(?s)Workflow of about .* set `store`"):
        trainpool.plan(many, settings)
    plan = trainpool.plan(many, [settings, STORE])
    assert plan.workflow_bytes < 900 << 10 and not plan.notes


def test_a_cloud_plan_warns_of_paths_on_this_machine():
    write_files(
        ".", {"rows.csv": "", "train/a": "", "data/a": "", "source/own.csv": "", "own.csv": ""}
    )

    @dsl.pipeline
    def naming(path: str = "rows.csv"):
        finetune(data=path, split="train", dataset=dsl.importer("data", dsl.Dataset).output)

    def notes(target, **parameters):
        settings = config(target, enabled_for_node_names="finetune", source="source")
        return trainpool.plan(naming, settings, parameters).notes

    imported, named = notes("vertex")
    assert imported.startswith("importer: data is on this machine. `trainpool submit` uploads it")
    assert named.startswith("finetune: its input data names rows.csv, which is on this machine")
    assert "names data," in notes("kubeflow", path="data")[1]
    assert notes("vertex", path="own.csv") == notes("vertex", path="gs://b/rows.csv") == [imported]
    assert notes("local") == []
