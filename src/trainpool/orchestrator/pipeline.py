"""Run a whole pipeline from this machine, until it ends or is stopped."""

import contextlib
import signal
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainpool.compiler.rewrite import Rewrite
from trainpool.errors import Interrupted, RunFailed
from trainpool.ir.pipeline import at
from trainpool.orchestrator import summary
from trainpool.orchestrator.executions import Cancelled, Executions
from trainpool.orchestrator.executor_io import declared, shown
from trainpool.orchestrator.local_task import checked_tasks
from trainpool.orchestrator.reuse import Reuse
from trainpool.orchestrator.starter import Starter
from trainpool.orchestrator.walker import Walker
from trainpool.results import RunResult
from trainpool.runs.local.recorder import Recorder
from trainpool.runs.request import Request
from trainpool.runtime.system.processes import heeding_signals


@dataclass(frozen=True)
class RunOptions:
    request: Request
    # What `digests.stock_code` gave before the rewrite.
    stock_code: Mapping[str, tuple[str, str]]
    secrets: Collection[str]
    cache: bool
    retry_of: str | None


def run_pipeline(rewrite: Rewrite, arguments: Mapping[str, Any], options: RunOptions) -> RunResult:
    pipeline, tasks = rewrite.pipeline, checked_tasks(rewrite, options.stock_code)
    earlier = Reuse(options.cache, options.retry_of)
    result = summary.at_start(rewrite, tasks.values(), arguments, options.retry_of)
    recorder = Recorder(result, options.request, options.secrets)
    folder = recorder.folder
    result = replace(result, id=folder.path.name, run_dir=str(folder.path))
    starter = Starter(pipeline.name, folder, earlier.first_run(result), options.secrets)
    executions = Executions(tasks, starter, recorder, earlier)
    walker, outputs = Walker(pipeline, executions.outputs_of, starter.run_level(Path())), None
    with contextlib.closing(folder), starter.passing_stops_on():
        try:
            outputs = heeding_signals(lambda: walker.run(arguments))
        except Cancelled:
            pass
        except OSError as error:
            walker.problems.append(f"the run failed: {error}")
        result = summary.at_end(result, executions.ended)
        if number := starter.signal:
            by = "`trainpool cancel`" if starter.is_cancelled else signal.Signals(number).name
            result = replace(result, state="cancelled", error=f"the run was stopped by {by}.")
        elif outputs is None:
            causes = [each.execution.error for each in executions.ended if each.execution.error]
            result = replace(result, state="failed", error=[*causes, *walker.problems][0])
        else:
            defined = at(pipeline.spec["root"], "outputDefinitions", "parameters")
            typed = {name: declared(outputs[name], at(defined, name)) for name in sorted(outputs)}
            result = replace(result, state="succeeded", outputs=shown(typed))
        recorder.save(result)
    if number == signal.SIGINT:
        raise Interrupted(result)
    if result.error:
        failure = RunFailed(result.error, result)
        failure.exit_code = 128 + number if number and not starter.is_cancelled else 1
        raise failure
    return result
