"""`distribute`: the rewrite, with a KFP object on each side."""

import copy
from typing import Any

from google.protobuf.json_format import ParseDict
from kfp.dsl import structures
from kfp.dsl.base_component import BaseComponent
from kfp.dsl.pipeline_task import PipelineTask, TaskState
from kfp.pipeline_spec import pipeline_spec_pb2

from trainpool.compiler.rewrite import Rewrite, rewrite
from trainpool.config.layers import Config
from trainpool.config.per_task import Block, Steps
from trainpool.errors import InputError
from trainpool.ir.loading import from_object
from trainpool.ir.pipeline import Pipeline
from trainpool.planning.selection import can_be_selected
from trainpool.runtime.specs.task import HIDDEN


def distribute(component: Any, config: Config) -> tuple[Any, Rewrite | None]:
    pipeline = from_object(component)
    is_pipeline = component.component_spec.implementation.graph is not None
    # For a component, the call is the selection.
    single = not is_pipeline or getattr(component, "_single", False)
    if Block(config).start is None and (single or not Steps(config).entries()):
        return component, None
    selected = [task for task in pipeline.tasks if can_be_selected(task)] if single else None
    done = rewrite(pipeline, config, purpose="distribute", selected=selected)
    counting = {task.workers_parameter for task in done.plan.tasks}
    counts = [name for name in pipeline.inputs if name in counting]
    return (Distributed(component, pipeline, single, counts) if done.changed else component), done


class Distributed(BaseComponent):
    """To KFP this is a pipeline, so it refuses setters that would land on a launcher."""

    def __init__(
        self, original: BaseComponent, rewritten: Pipeline, single: bool, counts: list[str]
    ) -> None:
        """`counts` are the inputs that count workers, which the original may lack."""
        spec = copy.copy(original.component_spec)
        graph = ParseDict(rewritten.spec, pipeline_spec_pb2.PipelineSpec())
        for name in counts:
            own = structures.InputSpec.from_ir_component_inputs_dict(rewritten.inputs[name])
            spec.inputs = {**(spec.inputs or {}), name: own}
        spec.implementation = structures.Implementation(graph=graph)
        spec.platform_spec = ParseDict(rewritten.platform or {}, pipeline_spec_pb2.PlatformSpec())
        super().__init__(spec)
        self._single = single

    @property
    def pipeline_spec(self) -> Any:
        return self.component_spec.implementation.graph

    def execute(self, **kwargs: Any) -> None:
        raise RuntimeError("a distributed component runs through a pipeline, or trainpool.run.")

    def __call__(self, *args: Any, **kwargs: Any) -> PipelineTask:
        task = super().__call__(*args, **kwargs)
        if task.state is TaskState.FUTURE:
            # Each use gets a graph of its own, which the setters may then edit.
            task.pipeline_spec = copy.deepcopy(task.pipeline_spec)
            task.__class__ = _Forwarding if self._single else _Refusing
            if self._single:
                _fit_to_call(task, kwargs)
        return task


def _inner(task: PipelineTask) -> Any:
    graph: Any = task.pipeline_spec
    (inner,) = (own for name, own in graph.root.dag.tasks.items() if not name.startswith(HIDDEN))
    return inner


def _fit_to_call(task: PipelineTask, given: dict[str, Any]) -> None:
    inner, definitions = _inner(task), task.component_spec.inputs or {}
    inner.caching_options.enable_cache = task._task_spec.enable_caching
    # An input that was left out must reach the component as absent, not as a dangling reference.
    for name in (name for name, spec in definitions.items() if spec.optional and name not in given):
        if definitions[name].type != "PipelineTaskFinalStatus":
            inner.inputs.parameters.pop(name, None)
            inner.inputs.artifacts.pop(name, None)


class _Forwarding(PipelineTask):
    """Backends apply retries and caching to the step itself, not to a DAG around it."""

    def set_retry(self, *args: Any, **kwargs: Any) -> PipelineTask:
        super().set_retry(*args, **kwargs)
        policy: Any = self._task_spec.retry_policy
        _inner(self).retry_policy.CopyFrom(policy.to_proto())
        self._task_spec.retry_policy = None
        return self

    def set_caching_options(self, *args: Any, **kwargs: Any) -> PipelineTask:
        super().set_caching_options(*args, **kwargs)
        options = _inner(self).caching_options
        options.enable_cache = self._task_spec.enable_caching
        options.cache_key = self._task_spec.cache_key or ""
        return self

    def _ensure_container_spec_exists(self) -> None:
        raise InputError(
            f"{self.name} was made by trainpool.distribute, so this setting cannot reach its "
            "replicas. Put it in the config: `env`, `image` or `primary_pool`."
        )


class _Refusing(PipelineTask):
    def set_retry(self, *args: Any, **kwargs: Any) -> PipelineTask:
        raise InputError(self._problem("set_retry"))

    def set_caching_options(self, *args: Any, **kwargs: Any) -> PipelineTask:
        raise InputError(self._problem("set_caching_options"))

    def _problem(self, setter: str) -> str:
        return f"{self.name} is a pipeline, so {setter} might miss its jobs. Call it on its tasks."
