"""Turn a compiled Vertex job into the commands and variables that Vertex would start."""

import json
import secrets

from trainpool.runtime.group.supervisor import Command
from trainpool.targets.containers import expand_env
from trainpool.targets.execution import Execution
from trainpool.targets.vertex import rehearsal_gcs


def replicas(execution: Execution, address: str) -> list[Command]:
    words, base = execution.command.arguments, execution.command.env
    job = json.loads(words[words.index("--payload") + 1])["job_spec"]
    pools = job["worker_pool_specs"]
    count = sum(pool["replica_count"] for pool in pools)
    # With one replica, Vertex calls it the chief and sets no rank variables.
    names = ["chief"] if count == 1 else [f"workerpool{n}" for n in range(len(pools))]
    cluster = {name: [address] * p["replica_count"] for name, p in zip(names, pools, strict=True)}
    shared = {**base, "CLOUD_ML_JOB_ID": str(secrets.randbits(63)), "CLOUD_ML_PROJECT_ID": "0"}
    if prefix := job.get("base_output_directory", {}).get("output_uri_prefix"):
        folder = prefix.rstrip("/")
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
    return rehearsal_gcs.with_output_directory(commands, prefix, execution) if prefix else commands
