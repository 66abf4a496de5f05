import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.rigs.processes import Started, trainpool


def test_it_never_overwrites():
    Path("pipeline.py").write_text("mine")
    Path("trainpool.yaml").symlink_to("elsewhere")
    assert "kept pipeline.py" in trainpool("init").ends_with(0).stdout
    assert Path("pipeline.py").read_text() == "mine" and not Path("elsewhere").exists()
    assert "cannot write it" in trainpool("init", "pipeline.py").ends_with(2).stderr


def test_each_config_fits_its_linked_schema_and_plans():
    assert "Warning" not in trainpool("init", "new").ends_with(0).stderr
    for path in Path("new").rglob("*.yaml"):
        schema = json.loads(
            (path.parent / path.read_text().partition("$schema=")[2].split()[0]).read_text()
        )
        jsonschema.Draft7Validator.check_schema(schema)
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
        plan = trainpool("plan", "new/pipeline.py", "-c", path, "--json").ends_with(0).json
        assert plan["target"] == path.stem.replace("trainpool", "local")
    inherited = schema["definitions"]["DistributedTraining"]["properties"]["replicas"]
    assert inherited["description"].startswith("Machines in all")
    jsonschema.validate({"distributed_training": {"tasks": {"a": None}, "env": None}}, schema)
    for wrong in ({"replcas": 2}, {"launcher": "mpi"}, {"tasks": {"a": {"replicas": [1]}}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"distributed_training": wrong}, schema)


@pytest.mark.parametrize(
    "name", ["init", "plan", "compile", "run", "submit", "status", "cancel", "launch"]
)
def test_help_has_an_example(name):
    assert (
        f"  trainpool {name} "
        in trainpool(name, "--help").ends_with(0).stdout.partition("Example")[2]
    )


def test_version_and_completion():
    assert trainpool("--version").ends_with(0).stdout.startswith("trainpool, version ")
    script = 'eval "$(_TRAINPOOL_COMPLETE=bash_source trainpool)"; COMP_WORDS=(trainpool sub) COMP_CWORD=1'
    script += '; _trainpool_completion trainpool; echo "${COMPREPLY[@]}"'
    assert Started(["bash", "-c", script]).ends_with(0).stdout == "submit\n"
