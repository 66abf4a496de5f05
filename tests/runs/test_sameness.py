"""The cache, `retry` and checkpoints go by the files that a task really used."""

import json
import os
import re
import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.rigs.processes import BIN, Started, wait_for
from tests.rigs.project import write_files
from tests.samples.pipelines import IMAGE, config
from trainpool.components import script_component
from trainpool.runtime.step import checkpoint_dir, file_use, native_reads, sameness
from trainpool.runtime.step.checkpoint_key import Key
from trainpool.runtime.system import claims

FILES = {"rows.txt": "a", "shards/1": "", "src/net.py": "", "flag": "", "run.sh": ""}
FILES["my-packages/rows.txt"] = ""


@pytest.fixture(autouse=True)
def files(monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    write_files("home", FILES)
    monkeypatch.chdir("home")


def used(code, **env):
    site = file_use.install(os.path.abspath("../site"), os.path.abspath("../log"), [], {})
    command = [sys.executable, "-c", f"import glob, os, subprocess, sys, tempfile; {code}"]
    Started(command, {"PYTHONPATH": site, **env}).ends_with(0)
    shutil.rmtree(site)
    found = sameness.Used.from_logs(["../log"])
    os.remove("../log")
    return found


@pytest.mark.parametrize(
    ("code", "changed"),
    [
        ("open('ro' + 'ws.txt').read()", "rows.txt"),
        ("sys.path.insert(0, 'src'); __import__('net')", "src/net.py"),
        ("glob.glob('shards/*')", "shards/2"),
        ("os.path.exists('settings')", "settings"),
        ("subprocess.run(['sh', 'run.sh'])", "run.sh"),
        ("subprocess.run(['cat', '1'], cwd='shards')", "shards/1"),
        ("open('my-packages/rows.txt')", "my-packages/rows.txt"),
        (
            "d = tempfile.TemporaryDirectory(); open(d.name + '/rows.txt', 'w'); d.cleanup(); "
            "open('rows.txt')",
            "rows.txt",
        ),
        ("subprocess.run([sys.executable, '-c', 'open(\"rows.txt\")'])", "rows.txt"),
    ],
)
def test_each_way_of_using_a_file_is_seen(code, changed):
    # The second time, a module comes from its compiled file.
    read = [used(code), used(code)][1].read
    write_files(".", {"unrelated": "1"})
    assert sameness.changed_files(read, True) == []
    write_files(".", {changed: "other = 1"})
    assert len(sameness.changed_files(read, True)) == 1


def test_its_own_files_do_not_count_unless_it_had_read_them():
    own = "os.mkdir('out'); open('out/a', 'w'); open('out/a'); os.listdir('out'); open('log', 'a')"
    found = used(f"{own}; tempfile.TemporaryDirectory().cleanup()")
    assert not found.is_in_doubt and not [path for path in found.read if "/home/" in path]
    assert used("open('rows.txt').read(); open('rows.txt', 'w')").is_in_doubt
    assert used("glob.glob('shards/*'); open('shards/index', 'w')").is_in_doubt


def test_a_module_is_seen_where_compiled_files_are_kept_apart():
    code, apart = "sys.path.insert(0, 'src'); import net", os.path.abspath("../compiled")
    read = [used(code, PYTHONPYCACHEPREFIX=apart) for _ in range(2)][1].read
    Path("src/net.py").write_text("other = 1")
    assert sameness.changed_files(read, True) == [os.path.abspath("src/net.py")]


def test_a_full_log_takes_no_more_reads_and_still_the_writes():
    Path("../log").write_text(f"{file_use.THERE}:/{'x' * 1000}\0" * 9000)
    found = used("open('flag'); open('rows.txt'); open('out', 'w')")
    assert found.is_in_doubt and found.has(os.path.abspath("out"))
    assert os.path.abspath("rows.txt") not in found.read


CONNECT = "import socket\ndef get(port): socket.create_connection(('127.0.0.1', port))"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.mark.parametrize(
    ("code", "is_data"),
    [
        ("import pymysql; pymysql.get({})", True),
        ("import wandb; wandb.get({})", False),
        ("import huggingface_hub; huggingface_hub.get({})", False),
        ("import datasets; datasets.load({})", True),
        ("import pymysql, wandb; wandb.call(lambda: pymysql.get({}))", True),
        ("import psycopg2", True),
    ],
)
def test_a_connection_counts_unless_it_is_for_logs_or_a_base_model(code, is_data, port):
    """Only the names of these packages matter."""
    libraries = dict.fromkeys(("pymysql.py", "huggingface_hub.py", "psycopg2.py"), CONNECT)
    libraries["wandb.py"] = f"{CONNECT}\ndef call(function): function()"
    libraries["datasets.py"] = "import huggingface_hub\ndef load(port): huggingface_hub.get(port)"
    write_files("../site-packages", libraries)
    found = used(f"sys.path.insert(0, os.path.abspath('../site-packages')); {code.format(port)}")
    assert bool(found.outside) == is_data


def training(run, execution=None, **values):
    key = Key("k", "k", {})
    return checkpoint_dir.Training("saved", key, values, run, execution or run, "../log")


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(checkpoint_dir, "_NOTE_EVERY_S", 0.01)


def test_a_training_that_is_killed_has_noted_what_it_used(hurried):
    running = training("1", out="shards")
    Path("../log").write_text(f"{file_use.WRITTEN}:{os.path.abspath('shards/log')}\0")
    record = Path(running.checkpoints.folder, ".trainpool-inputs.json")
    wait_for(lambda: json.loads(record.read_text())["behind"] == {})
    running.release()


@pytest.mark.parametrize(
    "records", [{"k": '{"run": "1"}', "k-2": '{"run": "2"}'}, {"k": '{"finished": tr'}]
)
def test_a_run_takes_its_own_folder_and_none_with_a_damaged_record(records):
    write_files("saved", {f"{name}/.trainpool-inputs.json": text for name, text in records.items()})
    (own := training("2")).release()
    assert own.checkpoints.folder == "saved/k-2"


def importing_pyarrow(run, execution=None):
    names = ("pyarrow", "safetensors")
    Path("../log").write_text("".join(f"time 1 1:/site-packages/{n}/__init__.py\0" for n in names))
    return training(run, execution)


def end(training):
    """Its lock would last as long as this process."""
    training.release()
    os.remove(f"{training.checkpoints.folder}/{claims.LOCK}")


def write_meanwhile(training, files):
    """After its first search."""
    wait_for(lambda: training._fields["searched"])
    write_files(".", files)
    for name in files:
        os.utime(name, (training._since + 1,) * 2)


@pytest.mark.parametrize(
    ("meanwhile", "afterwards", "folder"),
    [
        ({"out/best.safetensors": "a"}, {"out/best.safetensors": "b", "notes.txt": ""}, "saved/k"),
        ({}, {"tables/0.parquet": "other"}, "saved/k-2"),
        ({}, {"tables/1.parquet": "a"}, "saved/k-2"),
        ({"tables/0.parquet": "other"}, {}, "saved/k-2"),
        ({"tables/1.parquet": "a"}, {}, "saved/k-2"),
        ({"base/model.safetensors": "other"}, {}, "saved/k-2"),
    ],
)
def test_a_compiled_librarys_files_count_less_new_weights(meanwhile, afterwards, folder, hurried):
    write_files(".", {"tables/0.parquet": "a", "base/model.safetensors": "a", "out/notes": ""})
    write_meanwhile(first := importing_pyarrow("1"), meanwhile)
    end(first)
    write_files(".", afterwards)
    (later := importing_pyarrow("2")).release()
    assert later.checkpoints.folder == folder


@pytest.mark.parametrize(
    ("name", "runs"), [("out/best.safetensors", "123"), ("out/scores.parquet", "111")]
)
def test_what_a_training_may_have_written_itself_does_not_stop_it_for_good(name, runs, hurried):
    for number, run in enumerate(runs):
        own = importing_pyarrow(run, execution=str(number))
        write_meanwhile(own, {name: str(number)})
        end(own)
        assert own.checkpoints.folder == "saved/k"


@pytest.mark.parametrize("limit", ["_MOST_FILES", "_LONGEST_SEARCH_S"])
@pytest.mark.parametrize(("run", "folder"), [("2", "saved/k-2"), ("1", "saved/k")])
def test_after_too_long_a_search_only_the_same_run_resumes(monkeypatch, limit, run, folder):
    monkeypatch.setattr(native_reads if limit == "_MOST_FILES" else checkpoint_dir, limit, 0)
    end(first := importing_pyarrow("1"))
    later = checkpoint_dir.Training("saved", Key("k", "k", {}), {}, run, "again", os.devnull)
    later.release()
    assert (first.checkpoints.folder, later.checkpoints.folder) == ("saved/k", folder)


def test_a_search_that_hangs_holds_nothing_up(monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(native_reads, "_files", lambda *_: answered.wait() and [])
    (first := importing_pyarrow("1")).finish()
    first.release()
    answered.set()
    first._searcher.join()
    record = json.loads(Path("saved/k/.trainpool-inputs.json").read_text())
    assert ".parquet" in record["formats"] and record["searched"] == []


@pytest.mark.slow
@pytest.mark.repeat
def test_a_script_does_not_resume_on_a_table_that_only_its_code_names():
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    rows = os.path.abspath("../away/rows")
    os.mkdir("../away")
    Path("src/net.py").write_text(
        f"import os, sys, pyarrow.parquet as p\nn = p.ParquetFile('{rows}' + '.parquet').read()\n"
        "open(sys.argv[1] + '/seen', 'a').write(str(n['n'][0]))\nsys.exit(1)"
    )
    script = script_component("net.py", "src", args=["{checkpoints}"])
    for number in (1, None, 2):
        if number:
            parquet.write_table(pyarrow.table({"n": [number]}), f"{rows}.parquet")
        with pytest.raises(trainpool.RunFailed):
            trainpool.run(script, SAVING)
    assert [path.read_text() for path in sorted(Path("saved").rglob("seen"))] == ["11", "2"]


@dsl.component(base_image=IMAGE)
def train(data: str = "", out: str = "") -> str:
    import os
    import pathlib

    saved = pathlib.Path(os.environ["TRAINPOOL_CHECKPOINT_DIR"], "step")
    step = int(saved.read_text()) + 1 if saved.exists() else 1
    saved.write_text(str(step))
    pathlib.Path("ro" + "ws.txt").read_text()
    if out:
        with open(f"{out}/log", "a") as log:
            log.write("trained")
    if os.path.exists("flag"):
        if os.path.exists("edit"):
            os.system(f"rm edit; echo corrected > {data}")
        raise ValueError("broken")
    return f"{step} {os.getenv('FLAVOUR', '')}".strip()


def run(settings, **parameters):
    return trainpool.run(train, settings, parameters, cache=True)


def fail(settings, **parameters):
    Path("flag").touch()
    with pytest.raises(trainpool.RunFailed, match="broken"):
        trainpool.run(train, settings, parameters)
    Path("flag").unlink()


def step(settings, **parameters):
    return trainpool.run(train, settings, parameters).outputs["Output"]


PLAIN, SAVING = config(launcher="direct"), config(launcher="direct", checkpoint_dir="saved")


def test_a_new_run_resumes_only_what_is_unfinished_and_unchanged():
    given = {"data": "shards", "out": "src"}
    fail(SAVING, **given)
    assert [step(SAVING, **given), step(SAVING, **given)] == ["2", "1"]
    for changed in ("shards/2", "rows.txt"):
        fail(SAVING, **given)
        Path(changed).write_text("new")
        assert step(SAVING, **given) == "1"
    assert len(list(Path("saved/train").glob("*/step"))) == 6


def test_behind_a_uri_only_the_runs_own_retries_resume():
    fail(SAVING, data="s3://bucket/latest")
    assert step(SAVING, data="s3://bucket/latest") == "1"
    assert trainpool.retry("1", SAVING, pipeline=train).outputs["Output"] == "2"


def test_what_a_service_gave_is_the_same_only_for_a_retry(port):
    Path("src/net.py").write_text(
        f"{CONNECT}\nget({port})\nimport os, sys\nopen(sys.argv[1] + '/n', 'a').write('.')\n"
        f"sys.exit(os.path.exists({os.path.abspath('flag')!r}))"
    )
    script = script_component("net.py", "src", args=["{checkpoints}"])
    for _ in range(2):
        with pytest.raises(trainpool.RunFailed):
            trainpool.run(script, SAVING)
    os.remove("flag")
    trainpool.retry("1", SAVING, pipeline=script)
    assert [path.read_text() for path in sorted(Path("saved").rglob("n"))] == ["..", "."]
    assert not any(trainpool.run(script, PLAIN, cache=True).tasks["train"].cached for _ in range(2))


@pytest.mark.parametrize("settings", [PLAIN, SAVING])
def test_a_retry_does_not_resume_on_data_that_changed_while_it_ran(settings):
    Path("edit").touch()
    fail(settings, data="shards/1")
    assert trainpool.retry("1", settings, pipeline=train).outputs["Output"] == "1"


def test_the_cache_runs_again_where_it_cannot_know(monkeypatch):
    def is_cached(settings=PLAIN, **parameters):
        return run(settings, **parameters).tasks["train"].cached

    os.remove("flag")
    assert not is_cached()
    monkeypatch.setenv("FLAVOUR", "a")
    assert [is_cached(), is_cached()] == [False, True]
    monkeypatch.setenv("FLAVOUR", "b")
    assert not is_cached()
    assert not is_cached(data="gs://b/latest") and not is_cached(data="gs://b/latest")
    for table in "ab":
        env = {"URL": f"postgresql://me:madeup123@db.invalid/{table}"}
        assert not is_cached(config(launcher="direct", env=env))


def test_the_cache_sees_a_variable_that_the_source_names(monkeypatch):
    Path("src/net.py").write_text("import os; print(os.environ['LR'])")
    script, cached = script_component("net.py", "src"), []
    for rate in "112":
        monkeypatch.setenv("LR", rate)
        cached.append(trainpool.run(script, {}, cache=True).tasks["train"].cached)
    assert cached == [False, True, False]


def test_data_beside_the_checkpoints_counts():
    settings = config(launcher="direct", checkpoint_dir=".")
    fail(settings)
    Path("rows.txt").write_text("new")
    assert step(settings) == "1"


def test_the_cache_sees_a_file_that_a_shell_reads():
    @dsl.container_component
    def shell(text: dsl.OutputPath(str)):
        return dsl.ContainerSpec(IMAGE, ["sh", "-c", 'cat rows.txt > "$0"; echo >> ran.txt', text])

    results = [trainpool.run(shell, {}, cache=True) for _ in range(2)]
    Path("rows.txt").write_text("b")
    results.append(trainpool.run(shell, {}, cache=True))
    assert [(r.outputs["text"], r.tasks["shell"].cached) for r in results] == [
        ("a", False),
        ("a", True),
        ("b", False),
    ]


def test_launch_resumes_by_the_same_rule():
    script = "import os, sys\nopen(os.environ['TRAINPOOL_CHECKPOINT_DIR'] + '/n', 'a').write('.')\n"
    Path("a.py").write_text(script + "sys.exit(os.path.exists('flag'))")
    command = [BIN / "trainpool", "launch", "--launcher=direct", "--checkpoint-dir=saved", "a.py"]
    Started(command).ends_with(1)
    os.remove("flag")
    for _ in range(2):
        Started(command).ends_with(0)
    assert sorted(path.read_text() for path in Path("saved").rglob("n")) == [".", ".."]


def test_a_launch_behind_a_uri_resumes_only_the_one_that_it_names():
    script = "import os, sys\nopen(os.environ['TRAINPOOL_CHECKPOINT_DIR'] + '/n', 'a').write('.')\n"
    Path("a.py").write_text(script + "sys.exit(os.path.exists('flag'))")

    def launch(job, code):
        flags = "--launcher=direct", "--checkpoint-dir=saved", f"--job-id={job}"
        return Started([BIN / "trainpool", "launch", *flags, "a.py", "s3://b/rows"]).ends_with(code)

    launch("usual", 1)
    job = re.search(r"--job-id (\w+)", launch("usual", 1).output)[1]
    os.remove("flag")
    for _ in range(2):
        launch(job, 0)
    assert [path.read_text() for path in sorted(Path("saved").rglob("n"))] == ["..", ".", "."]


@pytest.mark.parametrize("folder", ["shards", "../away"])
def test_the_cache_sees_a_table_that_a_compiled_library_reads(folder):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    def write(part, number):
        os.makedirs(f"{folder}/rows", exist_ok=True)
        parquet.write_table(pyarrow.table({"n": [number]}), f"{folder}/rows/{part}.parquet")

    Path("total.py").write_text(
        f"import pyarrow.parquet as p\nrows = p.read_table('{folder}/' + 'rows')\n"
        "answer = sum(rows['n'].to_pylist())"
    )

    @dsl.component(base_image=IMAGE)
    def total() -> int:
        import runpy

        return runpy.run_path("total.py")["answer"]

    found = []
    for change in [(0, 1), None, (0, 2), (1, 5)]:
        write(*change) if change else Path("unrelated.txt").touch()
        result = trainpool.run(total, {}, cache=True)
        found.append((result.outputs["Output"], result.tasks["total"].cached))
    assert found == [(1, False), (1, True), (2, False), (7, False)]
