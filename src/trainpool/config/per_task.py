"""Resolve the `distributed_training` block, or `steps`, for one task."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from trainpool.config.interpolation import Unresolved
from trainpool.config.layers import Config, under
from trainpool.config.limits import MAX_REPLICAS
from trainpool.config.reader import KeyPath
from trainpool.config.settings import PRESENT, Setting, apply, needed
from trainpool.config.values import Parameter

POOLS = ("primary_pool", "worker_pool")
WORKER_COUNT, FALLBACKS = ("worker_pool", "replica_count"), ("fallbacks",)
NAMES, TAGS = "enabled_for_node_names", "enabled_for_tags"
# An entry's name or glob, and its settings. The keys that all tasks share have no name.
_Scope = tuple[str | None, list[Setting]]


@functools.cache
def fold(name: str) -> str:
    """As KFP folds a function's name into a task's, keeping a glob's own characters."""
    folded = re.sub(r"[^\w*?\[\]!]+|_+", "-", name.lower())
    return re.sub("-+", "-", folded).strip("-")


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def matches(pattern: str, names: Iterable[str]) -> bool:
    return any(
        fold(name) == fold(pattern) or fnmatchcase(fold(name), fold(pattern)) for name in names
    )


@dataclass(frozen=True)
class Selector:
    text: str
    setting: Setting

    @property
    def is_tag(self) -> bool:
        return self.setting.path == (TAGS,)


class _Entries:
    """The layers of a mapping whose keys are tasks' names or globs."""

    def __init__(self) -> None:
        self._settings: list[Setting] = []
        # Lowest first.
        self._scopes: list[_Scope] = []
        self._named: dict[str, Setting] = {}

    def _add(self, layer: list[Setting], home: str) -> None:
        self._settings += layer
        entries: dict[str, list[Setting]] = {}
        for setting in (setting for setting in layer if setting.path[0] == home):
            if setting.path[2:]:
                entries.setdefault(setting.path[1], []).append(setting.below(2))
            elif setting.path[1:]:
                name = fold(setting.path[1])
                self._named[name] = setting
                if setting.value is None:
                    self._scopes = [(k, s) for k, s in self._scopes if k is None or fold(k) != name]
            elif setting.value is None:
                self._scopes, self._named = [(k, s) for k, s in self._scopes if k is None], {}
        self._scopes += sorted(entries.items(), key=lambda entry: not is_glob(entry[0]))

    def _matching(self, names: Sequence[str]) -> list[_Scope]:
        return [(key, scope) for key, scope in self._scopes if key is None or matches(key, names)]


class Block(_Entries):
    def __init__(self, config: Config) -> None:
        super().__init__()
        layers: list[list[Setting]] = []
        for layer in filter(None, under(config, "distributed_training")):
            layers = [] if layers and layer[0].value is None else [*layers, layer]
        # Where the block first appears, or None without one.
        self.start = layers[0][0] if layers else None
        for layer in ([setting.below(1) for setting in each[1:]] for each in layers):
            self._scopes.append(
                (None, [s for s in layer if s.path[0] not in ("tasks", NAMES, TAGS)])
            )
            self._add(layer, "tasks")

    def selectors(self) -> list[Selector]:
        lists: dict[KeyPath, Setting] = {}
        for setting in (setting for setting in self._settings if setting.path[0] in (NAMES, TAGS)):
            apply(lists, [setting])
        listed = [Selector(text, setting) for setting in lists.values() for text in needed(setting)]
        return listed + [Selector(setting.path[1], setting) for setting in self._named.values()]

    def names_a_parameter(self) -> bool:
        return any(isinstance(setting.value, Parameter) for setting in self._settings)

    def resolve(self, names: Sequence[str]) -> dict[KeyPath, Setting]:
        """The settings for the task that goes by these names."""
        result: dict[KeyPath, Setting] = {}
        for _, scope in self._matching(names):
            result = with_layer(result, scope)
        return result


class Steps(_Entries):
    def __init__(self, config: Config) -> None:
        super().__init__()
        for layer in under(config, "steps"):
            self._add(layer, "steps")

    def entries(self) -> list[Setting]:
        """Less those that a later layer has taken back."""
        return [entry for entry in self._named.values() if entry.value is not None]

    def resolve(
        self, names: Sequence[str], from_globs: Callable[[Setting], bool] = lambda _: True
    ) -> dict[KeyPath, Setting]:
        """`from_globs` says which of a glob's settings the task takes."""
        result: dict[KeyPath, Setting] = {}
        for pattern, scope in self._matching(names):
            apply(result, filter(from_globs, scope) if is_glob(pattern or "") else scope)
        return result

    def has_key(self, key: str) -> bool:
        return any(setting.path[2:] == (key,) for setting in self._settings)


def with_layer(
    earlier: Mapping[KeyPath, Setting], layer: Sequence[Setting]
) -> dict[KeyPath, Setting]:
    result, settings = dict(earlier), _as_replicas(layer)
    apply(result, _implied_resets(settings, result))
    apply(result, settings)
    return result


def _as_replicas(scope: Sequence[Setting]) -> list[Setting]:
    """One key holds the size: `replicas`, or the workers' count where that is a parameter."""
    by_path = {setting.path: setting for setting in scope}
    primary = by_path.pop(("primary_pool", "replica_count"), None)
    if primary and isinstance(primary.value, Parameter):
        raise primary.error("the primary pool has 1 replica. Give the parameter to worker_pool.")
    if primary and needed(primary) not in (None, 1):
        raise primary.error(f"the primary pool has 1 replica, not {primary.value}. Set `replicas`.")
    workers, total = by_path.pop(WORKER_COUNT, None), by_path.get(("replicas",))
    if workers and isinstance(workers.value, Parameter):
        if total and total.value is not None:
            raise workers.error("a parameter gives the size, and so does `replicas`. Keep one.")
        return [*by_path.values(), workers, Setting(("replicas",), None, workers.place)]
    if workers or (total and total.value is not None):
        by_path[WORKER_COUNT] = Setting(WORKER_COUNT, None, "")
    if workers and workers.value is not None:
        count = needed(workers) + 1
        if count > MAX_REPLICAS:
            raise workers.error(f"expected at most {MAX_REPLICAS - 1:,}, not {workers.value}.")
        if total and needed(total) not in (None, count):
            raise workers.error(
                f"{workers.value} workers make {count} replicas, but `replicas` is {total.value}. "
                "Keep one of the two."
            )
        by_path[("replicas",)] = replace(workers, path=("replicas",), value=count)
    elif workers and not total:
        by_path[("replicas",)] = Setting(("replicas",), None, workers.place)
    return list(by_path.values())


def _implied_resets(scope: list[Setting], earlier: dict[KeyPath, Setting]) -> list[Setting]:
    paths: list[KeyPath] = []
    for setting in scope:
        if setting.path == ("nproc_per_node",):
            paths += [(pool, "nproc_per_node") for pool in POOLS]
        elif setting.path[1:] == ("machine_type",) and setting.value is not PRESENT:
            before = earlier.get(setting.path)
            if before and (isinstance(before.value, Unresolved) or before.value != setting.value):
                paths += [(setting.path[0], f"accelerator_{key}") for key in ("type", "count")]
    return [Setting(path, None, "") for path in paths]
