"""Turn a document into a flat list of checked settings, and such a list back into a section."""

from __future__ import annotations

import functools
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from trainpool.config.interpolation import Unresolved, interpolate
from trainpool.config.limits import MAX_FALLBACKS
from trainpool.config.reader import Document, KeyPath
from trainpool.config.schema import Choice, File, Section, StepSettings
from trainpool.config.values import Price, shown
from trainpool.errors import InputError, did_you_mean, listing

S = TypeVar("S", bound=Section)
# The value of a setting that only says "this section is present".
PRESENT = object()


@dataclass(frozen=True)
class Setting:
    path: KeyPath
    # None resets the key.
    value: Any
    place: str
    # To what is compiled in, as it comes from a file that the user did not name.
    gives_way: bool = False

    @property
    def key(self) -> str:
        return ".".join(self.path).removeprefix("distributed_training.")

    def error(self, problem: object) -> InputError:
        return InputError(f"{self.place}: {self.key}: {problem}")

    def below(self, depth: int) -> Setting:
        return Setting(self.path[depth:], self.value, self.place, self.gives_way)


def is_section(annotation: Any) -> bool:
    return isinstance(annotation, type(Section))


def entry_type(annotation: Any) -> Any:
    """The type of a mapping's values, or None where this is not a mapping."""
    return typing.get_args(annotation)[1] if typing.get_origin(annotation) is dict else None


def field_type(section: type[Section], key: str) -> Any:
    return section.model_fields[key].rebuild_annotation()


def flatten(document: Document) -> list[Setting]:
    return list(_walk(document, File, document.data, ())) if document.data is not None else []


def _walk(document: Document, annotation: Any, value: Any, path: KeyPath) -> Iterator[Setting]:
    here = Setting(path, None, document.place(path))
    if value is None and annotation == Price:
        raise here.error("the price is missing. Give one such as 2.5, with a decimal point.")
    if value is None:
        yield here
    elif annotation == tuple[Choice, ...]:
        yield Setting(path, _fallbacks(document, value, here), here.place)
    elif is_section(annotation) or entry_type(annotation):
        if not isinstance(value, Mapping):
            problem = f"expected `key: value` lines, not {shown(value)}."
            if annotation is StepSettings and path[-1] in annotation.model_fields:
                problem = 'it belongs under a task\'s name, or under "*" for all of them.'
            raise here.error(problem) if path else InputError(f"{here.place}: {problem}")
        yield Setting(path, PRESENT, here.place)
        for key, item in value.items():
            inner = (*path, str(key))
            if is_section(annotation) and key not in annotation.model_fields:
                raise Setting(inner, None, document.place(inner)).error(_unknown(annotation, inner))
            item_type = entry_type(annotation) or field_type(annotation, key)
            yield from _walk(document, item_type, item, inner)
    else:
        yield Setting(path, _check(document, annotation, value, path), here.place)


def _fallbacks(document: Document, value: Any, here: Setting) -> tuple[tuple[Setting, ...], ...]:
    """Each as a layer of settings, since it is merged like one."""
    if not isinstance(value, list | tuple):
        raise here.error("expected a list. Start each item with `- `, as in `- {replicas: 2}`.")
    if len(value) > MAX_FALLBACKS:
        raise here.error(f"expected at most {MAX_FALLBACKS}, not {len(value)}. Remove some.")
    layers = []
    for index, item in enumerate(value):
        path = (*here.path, str(index))
        at = Setting(here.path, None, document.place(path))
        if not item:
            raise at.error(f"item {index + 1} is empty. Give it a key to change, or remove it.")
        if isinstance(item, Mapping) and "fallbacks" in item:
            raise at.error(f"item {index + 1} has fallbacks of its own. Put them in this list.")
        layers.append(tuple(s.below(len(path)) for s in _walk(document, Choice, item, path))[1:])
    return tuple(layers)


def _check(document: Document, annotation: Any, value: Any, path: KeyPath) -> Any:
    try:
        return _adapter(annotation).validate_python(interpolate(value))
    except Unresolved as unresolved:
        return unresolved
    except ValidationError as error:
        if isinstance(value, str) and value.endswith(":-}") and not interpolate(value):
            return None  # `${NAME:-}` leaves a key unset that cannot be empty.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        inner = (*path, *map(str, first["loc"]))
        problem = {
            "extra_forbidden": f"unknown key. {_valid_keys(annotation)}",
            "missing": f"it is missing. {_valid_keys(annotation)}",
            "list_type": "expected a list. Start each item with `- `.",
            "model_type": f"expected `key: value` lines. {_valid_keys(annotation)}",
        }.get(first["type"], first["msg"].removeprefix("Value error, "))
        raise Setting(inner, None, document.place(inner)).error(problem) from None


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def _valid_keys(annotation: Any) -> str:
    if is_section(annotation):
        return f"The keys here are {listing(annotation.model_fields, 30)}."
    return "".join(map(_valid_keys, typing.get_args(annotation)))


def _unknown(section: type[Section], path: KeyPath) -> str:
    key = path[-1]
    homes = [
        at for at, found in all_keys(File) if found == key.replace("-", "_") and at != path[:-1]
    ]
    near = did_you_mean(key, section.model_fields)
    if homes:
        # The home that shares the most with where it was written.
        home = max(homes, key=lambda at: (len(set(at) & set(path)), -len(at)))
        moved = f"under {'.'.join(home)}" if home else "at the top level"
        return f"unknown key here. It belongs {moved}; check the indentation.{near}"
    return f"unknown key.{near or ' ' + _valid_keys(section)}"


def all_keys(section: type[Section], at: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    for key in section.model_fields:
        yield at, key
        if is_section(field_type(section, key)):
            yield from all_keys(field_type(section, key), (*at, key))


def apply(merged: dict[KeyPath, Setting], settings: Iterable[Setting]) -> None:
    """Mappings merge, anything else replaces, and null resets."""
    settings = list(settings)
    if resets := {setting.path for setting in settings if setting.value is None}:
        for path in [p for p in merged if any(p[:n] in resets for n in range(len(p) + 1))]:
            del merged[path]
    merged.update({s.path: s for s in settings if s.value is not None and s.value is not PRESENT})


def needed(setting: Setting) -> Any:
    if isinstance(setting.value, Unresolved):
        raise setting.error(setting.value)
    return setting.value


def build(section: type[S], values: Mapping[KeyPath, Any]) -> S:
    """The values have been checked already."""
    fields: dict[str, Any] = {}
    for key in dict.fromkeys(path[0] for path in values):
        below = {path[1:]: value for path, value in values.items() if path[0] == key}
        annotation = field_type(section, key)
        if is_section(annotation):
            fields[key] = build(annotation, below)
        elif entry_type(annotation):
            fields[key] = {path[0]: value for path, value in below.items()}
        else:
            fields[key] = below[()]
    return section.model_construct(**fields)
