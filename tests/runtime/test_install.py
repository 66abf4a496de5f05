"""KFP's own prelude, with the real pip and a wheel made here."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.rigs import processes, vertex_backend
from tests.rigs.marks import repeats
from tests.rigs.project import write_wheel
from tests.samples.pipelines import config
from trainpool.components import script_component

pytestmark = pytest.mark.slow


def job_installing(package):
    @dsl.component(
        base_image="python:3.11", packages_to_install=[package], install_kfp_package=False
    )
    def train() -> str:
        import made_here

        return made_here.answer

    block = {"enabled_for_node_names": "train", "replicas": 2, "nproc_per_node": 2}
    ir = vertex_backend.compile_to_ir(train, {**block, "launcher": "direct"})
    given = vertex_backend.executor_input(ir, "train", Path("outputs").absolute())
    return vertex_backend.Job(vertex_backend.payload_of(ir, "train", given))


def machine(name):
    """Variables that make pip install into a folder of this machine's own."""
    folder = Path(name).absolute()
    pip = {"PIP_TARGET": str(folder), "PIP_NO_INDEX": "1", "PIP_LOG": f"{folder}.log"}
    return {"TRAINPOOL_SKIP_INSTALL": "", "PYTHONPATH": str(folder), **pip}


@pytest.mark.repeat
def test_pip_runs_once_on_each_machine():
    wheel = write_wheel(".")
    job = job_installing(str(wheel))
    for started in [job.start(number, machine(f"site{number}")) for number in (0, 1)]:
        started.ends_with(0)
    assert [Path(f"site{n}.log").read_text().count("Using pip") for n in (0, 1)] == [1, 1]
    assert '"installed"' in Path("outputs/executor_output.json").read_text()


def test_a_failed_install_fails_the_group_with_pips_words():
    job = job_installing("no-such-package")
    for started in [job.start(number, machine(f"site{number}")) for number in (0, 1)]:
        report = started.ends_with(1).last_lines
        assert "its install script exited with code 1" in report and "no-such-package" in report


@pytest.fixture
def managed():
    """The variables of an image whose Python is marked as its system's (PEP 668), and has kfp."""
    home, real = Path("image").absolute(), Path(sysconfig.get_path("stdlib"))
    stdlib = home / real.relative_to(sys.base_prefix)
    (stdlib / "site-packages").mkdir(parents=True)
    # No other package: pip checks each that it finds, and KFP's previews import torch and xgboost.
    for name in ("kfp*", "pip", "typing_extensions.py"):
        for path in Path(sysconfig.get_path("purelib")).glob(name):
            (stdlib / "site-packages" / path.name).symlink_to(path)
    (stdlib / "EXTERNALLY-MANAGED").write_text("[externally-managed]")
    for entry in real.iterdir():
        if not (stdlib / entry.name).exists():
            (stdlib / entry.name).symlink_to(entry)
    # Debian's Python would install here, and not look here.
    packages = home / "local" / real.relative_to(sys.base_prefix) / "dist-packages"
    (home / "python3").symlink_to(os.path.realpath(sys.executable))
    env = {"PYTHONHOME": str(home), "PYTHONPATH": str(packages), "PIP_NO_INDEX": "1"}
    path = f"{home}:{processes.BIN}:{os.environ['PATH']}"
    return {**env, "PATH": path, "PIP_CONFIG_FILE": os.devnull, "TRAINPOOL_SKIP_INSTALL": ""}


@pytest.mark.parametrize("how", ["selected", "on the user's machine", *repeats("not selected")])
def test_pip_installs_into_a_managed_python_only_in_a_container(managed, how):
    write_wheel("source/wheels")
    Path("source/r.txt").write_text("--find-links wheels\nmade-here")
    Path("source/train.py").write_text("import made_here; print('it is', made_here.answer)")
    train = script_component("source/train.py", "source", requirements="source/r.txt")
    trainpool.compile(train, config("vertex", launcher="direct") if how == "selected" else {}, "p")
    ir = vertex_backend.read_ir("p")
    container = vertex_backend.container_of(ir, "train")
    given = vertex_backend.executor_input(ir, "train", Path("outputs").absolute())
    command = vertex_backend.resolve([*container["command"], *container["args"]], given)
    if how == "on the user's machine":
        # As kfp.local starts it.
        command[2:4] = [
            part.replace("python3", f"{Path.cwd()}/image/python3") for part in command[2:4]
        ]
        assert "externally-managed" in processes.Started(command, managed).ends_with(1).output
    else:
        assert "it is installed" in processes.Started(command, managed).ends_with(0).output


def test_an_image_without_torch_is_told_what_to_do():
    Path("empty/torch").mkdir(parents=True)
    Path("empty/torch/__init__.py").write_text("raise ImportError('no torch here')")
    done = processes.trainpool("launch", "--no-python", "true", env={"PYTHONPATH": "empty"})
    assert "or set `launcher: direct`" in done.ends_with(1).stderr
