"""Write a module that gives the user's functions on a replica.

It imports what has a module of its own. A pipeline's file and a notebook cannot be imported
there, so it copies their functions and classes as they are written, and all else that those use
at its present value. No other statement of theirs is run again.
"""

import ast
import hashlib
import importlib.util
import inspect
import re
import symtable
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainpool.components import outside_state, values
from trainpool.components.definitions import (
    Definition,
    Program,
    Scope,
    home_of,
    imported_from,
    unwrapped,
)
from trainpool.components.user_modules import PIPELINE_LIBRARIES, Import, UserModules, imports_in
from trainpool.errors import InputError

_HAS_NO_MODULE = re.compile("__main__|_pipeline_|trainpool$")
_FUTURE = "from __future__ import annotations"
_MOVE_IT = "Create it inside the function that uses it, or move both to a module of their own."


class Functions:
    """`source` is a module in which `FUNCTIONS` maps each role to its function.

    `caller` is the scope that makes the component.
    """

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], modules: UserModules, caller: Scope
    ) -> None:
        self._modules = modules
        self._scopes: dict[int, Program] = {}
        self._names: dict[str, Any] = {}
        # Each with its place, name, source, and the names that it needs as it runs.
        self._definitions: list[tuple[tuple[int, ...], str, str, set[str]]] = []
        self._nodes: set[ast.AST] = set()
        # By id: the names of what is copied, and how the replica gets what values refer to.
        self._copies: dict[int, str] = {}
        self._expressions: dict[int, str] = {}
        # By the name or attribute that each is assigned to.
        self._values: dict[str, Any] = {}
        self._uses: dict[str, set[str]] = {}
        # What the copied code imports, and the files that it was copied from.
        self.imports: list[Import] = []
        self.files: set[str] = set()
        self._top = outside_state.torch_settings()
        # The user's own words and values in it, as opposed to this module's.
        self.written = {*self._top}
        table = {role: self._role(role, function) for role, function in functions.items()}
        self.written |= {f"{role}={function.__name__}" for role, function in functions.items()}
        entries = ", ".join(f"{role!r}: {name}" for role, name in table.items())
        parts = [_FUTURE, *self._top, values.LOADER, *self._body(), f"FUNCTIONS = {{{entries}}}\n"]
        self.source = "\n\n".join(parts)
        self._of(caller)
        changes = outside_state.Changes(modules.reached(self.imports), modules, self.source)
        for program in self._scopes.values():
            changes.refuse(program, self._nodes)
        changes.refuse_changed_constants()

    def _role(self, role: str, function: Any) -> str:
        inner = inspect.unwrap(function)
        if not inspect.isfunction(inner) or inner.__name__ == "<lambda>":
            raise InputError(f"{role}: give a function that is defined with `def`.")
        home = inner.__module__ or ""
        # An installed package that is not listed may be missing from the image.
        will_be_there = self._modules.is_users(home) or self._modules.is_listed(home)
        if will_be_there and self._is_importable(function):
            # Under a name of its own, since two modules may each have a `build`.
            self._add(f"from {inner.__module__} import {inner.__name__} as _{role}_function", {})
            return f"_{role}_function"
        return self._copy(function, inner.__globals__)

    def _is_importable(self, value: Any) -> bool:
        home = getattr(value, "__module__", None) or "__main__"
        if getattr(sys.modules.get(home), getattr(value, "__name__", ""), None) is not value:
            return False
        return self._has_module(home)

    def _has_module(self, name: str) -> bool:
        return _can_be_found(name) and not self._modules.is_pipeline(name)

    def _is_new(self, name: str, value: Any) -> bool:
        if name in self._names and self._names[name] is not value:
            raise InputError(f"two different things are called {name}. Rename one.")
        is_new = name not in self._names
        self._names[name] = value
        return is_new

    def _define(self, name: str, value: Any, scope: Scope) -> None:
        is_own = self._is_own(value, scope)
        if (is_own and self._copy(value, scope) == name) or not self._is_new(name, value):
            return
        lines = []
        if not is_own and values.literal(value) is None:
            found = self._of(scope).imports_of(name, value)
            lines = [line for home, line in found if not home or self._has_module(home)]
        if inspect.ismodule(value) and not lines:
            lines = [f"import {value.__name__} as {name}"]
        for line in lines:
            self._add(line, scope)
        if not lines:
            self._keep(name, value, scope)

    def _is_own(self, value: Any, scope: Scope) -> bool:
        """Whether it is a function or class that the replicas cannot import."""
        if id(value) in self._of(scope).decorated:
            return True
        if not (inspect.isclass(value) or inspect.isfunction(unwrapped(value))):
            return False
        home, path = value.__module__ or "", getattr(value, "__qualname__", "<")
        is_library = _can_be_found(home) and not self._modules.is_users(home)
        top = getattr(sys.modules.get(home), path.partition(".")[0], None)
        is_there = "<" not in path and self._is_importable(top)
        return home == scope.get("__name__") or not (is_library or is_there)

    def _copy(self, value: Any, scope: Scope) -> str:
        """Returns its name in the module."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if id(value) not in self._of(scope).decorated:
            scope = home_of(value, scope)
        owner, _, own = getattr(value, "__qualname__", "").rpartition(".")
        if inspect.isclass(scope.get(owner)) and getattr(scope[owner], own, None) is value:
            return f"{self._copy(scope[owner], scope)}.{own}"
        found = self._of(scope).definition_of(value)
        if not found and (line := values.named_tuple(value)):
            self._is_new(self._copies.setdefault(id(value), value.__name__), value)
            self._top.append(line)
            self.written.add(line)
            return str(value.__name__)
        if not found:
            raise InputError(
                f"{unwrapped(value).__name__} cannot be copied, since more than one `def`, "
                f"`class` or lambda may have made it, or none. {_MOVE_IT}"
            )
        name = self._copies[id(value)] = found.name or f"_lambda_{len(self._copies)}"
        self._is_new(name, value)
        self._add_definition(name, found, value, scope)
        return name

    def _add_definition(self, name: str, found: Definition, value: Any, scope: Scope) -> None:
        source = found.source if found.name else f"{name} = {found.source}"
        self._nodes.add(found.node)
        self.files.add(scope.get("__file__", ""))
        try:
            table = symtable.symtable(f"{_FUTURE}\n{source}", "<component>", "exec")
        except SyntaxError as error:
            raise InputError(f"{found.place}: {name} has a {error.msg}. {_MOVE_IT}") from None
        for changed in self._of(scope).bound_again(found):
            raise InputError(
                f"{found.place}: {name} was made from {changed}, which has been given another "
                "value since. Use a new name for that one."
            )
        known = {**scope, **found.closure(value)}
        self._uses[name] = {*_global_names(table, True)} & {*known} - {"__name__", "__file__"}
        for used in sorted(self._uses[name]):
            self._define(used, known[used], scope)
        self._note_imports(source, scope)
        self.written.add(source)
        # A file comes before the one through which it was found.
        place = -list(self._scopes).index(id(scope)), *found.order
        at_once = {*_global_names(table, False)} & self._uses[name]
        self._definitions.append((place, name, _absolute(source, scope), at_once))
        for target, state in found.state(name, value):
            self._keep(target, state, scope)

    def _keep(self, target: str, value: Any, scope: Scope) -> None:
        """What the value refers to is copied or imported too."""
        self._values[target] = value
        uses = self._uses.setdefault(target, set())

        def expression_for(part: Any) -> str | None:
            if type(part).__module__.partition(".")[0] in PIPELINE_LIBRARIES:
                raise TypeError("it belongs to the pipeline, whose values go in `options`")
            if callable(part) and self._is_own(part, scope):
                name = self._copy(part, scope)
                uses.add(name.partition(".")[0])
                return self._expressions.setdefault(id(part), name)
            if (found := values.where_imported(part)) and self._has_module(found[0]):
                self._note_imports(f"import {found[0]}", scope)
                return self._expressions.setdefault(id(part), values.expression(*found))
            return None

        try:
            data = values.pickled(value, expression_for)
        except InputError:
            raise
        except Exception as error:  # An object's own __reduce__ may raise anything.
            what = f"{target} is a {type(value).__name__}"
            raise InputError(f"{what}, which cannot be copied: {error}. {_MOVE_IT}") from None
        self.written.add(f"{target} = {values.literal(value) or hashlib.sha256(data).hexdigest()}")

    def _body(self) -> Iterator[str]:
        """A definition may need values as it runs, and change them. So all are set after it."""
        waiting, ready = {name for _, name, _, _ in self._definitions}, set[str]()
        for _, name, source, at_once in sorted(self._definitions, key=lambda each: each[0]):
            needed = (self._reached(at_once, waiting) & self._values.keys()) - ready
            ready |= needed
            yield from self._assignment(sorted(needed), waiting)
            yield source
            waiting.remove(name)
        yield from self._assignment(list(self._values), set())

    def _reached(self, names: set[str], waiting: set[str]) -> set[str]:
        while (
            more := {used for name in names - waiting for used in self._uses.get(name, ())} - names
        ):
            names = names | more
        return names

    def _assignment(self, targets: list[str], waiting: set[str]) -> Iterator[str]:
        """One pickle, so that two names for one thing stay that."""
        absent = {key for key, name in self._copies.items() if name in waiting}
        given = tuple(self._values[target] for target in targets)
        data = values.pickled(given, lambda part: self._expressions.get(id(part)), absent)
        yield from [f"[{', '.join(targets)}] = _trainpool_load({data!r})"] if targets else []

    def _add(self, line: str, scope: Scope) -> None:
        self._note_imports(line, scope)
        self._top.append(line)

    def _note_imports(self, source: str, scope: Scope) -> None:
        package, file = scope.get("__package__") or "", scope.get("__file__", "")
        self.imports += imports_in(ast.parse(source), package, file)

    def _of(self, scope: Scope) -> Program:
        if id(scope) not in self._scopes:
            self._scopes[id(scope)] = Program(scope)
        return self._scopes[id(scope)]


def _can_be_found(module: str) -> bool:
    top = module.partition(".")[0]
    try:
        return not _HAS_NO_MODULE.match(top) and bool(importlib.util.find_spec(top))
    except (ImportError, ValueError):
        return False


def _absolute(source: str, scope: Scope) -> str:
    """The copy is in no package."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level and scope.get("__package__"):
            written = "." * node.level + (node.module or "")
            source = source.replace(f"from {written} ", f"from {imported_from(node, scope)} ")
    return source


def _global_names(table: symtable.SymbolTable, in_functions: bool) -> Iterator[str]:
    for symbol in table.get_symbols():
        # A class's body may read a global and then give the name a value of its own.
        if symbol.is_referenced() and (symbol.is_global() or table.get_type() == "class"):
            yield symbol.get_name()
    for child in table.get_children():
        is_at_once = child.get_type() == "class" or child.get_name().endswith(("comp", "genexpr"))
        if in_functions or is_at_once:
            yield from _global_names(child, in_functions)
