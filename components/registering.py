"""From a sweep to a model registry: `pick_best` and `register_model`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Optional

from kfp import dsl
from kfp.dsl import Input, Metrics, Model, Output
from kfp.dsl.pipeline_context import Pipeline
from kfp.dsl.python_component import PythonComponent

from trainpool.compiler import registry_rules as rules
from trainpool.compiler.registering import PAIR_STEP
from trainpool.components import builder
from trainpool.errors import InputError

# MLflow's client writes to a bucket itself, unless its server does that for it.
_PACKAGES = {
    "mlflow": ["mlflow-skinny>=2.9", "boto3", "google-cloud-storage"],
    "vertex": ["google-auth", "requests"],
    "kubeflow": ["requests"],
}
_OF_ALL = list(dict.fromkeys(package for each in _PACKAGES.values() for package in each))
# kfp.local refuses a command that lacks the name in the comment.
_PAIR = """\
import json,math,os,sys # kfp.dsl.executor_main
given,path=json.loads(sys.argv[1])['inputs'],sys.argv[2]
score,model=given['parameterValues']['score'],given['artifacts']['model']['artifacts'][0]
os.makedirs(os.path.dirname(path),exist_ok=True)
with open(path,'w') as file:
 json.dump(dict(model=model['uri'],score=score if math.isfinite(score) else str(score)),file)
"""


def pick(
    models: Input[list[Model]],
    scores: list,  # type: ignore[type-arg]
    model: Output[Model],
    goal: str = "max",
) -> NamedTuple("Outputs", [("score", float), ("index", int)]):  # type: ignore[valid-type]
    """Take the best model of a sweep.

    Args:
        models: `dsl.Collected` of a loop's models.
        scores: `dsl.Collected` of a number from the same loop.
        goal: `max` if a higher score is better, or else `min`.
        model: A copy of the best one, with its metadata.

    Returns:
        score: Its score.
        index: Its place in `scores`, from 0. Of equal scores, the first wins.
    """
    from trainpool.components.registry import picking

    return picking.run(models, scores, goal, model)


def register(
    model: Input[Model],
    name: str,
    registry: str,
    address: str = "",
    score: Optional[float] = None,  # noqa: UP045
    goal: str = "max",
    threshold: Optional[float] = None,  # noqa: UP045
    alias: str = "",
    metrics: Optional[Input[Metrics]] = None,  # noqa: UP045
    serving_image: str = "",
) -> NamedTuple("Outputs", [("registered", bool), ("version", str)]):  # type: ignore[valid-type]
    """Add a version to a model registry, if the model is good enough.

    Args:
        model: The model's files.
        name: Its name in the registry, where it is created if need be.
        registry: `mlflow`, `vertex` or `kubeflow`.
        address: Where the registry is. Default: `$MLFLOW_TRACKING_URI`, or the platform's own.
        score: The number by which the model is judged.
        goal: `max` if a higher score is better, or else `min`.
        threshold: The worst score that passes.
        alias: The model must beat the version that has this alias, and then takes it.
        metrics: A task's metrics, whose numbers are recorded with the version.
        serving_image: The image that serves the model. Vertex AI requires one.

    Returns:
        registered: Whether it is in the registry, and has the alias if one is named.
        version: The version that was made, or empty.
    """
    inputs = dict(locals())
    from trainpool.components.registry import step

    return step.run(inputs)


def _component(function: Any, name: str, modules: list[str], **options: Any) -> Any:
    files = builder.own_modules(*modules, without=["registry/preflight.py"])
    files |= builder.other_module(rules)
    options["base_image"] = builder.PYTHON_IMAGE
    made = builder.make_component(function, name, files, code=name, **options)
    made.component_spec.implementation.container.env = {rules.STEP: name}
    return made


@functools.cache
def _registering(registry: str) -> Any:
    """With only that registry's client, so that a local run needs no other."""
    packages = _PACKAGES.get(registry, _OF_ALL)
    return _component(register, rules.REGISTER, ["registry"], packages_to_install=packages)


class _RegisterModel(PythonComponent):
    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        registry = inputs.get("registry")
        own = _registering(registry if isinstance(registry, str) else "")
        # KFP takes no `threshold=1` for a float.
        inputs |= {
            n: float(inputs[n]) for n in ("score", "threshold") if type(inputs.get(n)) is int
        }
        task = own(*arguments, **{name: v for name, v in inputs.items() if v is not None})
        # The answer depends on what the registry holds, which is in no cache key.
        return task.set_caching_options(False) if Pipeline.get_default_pipeline() else task


class _PickBest(PythonComponent):
    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        models, scores = inputs.get("models"), inputs.get("scores")
        if not (isinstance(models, dsl.Collected) and isinstance(scores, dsl.Collected)):
            return super().__call__(*arguments, **inputs)
        pairs = dsl.Collected(_paired(models.output, scores.output))
        task = super().__call__(*arguments, **{**inputs, "scores": pairs})
        return task.set_env_variable(rules.PAIRED, "1")


def _paired(model: Any, score: Any) -> Any:
    """Add a step to the loop that names each score's model, since no platform promises an order."""
    pipeline = Pipeline.get_default_pipeline()
    outer, inner = sorted((_groups_around(pipeline, each) for each in (model, score)), key=len)
    is_loop = [isinstance(group, dsl.ParallelFor) for group in inner]
    if inner[: len(outer)] != outer or any(is_loop[len(outer) :]) or not any(is_loop):
        raise InputError(
            "pick_best: `models` and `scores` come from different loops, so nothing says which "
            "belong together. Train and score each model in one dsl.ParallelFor."
        )
    kind = {"Float": float, "Integer": int}.get(score.channel_type)
    if not kind:
        raise InputError(
            f"pick_best: scores: {score.name} is no number. Collect a float or an int. A script "
            'gives one with script_component(outputs={"accuracy": float}).'
        )
    pipeline.groups.append(inner[-1])
    try:
        return _pairing(kind)(model=model, score=score).set_caching_options(False).output
    finally:
        pipeline.groups.pop()


def _groups_around(pipeline: Any, output: Any) -> list[Any]:
    """Outermost first."""
    task = pipeline.tasks.get(output.task_name)
    groups = [task.parent_task_group] if task else []
    while groups and getattr(groups[0], "parent_task_group", None):
        groups.insert(0, groups[0].parent_task_group)
    return groups


@functools.cache
def _pairing(kind: type) -> Callable[..., Any]:
    def pair(model: Input[Model], score: kind, pair: dsl.OutputPath(dict)):  # type: ignore[no-untyped-def,valid-type]
        arguments = [dsl.PIPELINE_TASK_EXECUTOR_INPUT_PLACEHOLDER, pair]
        return dsl.ContainerSpec(builder.PYTHON_IMAGE, ["python3", "-c", _PAIR], arguments)

    made: Any = dsl.container_component(pair)
    made.name = made.component_spec.name = PAIR_STEP
    return made  # type: ignore[no-any-return]


_picking = _component(
    pick, rules.PICK, ["registry/__init__", "registry/picking"], hides_frameworks=True
)
pick_best = _PickBest(_picking.component_spec, pick)
register_model = _RegisterModel(_registering("").component_spec, register)
