"""Where the functions and classes of a pipeline's file or a notebook are written."""

import ast
import collections
import contextlib
import enum
import importlib.util
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Scope = Mapping[str, Any]
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True, eq=False)
class Text:
    """A file, or a notebook's cell."""

    name: str
    text: str
    tree: ast.Module
    # The statement whose value the notebook showed.
    shown: ast.stmt | None = None


@dataclass(frozen=True)
class Definition:
    node: Any
    within: Text
    # Sorts definitions as they ran.
    order: tuple[int, int]

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "")

    @property
    def place(self) -> str:
        return f"{self.within.name}:{self.node.lineno}"

    @property
    def decorators(self) -> list[ast.expr]:
        return getattr(self.node, "decorator_list", [])

    @property
    def first_line(self) -> int:
        return int([*self.decorators, self.node][0].lineno)

    @property
    def source(self) -> str:
        if not self.name:
            return f"({ast.get_source_segment(self.within.text, self.node)})"
        lines = self.within.text.split("\n")[self.first_line - 1 : self.node.end_lineno]
        # To take the indentation away would change a string of several lines.
        return "\n".join(["if True:", *lines] if self.node.col_offset else lines)

    def holds(self, function: Any) -> bool:
        code = function.__code__
        is_same = "".join(linecache.getlines(code.co_filename)).strip() == self.within.text.strip()
        return is_same and self.first_line <= code.co_firstlineno <= self.node.end_lineno

    def closure(self, value: Any) -> dict[str, Any]:
        """What it takes from the functions around it."""
        found = {}
        for function in filter(self.holds, _functions(value).values()):
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                with contextlib.suppress(ValueError):
                    found[name] = cell.cell_contents
        return found

    def state(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Its defaults and attributes, which its source may no longer give."""
        is_class = inspect.isclass(value)
        if is_class and issubclass(value, enum.Enum):
            return
        own = {}
        for key, function in _functions(value).items():
            # As a dataclass's __init__ is.
            if self.holds(function) or function.__code__.co_filename == "<string>":
                own[key] = at = f"_trainpool_inner({f'vars({name})[{key!r}]' if key else name})"
                for part in ("__defaults__", "__kwdefaults__"):
                    if defaults := getattr(function, part):
                        yield f"{at}.{part}", defaults
        for key, each in vars(value).items() if is_class or not self.decorators else ():
            if inspect.isfunction(each):
                is_data = key not in own and each.__module__ == value.__module__
            else:
                is_data = not (key.startswith(("__", "_abc_")) or hasattr(each, "__get__"))
            if is_data and inspect.isclass(each) and each.__qualname__ == f"{name}.{key}":
                yield from self.state(each.__qualname__, each)
            # torch makes this one anew for each autograd function.
            elif is_data and key != "_backward_cls":
                yield f"{name}.{key}", each


class Program:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.texts = scope, _texts(scope)
        self._all = [
            Definition(node, text, (number, node.lineno))
            for number, text in enumerate(self.texts)
            for node in ast.walk(text.tree)
            if isinstance(node, (*DEFINITIONS, ast.Lambda))
        ]
        # Where each global name is last given a value.
        self._bound = {
            node.id if isinstance(node, ast.Name) else node.name: (number, node.lineno)
            for number, text in enumerate(self.texts)
            for node in _at_top_level(text.tree)
            if isinstance(node, DEFINITIONS)
            or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        }
        # By id. What a decorator gives need not say what it was made from.
        self.decorated = {
            id(scope[each.name]): each
            for each in self._all
            if each.decorators and self._bound.get(each.name) == each.order
            if callable(scope.get(each.name))
        }

    def definition_of(self, value: Any) -> Definition | None:
        """None unless exactly one can be told to be it."""
        if hasattr(value, "dispatch") and len(getattr(value, "registry", ())) > 1:
            # Other statements have added to this singledispatch.
            return None
        if id(value) in self.decorated:
            return self.decorated[id(value)]
        inner, is_class = unwrapped(value), inspect.isclass(value)
        name = inner.__name__ if is_class else inner.__code__.co_name.replace("<lambda>", "")
        named = [e for e in self._all if e.name == name]
        named = [e for e in named if isinstance(e.node, ast.ClassDef) == is_class]
        found = [e for e in named if any(map(e.holds, _functions(value).values()))]
        is_local = "<locals>" in inner.__qualname__
        if not is_class:
            found = [e for e in found if e.first_line == inner.__code__.co_firstlineno]
            # Otherwise it was wrapped or unwrapped after its definition.
            found = [e for e in found if (is_local if e.decorators else inner is value)]
        elif not found and (is_local or self.scope.get(name) is value):
            is_plain = named and not named[-1].node.col_offset and not is_local
            found = named[-1:] if is_plain else named
        # A notebook may have run a cell many times.
        found = [each for each in found if each.within is found[-1].within]
        return found[0] if len(found) == 1 else None

    def bound_again(self, found: Definition) -> list[str]:
        """The names in its decorators that have since been assigned to."""
        used = (node for each in found.decorators for node in ast.walk(each))
        names = (node.id for node in used if isinstance(node, ast.Name))
        later = (name for name in names if self._bound.get(name, (0, 0)) > found.order)
        return [name for name in later if not callable(self.scope.get(name))]

    def constants(self) -> Iterator[tuple[str, Any]]:
        """The globals that are written as plain data, where importing it leaves them so."""
        top = [node for text in self.texts for node in _at_top_level(text.tree)]
        run = self._may_have_run(top)
        named = [node.id for node in run if isinstance(node, ast.Name)]
        bound = [n.id for n in top if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)]
        bound += [name for node in run if isinstance(node, ast.Global) for name in node.names]
        bound += [node.asname or node.name for node in top if isinstance(node, ast.alias)]
        if {"*", "globals", "locals", "vars", "exec"} & {*named, *bound}:
            return
        for node in (node for text in self.texts for node in text.tree.body):
            target = getattr(node, "targets", [getattr(node, "target", None)])[0]
            if isinstance(target, ast.Name) and bound.count(target.id) == 1:
                with contextlib.suppress(ValueError, TypeError):
                    written = ast.literal_eval(getattr(node, "value", ast.Constant(None)))
                    is_fixed = isinstance(written, int | float | str)
                    # What starts empty is a cache, or a registry.
                    if is_fixed or (written and named.count(target.id) == 1):
                        yield target.id, written

    def _may_have_run(self, top: list[Any]) -> list[Any]:
        """Those nodes, and those of each definition that they mention."""
        parts = (getattr(node, key, []) for node in top for key in ("decorator_list", "bases"))
        run = [*top, *(node for part in parts for each in part for node in ast.walk(each))]
        left = collections.defaultdict(list)
        for each in self._all:
            left[each.name].append(each.node)
        for node in run:
            for found in left.pop(node.id, []) if isinstance(node, ast.Name) else []:
                run += ast.walk(found)
        return run

    def imports_of(self, name: str, value: Any) -> list[tuple[str, str]]:
        """The imports that give this very thing that name, each with what follows its `from`."""
        found = []
        for node in (node for text in self.texts for node in _at_top_level(text.tree)):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
                if (alias.asname or alias.name.partition(".")[0]) != name:
                    continue
                if isinstance(node, ast.ImportFrom):
                    home = imported_from(node, self.scope)
                    if getattr(sys.modules.get(home), alias.name, node) is value:
                        found.append((home, f"from {home} import {ast.unparse(alias)}"))
                # `import a.b` and `import a.c` both give `a`.
                elif (
                    alias.name in sys.modules
                    and value is sys.modules[alias.name if alias.asname else name]
                ):
                    found.append(("", f"import {ast.unparse(alias)}"))
        return list(dict.fromkeys(found))


def unwrapped(value: Any) -> Any:
    while not inspect.isclass(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        value = value.__wrapped__
    return value


def home_of(value: Any, found_in: Scope) -> Scope:
    inner = unwrapped(value)
    if inspect.isfunction(inner):
        return inner.__globals__
    is_here = inner.__module__ == found_in["__name__"] or inner.__module__ not in sys.modules
    return found_in if is_here else vars(sys.modules[inner.__module__])


def imported_from(node: ast.ImportFrom, scope: Scope) -> str:
    written = "." * node.level + (node.module or "")
    return importlib.util.resolve_name(written, scope.get("__package__") or "__main__")


def _texts(scope: Scope) -> list[Text]:
    """In the order in which they ran."""
    if isinstance(scope.get("_ih"), list):
        texts = {f"In [{number}]": text for number, text in enumerate(scope["_ih"])}
    else:
        own = (each for value in list(scope.values()) for each in _functions(value).values())
        found_in = (each.__code__.co_filename for each in own if each.__globals__ is scope)
        files = [scope["__file__"]] if "__file__" in scope else list(found_in)
        for file in files:
            linecache.checkcache(file)
        texts = {file: "".join(linecache.getlines(file)) for file in files}
    found = []
    for number, (name, text) in enumerate(texts.items()):
        with contextlib.suppress(SyntaxError):
            tree = ast.parse(text)
            shown = tree.body[-1] if tree.body and number in scope.get("_oh", ()) else None
            found.append(Text(name, text, tree, shown))
    return found


def _functions(value: Any) -> dict[str, Any]:
    """A class's methods by name, or a function under "", without what wraps them."""
    parts = vars(value) if inspect.isclass(value) else {"": value}
    kinds = staticmethod, classmethod
    inner = {k: unwrapped(v.__func__ if isinstance(v, kinds) else v) for k, v in parts.items()}
    return {key: each for key, each in inner.items() if inspect.isfunction(each)}


def _at_top_level(node: ast.AST) -> Iterator[Any]:
    yield node
    if not isinstance(node, (*DEFINITIONS, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _at_top_level(child)
