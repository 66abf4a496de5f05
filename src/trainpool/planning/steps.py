"""Find what the entries under `steps` give each task that is not selected."""

from collections.abc import Container, Iterator

from trainpool.config.per_task import Selector, Steps, fold, is_glob, matches
from trainpool.config.reader import KeyPath
from trainpool.config.settings import Setting
from trainpool.errors import listing
from trainpool.ir import mark
from trainpool.ir.pipeline import Pipeline, Task
from trainpool.planning import selection
from trainpool.planning.decide import for_target, is_plain_variable
from trainpool.planning.traits import Platform

_REMEDY = "`steps` cannot change it. Remove this entry."
_OF_A_SOURCE = (("exclude",), ("include",))


def resolve(
    pipeline: Pipeline, steps: Steps, selected: Container[Task], target: Platform
) -> tuple[dict[Task, dict[KeyPath, Setting]], list[str]]:
    """The settings of the tasks that get something, and notes."""
    given, notes, entries = {}, list[str](), steps.entries()
    tasks = [task for task in pipeline.tasks if entries and selection.can_be_selected(task)]
    for entry in (entry for entry in entries if not entry.gives_way):
        notes += _check_entry(entry, pipeline, tasks, selected, entries)
    overruled: dict[str, None] = {}
    passed_over: dict[str, list[str]] = {}
    for task in (task for task in tasks if task not in selected):
        marked, matched = mark.read(task), steps.resolve(task.names)
        own = matched
        if marked.is_container if marked else task.is_container_component:
            own = steps.resolve(task.names, _is_for_any_image)
        if keys := [s.key for path, s in matched.items() if path not in (*own, *_OF_A_SOURCE)]:
            passed_over.setdefault(listing(keys), []).append(task.path)
        if ("source",) not in own:
            unused = [own.pop(path) for path in _OF_A_SOURCE if path in own]
            if unused and not steps.has_key("source"):
                raise unused[0].error("it has no use without `source`. Set that, or remove this.")
        own = for_target(own, target)
        # A rehearsal must not have more than its file.
        if pipeline.file and not marked:
            overruled |= {f"{s.key} ({s.place})": None for s in own.values() if s.gives_way}
            own = {path: setting for path, setting in own.items() if not setting.gives_way}
        if own:
            given[task] = own
    notes += [
        f"steps: a glob does not give {keys} to the container component {listing(paths)}, whose "
        "image may have no Python. Under its name, give it these or set them to null."
        for keys, paths in passed_over.items()
    ]
    if overruled:
        notes.append(f"steps: the compiled file is used without {listing(overruled)}")
    return given, notes


def withheld(task: Task, steps: Steps, own_keys: Container[str]) -> list[str]:
    """A note for a selected task that lacks what a glob gives the others."""
    found = steps.resolve(task.names).items()
    keys = [s.key for path, s in found if s.key not in own_keys and path not in _OF_A_SOURCE]
    return [f"it is selected, so it does not get {listing(keys)} from `steps`"] if keys else []


def _is_for_any_image(setting: Setting) -> bool:
    return setting.value is None or is_plain_variable(setting)


def _check_entry(
    entry: Setting,
    pipeline: Pipeline,
    tasks: list[Task],
    selected: Container[Task],
    entries: list[Setting],
) -> Iterator[str]:
    name = entry.path[1]
    found = [task for task in tasks if matches(name, task.names)]
    if not found:
        raise entry.error(selection.why_nothing(Selector(name, entry), pipeline, tasks, _REMEDY))
    if is_glob(name):
        return
    if all(task in selected for task in found):
        yield (
            f"{entry.place}: {entry.key} has no effect, since {found[0].path} is selected. Move "
            f"its keys to distributed_training.tasks.{name}."
        )
    named = [other.path[1] for other in entries if other.path[1] != "*"]
    for task in (task for task in tasks if task not in selected):
        if selection.stem(task.name) == fold(name) and not any(
            matches(other, task.names) for other in named
        ):
            yield (
                f"{entry.place}: {entry.key} does not match {task.path}, which is named like "
                f'another use of it. To take both, write "{name}*".'
            )
