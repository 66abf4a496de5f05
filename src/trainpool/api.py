"""The Python twins of the commands."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainpool.config.layers import Config, Source, config_files, load_config, merged
from trainpool.config.settings import needed
from trainpool.errors import InputError
from trainpool.ir import files, loading
from trainpool.ir.parameters import check_parameters
from trainpool.ir.pipeline import TAGS_VARIABLE, Pipeline
from trainpool.results import Plan, RunResult
from trainpool.rewriting import rewrite
from trainpool.submission import Run

if TYPE_CHECKING:
    from kfp.dsl import PipelineTask

_LOG = logging.getLogger("trainpool")


def plan(pipeline: Any, config: Source | None = None) -> Plan:
    """Say what each selected task will run as, and why.

    Here and below, `pipeline` is a KFP pipeline, or what the commands take: `file.py`,
    `file.py:function`, `package.module:function` or compiled YAML. `config` is whatever
    `load_config` takes or returns.
    """
    return rewrite(loading.load(pipeline)[0], _config(config)).plan


def compile(pipeline: Any, config: Source | None, path: str | os.PathLike[str]) -> Plan:
    """Write ordinary KFP YAML to `path`, and return the plan that it follows."""
    if Path(path).suffix in (".py", ".json"):
        raise InputError(f"{path}: the compiled pipeline is YAML. Give a name that ends in .yaml.")
    checked = _config(config)
    if os.path.exists(path) and any(os.path.samefile(path, file) for file in config_files(checked)):
        raise InputError(f"{path}: that is a config file, and would be lost. Choose another name.")
    loaded, stock_text = loading.load(pipeline)
    done = rewrite(loaded, checked)
    files.write(files.dump(loaded) if done.changed else stock_text(), Path(path))
    _warn(done.plan)
    return done.plan


def run(
    pipeline: Any, config: Source | None = None, parameters: Mapping[str, Any] | None = None
) -> RunResult:
    """Run on this machine, or on the ssh hosts; never in a cloud. A failed run raises."""
    from trainpool.running.runner import run_pipeline

    checked, loaded = _config(config), loading.load(pipeline)[0]
    done = rewrite(loaded, checked, here=True)
    arguments = _parameters(loaded, checked, parameters)
    _warn(done.plan)
    return run_pipeline(done, arguments)


def submit(
    pipeline: Any, config: Source | None = None, parameters: Mapping[str, Any] | None = None
) -> Run:
    """Start a run on Vertex AI or Kubeflow Pipelines."""
    checked, loaded = _config(config), loading.load(pipeline)[0]
    done = rewrite(loaded, checked)
    arguments = _parameters(loaded, checked, parameters)
    platform = done.target.platform()
    _warn(done.plan)
    return Run(platform, platform.submit(loaded, arguments))


def distribute(component: Any, config: Source | None = None) -> Any:
    """Return a component or pipeline with the same inputs and outputs, for the stock compiler."""
    from trainpool import distributing

    result, done = distributing.distribute(component, _config(config))
    if done:
        _warn(done.plan)
    return result


def tag(task: PipelineTask, *tags: str) -> PipelineTask:
    """Give a task tags that `enabled_for_tags` can select. Returns the task."""
    container = getattr(task, "container_spec", None)
    if container is None:
        raise InputError(
            "only the task of a single component can be tagged. Call the component first, as in "
            'trainpool.tag(train(), "gpu").'
        )
    if not tags or not all(isinstance(t, str) and re.fullmatch(r"[\w.:-]+", t) for t in tags):
        raise InputError(f"a tag is a word of letters, digits, _, -, . and :, not {tags!r}.")
    earlier = filter(None, (container.env or {}).get(TAGS_VARIABLE, "").split(","))
    task.set_env_variable(TAGS_VARIABLE, ",".join(dict.fromkeys([*earlier, *tags])))
    return task


def _config(config: Source | None) -> Config:
    return load_config() if config is None else load_config(config)


def _parameters(
    pipeline: Pipeline, config: Config, given: Mapping[str, Any] | None
) -> dict[str, Any]:
    values = {name: (value, "parameters") for name, value in (given or {}).items()}
    for (_, name), setting in merged(config, "parameters").items():
        if name not in values:
            values[name] = (needed(setting), f"{setting.place}: parameters")
    return check_parameters(pipeline, values)


def _warn(plan: Plan) -> None:
    for note in plan.notes:
        _LOG.warning("%s", note)
    for task in plan.tasks:
        for note in task.notes:
            _LOG.info("%s: %s", task.name, note)
        for warning in task.warnings:
            _LOG.warning("%s: %s", task.name, warning)
