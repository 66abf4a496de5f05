"""A config is a stack of layers. Later ones win."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from trainpool.config import kedro
from trainpool.config.overrides import read_overrides
from trainpool.config.reader import Document, KeyPath, read_file
from trainpool.config.schema import VERSION
from trainpool.config.settings import S, Setting, apply, build, flatten, needed
from trainpool.errors import InputError, did_you_mean

DEFAULT_FILE = "trainpool.yaml"
Layer: TypeAlias = tuple[Setting, ...]
# How to read a layer again: "default" or "file" with a path, "values" with a mapping, or "set".
Origin: TypeAlias = tuple[str, Any]


class _Unnamed(tuple[Setting, ...]):
    """The layer of the default file, which was read because it was there."""


class Config:
    """Checked settings in layers, as `load_config` returns them. It has no public members."""

    def __init__(self, layers: Sequence[Layer], origins: Sequence[Origin] = ()) -> None:
        self._layers, self._origins = tuple(layers), tuple(origins)


Source: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Config | Sequence[Source]"


def load_config(*sources: Source) -> Config:
    """Read config files and mappings; later ones win.

    With no source, `trainpool.yaml` is read if it is in the working directory.
    """
    if not sources and Path(DEFAULT_FILE).exists():
        return Config([_Unnamed(layer) for layer in _read(DEFAULT_FILE)], [("default", None)])
    return Config(list(_read(sources)), list(_origins(sources)))


def with_overrides(config: Config, assignments: Sequence[str]) -> Config:
    origins = [("set", list(assignments))] if assignments else []
    layer = _check(read_overrides(assignments))
    return Config([*config._layers, layer], [*config._origins, *origins])


def with_layer(config: Config, settings: Iterable[Setting]) -> Config:
    return Config([*config._layers, tuple(settings)], config._origins)


def origins_of(config: Config) -> list[Origin]:
    return list(config._origins)


def read_again(origins: Iterable[Origin]) -> Config:
    config = Config([])
    for kind, value in origins:
        if kind == "set":
            config = with_overrides(config, value)
        else:
            config = load_config(config, load_config() if kind == "default" else value)
    return config


def config_files(config: Config) -> set[Path]:
    return {path for layer in config._layers for s in layer if (path := _file_at(s.place))}


def unnamed_places(config: Config) -> set[str]:
    """Where the settings stand that come from a file which the user did not name."""
    return {s.place for layer in config._layers if isinstance(layer, _Unnamed) for s in layer}


def path_from(place: str, path: str) -> Path:
    """A relative path starts at the config file in which it was written, if there is one."""
    config_file = _file_at(place)
    return (config_file.parent if config_file else Path()) / os.path.expanduser(path)


def _file_at(place: str) -> Path | None:
    name, _, line = place.rpartition(":")
    return Path(name) if line.isdecimal() and os.path.isfile(name) else None


def layers_below(config: Config, key: str) -> list[Layer]:
    """Each layer's settings under a top-level key, with that key taken off their paths."""
    return [
        tuple(setting.below(1) for setting in layer if setting.path[:1] == (key,))
        for layer in config._layers
    ]


def merged(config: Config, key: str) -> dict[KeyPath, Setting]:
    """What the layers come to under a top-level key, by full path."""
    result: dict[KeyPath, Setting] = {}
    for layer in config._layers:
        apply(result, (setting for setting in layer if setting.path[:1] == (key,)))
    return result


def top_level(config: Config, key: str) -> Setting | None:
    return merged(config, key).get((key,))


def section(config: Config, name: str, kind: type[S], *keys: str) -> S:
    """A top-level section, or only some keys of it."""
    found = merged(config, name).items()
    return build(kind, {p[1:]: needed(s) for p, s in found if not keys or p[1] in keys})


def place_in(config: Config, name: str, key: str) -> str:
    """Of a key in a top-level section, to start a message."""
    found = [s.place for p, s in merged(config, name).items() if p[1] == key]
    return f"{found[0] if found else 'config'}: {name}.{key}"


def _read(source: Source) -> Iterator[Layer]:
    if isinstance(source, Config):
        yield from source._layers
    elif isinstance(source, Mapping):
        yield _check(Document(source, "config"))
    elif isinstance(source, str | os.PathLike):
        yield _check(read_file(Path(source)))
    elif isinstance(source, list | tuple):
        for item in source:
            yield from _read(item)
    else:
        raise InputError(f"a config is a path or a mapping, not {type(source).__name__}.")


def _origins(source: Source) -> Iterator[Origin]:
    if isinstance(source, Config):
        yield from source._origins
    elif isinstance(source, Mapping):
        yield "values", source
    elif isinstance(source, str | os.PathLike):
        yield "file", os.path.relpath(source)
    else:
        for item in source:
            yield from _origins(item)


def _check(document: Document) -> Layer:
    if kedro.is_kedro(document):
        document = kedro.translate(document)
    elif isinstance(document.data, Mapping):
        _check_format(document)
    return tuple(flatten(document))


def _check_format(document: Document) -> None:
    """Before any key is judged, since another format would make them all unknown."""
    data = document.data
    version = str(data.get("version", VERSION))
    if version.isdecimal() and float(version) > VERSION:
        raise InputError(
            f"{document.place(('version',))}: version: this release reads version {VERSION}, "
            f"not {version}. Upgrade trainpool."
        )
    if "deploymentSpec" in data:
        raise InputError(f"{document.name}: this is a compiled pipeline, not a config file.")
    if isinstance(data.get("run_config"), Mapping):
        for key in data["run_config"]:
            if hint := did_you_mean(str(key), ["distributed_training"]):
                place = document.place(("run_config", key))
                raise InputError(f"{place}: run_config.{key}: unknown key.{hint}")
        raise InputError(
            f"{document.place(('run_config',))}: this kedro-vertexai file has no "
            "run_config.distributed_training. Add that block."
        )
