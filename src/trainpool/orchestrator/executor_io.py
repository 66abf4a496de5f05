"""Play KFP's launcher for one task: build its executor input, and read its outputs."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainpool.errors import TrainpoolError
from trainpool.ir.graph import CHANNEL
from trainpool.ir.parameters import is_required
from trainpool.ir.pipeline import Json, Task, at
from trainpool.results import Artifact
from trainpool.runtime.errors import Problem
from trainpool.runtime.step.kept_files import BESIDE_OUTPUTS
from trainpool.runtime.step.placeholders import Resolver


@dataclass(frozen=True)
class TypedArtifact:
    uri: str
    metadata: dict[str, Any]
    schema_title: str


def shown(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """As users see them."""
    return {name: _public(value) for name, value in outputs.items() if name != BESIDE_OUTPUTS}


def _public(value: Any) -> Any:
    if isinstance(value, TypedArtifact):
        return Artifact(value.uri, value.metadata)
    return [_public(item) for item in value] if isinstance(value, list) else value


def from_anywhere(value: Any) -> Any:
    """An imported path in full, for a task that runs in another folder."""
    if isinstance(value, TypedArtifact) and "://" not in value.uri:
        return replace(value, uri=os.path.abspath(value.uri))
    return [from_anywhere(item) for item in value] if isinstance(value, list) else value


def executor_input(
    task: Task, arguments: Mapping[str, Any], folder: Path, run_level: Mapping[str, str]
) -> Json:
    _check_none(task, arguments)
    wanted = at(task.component, "inputDefinitions", "artifacts")
    values = {name: d["defaultValue"] for name, d in task.inputs.items() if "defaultValue" in d}
    values.update({k: v for k, v in arguments.items() if k not in wanted and v is not None})
    values = {name: declared(value, task.inputs.get(name, {})) for name, value in values.items()}
    artifacts = {n: _listed(n, arguments[n]) for n in wanted if arguments.get(n) is not None}
    built: Json = {
        "inputs": {"parameterValues": dict(values), "artifacts": artifacts},
        "outputs": offered(task, folder),
    }
    # A constant or a default may hold placeholders, as an f-string in a pipeline does.
    resolver, bound = Resolver(built, run_level), task.bound
    constants = [name for name in values if "runtimeValue" in bound.get(name, {"runtimeValue": 1})]
    filled = {name: resolved(values[name], resolver) for name in constants}
    return {**built, "inputs": {**built["inputs"], "parameterValues": {**values, **filled}}}


def offered(task: Task, folder: Path) -> Json:
    """Where the task is to write its outputs."""
    outputs, artifacts = at(task.component, "outputDefinitions"), {}
    for name, definition in at(outputs, "artifacts").items():
        title = at(definition, "artifactType").get("schemaTitle", "system.Artifact")
        artifacts[name] = _listed(name, TypedArtifact(str(folder / name), {}, title))
    return {
        "outputFile": str(folder / "executor_output.json"),
        "parameters": {n: {"outputFile": str(folder / n)} for n in outputs.get("parameters", {})},
        "artifacts": artifacts,
    }


def own_values(task: Task, arguments: Mapping[str, Any], run_level: Mapping[str, str]) -> Json:
    """The values that the task is given, with f-strings filled in, and without its defaults."""
    try:
        values = executor_input(task, arguments, Path(), run_level)["inputs"]["parameterValues"]
    except (TrainpoolError, Problem):
        return {}  # The execution will say why.
    return {name: value for name, value in sorted(values.items()) if name in arguments}


def _check_none(task: Task, arguments: Mapping[str, Any]) -> None:
    """An input that is None is left out, which only an optional one can be."""
    bound = task.bound
    for name in (name for name in bound if name in arguments and arguments[name] is None):
        source = bound[name].get("componentInputParameter", name).removeprefix(CHANNEL)
        if name in task.inputs and is_required(task.inputs[name]):
            problem = f"its input {name} needs a value, and {source} is None"
        elif f"parameters['{name}']" in json.dumps(bound, ensure_ascii=False):
            problem = f"{source} is None, and cannot be put into the text of an input"
        else:
            continue
        raise TrainpoolError(f"{task.name} failed: {problem}. Give {source} a value or a default.")


def imported(
    task: Task, arguments: Mapping[str, Any], run_level: Mapping[str, str]
) -> TypedArtifact:
    """What a dsl.importer gives."""
    importer, given = task.importer, executor_input(task, arguments, Path(), run_level)
    uri = importer["artifactUri"].get("constant") or given["inputs"]["parameterValues"]["uri"]
    if importer.get("downloadToWorkspace") and "://" not in uri.removeprefix("file://"):
        source = Path(uri.removeprefix("file://")).absolute()
        home = Path(run_level["workspace_path"], ".artifacts")
        home.mkdir(exist_ok=True)
        uri = os.path.join(tempfile.mkdtemp(dir=home), source.name)
        (shutil.copytree if source.is_dir() else shutil.copy2)(source, uri)
    metadata = resolved(importer.get("metadata", {}), Resolver(given, run_level))
    return TypedArtifact(uri, metadata, importer["typeSchema"]["schemaTitle"])


def read_outputs(task: Task, given: Json) -> dict[str, Any]:
    definitions = task.component.get("outputDefinitions", {})
    path = Path(given["outputs"]["outputFile"])
    try:
        written = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        outputs = {
            name: _parameter(name, definition, written, given)
            for name, definition in definitions.get("parameters", {}).items()
        }
    except (OSError, ValueError) as error:
        raise TrainpoolError(f"{task.name} failed: its outputs cannot be read: {error}") from None
    for name, listed in given["outputs"]["artifacts"].items():
        (blank,) = listed["artifacts"]
        final = {**blank, **written.get("artifacts", {}).get(name, listed)["artifacts"][0]}
        uri = final.get("custom_path") or final["uri"]
        outputs[name] = TypedArtifact(uri, final["metadata"], blank["type"]["schemaTitle"])
    return outputs


def declared(value: Any, definition: Mapping[str, Any]) -> Any:
    """Protobuf has one kind of number; the definition says which it was."""
    kind = definition.get("parameterType")
    if isinstance(value, int | float) and kind in ("NUMBER_INTEGER", "NUMBER_DOUBLE"):
        # KFP's server lets a fraction through, too.
        return int(value) if kind == "NUMBER_INTEGER" and value % 1 == 0 else float(value)
    return _whole_numbers(value)


def _whole_numbers(value: Any) -> Any:
    """The backends write 2.0 inside a list or a mapping as 2."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return int(value) if is_whole else value


def _parameter(name: str, definition: Json, written: Json, given: Json) -> Any:
    if name in written.get("parameterValues", {}):
        return declared(written["parameterValues"][name], definition)
    path = Path(given["outputs"]["parameters"][name]["outputFile"])
    kind = definition.get("parameterType")
    if name == "gcp_resources" and not path.exists():
        return ""  # Only Vertex's launcher writes this, and a rehearsal starts none.
    if not path.exists():
        raise ValueError(f"it wrote no value for {name}. Return or write one on rank 0.")
    text = path.read_bytes().decode()
    if kind == "STRING":
        return text
    return declared(json.loads(text.lower() if kind == "BOOLEAN" else text), definition)


def resolved(value: Any, resolver: Resolver) -> Any:
    if isinstance(value, dict):
        return {resolver.text(key): resolved(item, resolver) for key, item in value.items()}
    if isinstance(value, list):
        return [resolved(item, resolver) for item in value]
    return resolver.text(value) if isinstance(value, str) else value


def _listed(name: str, given: TypedArtifact | list[TypedArtifact]) -> Json:
    listed = []
    for each in given if isinstance(given, list) else [given]:
        kind = {"schemaTitle": each.schema_title, "schemaVersion": "0.0.1"}
        listed.append({"name": name, "type": kind, "uri": each.uri, "metadata": each.metadata})
    return {"artifacts": listed}
