import logging
import sysconfig
from pathlib import Path

import pytest

import trainpool
from tests.packaging.test_source_key import answer, running
from tests.rigs import vertex_backend
from tests.rigs.processes import Started
from tests.rigs.project import write_files, write_wheel
from tests.samples.pipelines import config
from trainpool.components import builder
from trainpool.packaging.requirements import requirement_files

CLEAN = "numpy==2.1\ntorch>=2.4 --hash=sha256:ab\n--extra-index-url https://example.invalid/simple"


def written(name="r.txt"):
    found = requirement_files(Path(name), "project", None)
    return {Path(name).name: text.decode() for name, text in found.items()}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        "# Title\n" + CLEAN.replace("2.1", "2.1\t# why").replace(" --hash", " \\\n    --hash"),
        "-r nested/a.txt",
    ],
    ids=["PowerShell", "Notepad", "pip-compile", "nested"],
)
def test_a_file_as_people_save_it(text):
    write_files(".", {"r.txt": text, "nested/a.txt": "--requirement=b.txt", "nested/b.txt": CLEAN})
    assert written() == {"project.txt": CLEAN}


def test_constraints_and_pyproject():
    files = {"r.txt": "numpy\n-c c.txt", "c.txt": "numpy<3"}
    write_files(".", {**files, "pyproject.toml": '[project]\ndependencies = ["a>1", "b"]'})
    assert written() == {
        "project.txt": "numpy\n-c project-constraints.txt",
        "project-constraints.txt": "numpy<3",
    }
    assert written("pyproject.toml") == {"project.txt": "a>1\nb"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nnumpy=2.1", r"r.txt:2: pip cannot read `numpy=2.1`"),
        ("name: env\ndependencies:", "r.txt:1: pip cannot read"),
        ("-e ../lib", r"r.txt:1: \.\./lib is a path on this machine that is not copied"),
        ("a @ file:///builds/a", "/builds/a is a path on this machine"),
        ("-r r.txt", "it includes itself"),
        ("-r absent.txt", "absent.txt: cannot read it"),
    ],
)
def test_mistakes(text, message):
    Path("r.txt").write_text(text)
    with pytest.raises(trainpool.InputError, match=message):
        written()


def test_urls_pass_and_a_password_is_refused():
    text = (
        "git+https://example.invalid/a.git@v1#egg=a\nb @ https://me:${PASS}@example.invalid/b.whl"
    )
    Path("r.txt").write_text(text)
    assert written()["project.txt"] == text
    Path("r.txt").write_text(text + "\n-i https://me:hunter2@example.invalid")
    with pytest.raises(trainpool.InputError, match="r.txt:3: this line has a credential"):
        written()


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ('{git = "https://a.invalid/b", tag = "v1"}', "My_Lib[x] @ git+https://a.invalid/b@v1"),
        ('{url = "https://a.invalid/b.whl"}', "My_Lib[x] @ https://a.invalid/b.whl"),
        ('{path = "libs/mine", editable = true}', "libs/mine is a path on this machine"),
        ('{index = "private"}', "in a way that pip cannot follow"),
        ("{workspace = true}", "in a way that pip cannot follow"),
    ],
)
def test_a_source_of_uv_is_honoured_or_refused(source, line):
    text = f'[project]\ndependencies = ["My_Lib[x]>=1"]\n[tool.uv.sources]\nmy-lib = {source}'
    Path("pyproject.toml").write_text(text)
    try:
        (found,) = requirement_files(Path("pyproject.toml"), "project", None).values()
        assert found.decode() == line
    except trainpool.InputError as error:
        assert line in str(error)


def test_a_path_of_uv_starts_at_its_file():
    text = '[project]\ndependencies = ["lib"]\n[tool.uv.sources]\nlib = {path = "lib"}'
    write_files("source", {"a/pyproject.toml": text, "a/lib/setup.py": "", "lib/setup.py": ""})
    found = builder.requirement_files("a/pyproject.toml", builder.pack_source("source", [], []))
    assert list(found.values()) == [b"./a/lib"]


def test_a_local_run_installs_nothing_and_warns_of_a_pin(caplog):
    pins = 'PyYAML==1.0\npytest>=1\nabsent; python_version < "3"\n-e .'
    write_files("source", {"r.txt": pins})
    assert answer("answer = 1", requirements="source/r.txt") == "1"
    (warning,) = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert "train: PyYAML==1.0 is asked for, but 6." in warning
    Path("source/r.txt").write_text("no-such-package>=2")
    with pytest.raises(trainpool.InputError, match="it needs no-such-package>=2.*pip install"):
        answer("", requirements="source/r.txt")


@pytest.mark.slow
def test_pip_installs_them_once_on_each_machine():
    write_wheel("source/own wheels")
    write_files(
        "source", {"r.txt": "--find-links own wheels\nmade-here\n-c c.txt", "c.txt": "made-here<2"}
    )
    block = {"source": "source", "requirements": "source/r.txt", "launcher": "direct"}
    block = config(replicas=2, nproc_per_node=2, **block)["distributed_training"]
    ir = vertex_backend.compile_to_ir(running, block)
    Path("source").rename("gone")
    given = vertex_backend.executor_input(
        ir, "train", Path.cwd(), {"code": "from made_here import *"}
    )
    job = vertex_backend.Job(vertex_backend.payload_of(ir, "train", given))

    def machine(number):
        """KFP's own pip finds kfp in place, and ours installs beside it."""
        prefix = Path(f"site{number}").absolute()
        own = sysconfig.get_path("purelib", vars={"base": prefix})
        pip = {"PIP_PREFIX": str(prefix), "PIP_NO_INDEX": "1", "PIP_LOG": f"{prefix}.log"}
        # Or it would read every package of this environment, to look for conflicts.
        pip["PIP_NO_WARN_CONFLICTS"] = "0"
        return job.start(number, {"TRAINPOOL_SKIP_INSTALL": "", "PYTHONPATH": str(own), **pip})

    for started in [machine(0), machine(1)]:
        started.ends_with(0)
    assert '"installed"' in Path("executor_output.json").read_text()
    for number in (0, 1):
        assert Path(f"site{number}.log").read_text().count("Successfully installed made-here") == 1


@pytest.mark.slow
def test_wheels_at_the_top_of_the_source_are_not_looked_for_beside_the_requirements():
    write_files("source", {"r.txt": "-f .\nmade-here"})
    write_wheel("source")
    source = builder.pack_source("source", [], [])
    write_files(
        "own", {n: t.decode() for n, t in builder.requirement_files("r.txt", source).items()}
    )
    pip = ["python3", "-m", "pip", "install", "--dry-run", "--no-index", "-r"]
    Started([*pip, "../own/requirements/source.txt"], cwd="source").ends_with(0)
