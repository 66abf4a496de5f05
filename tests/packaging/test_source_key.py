"""`source` in the config, with a plain component."""

import os
import re
import shutil
import sysconfig
import venv
from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.rigs import processes, vertex_backend
from tests.rigs.marks import repeats
from tests.rigs.previews import without_previews
from tests.rigs.project import noise, write_files
from tests.samples.pipelines import IMAGE, config
from trainpool.components import builder


@dsl.component(base_image=IMAGE)
def train(code: str, data: dsl.Input[dsl.Dataset] = None) -> str:
    import os

    found = {"os": os, "data": data}
    exec(code, found)
    return str(found.get("answer"))


@dsl.pipeline
def running(code: str) -> str:
    return train(code=code).output


def answer(code, pipeline=running, **block):
    settings = config(**{"launcher": "direct", "source": "source", **block})
    return trainpool.run(pipeline, settings, {"code": code}).outputs["Output"]


@pytest.mark.parametrize(
    ("files", "module"),
    [
        ({"net.py": "answer = 1"}, "net"),
        ({"a/__init__.py": "", "a/b/c.py": "from ..d import *", "a/d.py": "answer = 1"}, "a.b.c"),
        ({"src/a/__init__.py": "answer = 1"}, "a"),
        ({"__init__.py": "", "net.py": "answer = 1"}, "source.net"),
        ({"__init__.py": "", "net.py": "answer = 1"}, "net"),
        ({"__init__.py": "", "logging.py": "answer = 1", "random.py": "1 / 0"}, "source.logging"),
        ({"src/json.py": "answer = 1", "a.py": "from src.json import answer"}, "a"),
    ],
    ids=[
        "flat",
        "nested",
        "src layout",
        "a package",
        "inside it",
        "with stdlib names",
        "src itself",
    ],
)
def test_each_layout_is_importable(files, module):
    write_files("source", files)
    assert answer(f"from {module} import answer") == "1"


def test_a_path_starts_at_the_config_file_and_an_imported_one_still_leads_there():
    @dsl.pipeline
    def importing(code: str) -> str:
        return train(code=code, data=dsl.importer("rows.txt", dsl.Dataset).output).output

    block = "distributed_training: {tasks: {train: {launcher: direct, source: ../code}}}"
    write_files(".", {"a/config/c.yaml": block, "a/code/own.txt": "own ", "rows.txt": "rows"})
    code = "answer = open('own.txt').read() + open(data.path).read()"
    assert trainpool.run(importing, "a/config/c.yaml", {"code": code}).outputs == {
        "Output": "own rows"
    }


WRITES = """
import net, pathlib
rank = os.environ["RANK"]
os.makedirs("logs/0")
for name, text in {"logs/0/last.ckpt": rank, f"shard-{rank}": "", "edited.txt": "same", "a.tmp": ""}.items():
    pathlib.Path(name).write_text(text)
"""


@pytest.mark.parametrize(
    ("target", "ending"), [("local", ""), ("local", "1 / int(rank)"), ("kubeflow", "")]
)
def test_what_each_replica_writes_in_its_copy_is_kept(target, ending):
    write_files("source", {"net.py": "", "unchanged.txt": "", "edited.txt": ""})
    block = {"source": "source", "exclude": ["*.tmp"], "replicas": 2, "launcher": "direct"}
    trainpool.compile(running, config(target, **block), "p.yaml")
    # No rank fails before both have written.
    barrier = f"open('{os.getcwd()}/' + rank, 'w')\nwhile not all(os.path.exists('{os.getcwd()}/' + n) for n in '01'): pass\n"
    try:
        task = trainpool.run("p.yaml", {}, {"code": WRITES + barrier + ending}).tasks["train"]
    except trainpool.RunFailed as failure:
        task = failure.result.tasks["train"]
    assert (task.state, list(task.outputs)) == (
        ("failed", []) if ending else ("succeeded", ["Output"])
    )
    kept = Path(re.search(r"is kept in (\S+):", " ".join(task.warnings))[1])
    assert {str(p.relative_to(kept)): p.read_text() for p in kept.rglob("*") if p.is_file()} == {
        "logs/0/last.ckpt": "0",
        "logs/0/last.ckpt.replica-1": "1",
        "shard-0": "",
        "shard-1": "",
        "edited.txt": "same",
    }
    assert sorted(os.listdir("source")) == ["edited.txt", "net.py", "unchanged.txt"]


@pytest.mark.parametrize(
    ("code", "hint"),
    [
        (
            "open('data/vocab.bin')",
            "was not copied: git ignores it. To send it: include: [data/vocab.bin]",
        ),
        (
            "open(os.path.abspath('assets/a b.txt'))",
            "assets/a b.txt is in the source, but was not copied: `exclude` names it",
        ),
        ("raise OSError('Error: data/vocab.bin not found')", "include: [data/vocab.bin]"),
        ("import lib.made", "include: [lib/made.py]"),
        ("from lib import made", "include: [lib/made.py]"),
        ("open('.env')", "it may hold secrets. Use secret_env"),
        ("open('data/absent.bin')", None),
    ],
)
def test_a_failure_on_a_file_that_did_not_travel_says_so(code, hint):
    names = ["data/vocab.bin", "assets/a b.txt", "lib/__init__.py", "lib/made.py", ".env"]
    write_files("source", {".gitignore": "data/\nmade.py", **dict.fromkeys(names, "")})
    with pytest.raises(trainpool.RunFailed) as failure:
        answer(code, exclude=["assets/"])
    assert hint in str(failure.value) if hint else "copied" not in str(failure.value)
    if hint and "git ignores" in hint:
        assert answer("open('data/vocab.bin')", include=["data/vocab.bin"]) == "None"


def test_a_replica_says_what_it_knows_of_a_missing_file():
    write_files("source", {"a.py": ""})
    block = config(launcher="direct", source="source", replicas=2)["distributed_training"]
    ir = vertex_backend.compile_to_ir(running, block)
    given = vertex_backend.executor_input(ir, "train", Path.cwd(), {"code": "open('data/x')"})
    for machine in vertex_backend.Job(vertex_backend.payload_of(ir, "train", given)).start_all():
        assert "data/x is not among the files that were copied" in machine.ends_with(1).last_lines


def test_what_trainpool_itself_keeps_in_the_folder_changes_nothing():
    text = "distributed_training: {tasks: {train: {}}, source: ., launcher: direct, checkpoint_dir: saved, replicas: %d}"
    fairseq = "distributed_training: {distributed_world_size: 2}"
    write_files(".", {"trainpool.yaml": text % 1, "own.yaml": fairseq, "big": noise(200_000)})
    code = "answer = os.environ['TRAINPOOL_CHECKPOINT_DIR']; open(answer + '/saved', 'w')"

    def state():
        folder = trainpool.run(running, None, {"code": code}).outputs["Output"]
        return folder.removesuffix("-2"), trainpool.compile(running, None, "x.yaml").archives[0]

    (folder, first), _ = state(), Path("trainpool.yaml").write_text(text % 2)
    again, second = state()
    assert (again, second.digest, second.files) == (folder, first.digest, ["big", "own.yaml"])
    assert {"a compiled pipeline", "a checkpoint folder"} < set(second.left_out.values())
    Path("big").write_text("other code")
    assert state()[0] != folder


def test_a_components_source_leaves_the_config_out_and_keeps_its_fingerprint():
    write_files("source", {"a.py": ""})
    without = builder.pack_source("source", [], []).packed
    write_files("source", {"trainpool.yaml": "target: vertex"})
    packed = builder.pack_source("source", [], []).packed
    assert list(packed.archive.files) == ["a.py"]
    assert packed.ref.fingerprint == without.ref.fingerprint


def test_plan_says_what_travels():
    write_files(
        ".", {"s/a.py": "", "s/.gitignore": "data/", "s/data/x": "", "s/.env": "", "s/n.ipynb": ""}
    )
    settings = processes.overrides(enabled_for_node_names="train", source="s", exclude="[n.ipynb]")
    command = [
        "plan",
        f"{processes.ROOT}/tests/samples/pipelines.py:simple",
        "--target=kubeflow",
        *settings,
    ]
    said = " ".join(processes.trainpool(*command, "-v").ends_with(0).stdout.split())
    assert "Archive Files Compressed Route Room left To source 2 " in said
    assert "warning: source: left out .env (it may hold secrets)" in said
    assert "of Argo's 1 MiB The source of train .gitignore a.py left out .env" in said
    assert "left out data/ git ignores it left out n.ipynb `exclude` names it" in said


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"source": "absent"}, "config: source: absent: no such folder"),
        ({"source": "source/a.py"}, "this is a file, not a folder"),
        ({"source": "source", "exclude": "*"}, "nothing in source would be copied"),
        ({"source": "source", "include": "b.py"}, "config: include: b.py matches no file"),
        ({"requirements": "absent.txt"}, "config: requirements: there is no file absent.txt"),
    ],
)
def test_mistakes(block, message):
    write_files("source", {"a.py": ""})
    with pytest.raises(trainpool.InputError, match=message):
        trainpool.plan(running, config(**block))


@pytest.mark.parametrize("target", ["vertex", "kubeflow"])
def test_a_rehearsal_has_only_what_travelled(target, monkeypatch):
    write_files(".", {"here.py": "", "path/on_path.py": "", "project/editable.py": ""})
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("path"))
    venv.create("venv", symlinks=True)
    files = {
        "borrowed.pth": f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})",
        "net.pth": os.path.abspath("project"),
        "net-1.dist-info/METADATA": "Name: net\nVersion: 1",
        "net-1.dist-info/RECORD": "net.pth,,",
        "net-1.dist-info/direct_url.json": '{"dir_info": {"editable": true}}',
    }
    write_files(next(Path("venv").glob("lib/*/site-packages")), files)
    python = Path("venv/bin/python").absolute()
    code = "from importlib.util import find_spec\n"
    code += "answer = [name for name in ('here', 'on_path', 'editable') if find_spec(name)]"
    outside = processes.Started([python, "-c", f"{code}; print(*answer)"]).ends_with(0)
    assert outside.stdout == "here on_path editable\n"
    trainpool.compile(running, config(target, launcher="direct", replicas=2), "x.yaml")
    code += "\nassert not answer, answer"
    run = [python, "-m", "trainpool", "run", "x.yaml", "--json", "--param", f"code={code}"]
    assert processes.Started(run).ends_with(0).json["outputs"] == {"Output": "[]"}


def test_a_rehearsal_keeps_a_volumes_checkpoints_in_its_own_folder():
    from kfp import kubernetes

    @dsl.pipeline
    def mounting(code: str) -> str:
        return kubernetes.mount_pvc(train(code=code), "team", "/team-volume").output

    block = {"launcher": "direct", "replicas": 2, "checkpoint_dir": "/team-volume/saved"}
    trainpool.compile(mounting, config("kubeflow", **block), "x.yaml")
    code = "answer = os.environ['TRAINPOOL_CHECKPOINT_DIR']"
    found = trainpool.run("x.yaml", {}, {"code": code}).outputs["Output"]
    assert found.startswith(os.path.abspath(".trainpool/volumes/team-volume/saved/train/"))


def test_a_compiled_file_needs_its_folder_whole():
    write_files("source", {"net.py": "answer = 1", "big": noise(200_000)})
    trainpool.compile(running, config(launcher="direct", source="source"), "x.yaml")
    trainpool.compile("x.yaml", {}, "y.yaml")
    assert trainpool.run("y.yaml", {}, {"code": "from net import *"}).outputs == {"Output": "1"}
    (stored,) = Path("x.code").iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    with pytest.raises(trainpool.InputError, match=f"{stored}: it was altered or cut short"):
        trainpool.run("x.yaml", {}, {"code": ""})
    shutil.rmtree("x.code")
    with pytest.raises(trainpool.InputError, match=f"{stored}: no such file. .* Keep x.code/"):
        trainpool.run("x.yaml", {}, {"code": ""})
    assert os.listdir(".trainpool/runs") == ["0001"]


@without_previews
@dsl.component(base_image=IMAGE)
def moving(how: str, model: dsl.Output[dsl.Model]):
    import os

    setattr(model, how, os.path.abspath("out") if how == "uri" else "out")
    os.makedirs(model.path)
    open(f"{model.path}/shard-{os.environ['RANK']}", "w").close()


@pytest.mark.parametrize(
    ("target", "how"), [("local", "path"), *repeats(("local", "custom_path"), ("kubeflow", "uri"))]
)
def test_an_output_that_was_moved_into_the_copy_outlasts_it(target, how):
    write_files("source", {"net.py": ""})
    block = {"source": "source", "replicas": 2, "launcher": "direct"}
    trainpool.compile(moving, config(target, enabled_for_node_names="moving", **block), "p.yaml")
    model = trainpool.run("p.yaml", {}, {"how": how}).tasks["moving"].outputs["model"]
    assert sorted(os.listdir(model.uri)) == ["shard-0", "shard-1"]
