"""Sum up a local run: what is known as it starts, and what its executions come to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trainpool.compiler.rewrite import Rewrite
from trainpool.ir.archives import is_added
from trainpool.ir.loops import is_in_loop
from trainpool.orchestrator import executor_io
from trainpool.orchestrator.local_task import LocalTask
from trainpool.packaging.credentials import without_credentials
from trainpool.planning.setups import setups_of
from trainpool.results import RunResult, TaskExecution, TaskResult, TaskTime, totals, worst
from trainpool.runs import json_files
from trainpool.targets.client import iterations_of
from trainpool.targets.versions import commit_of


@dataclass(frozen=True)
class Ended:
    """An execution, after any retries that `set_retry` gave it."""

    execution: TaskExecution
    # As the next tasks take them. None unless it has succeeded.
    outputs: dict[str, Any] | None
    world_size: int = 1
    restarts: int = 0
    warnings: list[str] = field(default_factory=list)


def at_start(
    rewrite: Rewrite, tasks: Collection[LocalTask], given: Mapping[str, Any], retry_of: str | None
) -> RunResult:
    steps = [each.task for each in tasks if not is_added(each.task)]
    parameters = {
        name: given.get(name, executor_io.declared(d.get("defaultValue"), d))
        for name, d in sorted(rewrite.pipeline.inputs.items())
    }
    archives = [replace(archive, files=[], left_out={}) for archive in rewrite.plan.archives]
    return RunResult(
        "running",
        run_dir="",
        outputs={},
        tasks={
            t.name: TaskResult("pending", 0, iterations=[] if is_in_loop(t) else None)
            for t in steps
        },
        pipeline=rewrite.pipeline.name,
        started=json_files.now(),
        parameters=without_credentials(parameters),
        plan=replace(rewrite.plan, archives=archives),
        code_digests={each.task.path: each.code_digest for each in tasks if each.code_digest},
        retry_of=retry_of,
        git=commit_of(rewrite.pipeline),
        setups=setups_of(rewrite.pipeline, parameters),
    )


def at_end(first: RunResult, ended: Sequence[Ended]) -> RunResult:
    by_task: dict[str, list[Ended]] = {}
    for each in ended:
        by_task.setdefault(each.execution.task, []).append(each)
    tasks = {name: _task_result(task, by_task.get(name, [])) for name, task in first.tasks.items()}
    return replace(first, tasks=tasks, finished=json_files.now())


def _task_result(pending: TaskResult, ended: Sequence[Ended]) -> TaskResult:
    if not ended:
        return replace(pending, state="skipped", time=TaskTime())
    executions = [each.execution for each in ended]
    return TaskResult(
        worst(each.state for each in executions),
        ended[-1].world_size,
        sum(each.restarts for each in ended),
        next((e.outputs for e in reversed(executions) if e.state == "succeeded"), {}),
        list(dict.fromkeys(text for each in ended for text in each.warnings)),
        all(each.cached for each in executions),
        iterations_of(executions),
        **{"time": TaskTime(), **totals(each.usage for each in executions)},
    )
