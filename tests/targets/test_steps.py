"""A task under `steps` runs as one process with its project and its secrets, on every target."""

import json
import os
import signal
import sys
import sysconfig
from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.rigs import vertex_backend
from tests.rigs.marks import repeats
from tests.rigs.processes import BIN, Started, survivors
from tests.rigs.project import write_files, write_wheel
from tests.samples.pipelines import IMAGE
from trainpool.checking import pipeline as check_pipeline
from trainpool.compiler.rewrite import rewrite
from trainpool.components import script_component
from trainpool.runs.request import secrets_in
from trainpool.targets import get_target

TOKEN = "of-the-shell"
TEXT = "$$ $(HOME) {{$}} {{workflow.name}} é"


@dsl.component(base_image=IMAGE)
def register(code: str = "") -> dict:
    import os

    import tool

    exec(code)
    print("the token is", os.environ["TOKEN"])
    group = [
        n
        for n in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "TF_CONFIG")
        if n in os.environ
    ]
    own = [os.environ[name] for name in ("TEXT", "EMPTY")]
    return {"rate": tool.RATE, "group": group, "env": own, "token": os.environ["TOKEN"][::-1]}


@dsl.container_component
def shell(stage: dsl.OutputPath(str)):
    return dsl.ContainerSpec("alpine", ["sh", "-c", 'printf %s "$STAGE" > "$0"', stage])


@dsl.pipeline
def nightly(code: str = ""):
    register(code=code), shell()


def settings(target="local", **more):
    secret = {"TOKEN": "hub/token" if target == "kubeflow" else "hub"}
    own = {"secret_env": secret, "env": {"TEXT": TEXT, "EMPTY": ""}, **more}
    steps = {"*": {"source": "code", "env": {"STAGE": "costs $5"}}, "register": own}
    return {"target": target, "steps": steps}


def expected(token=TOKEN):
    return {"rate": 3, "group": [], "env": [TEXT, ""], "token": token[::-1]}


@pytest.fixture(autouse=True)
def project(workplace, monkeypatch):
    write_files(".", {"code/tool.py": "RATE = 3", "code/.gitignore": "*.bin", "code/a.bin": ""})
    monkeypatch.setenv("TOKEN", TOKEN)


def kept_text():
    files = (path for path in Path(".trainpool").rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files).decode(errors="replace")


@pytest.mark.parametrize("target", ["local", "ssh", "vertex", "kubeflow"])
def test_a_step_has_its_source_variables_and_secret(target):
    """On ssh, it stays on this machine and needs no host."""
    trainpool.compile(nightly, settings(target), "x.yaml")
    Path("code").rename("elsewhere")
    tasks = trainpool.run("x.yaml", {}).tasks
    assert tasks["register"].outputs["Output"] == expected()
    assert tasks["shell"].outputs["stage"] == "costs $5"
    assert "the token is ***" in kept_text() and TOKEN not in kept_text()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise ValueError(os.environ['TOKEN'])", r"^register failed: ValueError: \*\*\*\n"),
        ("os.path.exists('a.bin')", "^register failed: its code looks for a.bin.*include"),
    ],
)
def test_a_failure_names_its_cause_and_no_rank(code, message):
    with pytest.raises(trainpool.RunFailed, match=message):
        trainpool.run(nightly, settings(), {"code": code})
    assert TOKEN not in kept_text()


def test_a_missing_secret_or_package_stops_the_run_before_its_first_task(monkeypatch):
    Path("requirements.txt").write_text("no-such-package-here")
    with pytest.raises(trainpool.InputError, match="register: it needs no-such-package-here"):
        trainpool.run(nightly, settings(requirements="requirements.txt"))
    monkeypatch.delenv("TOKEN")
    with pytest.raises(trainpool.InputError, match="register: secret_env takes TOKEN"):
        trainpool.run(nightly, settings())
    assert not Path(".trainpool/runs").exists()


def test_the_cache_and_retry_see_the_source():
    def rate(result):
        return result.tasks["register"].outputs["Output"]["rate"], result.tasks["register"].cached

    assert rate(trainpool.run(nightly, settings())) == (3, False)
    assert rate(trainpool.run(nightly, settings(), cache=True)) == (3, True)
    Path("code/tool.py").write_text("RATE = 4")
    assert rate(trainpool.run(nightly, settings(), cache=True)) == (4, False)
    with pytest.raises(trainpool.RunFailed):
        trainpool.run(nightly, settings(), {"code": "assert tool.RATE == 5"})
    Path("code/tool.py").write_text("RATE = 5")
    again = trainpool.retry("last")
    assert rate(again) == (5, False) and again.tasks["shell"].cached


@pytest.mark.slow
def test_a_bundled_component_keeps_its_own_code_and_gets_the_projects():
    Path("job.py").write_text("import tool\nopen('made', 'w').write(str(tool.RATE))")
    job = script_component("job.py")

    @dsl.pipeline
    def one():
        job()

    (task,) = trainpool.run(one, {"steps": {"*": {"source": "code"}}}).tasks.values()
    assert Path(task.outputs["files"].uri, "made").read_text() == "3"


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 143), *repeats((signal.SIGKILL, -9))]
)
def test_a_step_ends_with_the_run_and_does_not_succeed(number, code):
    trainpool.compile(nightly, settings(), "x.yaml")
    wait = "import signal, time; signal.signal(15, lambda *_: os._exit(0)); print('at' + ' work')"
    command = ["-m", "trainpool", "run", "x.yaml", "--param", f"code={wait}; time.sleep(600)"]
    running = Started([sys.executable, *command])
    running.says("at work").signal(number)
    assert "register: succeeded" not in running.ends_with(code).output and not survivors()


@pytest.mark.slow
def test_on_vertex_it_fetches_its_secret_and_installs_its_requirements(cloud):
    write_wheel("code/wheels")
    Path("requirements.txt").write_text("./wheels/made_here-1-py3-none-any.whl")
    trainpool.compile(nightly, settings("vertex", requirements="requirements.txt"), "x.yaml")
    ir, folder = vertex_backend.read_ir("x.yaml"), Path.cwd()
    check = "import made_here"
    given = vertex_backend.executor_input(ir, "register", folder / "out", {"code": check})
    container = vertex_backend.container_of(ir, "register")
    command = vertex_backend.resolve([*container["command"], *container["args"]], given)
    for path in folder.glob("supplied-*/*/*"):
        cloud.host.path(path).parent.mkdir(parents=True, exist_ok=True)
        cloud.host.path(path).write_bytes(path.read_bytes())
    env = {"GCE_METADATA_HOST": cloud.address, "TRAINPOOL_SECRET_MANAGER_URL": cloud.url}
    env |= {"PATH": f"{BIN}:{os.environ['PATH']}", "PIP_NO_INDEX": "1"}
    # As the image's own packages, which are thrown away with the host.
    packages = sysconfig.get_path("purelib", "posix_prefix", {"base": "/tmp/image"})
    env |= {"PIP_PREFIX": "/tmp/image", "PYTHONPATH": packages}
    # To look for conflicts among all the packages of the tests takes seconds.
    env |= {"PIP_NO_WARN_CONFLICTS": "0"}
    refused = Started(cloud.host.wrap(command), env).ends_with(1).stderr
    assert '"kind":"verdict"' in refused and "roles/secretmanager.secretAccessor" in refused
    cloud.secrets["projects/the-project/secrets/hub/versions/latest"] = b"from-the-manager"
    assert "the token is ***" in Started(cloud.host.wrap(command), env).ends_with(0).stdout
    written = json.loads(cloud.host.path(folder / "out/executor_output.json").read_text())
    assert written["parameterValues"]["Output"] == expected("from-the-manager")


def test_no_record_has_a_steps_secret_and_check_leaves_the_steps_out():
    own = {"steps": {"register": {"secret_env": {"PLAIN_NAME": "hub"}}}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLAIN_NAME", "plain words")
        assert "plain words" in secrets_in(trainpool.load_config(own), {})
    config = trainpool.load_config({**own, "distributed_training": {"tasks": {"train": {}}}})
    local = get_target("local", config)
    probes = check_pipeline.probes_for(config, local, None, {})
    assert len(rewrite(*check_pipeline.build(probes, config, local, None)).plan.tasks) == 1
