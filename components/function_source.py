"""Write the user's functions out as a module, with the imports and helpers that they use."""

from __future__ import annotations

import ast
import inspect
import symtable
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainpool.errors import InputError


def module_source(functions: Mapping[str, Callable[..., Any]]) -> str:
    """A module in which `FUNCTIONS` maps each role to its function."""
    writer = _Writer()
    for role, function in functions.items():
        if not inspect.isfunction(function) or function.__name__ == "<lambda>":
            raise InputError(f"{role}: give a function that is defined with `def`.")
        writer.define(function.__name__, function, function.__globals__)
    table = ", ".join(f"{role!r}: {function.__name__}" for role, function in functions.items())
    parts = ["from __future__ import annotations", *writer.parts, f"FUNCTIONS = {{{table}}}\n"]
    return "\n\n".join(parts)


class _Writer:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self._defined: dict[str, Any] = {}

    def define(self, name: str, value: Any, scope: Mapping[str, Any]) -> None:
        if name in self._defined:
            if self._defined[name] is not value:
                raise InputError(f"two different things are called {name}. Rename one.")
            return
        self._defined[name] = value
        home = getattr(value, "__module__", None)
        is_definition = inspect.isfunction(value) or inspect.isclass(value)
        if inspect.ismodule(value):
            self.parts.append(f"import {value.__name__} as {name}")
        elif is_definition and home == scope["__name__"]:
            self._copy(name, value, scope)
        elif is_definition or inspect.isbuiltin(value):
            self.parts.append(f"from {home} import {value.__name__} as {name}")
        else:
            self.parts.append(f"{name} = {_literal(name, value)}")

    def _copy(self, name: str, value: Any, scope: Mapping[str, Any]) -> None:
        try:
            source = textwrap.dedent(inspect.getsource(value))
        except (OSError, TypeError):
            raise InputError(
                f"the source of {name} cannot be found. Define it in a file."
            ) from None
        outer = inspect.getclosurevars(value).nonlocals if inspect.isfunction(value) else {}
        visible = {**scope, **outer}
        table = symtable.symtable(f"from __future__ import annotations\n{source}", name, "exec")
        # What it uses comes first: a base class or a default is needed at once.
        for used in sorted(set(_global_names(table)) & visible.keys() - {"__name__", "__file__"}):
            self.define(used, visible[used], visible)
        alias = f"\n{name} = {value.__name__}" if name != value.__name__ else ""
        self.parts.append(source + alias)


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and symbol.is_global():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_names(child)


def _literal(name: str, value: Any) -> str:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        raise InputError(
            f"{name} is a {type(value).__name__} made outside your functions, and only source "
            "travels with a component. Create it inside the function that uses it."
        ) from None
    # A set's order changes from one process to the next.
    return f"set({sorted(value, key=repr)!r})" if isinstance(value, set) else repr(value)
