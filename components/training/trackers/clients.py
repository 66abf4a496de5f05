"""TensorBoard, MLflow and Weights & Biases, for `tracker_process.py`.

Each is a generator. It first yields where the run is, and the last step that the run has of each
name. It is then sent lists of (name, value, step), and at last the status.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Generator
from os import environ as env
from pathlib import Path
from typing import Any

Tracker = Generator[Any, Any, None]


def to_tensorboard(run: Any) -> Tracker:
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    given = env.get("AIP_TENSORBOARD_LOG_DIR") or env.get("TENSORBOARD_LOGGING_DIR")
    top = re.sub("^gs://", "/gcs/", given or run["path"] + "/tensorboard")
    if "://" in top or (top.startswith("/gcs/") and not os.path.isdir("/gcs")):
        raise OSError(f"{given} is not mounted here. Name a folder")
    folder = Path(top, run["run"])
    folder.mkdir(parents=True, exist_ok=True)
    files = sorted(folder.glob("events.*"))
    old = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    last = {value.tag: event.step for event in old for value in event.summary.value}
    path = folder / f"events.out.tfevents.{time.time():.6f}"

    def write(*events: Any) -> None:
        # A file on /gcs shows only what it had when it was closed.
        with open(path, "ab") as file:
            for event in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())

    write({"file_version": "brain.Event:2"}, {"summary": hparams_pb(run["settings"])})
    points = yield f"tensorboard --logdir {given or run['uri'] + '/tensorboard'}", last
    while isinstance(points, list):
        scalars = (({"tag": name, "simple_value": value}, step) for name, value, step in points)
        write(*({"step": step, "summary": {"value": [scalar]}} for scalar, step in scalars))
        points = yield None
    yield None


def to_mlflow(run: Any) -> Tracker:
    if not env.get("MLFLOW_TRACKING_URI"):
        raise OSError("MLFLOW_TRACKING_URI is not set. Set it under `env` in the config")
    # MLflow's own patience is minutes, and we try again later anyway.
    env.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    env.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client: Any = MlflowClient()
    tag, prefix = "trainpool.run", ""
    if given := env.get("MLFLOW_RUN_ID"):
        # KFP logs the inputs there too, and a parameter cannot be given twice in two spellings.
        found, prefix = client.get_run(given), "trainer."
    else:
        name = env.get("MLFLOW_EXPERIMENT_NAME")
        place = env.get("MLFLOW_EXPERIMENT_ID", "0")
        if name and not client.get_experiment_by_name(name):
            try:
                client.create_experiment(name)
            except Exception:  # Another iteration of a sweep may have been faster.
                if not client.get_experiment_by_name(name):
                    raise
        place = client.get_experiment_by_name(name).experiment_id if name else place
        same = client.search_runs([place], f"tags.`{tag}` = '{run['run']}'")
        found = same[0] if same else client.create_run(place, None, {tag: run["run"]}, run["run"])
    key, data = found.info.run_id, found.data
    names = data.metrics if data.tags.get(tag) == run["run"] else []
    last = {n: max(old.step for old in client.get_metric_history(key, n)) for n in names}
    client.set_tag(key, tag, run["run"])
    client.update_run(key, "RUNNING")
    settings = [Param(prefix + name, str(value)) for name, value in run["settings"].items()]
    client.log_batch(key, params=[each for each in settings if each.key not in data.params])
    points = yield f"run {key} at {env['MLFLOW_TRACKING_URI']}", last
    while isinstance(points, list):
        now = int(time.time() * 1000)
        client.log_batch(key, [Metric(name, value, now, step) for name, value, step in points])
        points = yield None
    client.set_terminated(key, points)
    yield None


def to_wandb(run: Any) -> Tracker:
    offline = env.get("WANDB_MODE") in ("offline", "dryrun")
    env.setdefault("WANDB_DIR", run["path"] if offline else run["scratch"])
    env.setdefault("WANDB_PROJECT", "trainpool")
    env.setdefault("WANDB_RUN_ID", run["run"])
    env.setdefault("WANDB_INIT_TIMEOUT", "30")
    os.makedirs(env["WANDB_DIR"], exist_ok=True)
    import wandb

    # Links would not survive the copying of an output.
    own: Any = wandb.init(resume="allow", settings=wandb.Settings(symlink=False, console="off"))
    own.config.update(run["settings"], allow_val_change=True)
    # It drops the steps that a resumed run already has by itself.
    points = yield own.url or f"wandb sync {own.dir[:-6].replace(run['path'], run['uri'])}", {}
    while isinstance(points, list):
        for name, value, step in points:
            if "/" in name:
                own.summary.update({name: value})
            else:
                own.log({name: value}, step)
        points = yield None
    own.finish(int(points != "FINISHED"))
    yield None
