"""`trainpool check`, whose run goes to the stand-in and whose job's replicas really run."""

import json
from pathlib import Path

import pytest

from tests.cli.test_check import verdicts
from tests.rigs import vertex_backend

pytestmark = pytest.mark.slow
PROBE = "trainpool-probe"


@pytest.mark.repeat
def test_machines_whose_gpus_torch_does_not_see_are_found(cloud, user):
    def course(run):
        spec, task = run.job["pipelineSpec"], run.task(PROBE)
        inputs = {"secrets": [], "checkpoints": False}
        executors, archives = spec["deploymentSpec"]["executors"].values(), {}
        for uri in (e["importer"]["artifactUri"]["constant"] for e in executors if "importer" in e):
            path = archives[f"trainpool-{Path(uri).name[:12]}"] = Path.cwd() / Path(uri).name
            path.write_bytes(cloud.stored(uri))
        given = vertex_backend.executor_input(spec, PROBE, Path.cwd(), inputs, archives)
        machines = vertex_backend.Job(vertex_backend.payload_of(spec, PROBE, given)).start_all()
        for number, machine in enumerate(machines):
            task.prints(*machine.ends_with(0).output.splitlines(), replica=f"workerpool{number}-0")
        written = json.loads(Path("executor_output.json").read_text())
        task.ends("SUCCEEDED", **written["parameterValues"])
        run.task("trainpool-collect").ends("SUCCEEDED")
        run.ends("SUCCEEDED")

    cloud.script = lambda run: user.clock.after(1, lambda: course(run))
    own = "primary_pool.machine_type=g2-standard-4", "nproc_per_node=1", "launcher=direct"
    flags = [part for each in own for part in ("--set", f"distributed_training.{each}")]
    found = user("check", *flags, "--json", code=1).json
    assert [name for name, ok in verdicts(found).items() if not ok] == ["gpus"]
    assert verdicts(found).keys() >= {"api", "ranks", "all_reduce", "output", "logs"}
    assert sorted(path.name for path in Path("files").iterdir()) == ["0", "1"]


def test_a_missing_role_is_named_with_its_remedy(cloud, user):
    cloud.failures = [403]
    (only,) = user("check", "--json", code=1).json["checks"]
    assert (only["name"], only["ok"]) == ("api", False)
    assert "roles/aiplatform.user" in only["detail"]
