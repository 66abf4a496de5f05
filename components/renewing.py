"""A component that holds the user's values as they are when it is used, not when it was made."""

from collections.abc import Callable
from typing import Any

from kfp.dsl.pipeline_context import Pipeline
from kfp.dsl.python_component import PythonComponent

from trainpool.errors import InputError
from trainpool.ir import loading

# By each command that it has had, since a pipeline keeps nothing else of a component.
_BY_COMMAND: dict[tuple[str, ...], "Renewed"] = {}


class Renewed(PythonComponent):
    def __init__(self, copy: Callable[[], tuple[str, Callable[[], Any]]]) -> None:
        """`copy` gives the user's code and values as text, and a way to make a component of it."""
        self._copy = copy
        self._first, make = copy()
        self._text, made = self._first, make()
        super().__init__(made.component_spec, made.python_func)
        _BY_COMMAND[tuple(self._container.command)] = self

    @property
    def _container(self) -> Any:
        return self.component_spec.implementation.container

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        pipeline = Pipeline.get_default_pipeline()
        self.renew(vars(pipeline).setdefault("_trainpool_renewed", {}) if pipeline else {})
        return super().__call__(*arguments, **inputs)

    def renew(self, others: dict[str, str]) -> list[str]:
        """Returns its command. `others` notes the components of one pipeline."""
        text, make = self._copy()
        if others.setdefault(text, self._first) != self._first:
            raise InputError(
                f"{self.name}: a global value was changed between making two components of the "
                "same functions, and both would train with its last one. Pass it in `options`."
            )
        if text != self._text:
            self._text, self.component_spec = text, make().component_spec
        _BY_COMMAND[tuple(self._container.command)] = self
        return list(self._container.command)


def renew(component: Any) -> None:
    """KFP fixes a pipeline's tasks where it is defined, and values may have changed since."""
    if isinstance(component, Renewed):
        component.renew({})
    graph, others = component.component_spec.implementation.graph, dict[str, str]()
    executors = graph.deployment_spec.fields.get("executors") if graph else None
    for executor in executors.struct_value.values() if executors else ():
        container = executor["container"] if "container" in executor else {}  # noqa: SIM401
        if "command" in container and (maker := _BY_COMMAND.get(tuple(container["command"]))):
            container["command"] = maker.renew(others)


loading.BEFORE_READING.append(renew)
