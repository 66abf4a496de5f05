"""Sum up a run: what its tasks did, what they gave, and why they failed."""

import contextlib
import re
from dataclasses import replace

from trainpool.errors import InputError, UnknownAnswer
from trainpool.ir import mark
from trainpool.ir.archives import is_added
from trainpool.ir.outputs import run_outputs
from trainpool.ir.pipeline import Task
from trainpool.planning.setups import setups_of
from trainpool.results import FINAL_STATES, RunStatus, State, TaskExecution
from trainpool.runtime.step.kept_files import BESIDE_OUTPUTS
from trainpool.targets.client import latest_of, status_from, sum_up
from trainpool.targets.events import LastWords, last_words
from trainpool.targets.kubeflow.client.executions import executions_of
from trainpool.targets.kubeflow.client.nodes import UNEXPLAINED
from trainpool.targets.kubeflow.client.pod_logs import PodLogs
from trainpool.targets.kubeflow.client.records import Record
from trainpool.targets.kubeflow.client.results import Results

# Each takes a download of a whole log, and in a sweep they are mostly alike.
_MOST_EXPLAINED = 3
_SAYS_NOTHING = re.compile(r"(\w+: )?Error \(exit code \d+\)|.*exit status \d+")


def status_of(record: Record, url: str, logs: PodLogs, results: Results | None = None) -> RunStatus:
    run, pipeline, has_ended = record.summary(), record.pipeline, record.state in FINAL_STATES
    logs.note(record)
    executions, groups = executions_of(record, logs.saved.nodes())
    own = [t for t in pipeline.tasks if not t.is_dag and not is_added(t)] if pipeline else []
    _check_complete(record, own, executions)
    executions, warnings = _explained(executions, logs, has_ended), []
    if results:
        pairs = list(results.added_to(record, executions))
        executions, warnings = [each for each, _ in pairs], [pair for pair in pairs if pair[1]]
    # The log names this one where it has any files.
    executions = [
        replace(each, outputs={k: v for k, v in each.outputs.items() if k != BESIDE_OUTPUTS})
        for each in executions
    ]
    not_started: State = "skipped" if has_ended or record.was_terminated else "pending"
    known = replace(
        status_from(run, url, "kubeflow"),
        outputs=run_outputs(pipeline, executions) if pipeline else {},
        error=record.run.error and record.run.error.message,
        setups=setups_of(pipeline, record.parameters, may_fall_back=True),
    )
    status = sum_up(known, executions, dict.fromkeys((task.name for task in own), not_started))
    for each, warning in warnings[:_MOST_EXPLAINED]:
        status.tasks[each.task].warnings.append(warning)
    groups = _explained(groups[:_MOST_EXPLAINED], logs, True) if run.state == "failed" else []
    error = "\n".join(filter(None, [status.error, *(f"{g.task}: {g.error}" for g in groups)]))
    if run.state == "failed" and not error:
        said = record.workflow.get("status", {}).get("message")
        error = said or "KFP gives no cause. See the run's page."
    sizes = _world_sizes(own)
    tasks = {name: replace(t, world_size=sizes.get(name)) for name, t in status.tasks.items()}
    return replace(status, error=error or None, tasks=tasks)


def _check_complete(record: Record, own: list[Task], executions: list[TaskExecution]) -> None:
    """A task that cannot be found must not pass for one that was skipped."""
    has_source = record.workflow or record.tasks is not None or record.details
    has_begun = record.state != "pending" and not record.run.error and not record.was_terminated
    if has_begun and not has_source:
        raise UnknownAnswer(f"KFP lists no tasks of run {record.run.run_id}, by any known route")
    ran = {each.task for each in executions if each.state != "skipped"}
    certain = (
        t for t in own if not t.parent and "condition" not in t.spec.get("triggerPolicy", {})
    )
    if record.state == "succeeded" and (lost := [t.name for t in certain if t.name not in ran]):
        raise UnknownAnswer(f"run {record.run.run_id} has succeeded, and KFP lists no {lost[0]}")


def _explained(found: list[TaskExecution], logs: PodLogs, has_ended: bool) -> list[TaskExecution]:
    failed = [each for each in latest_of(found) if each.state == "failed" and each.id]
    first = sorted(failed, key=lambda each: (each.finished or "~", each.index))[:_MOST_EXPLAINED]
    words = {each.id: last_words(each.task, logs.tail(each.id, has_ended)) for each in first}
    return [
        replace(each, error=_cause(each, words.get(each.id, LastWords())))
        if each.state == "failed" and each.id
        else each
        for each in found
    ]


def _cause(failed: TaskExecution, last: LastWords) -> str:
    """It leads with whichever says most: the runtime's report, Kubernetes, or the last line."""
    said, pod, words = failed.error or UNEXPLAINED, re.split("[@~]", failed.id)[0], last.lines
    if last.verdict:
        lines = words
    elif words and (said == UNEXPLAINED or _SAYS_NOTHING.fullmatch(said)):
        lines = [words[-1], *words] if words[1:] else words
    else:
        return "\n  ".join([said, *words, f"That was in the pod {pod}."])
    return "\n  ".join([*lines, f"That was in the pod {pod}: {said}"])


def _world_sizes(tasks: list[Task]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    unknown = set()
    for task in tasks:
        with contextlib.suppress(InputError):
            found = mark.read(task)
            plan = found.plan if found else {"world_size": 1}
            sizes[task.name] = max(plan.get("world_size", 0), sizes.get(task.name, 0))
            # Only the launcher step knows which size it got.
            if plan.get("workers_parameter") or plan.get("fallbacks"):
                unknown.add(task.name)
    return {name: size for name, size in sizes.items() if name not in unknown}
