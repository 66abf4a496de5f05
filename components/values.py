"""Write values as they are now, in the same bytes each time."""

import ast
import functools
import inspect
import io
import pickle
import sys
import typing
from collections.abc import Callable, Collection
from typing import Any

# On the replica. A persistent id is the expression that gives a module or a definition there.
LOADER = """
def _trainpool_load(data):
    import io, pickle
    reader = pickle.Unpickler(io.BytesIO(data))
    reader.persistent_load = lambda expression: eval(expression, globals())
    return reader.load()

def _trainpool_inner(function):
    import inspect
    return inspect.unwrap(getattr(function, "__func__", function))
""".strip()


class _Call:
    """Is loaded as its result."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


# The pickler in C lets nothing change how a set is written.
class _Pickler(pickle._Pickler):
    absent: Collection[int] = ()

    def reducer_override(self, value: Any) -> Any:
        if self.absent and isinstance(value, dict | list):
            items = value.values() if isinstance(value, dict) else value
            if any(id(each) in self.absent for each in items):
                return self._without_absent(value)
        if isinstance(value, typing.TypeVar):
            return typing.TypeVar, (value.__name__,)
        if type(value) in (set, frozenset):
            return type(value), (sorted(value, key=repr),)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor:
            # torch's own pickle holds an address.
            if value.requires_grad or not value.is_cpu:
                raise TypeError("it holds a tensor that has a gradient or is not on the CPU")
            if not value.numel():
                return functools.partial(torch.empty, dtype=value.dtype), (tuple(value.shape),)
            data = bytearray(value.contiguous().flatten().view(torch.uint8).numpy())
            flat = _Call(functools.partial(torch.frombuffer, dtype=value.dtype), data)
            return torch.reshape, (flat, tuple(value.shape))
        return NotImplemented

    def _without_absent(self, value: Any) -> Any:
        """A registry, as it was before the definitions that add themselves to it."""
        made = value.__reduce_ex__(4)[:3]
        if isinstance(value, list):
            return *made, (each for each in value if id(each) not in self.absent)
        return *made, None, (pair for pair in value.items() if id(pair[1]) not in self.absent)


def pickled(
    value: Any, expression_for: Callable[[Any], str | None], absent: Collection[int] = ()
) -> bytes:
    """What `expression_for` names is not itself written. `absent` has the ids to leave out."""
    file = io.BytesIO()
    pickler: Any = _Pickler(file, 4)
    pickler.persistent_id = lambda part: None if type(part) is _Call else expression_for(part)
    pickler.absent = absent
    pickler.dump(value)
    return file.getvalue()


def where_imported(value: Any) -> tuple[str, str] | None:
    """The module and name of a module, class or function, or of an object that is one of a kind."""
    if inspect.ismodule(value):
        return value.__name__, ""
    is_named = inspect.isclass(value) or inspect.isfunction(value)
    home = (value if is_named else type(value)).__module__ or "builtins"
    parts = [] if home == "builtins" else home.split(".")
    # The shortest is the public one: only Python 3.13 has `pathlib._local`.
    for module in (".".join(parts[: n + 1]) for n in range(len(parts))):
        for name, each in getattr(sys.modules.get(module), "__dict__", {}).items():
            if each is value and (not is_named or name == value.__name__):
                return module, name
    return None


def expression(module: str, name: str) -> str:
    return f"__import__('importlib').import_module({module!r}){f'.{name}' if name else ''}"


def named_tuple(value: Any) -> str | None:
    """The line that makes such a class."""
    if getattr(value, "__bases__", ()) != (tuple,) or not hasattr(value, "_field_defaults"):
        return None
    name, defaults = value.__name__, literal([*value._field_defaults.values()])
    made = (
        f"{expression('collections', 'namedtuple')}({name!r}, {value._fields}, defaults={defaults})"
    )
    return defaults and f"{name} = {made}"


def literal(value: Any) -> str | None:
    """Plain data, as Python would be written."""
    if type(value) is set:
        items = [literal(item) for item in value]
        return None if None in items else f"set([{', '.join(sorted(map(str, items)))}])"
    if type(value) not in (type(None), bool, int, float, str, bytes, tuple, list, dict):
        return None
    try:
        return repr(value) if bool(ast.literal_eval(repr(value)) == value) else None
    except (ValueError, SyntaxError, TypeError):
        return None
