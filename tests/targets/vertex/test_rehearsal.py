"""AIP_MODEL_DIR and its siblings, which are URIs and not paths."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.rigs.network import require_namespaces
from tests.samples.pipelines import IMAGE, config
from trainpool.targets import private_root

pytestmark = pytest.mark.slow
SAVE = "os.makedirs(at, exist_ok=True); open(at + 'model.pt', 'w').write(uri)"


@dsl.container_component
def train(code: str):
    start = "import os, sys; at = uri = os.environ['AIP_MODEL_DIR']; exec(sys.argv[1])"
    return dsl.ContainerSpec(image=IMAGE, command=["python3", "-c", start, code])


def rehearse(code, **block):
    settings = config("vertex", base_output_directory="gs://b/out", launcher="direct", **block)
    trainpool.compile(train, settings, "v.yaml")
    return trainpool.run("v.yaml", {}, {"code": code})


@pytest.mark.parametrize(
    ("code", "block"),
    [
        ("os.system('mkdir -p $AIP_MODEL_DIR; touch $AIP_MODEL_DIR/model.pt')", {}),
        (SAVE, {"source": "source"}),
        (f"os.chdir(os.environ['TMPDIR']); {SAVE}", {}),
    ],
    ids=["shell", "in the source", "elsewhere"],
)
def test_a_model_that_vertex_would_lose_fails_the_rehearsal(code, block, monkeypatch):
    Path("source").mkdir()
    Path("source/a.py").touch()
    monkeypatch.setenv("TMPDIR", os.getcwd())
    with pytest.raises(trainpool.RunFailed, match='gs:/b/out/model/model.pt.*would lose.*"/gcs/"'):
        rehearse(code, **block)


def test_a_failure_to_open_one_gets_the_remedy():
    with pytest.raises(trainpool.RunFailed, match='cannot be opened as a file.*"/gcs/"'):
        rehearse("open(uri + 'model.pt', 'w')")


def test_code_that_uses_the_mount_passes_and_reaches_no_bucket():
    require_namespaces()
    rehearse(f"os.makedirs(uri, exist_ok=True); at = '/gcs/' + uri[5:]; {SAVE}", replicas=2)
    assert Path(".trainpool/gcs/b/out/model/model.pt").read_text() == "gs://b/out/model/"
    assert not os.path.exists("/gcs")


def test_the_mount_needs_no_privileges():
    require_namespaces()
    for name in ("folder", "root"):
        Path(name).mkdir()
    user = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
    code = "import os; open('/gcs/file', 'w').write(str(os.getuid()))"
    mounts = [json.dumps({"/gcs": os.path.abspath("folder")}), os.path.abspath("root")]
    subprocess.run([*user, sys.executable, private_root.__file__, *mounts, "-c", code], check=True)
    assert Path("folder/file").read_text() == "1000"
