import gzip
import io
import os
import re
import sysconfig
import zipfile
from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.contract import TEXT
from tests.rigs.marks import repeats
from tests.rigs.processes import BIN, ROOT, Started
from tests.rigs.project import noise, write_files, write_wheel
from trainpool.components import script_component
from trainpool.components.file_endings import with_ending
from trainpool.components.script_flags import false_as

ECHO = """\
import json, os, pathlib, sys
from lib import helper
facts = {"args": sys.argv[2:], "files": sorted(set(os.listdir()) - {"__pycache__"}), "nan": {"a": [float("nan")]}}
facts |= {name: os.environ[name] for name in ("RANK", "WORLD_SIZE")}
assert os.environ["TRAINPOOL_MODEL_DIR"] == sys.argv[1]
pathlib.Path(sys.argv[1], "weights").touch()
pathlib.Path(os.environ["TRAINPOOL_METRICS_FILE"]).write_text(json.dumps(facts))
helper.check(os.environ["RANK"], sys.argv)
"""


@pytest.fixture(autouse=True)
def source():
    os.makedirs("source/lib")
    Path("source/echo.py").write_text(ECHO)
    Path("source/lib/helper.py").write_text(
        "def check(rank, args):\n    {}[1] if 'fail' + rank in args else 0"
    )
    Path("source/.env").write_text("TOKEN=1")


def run(component, replicas=2, launcher="direct", **inputs):
    @dsl.pipeline
    def pipeline():
        component(**inputs)

    block = {"tasks": {"train": {}}, "replicas": replicas, "launcher": launcher}
    return trainpool.run(pipeline, {"distributed_training": block}).tasks["train"].outputs


@pytest.mark.parametrize("script", ["source/echo.py", *repeats("echo.py", "echo")])
def test_arguments_paths_and_metrics(script):
    parameters = {
        "text": str,
        "epochs": 3,
        "fast": True,
        "sizes": [1, 2],
        "lr": -0.5,
    }
    args = ["{model}", "{text}", "--n={epochs}", '{"a": 1}', "{{text}}", "${HOME}"]
    component = script_component(script, "source", args=args, parameters=parameters)
    assert component.component_spec.inputs["epochs"].type == "Integer"
    assert run(component, text=TEXT + "{model}")["metrics"].metadata == {
        "args": [
            *(TEXT + "{model}", "--n=3", '{"a": 1}', "{text}", "${HOME}"),
            *("--fast", "--sizes", "1", "2", "--lr=-0.5"),
        ],
        "files": ["echo.py", "lib"],
        "nan": {"a": ["nan"]},
        "RANK": "0",
        "WORLD_SIZE": "2",
    }


def test_the_scripts_own_traceback_is_the_cause():
    with pytest.raises(
        trainpool.RunFailed, match=r"(?s)on rank 1 \(replica 1\): KeyError: 1.*helper.py"
    ):
        run(script_component("echo.py", "source", args=["{model}", "fail1"]))


@pytest.mark.slow
@pytest.mark.usefixtures("stock")
def test_under_stock_kfp():
    outputs = script_component("echo.py", "source", args=["{model}"])().outputs
    assert outputs["metrics"].metadata["WORLD_SIZE"] == "1"
    assert os.listdir(outputs["model"].path) == ["weights"]


def test_only_the_script_imports_torch_or_xgboost():
    marking = "import os; open(os.environ['MARKS'], 'a').write(f'{__name__} {os.getpid()} ')"
    script = "import os, torch; assert open(os.environ['MARKS']).read() == f'torch {os.getpid()} '"
    write_files("own", {"torch.py": marking, "xgboost.py": marking, "a.py": script})
    block = {
        "tasks": {"train": {}},
        "launcher": "direct",
        "env": {"MARKS": os.path.abspath("marks")},
    }
    trainpool.run(script_component("a.py", "own"), {"distributed_training": block})


def test_the_same_source_gives_the_same_bytes():
    trainpool.compile(script_component("echo.py", "source"), {}, "a.yaml")
    os.rename("source", "moved")
    os.utime("moved/echo.py", (0, 0))
    trainpool.compile(script_component("echo.py", "moved"), {}, "b.yaml")
    assert Path("a.yaml").read_text() == Path("b.yaml").read_text()


@pytest.mark.parametrize("selected", [True, False])
def test_a_large_source_runs_whether_or_not_it_is_selected(selected):
    files = {"big": noise(1 << 20), "data/a": "", "notes.ipynb": "", ".gitignore": "data/"}
    write_files("source", {**files, "lib/helper.py": "def check(*_): open('last.ckpt', 'w')"})
    options = {"exclude": ["*.ipynb", ".gitignore"], "include": "data/a", "args": ["{model}"]}
    component = script_component("echo.py", "source", **options)
    outputs = run(component, 1) if selected else trainpool.run(component, {}).tasks["train"].outputs
    assert outputs["metrics"].metadata["files"] == ["big", "data", "echo.py", "lib"]
    assert os.listdir(outputs["files"].uri) == ["last.ckpt"]


@pytest.mark.slow
@pytest.mark.usefixtures("stock")
def test_a_large_source_says_that_stock_kfp_cannot_run_it(caplog, capfd):
    write_files("source", {"big": noise(100 << 10)})
    component = script_component("echo.py", "source")
    assert "under KFP's own compiler the task fails" in caplog.text
    with pytest.raises(RuntimeError):
        component()
    assert "Compile the pipeline with `trainpool compile`" in capfd.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("stock")
@pytest.mark.repeat
def test_requirements_are_installed_under_stock_kfp(monkeypatch):
    files = {"r.txt": f"wheels/{write_wheel('source/wheels').name}"}
    write_files("source", {**files, "lib/helper.py": "import made_here\ncheck = print"})
    monkeypatch.setenv("PIP_PREFIX", os.path.abspath("site"))
    monkeypatch.setenv(
        "PYTHONPATH", sysconfig.get_path("purelib", vars={"base": os.path.abspath("site")})
    )
    component = script_component("echo.py", "source", args=["{model}"], requirements="r.txt")
    assert os.listdir(component().outputs["model"].path) == ["weights"]


@pytest.mark.parametrize("script", ["source/tools/echo.py", "tools.echo"])
def test_a_script_runs_in_the_configs_source(script):
    sibling = "import beside\n" if script.endswith(".py") else ""
    write_files("source/tools", {"echo.py": sibling + ECHO, "beside.py": ""})
    block = {"tasks": {"train": {}}, "launcher": "direct", "source": "source"}
    component = script_component(script, args=["{model}"])
    outputs = trainpool.run(component, {"distributed_training": block}).tasks["train"].outputs
    assert outputs["metrics"].metadata["files"] == ["echo.py", "lib", "tools"]


def test_a_script_that_travels_alone_says_what_stayed_behind():
    with pytest.raises(trainpool.RunFailed, match="lib is beside the script.* Pass `source`"):
        trainpool.run(script_component("source/echo.py"), {})


def test_the_configs_exclude_is_not_taken_for_the_components():
    block = {"tasks": {"train": {}}, "exclude": "lib/"}
    with pytest.raises(trainpool.InputError, match=r"Pass exclude=\[...\] to the component"):
        trainpool.plan(script_component("echo.py", "source"), {"distributed_training": block})


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("ehco.py", {}, "no such file in source"),
        (".env", {}, "it would be left out"),
        ("echo.py", {"args": ["{modle}"]}, "Did you mean model"),
        ("echo.py", {"parameters": {"model": "a"}}, "'model' cannot name one"),
        ("echo.py", {"parameters": {"a": None}}, "give a bool, int"),
        ("echo.py", {"parameters": {"a": True}, "booleans": "--no-a"}, "the text for True and"),
        ("echo.py", {"parameters": {"a": 1}, "booleans": {"a": ("", "")}}, "a is no bool"),
        ("echo.py", {"inputs": {"valid": str}}, "one of the types Dataset, Model"),
        ("echo.py", {"inputs": {"a": dsl.Model}, "parameters": {"a": 1}}, "'a' cannot name one"),
        ("echo.py", {"outputs": {"val/acc": float}}, "'val/acc' cannot name one"),
        ("echo.py", {"outputs": ["accuracy"]}, "give a mapping"),
    ],
)
def test_mistakes(script, options, message):
    with pytest.raises(trainpool.InputError, match=message):
        script_component(script, "source", **options)


@pytest.mark.slow
def test_the_example():
    block = {"tasks": {"train": {}}, "replicas": 2, "launcher": "direct"}
    result = trainpool.run(ROOT / "pipelines" / "script.py", {"distributed_training": block})
    # The noise in the rows has a variance of 0.01.
    assert result.outputs["Output"] == pytest.approx(0.01, abs=0.002)


@pytest.mark.parametrize(
    ("booleans", "args", "expected"),
    [
        (("--{name}", "--no-{name}"), [], ["--on", "--no-off"]),
        (("--{name}=True", "--{name}=False"), [], ["--on=True", "--off=False"]),
        ({"off": ("", "--skip 1")}, ["{off}"], ["--skip", "1", "--on"]),
        ({"off": ("True", "False")}, ["--a={off}", "--b={on}"], ["--a=False", "--b=true"]),
        (None, ["{replicas}x{nproc_per_node}", "{off}"], ["2x1", "false", "--on"]),
    ],
)
def test_booleans_and_sizes(booleans, args, expected, capsys):
    options = {"args": ["{model}", *args], "parameters": {"on": True, "off": False}}
    component = script_component("echo.py", "source", booleans=booleans, **options)
    assert run(component)["metrics"].metadata["args"] == expected
    said = capsys.readouterr().err
    assert re.search(rf"running: python ./echo.py \S+/model {' '.join(expected)}\n", said)


@pytest.mark.parametrize(
    ("declared", "spelled"),
    [
        ("parser.add_argument('--use-ema', action='store_true')", ""),
        (
            "parser.add_argument('--use_ema', action=BooleanOptionalAction, default=True)",
            "--no-use_ema",
        ),
        ("click.option('--use-ema/--plain', default=True)", "--plain"),
        ("parser.add_argument('--use_ema', type=bool, default=True)", "bool"),
        ("parser.add_argument('--use_ema', action='store_true', default=True)", "?"),
    ],
)
def test_false_is_read_from_the_scripts_own_declaration(declared, spelled):
    Path("a.py").write_text(declared)
    assert false_as("use_ema", [Path("a.py")]) == {spelled}


def test_an_empty_list_replaces_the_scripts_own_default():
    declared = "def parse(p):\n    p.add_argument('--tags', nargs='*', default=['old'])\n"
    Path("source/echo.py").write_text(declared + ECHO)
    options = {"args": ["{model}"], "parameters": {"tags": [], "other": []}}
    outputs = run(script_component("echo.py", "source", **options), 1)
    assert outputs["metrics"].metadata["args"] == ["--tags"]


def test_false_that_may_not_arrive_stops_the_task():
    component = script_component("echo.py", "source", args=["{model}"], parameters={"ema": False})
    with pytest.raises(trainpool.RunFailed, match="ema is False.* booleans="):
        run(component, 1)


def test_a_link_in_the_model_becomes_its_file():
    link = "import os, sys; os.symlink(os.path.abspath('lib/helper.py'), sys.argv[1] + '/base')"
    Path("source/a.py").write_text(link)
    model = run(script_component("a.py", "source", args=["{model}"]), 1)["model"].uri
    assert Path(model, "base").read_text() == Path("source/lib/helper.py").read_text()


SAVES_ON = """\
import os, pathlib, sys, time
model = pathlib.Path(os.environ["TRAINPOOL_MODEL_DIR"])
(model / "logs").mkdir(exist_ok=True)
(model / "train.log").touch()
if sys.argv[1] == os.environ["RANK"]:
    time.sleep(1)
    (model / "weights").touch()
"""


def test_an_empty_model():
    Path("a.py").write_text(SAVES_ON)
    block = {"distributed_training": {"tasks": {"train": {}}, "replicas": 2, "launcher": "direct"}}
    for config in (block, {}):
        with pytest.raises(trainpool.RunFailed, match="saved nothing there but logs"):
            trainpool.run(script_component("a.py", args=["none", "{model}"]), config)
        with pytest.raises(trainpool.RunFailed, match="(?s)failed.*the model is empty: pass"):
            trainpool.run(script_component("a.py", args=["none"], require_model=True), config)
    late = script_component("a.py", args=["1"], require_model=True)
    assert trainpool.run(late, block).tasks["train"].warnings == []


SAVES_ASIDE = """\
import os, pathlib, sys
rank = os.environ.get("RANK", "0")
for folder in ("out", *sys.argv[2:]):
    os.makedirs(folder, exist_ok=True)
    pathlib.Path(folder, f"{rank}.pt").write_text("weights")
for name in ("train.log", f"rows-{rank}"):
    pathlib.Path("out", name).touch()
if sys.argv[1] == rank:
    pathlib.Path(os.environ["TRAINPOOL_MODEL_DIR"], "weights").touch()
"""


def names_in(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


RESCUED = [f"trainpool-rescued/out/{name}" for name in ("0.pt", "1.pt")]
CHECKPOINTS = ["checkpoints-attempt-0/0.pt", "checkpoints-attempt-0/1.pt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saver", "options", "rescued"),
    [("none", {}, RESCUED), *repeats(("1", {}, []), ("none", {"require_model": False}, []))],
)
def test_replicas_with_no_disk_in_common_lose_no_only_model(saver, options, rescued):
    Path("source/a.py").write_text(SAVES_ASIDE)
    options = {"args": [saver, "{checkpoints}"], "exclude": ["out/"], **options}
    block = {"tasks": {"train": {}}, "replicas": 2, "launcher": "direct"}
    config = {"target": "kubeflow", "distributed_training": block}
    trainpool.compile(script_component("a.py", "source", **options), config, "p.yaml")
    task = trainpool.run("p.yaml", {}).tasks["train"]
    assert names_in(task.outputs["files"].uri) == CHECKPOINTS + rescued
    assert ("trainpool-rescued: out/0.pt" in str(task.warnings)) == bool(rescued)


@pytest.mark.parametrize("saves", [False, *repeats(True)])
def test_a_functions_excluded_file_is_kept_unless_it_has_a_model(saves):
    @dsl.component(base_image="python:3.11-slim")
    def train(saves: bool, model: dsl.Output[dsl.Model]):
        for path in ["ckpt.pt", model.path] if saves else ["ckpt.pt"]:
            with open(path, "w") as file:
                file.write("weights")

    Path("source/sent.pt").touch()
    block = {"tasks": {"train": {}}, "launcher": "direct", "source": "source"}
    block |= {"exclude": ["*.pt"], "include": ["sent.pt"]}
    task = trainpool.run(train, {"distributed_training": block}, {"saves": saves}).tasks["train"]
    kept = names_in(Path(task.outputs["model"].uri).with_name("trainpool-files"))
    assert kept == ([] if saves else ["trainpool-rescued/ckpt.pt"])
    assert len(task.warnings) == len(kept)


@pytest.mark.slow
def test_checkpoints_that_are_the_only_model_outlast_a_pod_and_a_reused_run(monkeypatch):
    Path("a.py").write_text("import sys; open(sys.argv[1] + '/last', 'w')")
    script = script_component("a.py", args=["{checkpoints}"])
    config = {"distributed_training": {"tasks": {"train": {}}, "launcher": "direct"}}
    monkeypatch.setenv("KFP_POD_NAME", "train-1")
    reused = [trainpool.run(script, config, cache=True).tasks["train"] for _ in range(2)][1]
    folder = Path(reused.outputs["files"].uri).with_name("trainpool-checkpoints")
    assert reused.cached and names_in(folder) == ["last"]
    assert names_in(reused.outputs["files"].uri) == ["trainpool-rescued/checkpoints/last"]


def test_a_log_that_cannot_be_written_fails_nothing():
    loud = "import os\nprint(('x' * 99 + '\\n') * 9000)\n"
    Path("a.py").write_text(loud + "open(os.environ['TRAINPOOL_MODEL_DIR'] + '/w', 'w')")
    block = {"tasks": {"train": {}}, "launcher": "direct"}
    trainpool.compile(script_component("a.py"), {"distributed_training": block}, "p.yaml")
    limited = f"(ulimit -f 200; exec {BIN}/trainpool run p.yaml --json) 2> >(tail -n 3 >&2)"
    task = Started(["bash", "-c", limited]).ends_with(0).json["tasks"]["train"]
    cut = sorted(
        re.search(r"([\w-]+.log) is cut short: File too large", text)[1]
        for text in task["warnings"]
    )
    assert (task["state"], cut) == ("succeeded", ["output.log", "rank-0.log"])


SCORES = """\
import json, os, pathlib, sys
paths = [word.removeprefix("--valid=") for word in sys.argv[2:]]
metrics = {"val/Acc": 0.75, "rows": 3.0, "loss": float("nan"), "files": list(map(os.path.basename, paths))}
metrics["texts"] = [pathlib.Path(path).read_text() for path in paths]
if os.environ["RANK"] == "0":
    pathlib.Path(sys.argv[1]).write_text(json.dumps(metrics))
"""


@dsl.component(base_image="python:3.11-slim")
def split(plain: dsl.Output[dsl.Dataset], named: dsl.Output[dsl.Dataset]):
    named.uri += ".txt"
    for each in (plain, named):
        with open(each.path, "w") as file:
            file.write("a,b\n1,2\n")


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [2, *repeats(0)])
def test_more_artifacts_in_and_numbers_out(replicas):
    Path("a.py").write_text(SCORES)
    options = {"inputs": {"valid": dsl.Dataset}, "outputs": {"val_acc": float, "rows": int}}
    component = script_component("a.py", args=["{metrics}", "{dataset}"], **options)

    @dsl.pipeline
    def pipeline():
        data = split().outputs
        trained = component(dataset=data["named"], valid=data["plain"])
        with dsl.If(trained.outputs["val_acc"] > 0.7):
            split()

    block = {"tasks": {"train": {}}, "replicas": replicas, "launcher": "direct"}
    config = {"distributed_training": block} if replicas else {}
    tasks = trainpool.run(pipeline, config, cache=True).tasks
    outputs = tasks["train"].outputs
    assert repr([outputs["val_acc"], outputs["rows"]]) == "[0.75, 3]"
    assert outputs["metrics"].metadata["files"] == ["named.txt", "valid.csv"]
    assert outputs["metrics"].metadata["texts"] == ["a,b\n1,2\n"] * 2
    assert tasks["split-2"].state == "succeeded"
    assert trainpool.run(pipeline, config, cache=True).tasks["train"].cached


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"f1": float}, "there is no metric f1: .* have only files, loss, rows"),
        *repeats(({"loss": float}, "loss is 'nan'"), ({"val_acc": int}, "0.75, which is no int")),
    ],
)
def test_a_metric_that_is_no_output(outputs, message):
    Path("a.py").write_text(SCORES)
    with pytest.raises(trainpool.RunFailed, match=message):
        run(script_component("a.py", args=["{metrics}"], outputs=outputs))


def zipped(member):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(member, "")
    return data.getvalue()


@pytest.mark.parametrize(
    ("data", "ending"),
    [
        ('\ufefftext,label\r\n"a,\nb",1\r\n\r\n'.encode(), ".csv"),
        (b"a;b\n1,5;2\n", ".csv"),
        (b"a, b\tc\n1, 2\t\n", ".tsv"),
        (b"a,b\n" + b"1,2\n" * 300_000, ".csv"),
        (b'{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n', ".jsonl"),
        (b'[\n {"a": 1},\n {"a": 2}\n]\n', ".json"),
        (gzip.compress(b'{"a": 1}\n{"a": 2}\n', mtime=0), ".jsonl.gz"),
        (b"PAR1\x15\0", ".parquet"),
        (zipped("xl/workbook.xml"), ".xlsx"),
        (zipped("x.npy"), ".npz"),
        (b"Some words, and more.\nA second line.\n", ""),
        (b"\x1f\x8b\x08", ""),
        (b"", ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_dataset_with_no_ending_gets_that_of_its_contents(data, ending):
    Path("rows").write_bytes(data)
    path = with_ending("rows", "dataset")
    assert path == (f"dataset{ending}" if ending else "rows") and Path(path).read_bytes() == data
