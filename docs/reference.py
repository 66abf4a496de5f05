"""Write the generated tables of the manual. Run it with `make reference`."""

import inspect
import re
import typing
from collections.abc import Iterator
from pathlib import Path

import docstring_parser
from pydantic import TypeAdapter

from trainpool import components
from trainpool.components import finetuning, from_functions
from trainpool.config import schema
from trainpool.config.descriptions import descriptions
from trainpool.config.settings import field_type, is_section

SECTIONS = {
    "top": schema.File,
    "distributed_training": schema.DistributedTraining,
    "pool": schema.PoolSettings,
    "vertex-job": schema.VertexJob,
    "kubeflow-job": schema.KubeflowJob,
    "steps": schema.StepSettings,
    "vertex": schema.VertexRuns,
    "kubeflow": schema.KubeflowRuns,
    "ssh": schema.SshRuns,
}
FUNCTIONS = {
    "script_component": components.script_component,
    "training_component": components.training_component,
    "train": from_functions.train,
    "finetune": finetuning.finetune_causal,
    "finetune_classifier": finetuning.finetune_classes,
    "pick_best": components.pick_best.python_func,
    "register_model": components.register_model.python_func,
    "load_digits": components.load_digits.python_func,
    "evaluate_digits": components.evaluate_digits.python_func,
}
TABLE = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def keys(section: type[schema.Section], prefix: str = "") -> Iterator[list[str]]:
    meaning = descriptions(section)
    for name, field in section.model_fields.items():
        kind = field_type(section, name)
        if is_section(kind):
            yield from keys(kind, f"{name}.") if kind not in SECTIONS.values() else ()
            continue
        described = TypeAdapter(kind).json_schema()
        if "title" not in described:
            described = described.get("anyOf", [described])[0]
        takes = described.get("title") or {"object": "mapping", "array": "list"}[described["type"]]
        default = field.default
        shown = f"{default:g}s" if isinstance(default, float) else str(default)
        shown = shown.lower() if isinstance(default, bool) else shown
        default = "" if default in (None, (), {}) else f"`{shown}`"
        yield [f"`{prefix}{name}`", takes, default, meaning.get(name, "")]


def arguments(function: typing.Any) -> Iterator[list[str]]:
    doc = inspect.getdoc(function) or ""
    said = {found.arg_name: found.description for found in docstring_parser.parse(doc).params}
    for name, parameter in inspect.signature(function).parameters.items():
        kind, default = str(parameter.annotation), parameter.default
        role = "output" if "OutputAnnotation" in kind else "artifact" if "InputAnn" in kind else ""
        shown = "required" if default is parameter.empty else f"`{default!r}`"
        parts = [role] if role == "output" or default is None else [role, shown]
        yield [f"`{name}`", ", ".join(filter(None, parts)), said[name]]
    returned = docstring_parser.parse(
        doc.partition("Returns:")[2] and "\nArgs:" + doc.partition("Returns:")[2]
    )
    yield from ([f"`{found.arg_name}`", "output", found.description] for found in returned.params)


def table(name: str) -> str:
    if name in SECTIONS:
        rows = [["Key", "Takes", "Default", "Meaning"], *keys(SECTIONS[name])]
    else:
        rows = [["Name", "Default", "Meaning"], *arguments(FUNCTIONS[name])]
    rows.insert(1, ["---"] * len(rows[0]))
    return "".join("| " + " | ".join(" ".join(c.split()) for c in row) + " |\n" for row in rows)


def current(page: Path) -> str:
    return TABLE.sub(lambda found: found[1] + table(found[2]) + found[3], page.read_text())


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(current(path))
