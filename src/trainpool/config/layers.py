"""A config is a stack of layers. Later ones win."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from trainpool.config import kedro
from trainpool.config.limits import MAX_EXTENDED
from trainpool.config.overrides import read_overrides
from trainpool.config.reader import Document, KeyPath, read_file
from trainpool.config.schema import VERSION
from trainpool.config.settings import S, Setting, apply, build, flatten, needed
from trainpool.errors import InputError, did_you_mean

DEFAULT_FILE = "trainpool.yaml"
_EXTENDS = ("extends",)
# How to read a layer again: "default" or "file" with a path, "values" with a mapping, or "set".
Origin: TypeAlias = tuple[str, Any]


@dataclass(frozen=True)
class Layer:
    settings: Sequence[Setting]
    origin: Origin | None = None
    # With its links resolved.
    file: Path | None = None
    # It is the default file or a base of that, and was read because it was there.
    is_unnamed: bool = False

    @property
    def is_base(self) -> bool:
        """It has no origin of its own, as it comes with the file that extends it."""
        return bool(self.file and not self.origin)


class Config:
    """Checked settings in layers, as `load_config` returns them. It has no public members."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._layers = tuple(layers)


Source: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Config | Sequence[Source]"


def load_config(*sources: Source) -> Config:
    """Read config files and mappings; later ones win.

    With no source, `trainpool.yaml` is read if it is in the working directory.
    """
    layers: list[Layer] = []
    if not sources and Path(DEFAULT_FILE).exists():
        _add_file(layers, Path(DEFAULT_FILE), ("default", None), {})
        return Config(replace(layer, is_unnamed=True) for layer in layers)
    _add(layers, sources)
    return Config(layers)


def check_file(path: Path) -> None:
    """Without those that it extends."""
    _check(read_file(path))


def with_overrides(config: Config, assignments: Sequence[str]) -> Config:
    settings = _check(read_overrides(assignments))
    for setting in (setting for setting in settings if setting.path == _EXTENDS):
        raise setting.error("only a file can extend another. Name both with -c.")
    origin = ("set", list(assignments)) if assignments else None
    return Config([*config._layers, Layer(settings, origin)])


def with_layer(config: Config, settings: Iterable[Setting]) -> Config:
    return Config([*config._layers, Layer(list(settings))])


def giving_way(config: Config) -> Config:
    """For a compiled pipeline, which wins over a config file that the user did not name."""
    return Config(
        replace(layer, settings=[replace(s, gives_way=layer.is_unnamed) for s in layer.settings])
        for layer in config._layers
    )


def origins_of(config: Config) -> list[Origin]:
    return [layer.origin for layer in config._layers if layer.origin]


def read_again(origins: Iterable[Origin]) -> Config:
    config = Config([])
    for kind, value in origins:
        if kind == "set":
            config = with_overrides(config, value)
        else:
            config = load_config(config, load_config() if kind == "default" else value)
    return config


def config_files(config: Config) -> set[Path]:
    places = {setting.place for layer in config._layers for setting in layer.settings}
    return set(filter(None, map(_file_at, places)))


def path_from(place: str, path: str) -> Path:
    """A relative path starts at the config file in which it was written, if there is one."""
    config_file = _file_at(place)
    return (config_file.parent if config_file else Path()) / os.path.expanduser(path)


def _file_at(place: str) -> Path | None:
    name, _, line = place.rpartition(":")
    return Path(name) if line.isdecimal() and os.path.isfile(name) else None


def under(config: Config, key: str) -> list[list[Setting]]:
    """Each layer's settings under a top-level key."""
    return [[s for s in layer.settings if s.path[:1] == (key,)] for layer in config._layers]


def merged(config: Config, key: str) -> dict[KeyPath, Setting]:
    """What the layers come to under a top-level key, by full path."""
    result: dict[KeyPath, Setting] = {}
    for settings in under(config, key):
        apply(result, settings)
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


def _add(layers: list[Layer], source: Source) -> None:
    if isinstance(source, Config):
        layers += [new for new in source._layers if not (new.is_base and _has(layers, new.file))]
    elif isinstance(source, Mapping):
        _add_with_bases(layers, Layer(_check(Document(source, "config")), ("values", source)), {})
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        _add_file(layers, path, ("file", os.path.relpath(path)), {})
    elif isinstance(source, list | tuple):
        for item in source:
            _add(layers, item)
    else:
        raise InputError(f"a config is a path or a mapping, not {type(source).__name__}.")


def _add_file(
    layers: list[Layer], path: Path, origin: Origin | None, above: dict[Path, Path]
) -> None:
    """`above` has the names of the files that led here."""
    settings, file = _check(read_file(path)), path.resolve()
    _add_with_bases(layers, Layer(settings, origin, file), {**above, file: path})


def _add_with_bases(layers: list[Layer], layer: Layer, above: dict[Path, Path]) -> None:
    for setting in (setting for setting in layer.settings if setting.path == _EXTENDS):
        for name in needed(setting) or ():
            path = _shortened(path_from(setting.place, name))
            if not os.path.isfile(path):
                start = " A path starts at the file in which it is written." if above else ""
                raise setting.error(f"there is no file {path}.{start} Check the path.")
            if (file := path.resolve()) in above:
                cycle = [*list(above.values())[list(above).index(file) :], path]
                raise setting.error(f"{' extends '.join(map(str, cycle))}. Remove one of these.")
            if _has(layers, file):
                continue
            if sum(each.is_base for each in layers) + max(len(above), 1) > MAX_EXTENDED:
                raise setting.error(f"more than {MAX_EXTENDED} files are extended. Merge some.")
            _add_file(layers, path, None, above)
    layers.append(layer)


def _has(layers: list[Layer], base: Path | None) -> bool:
    """Read a second time, a base would undo what the first file that extends it has changed."""
    return any(layer.file == base for layer in layers)


def _shortened(path: Path) -> Path:
    """For messages. Behind a link, `..` leads elsewhere, and has to stay."""
    short = Path(os.path.normpath(path))
    return short if os.path.realpath(short.parent) == os.path.realpath(path.parent) else path


def _check(document: Document) -> list[Setting]:
    if kedro.is_kedro(document):
        document = kedro.translate(document)
    elif isinstance(document.data, Mapping):
        _check_format(document)
    return flatten(document)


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
