import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.rigs.processes import Started, trainpool
from trainpool.cli import cli


def test_it_never_overwrites(command):
    Path("pipeline.py").write_text("mine")
    Path("trainpool.yaml").symlink_to("elsewhere")
    assert "kept pipeline.py" in command("init").stdout
    assert Path("pipeline.py").read_text() == "mine" and not Path("elsewhere").exists()
    assert "cannot write it" in command("init", "pipeline.py", code=2).stderr


def test_each_config_fits_its_linked_schema_and_plans(command):
    assert "Warning" not in trainpool("init", "new").ends_with(0).stderr
    for path in Path("new").rglob("*.yaml"):
        schema = json.loads(
            (path.parent / path.read_text().partition("$schema=")[2].split()[0]).read_text()
        )
        jsonschema.Draft7Validator.check_schema(schema)
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
        plan = command("plan", "new/pipeline.py", "-c", path, "--json").json
        assert plan["target"] == path.stem.replace("trainpool", "local")
    inherited = schema["definitions"]["DistributedTraining"]["properties"]["replicas"]
    assert inherited["description"].startswith("Machines in all")
    jsonschema.validate({"distributed_training": {"tasks": {"a": None}, "env": None}}, schema)
    for wrong in ({"replcas": 2}, {"launcher": "mpi"}, {"tasks": {"a": {"replicas": [1]}}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"distributed_training": wrong}, schema)


def test_each_commands_help_has_an_example(command):
    names = cli.list_commands(None)
    names += [f"schedule {name}" for name in cli.commands["schedule"].commands]
    assert {"init", "launch", "run", "schedule list"} < set(names)
    for name in names:
        examples = command(*name.split(), "--help").stdout.partition("Example")[2]
        assert f"  trainpool {name} " in examples


def test_help_imports_only_the_commands():
    command = ["python3", "-X", "importtime", "-m", "trainpool", "--help"]
    imported = set(Started(command).ends_with(0).stderr.split())
    assert "trainpool.cli.runs" in imported
    assert not {"trainpool.api", "trainpool.results", "kfp", "pydantic", "yaml"} & imported


def test_a_parameter_that_is_not_used_gets_a_warning(command):
    assert "--param applies to" in command("runs", "--param", "a=1").stderr


def test_version_and_completion():
    assert trainpool("--version").ends_with(0).stdout.startswith("trainpool, version ")
    script = 'eval "$(_TRAINPOOL_COMPLETE=bash_source trainpool)"; COMP_WORDS=(trainpool sub) COMP_CWORD=1'
    script += '; _trainpool_completion trainpool; echo "${COMPREPLY[@]}"'
    assert Started(["bash", "-c", script]).ends_with(0).stdout == "submit\n"
