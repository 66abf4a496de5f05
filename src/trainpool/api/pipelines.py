"""The Python twins of the commands that take a pipeline."""

from __future__ import annotations

import copy
import logging
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainpool.api import versions
from trainpool.compiler import local_paths, registering, tracking_uri, uploads
from trainpool.compiler.rewrite import Rewrite, add_parameters, rewrite
from trainpool.compiler.routes import carry_instead
from trainpool.config.interpolation import Unresolved
from trainpool.config.layers import Config, Source, config_files, load_config, merged, path_from
from trainpool.config.settings import needed
from trainpool.errors import InputError, TrainpoolError
from trainpool.ir import files, first_run, loading
from trainpool.ir.parameters import check_parameters, converted
from trainpool.ir.pipeline import TAGS_VARIABLE, Pipeline
from trainpool.packaging import code_folder, component
from trainpool.packaging.buckets import Refused
from trainpool.results import Plan, Published, RunResult, UploadResult
from trainpool.runs.handle import Run
from trainpool.runs.request import keep_submitted, request_of, secrets_in
from trainpool.targets.client import Client
from trainpool.targets.values import defaults_of
from trainpool.targets.versions import Version, record_commit

if TYPE_CHECKING:
    from kfp.dsl import PipelineTask

_LOG = logging.getLogger("trainpool")


def plan(
    pipeline: Any,
    config: Source | None = None,
    parameters: Mapping[str, Any] | None = None,
    like: str | None = None,
    batch: str | None = None,
) -> Plan:
    """Say what each selected task will run as, and why, and what is copied to it.

    Here and below, `pipeline` is a KFP pipeline, or what the commands take: `file.py`,
    `file.py:function`, `package.module:function`, compiled YAML or a published `name@version`.
    `config` is whatever `load_config` takes or returns.

    With the id of a finished run as `like`, each task gets a forecast of its time and cost.
    `batch` says whether its global batch is "fixed" or "growing".
    """
    checked = checked_config(config)
    done = _compiled(load(pipeline, checked)[0], checked, parameters)
    if done.target.is_cloud:
        done.refuse_leaks()
    if like is None:
        if batch:
            raise InputError("--batch is for a forecast. Name a finished run with --like RUN.")
        return done.plan
    from trainpool.api.forecast import with_forecasts
    from trainpool.api.runs import get_run

    status = get_run(like, checked)._with_log("the forecast").status
    return with_forecasts(done.plan, status, batch, done.pipeline)


def compile(
    pipeline: Any,
    config: Source | None,
    path: str | os.PathLike[str],
    parameters: Mapping[str, Any] | None = None,
) -> Plan:
    """Write ordinary KFP YAML to `path`, and return the plan that it follows.

    The config's parameters, and `parameters` above them, become the file's defaults.
    For `x.yaml`, archives that it is too small for go to the folder `x.code`.
    """
    if Path(path).suffix in (".py", ".json", ".code"):
        raise InputError(f"{path}: the compiled pipeline is YAML. Give a name that ends in .yaml.")
    checked = checked_config(config)
    if os.path.exists(path) and any(os.path.samefile(path, file) for file in config_files(checked)):
        raise InputError(f"{path}: that is a config file, and would be lost. Choose another name.")
    loaded, stock_text = load(pipeline, checked)
    versions.download_archives(loaded)
    defaults = converted(loaded, _given(loaded, checked, parameters))
    has_new_defaults = _set_defaults(loaded, defaults)
    done = _compiled(loaded, checked, parameters)
    # The rewrite gives a workers parameter the default that is written beside it.
    _set_defaults(loaded, defaults)
    done.refuse_leaks()
    with code_folder.replaced(Path(path), [r.archive for r in done.routes if r.uri and r.archive]):
        is_stock = not (done.changed or has_new_defaults)
        files.write(stock_text() if is_stock else files.dump(loaded), Path(path))
    _warn(done.plan)
    return done.plan


def run(
    pipeline: Any,
    config: Source | None = None,
    parameters: Mapping[str, Any] | None = None,
    cache: bool = False,
) -> RunResult:
    """Run on this machine, or on the ssh hosts; never in a cloud. A failed run raises.

    With `cache`, a task whose code, source and inputs are those of an earlier run is not run.
    """
    return run_here(pipeline, checked_config(config), parameters, cache, None)


def run_here(
    pipeline: Any,
    config: Config,
    parameters: Mapping[str, Any] | None,
    cache: bool,
    retry_of: str | None,
) -> RunResult:
    from trainpool.orchestrator.digests import stock_code
    from trainpool.orchestrator.pipeline import RunOptions, run_pipeline

    loaded = load(pipeline, config)[0]
    versions.download_archives(loaded)
    code = stock_code(loaded)
    arguments = check_parameters(loaded, _given(loaded, config, parameters))
    done = rewrite(loaded, versions.for_rehearsal(loaded, config), "run", arguments)
    _warn(done.plan)
    if registering.tasks(loaded):
        from trainpool.components.registry import preflight

        registering.run_here(loaded, config, arguments, parameters or {})
        preflight.check(loaded, arguments)
    asked, secrets = request_of(pipeline, config, parameters), secrets_in(config, arguments)
    return run_pipeline(done, arguments, RunOptions(asked, code, secrets, cache, retry_of))


def submit(
    pipeline: Any, config: Source | None = None, parameters: Mapping[str, Any] | None = None
) -> Run:
    """Upload what the store lacks, and start a run on Vertex AI or Kubeflow Pipelines.

    On Vertex, `fallbacks` are tried only while the returned run's `wait` is going.
    """
    checked = checked_config(config)
    client, ready, arguments = prepared(pipeline, checked, parameters)
    asked = request_of(pipeline, checked, parameters, (ready, arguments))
    first_run.pin(ready, os.urandom(8).hex())
    git = record_commit(ready, arguments)
    run_id = client.submit(ready, arguments)
    keep_submitted(run_id, asked)
    return Run(client, run_id, falls_back=True, git=git)


def prepared(
    pipeline: Any,
    config: Source | None,
    parameters: Mapping[str, Any] | None,
    check: Callable[[Client, Pipeline, dict[str, Any]], None] | None = None,
) -> tuple[Client, Pipeline, dict[str, Any]]:
    """Rewrite for the platform, and upload. `check` may refuse before anything is uploaded."""
    checked = checked_config(config)
    loaded = load(pipeline, checked)[0]
    arguments = check_parameters(loaded, _given(loaded, checked, parameters))
    if isinstance(loaded, Version):
        # An empty default is final now.
        done = versions.checked(loaded, checked, {**defaults_of(loaded.spec["root"]), **arguments})
    else:
        done = rewrite(loaded, checked, "submit", arguments)
    client = _client_for(done, arguments, starts=True)
    client.check(loaded)
    if registering.tasks(loaded):
        from trainpool.components.registry import preflight

        preflight.check(loaded, arguments, is_local=False)
    if check:
        check(client, loaded, arguments)
    try:
        if isinstance(loaded, Version):
            versions.warn_of_lost_archives(done)
        else:
            uploads.upload_archives(done)
    except Refused as refusal:
        # Nobody asked for the default store, and a run with little code does not need it.
        is_named = merged(checked, "store")
        if is_named or not carry_instead(loaded, done.routes, done.target.traits):
            raise
        _LOG.warning("%s The code is small enough to be carried in the pipeline instead.", refusal)
    uploads.upload_data(done, arguments)
    if isinstance(loaded, Version):
        configured = {n: value for n, value in arguments.items() if n not in (parameters or {})}
        versions.tell_of_changes(loaded, configured)
    return client, loaded, arguments


def publish(
    pipeline: Any,
    version: str,
    config: Source | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Published:
    """Upload what the store lacks, and make a version in KFP or Artifact Registry.

    The config's parameters, and `parameters` above them, become its defaults. A version that
    exists is left as it is: with the same contents that is a success, and with others an error.
    """
    versions.check_version(version)
    checked = checked_config(config)
    loaded = load(pipeline, checked)[0]
    versions.check_name(loaded.name, loaded.origin)
    defaults = converted(loaded, _given(loaded, checked, parameters))
    done = rewrite(loaded, checked, "publish", defaults)
    if done.target.is_cloud:
        versions.refuse_local_paths(done, defaults)
    client = _client_for(done, defaults, starts=False)
    kept = client.versions()
    kept.complete(loaded)
    client.check(loaded)
    if found := kept.find(loaded.name, version):
        trial, values = Pipeline(copy.deepcopy(loaded.spec), loaded.platform), dict(defaults)
        uploads.upload_data(replace(done, pipeline=trial), values, sends=False)
        _set_defaults(trial, values)
        versions.refuse_other(found, trial)
    # Also for a version that exists, whose archives may have been deleted.
    uploads.upload_archives(done)
    uploads.upload_data(done, defaults)
    _set_defaults(loaded, defaults)
    record_commit(loaded, defaults)
    created = not found and kept.add(loaded, version)
    if not (found := found or kept.find(loaded.name, version)):
        raise TrainpoolError(
            f"{kept.place} took {loaded.name}@{version}, and does not list it. Give the same "
            "command again."
        )
    # Another publisher may have come first.
    versions.refuse_other(found, loaded)
    return Published(loaded.name, version, found.url, created)


def _client_for(done: Rewrite, arguments: dict[str, Any], starts: bool) -> Client:
    """Once what can be said without the platform has been said."""
    client = done.target.client()
    done.refuse_leaks()
    done.plan.notes.extend(local_paths.warnings(done, arguments, uploads=True))
    done.plan.notes.extend(tracking_uri.warnings(done, arguments, starts))
    _warn(done.plan)
    return client


def upload(pipeline: Any, config: Source | None = None) -> UploadResult:
    """Send the stored archives of a compiled pipeline, where the store lacks them."""
    checked = checked_config(config)
    return uploads.upload_archives(rewrite(load(pipeline, checked)[0], checked))


def distribute(component: Any, config: Source | None = None) -> Any:
    """Return a component or pipeline with the same inputs and outputs, for the stock compiler."""
    from trainpool.compiler import distribute

    result, done = distribute.distribute(component, checked_config(config))
    if done:
        done.refuse_leaks()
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


def checked_config(config: Source | None) -> Config:
    return load_config() if config is None else load_config(config)


def load(pipeline: Any, config: Config) -> tuple[Pipeline, Callable[[], str]]:
    """A pipeline's file can import from `source` too, with nothing installed."""
    if named := versions.named_by(pipeline):
        found = versions.fetch(*named, config)
        return found, lambda: files.dump(found)
    shared = merged(config, "distributed_training").get(("distributed_training", "source"))
    source = shared or merged(config, "steps").get(("steps", "*", "source"))
    if source and isinstance(source.value, str):
        folder = path_from(source.place, source.value).resolve()
        roots = [folder, folder / "src"]
        if (folder / "__init__.py").exists():
            roots.append(folder.parent)
        sys.path += [str(root) for root in roots if root.is_dir() and str(root) not in sys.path]
    with component.loaded_by_trainpool():
        loaded = loading.load(pipeline)
    add_parameters(loaded[0], config)
    return loaded


def _compiled(pipeline: Pipeline, config: Config, given: Mapping[str, Any] | None) -> Rewrite:
    """Most parameters serve only the warnings here, so a missing or wrong one is no error."""
    known: dict[str, Any] = {}
    wrong: dict[str, InputError] = {}
    values = {path[1]: setting.value for path, setting in merged(config, "parameters").items()}
    for name, value in {**values, **(given or {})}.items():
        try:
            if not isinstance(value, Unresolved):
                known |= converted(pipeline, {name: (value, "parameters")})
        except InputError as error:
            wrong[name] = error
    if isinstance(pipeline, Version):
        done = versions.checked(pipeline, config, known)
    else:
        done = rewrite(pipeline, config, "compile", known)
    counts = {task.workers_parameter for task in done.plan.tasks} - {None}
    # The plan's size would be wrong, and any name that was typed may be a misspelt count.
    for name in (name for name in wrong if name in counts or (counts and name in (given or {}))):
        raise wrong[name]
    done.plan.notes.extend(local_paths.warnings(done, known, uploads=False))
    done.plan.notes.extend(tracking_uri.warnings(done, known, starts=False))
    return done


def _set_defaults(pipeline: Pipeline, values: Mapping[str, Any]) -> bool:
    """Whether any is new."""
    new = {n: v for n, v in values.items() if pipeline.inputs[n].get("defaultValue") != v}
    for name, value in new.items():
        pipeline.inputs[name] |= {"defaultValue": value, "isOptional": True}
    if new and pipeline.header:
        description = pipeline.spec["pipelineInfo"].get("description", "")
        pipeline.header = loading.header_of(pipeline.spec, description)
    return bool(new)


def _given(
    pipeline: Pipeline, config: Config, given: Mapping[str, Any] | None
) -> dict[str, tuple[Any, str]]:
    """Each value with its place."""
    values = {name: (value, "parameters") for name, value in (given or {}).items()}
    for (_, name), setting in merged(config, "parameters").items():
        versions.check_parameter(pipeline, setting)
        if name not in values and not versions.has_copy(pipeline, name, setting.value):
            values[name] = (needed(setting), f"{setting.place}: parameters")
    return values


def _warn(plan: Plan) -> None:
    for note in plan.notes:
        _LOG.warning("%s", note)
    for task in plan.tasks:
        for note in task.notes:
            _LOG.info("%s: %s", task.name, note)
        for warning in task.warnings:
            _LOG.warning("%s: %s", task.name, warning)
