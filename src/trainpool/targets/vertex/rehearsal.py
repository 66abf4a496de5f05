"""Turn a compiled Vertex job into the commands and variables that Vertex would start."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence

from trainpool.runtime.fleet import Command
from trainpool.runtime.placeholders import local_path

RUN_VALUES = {
    "pipeline_google_cloud_project_id": "rehearsal",
    "pipeline_google_cloud_location": "local",
    "pipeline_persistent_resource_id": "",
}


def replicas(
    launcher: Sequence[str], base: Mapping[str, str], address: str, gcs_root: str
) -> list[Command]:
    """`launcher` is the launcher step's command, with its placeholders resolved."""
    job = json.loads(launcher[launcher.index("--payload") + 1])["job_spec"]
    pools = job["worker_pool_specs"]
    count = sum(pool["replica_count"] for pool in pools)
    # With one replica, Vertex calls it the chief and sets no rank variables.
    names = ["chief"] if count == 1 else [f"workerpool{n}" for n in range(len(pools))]
    cluster = {name: [address] * p["replica_count"] for name, p in zip(names, pools, strict=True)}
    shared = {**base, "CLOUD_ML_JOB_ID": "0", "CLOUD_ML_PROJECT_ID": "0"}
    if prefix := job.get("base_output_directory", {}).get("output_uri_prefix"):
        folder = gcs_root + local_path(prefix).removeprefix("/gcs").rstrip("/")
        shared["AIP_MODEL_DIR"] = f"{folder}/model/"
        shared["AIP_CHECKPOINT_DIR"] = f"{folder}/checkpoints/"
        shared["AIP_TENSORBOARD_LOG_DIR"] = f"{folder}/logs/"
    commands: list[Command] = []
    for name, pool in zip(names, pools, strict=True):
        container = pool["container_spec"]
        for index in range(pool["replica_count"]):
            described = {"cluster": cluster, "environment": "cloud", "job": "{}"}
            task = {"type": name, "index": index}
            env = {**shared, "CLUSTER_SPEC": json.dumps({**described, "task": task})}
            if count > 1:
                host, _, port = address.rpartition(":")
                # These count machines, not processes.
                env.update(RANK=str(len(commands)), WORLD_SIZE=str(count))
                env.update(MASTER_ADDR=host, MASTER_PORT=port)
            env.update(expand_env(container.get("env", []), env))
            commands.append(Command([*container["command"], *container["args"]], env))
    return commands


def expand_env(entries: Sequence[Mapping[str, str]], base: Mapping[str, str]) -> dict[str, str]:
    """`$(NAME)` is an earlier variable's value, and `$$` is `$`."""
    env: dict[str, str] = {}

    def value_of(found: re.Match[str]) -> str:
        return env.get(found[1], base.get(found[1], found[0])) if found[1] else "$"

    for entry in entries:
        env[entry["name"]] = re.sub(r"\$\$|\$\((\w+)\)", value_of, entry.get("value", ""))
    return env
