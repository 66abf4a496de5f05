"""Find the tasks that a `distributed_training` block selects."""

import re
from collections import defaultdict

from trainpool.config.per_task import Block, Selector, fold, is_glob, matches
from trainpool.errors import InputError, did_you_mean, listing
from trainpool.ir import mark
from trainpool.ir.archives import is_added
from trainpool.ir.pipeline import Pipeline, Task

_REMEDY = "there is nothing to distribute. Select another task."


def select(pipeline: Pipeline, block: Block) -> list[Task]:
    """A setting that gives way need not select anything."""
    if block.start is None:
        return []
    steps = [task for task in pipeline.tasks if can_be_selected(task)]
    selectors = block.selectors()
    if not selectors and not block.start.gives_way and not _knows_its_selection(pipeline):
        example = next((task.name for task in steps if "train" in task.name), "TASK")
        raise InputError(
            f"{block.start.place}: distributed_training selects no task. Add "
            f"`enabled_for_node_names: [{example}]`. The tasks are {listing(_names(steps))}."
        )
    by_name: dict[str, list[Task]] = defaultdict(list)
    for task in steps:
        for name in task.names:
            by_name[fold(name)].append(task)
    chosen: set[Task] = set()
    for selector in selectors:
        if selector.is_tag:
            found = [task for task in steps if matches(selector.text, tags_of(task))]
        elif is_glob(selector.text):
            found = [task for task in steps if matches(selector.text, task.names)]
        else:
            found = by_name.get(fold(selector.text), [])
        if not found and not selector.setting.gives_way:
            raise selector.setting.error(why_nothing(selector, pipeline, steps, _REMEDY))
        chosen.update(found)
    return [task for task in steps if task in chosen]


def _knows_its_selection(pipeline: Pipeline) -> bool:
    marks = filter(None, map(mark.read, pipeline.tasks))
    return bool(pipeline.file) and any(found.is_selected for found in marks)


def selectors_of(task: Task, block: Block) -> list[Selector]:
    found = block.selectors()
    return [s for s in found if matches(s.text, tags_of(task) if s.is_tag else task.names)]


def can_be_selected(task: Task) -> bool:
    ordinary = bool(task.container) and not task.is_google_launcher and not task.is_volume_step
    return (ordinary and not is_added(task)) or mark.read(task) is not None


def tags_of(task: Task) -> list[str]:
    marked = mark.read(task)
    return marked.tags if marked else task.tags


def left_out(pipeline: Pipeline, selected: list[Task]) -> list[str]:
    """KFP calls a component's second use `train-2`, which a selector for `train` misses."""
    stems, chosen = {stem(task.name): task.name for task in reversed(selected)}, set(selected)
    return [
        f"{task.path} is not selected, though it is named like another use of "
        f"{stems[stem(task.name)]}. To take both, select {stem(task.name)}*."
        for task in pipeline.tasks
        if task not in chosen and stem(task.name) in stems and can_be_selected(task)
    ]


def stem(name: str) -> str:
    return re.sub(r"-\d+$", "", name)


def _names(tasks: list[Task]) -> list[str]:
    return sorted({task.name for task in tasks})


def why_nothing(selector: Selector, pipeline: Pipeline, steps: list[Task], so: str) -> str:
    """`so` follows from a name being that of a task which cannot be changed."""
    text = selector.text
    if selector.is_tag:
        tags = sorted({tag for task in steps for tag in tags_of(task)})
        known = f" The tags are {listing(tags)}." if tags else ""
        remedy = f' Tag one with trainpool.tag(task, "{text}").'
        return f"no task has the tag {text}.{did_you_mean(text, tags) or remedy}{known}"
    for task in pipeline.tasks:
        if is_added(task):
            continue
        if matches(text, task.names) and task.is_dag:
            inside = _names([step for step in steps if task in step.ancestors])
            return f"{task.name} holds other tasks. Name those inside it: {listing(inside)}."
        if matches(text, task.names):
            what = "one of Google's launcher steps" if task.is_google_launcher else "no container"
            return f"{task.name} is {what}, so {so}"
    hint = did_you_mean(fold(text), [name for task in steps for name in task.names])
    return f"no task matches {text}.{hint} The tasks are {listing(_names(steps))}."
