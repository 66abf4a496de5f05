"""See before a run on a platform that `register_model` will know where MLflow is."""

from collections.abc import Iterator

from trainpool.compiler import registering, registry_rules
from trainpool.compiler.local_paths import STOCK_IMAGE
from trainpool.compiler.rewrite import Rewrite
from trainpool.errors import InputError
from trainpool.ir import mark
from trainpool.ir.pipeline import Json

_VARIABLE = "MLFLOW_TRACKING_URI"


def warnings(done: Rewrite, parameters: Json, starts: bool) -> Iterator[str]:
    """With `starts`, a step that is sure to fail after the training stops the run."""
    for task in registering.tasks(done.pipeline) if done.target.is_cloud else []:
        known = registering.known_inputs(task, parameters)
        if ("mlflow", "") not in ((each.get("registry"), each.get("address")) for each in known):
            continue
        plan = found.plan if (found := mark.read(task)) else {}
        uri = registering.variables_of(task).get(_VARIABLE)
        problem, is_sure = "", True
        if uri and "{{$" not in uri:
            try:
                registry_rules.check_mlflow_address(uri, done.target.name)
            except registry_rules.Refusal as refusal:
                problem = f"{_VARIABLE}, which stands for its {refusal}"
        elif not (uri or task.kubernetes or f"secret_env.{_VARIABLE}" in plan.get("settings", {})):
            problem = (
                "nothing says where MLflow is, so it would fail after the training. Give it an "
                f"`address`, or set steps.{task.name}.env.{_VARIABLE}."
            )
            # A cluster can add variables to its pods, and so can an image of the user's.
            image = plan.get("image") or task.container["image"]
            is_sure = done.target.name == "vertex" and bool(STOCK_IMAGE.fullmatch(image))
        if problem and is_sure and starts:
            raise InputError(f"{task.path}: {problem}")
        if problem:
            yield f"{task.path}: {problem}"
