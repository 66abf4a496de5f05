"""The Python twin of `trainpool check`."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainpool.api import pipelines, runs
from trainpool.checking import pipeline as probe_pipeline
from trainpool.checking.findings import findings, of_logs
from trainpool.compiler.rewrite import configured_target
from trainpool.config.layers import Config, Source
from trainpool.errors import RunFailed, TrainpoolError
from trainpool.ir import files
from trainpool.results import FINAL_STATES, Check, CheckResult, RunStatus, TaskExecution
from trainpool.runs.handle import Run, StillGoing
from trainpool.targets import get_target
from trainpool.targets.events import is_event
from trainpool.targets.waiting import comes_about

_LOG = logging.getLogger("trainpool")
# A step that waits for an image or a queue has no limit of its own.
_WAIT_S, _STOP_S = 1.5 * probe_pipeline.RUN_S, 300.0


def check(
    config: Source | None = None, pipeline: Any = None, parameters: Mapping[str, Any] | None = None
) -> CheckResult:
    """Prove a set-up with a tiny job that has the config's training settings.

    With `pipeline`, the job also has the image, resources and volumes of its selected tasks.
    """
    checked = pipelines.checked_config(config)
    target = get_target(configured_target(checked) or "local", checked)
    original = None if pipeline is None else pipelines.load(pipeline, checked)[0]
    known = probe_pipeline.known_parameters(checked, original, dict(parameters or {}))
    probes = probe_pipeline.probes_for(checked, target, original, known)
    built, own = probe_pipeline.build(probes, checked, target, original)
    checks: list[Check] = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.yaml")
        path.write_text(files.dump(built), encoding="utf-8")
        plans = {task.name: task for task in pipelines.plan(path, own).tasks}
        run = (_on_the_platform if target.is_cloud else _here)(path, own, checks)
    if run is None:
        return CheckResult(checks)
    try:
        status = run.status()
    except TrainpoolError as error:
        return CheckResult([*checks, Check("status", False, str(error))])
    try:
        lines, problem = list(run.logs()), ""
    except TrainpoolError as error:
        lines, problem = [], str(error)
    for each in probes:
        prefix = f"{each.name}: " if probes[1:] else ""
        found = findings(each, plans[each.task], target, status, lines)
        checks += [replace(one, name=prefix + one.name) for one in found]
    return CheckResult([*checks, *of_logs(probes, status, lines, problem)], run.url)


def _here(path: Path, config: Config, checks: list[Check]) -> Run | None:
    try:
        return runs.get_run(pipelines.run(path, config).id, config)
    except RunFailed as failure:
        return runs.get_run(failure.result.id, config)
    except TrainpoolError as error:
        checks.append(Check("job", False, str(error)))
        return None


def _on_the_platform(path: Path, config: Config, checks: list[Check]) -> Run | None:
    reached: list[str] = ["api"]
    try:
        client, ready, _ = pipelines.prepared(path, config, {}, lambda *_: reached.append("code"))
        reached.append("api")
        run = Run(client, client.submit(ready, {}))
    except TrainpoolError as error:
        checks.append(Check(reached[-1], False, str(error)))
        return None
    try:
        checks.append(Check("api", True, f"it started the run {run.id}"))
        _LOG.info("submitted %s: %s", run.id, run.url)
        run._wait_reading(_tell, lambda: False, _WAIT_S)
    except RunFailed:
        pass
    except TrainpoolError as error:
        reason = error.reason if isinstance(error, StillGoing) else str(error)
        checks.append(Check("run", False, reason))
        checks += _stop(run)
    except BaseException:
        for left in _stop(run):
            _LOG.warning("%s", left.detail)
        raise
    return run


def _tell(_status: RunStatus, lines: Iterator[tuple[TaskExecution, str]]) -> None:
    """Such as what the job waits for."""
    for _, line in lines:
        if line.startswith("[trainpool] ") and not is_event(line):
            _LOG.info("%s", line)


def _stop(run: Run) -> list[Check]:
    """Nothing, once the run has ended."""
    _LOG.info("cancelling the run %s", run.id)
    with contextlib.suppress(TrainpoolError):
        run.cancel()
        if comes_about(lambda: run.status().state in FINAL_STATES, _STOP_S, 2.0):
            return []
    return [Check("cancel", False, f"the run may still be going. Run: trainpool cancel {run.id}")]
