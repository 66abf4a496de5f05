"""Put a task's command under the runtime. Every target's rewrite starts from here."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainpool.config.values import memory_bytes
from trainpool.ir.archives import Carrier, can_take_inputs
from trainpool.ir.pipeline import Json, Task
from trainpool.packaging.archive import Archive
from trainpool.packaging.bootstrap import boot_command, runtime_archive
from trainpool.planning.decision import Decision
from trainpool.results import Pool
from trainpool.runtime.specs.task import HIDDEN, LOOP_ITEM, NO_LAUNCHER, WORKERS, Policy, TaskSpec
from trainpool.runtime.step.placeholders import RUN_LEVEL
from trainpool.targets.step_command import StepCommand

EXECUTOR_INPUT = "{{$}}"
SMALL_IMAGE = "python:3.11-slim"


def make_spec(decision: Decision, preemptible: bool = False, **fields: Any) -> TaskSpec:
    """Also gives the task the hidden inputs that the runtime will look for."""
    task, settings = decision.task, decision.settings
    # The platforms drop an empty variable, and splice a placeholder into JSON unescaped.
    templates = {name: value for name, value in task.env.items() if not value or "{{$" in value}
    for name in sorted(set(RUN_LEVEL.findall(" ".join([*task.command, *templates.values()])))):
        task.give(HIDDEN + name.replace("_", "-"), f"{{{{$.{name}}}}}")
    if settings.checkpoint_dir:
        task.pipeline.pass_loop_items(task, LOOP_ITEM)
    policy = Policy(
        launcher=settings.launcher,
        max_restarts=settings.max_restarts,
        join_timeout_s=settings.join_timeout,
        hang_timeout_s=settings.hang_timeout,
        timeout_s=settings.timeout,
        grace_period_s=settings.grace_period,
        preemptible=preemptible,
        independent_ranks=settings.independent_ranks,
        prices=[pool.price or 0 for pool in decision.pools] if decision.currency else None,
        currency=decision.currency or "",
        max_cost=settings.max_cost,
    )
    integers = [n for n, d in task.inputs.items() if d.get("parameterType") == "NUMBER_INTEGER"]
    return TaskSpec(
        task=task.name,
        path=task.path,
        command=decision.command,
        nprocs=decision.nprocs,
        policy=policy,
        env=settings.env,
        env_templates=templates,
        secret_env=settings.secret_env,
        checkpoint_dir=settings.checkpoint_dir,
        # The runtime refuses a fraction of a worker, and so must not round it first.
        integer_inputs=sorted(name for name in integers if name != WORKERS),
        archives=decision.refs,
        workers=decision.workers.parameter if decision.workers else None,
        **fields,
    )


def interpreter(task: Task) -> str:
    """A command that starts with a Python names the one that has torch."""
    first = task.command[0]
    return first if re.fullmatch(r"python(3[.\d]*)?", os.path.basename(first)) else "python3"


def small_runtime() -> Archive:
    """For the tasks under `steps`, on every target."""
    return runtime_archive("alone")


def boot(task: Task, python: str, entry: str, runtime: Archive) -> list[str]:
    if can_take_inputs(task.spec):
        return boot_command(python, entry, runtime, inline=False)
    return boot_command(python, entry, runtime.dense, inline=True)


def size_remedy(task: Task | None = None) -> str:
    """Without a task, for one that has its archives as inputs."""
    if task is None or can_take_inputs(task.spec):
        return "Shorten its variables, or put their text in a file in `source`."
    return (
        "A task that runs whether or not others fail has its code in its command. Call it in a "
        "@dsl.pipeline of its own, and give that to dsl.ExitHandler or ignore_upstream_failure."
    )


def carrier(task: Task, decision: Decision | None) -> Carrier:
    """A small image, unless the task's shows that Docker Hub may be out of reach."""
    image = decision.image if decision else task.container["image"]
    if "{{$" not in image and re.match(r"(?!docker\.io/)([^/]*[.:][^/]*|localhost)/", image):
        return Carrier(image, interpreter(task), {})
    return Carrier(SMALL_IMAGE, "python3", {})


def container_env(decision: Decision) -> list[dict[str, str]]:
    """For people and for the platform. The exact values travel in the spec."""
    settings = decision.settings
    own = {name: value for name, value in decision.task.env.items() if "{{$" not in value}
    # Kubernetes and Vertex expand $(NAME) in a value, and take $$ for $.
    env = {**own, **{name: value.replace("$", "$$") for name, value in settings.env.items()}}
    return [
        {"name": name, "value": value}
        for name, value in env.items()
        if value and name not in settings.secret_env
    ]


def step_container(decision: Decision, spec: TaskSpec, runtime: Archive) -> Json:
    """The task's own container, with the runtime around its command."""
    task, entry = decision.task, "step"
    if spec.policy.launcher == NO_LAUNCHER:
        entry, runtime = "alone", small_runtime()
    command = [*boot(task, interpreter(task), entry, runtime), spec.encode()]
    if any("kfp.dsl.executor_main" in part for part in task.command):
        # kfp.local takes a command without this name for a container component, and refuses it.
        command[2] += "#kfp.dsl.executor_main\n"
    return {
        **task.container,
        "image": decision.image,
        "command": command,
        "args": [EXECUTOR_INPUT],
        "env": container_env(decision),
    }


def bare_container(decision: Decision) -> Json:
    """The task's own, with the config's image and variables."""
    container, env = decision.task.container, {**decision.task.env, **decision.settings.env}
    entries = [{"name": name, "value": value} for name, value in env.items()]
    return {**container, "image": decision.image, "env": entries}


def with_nprocs(container: Json, nprocs: list[int], has_parameter: bool) -> Json:
    """A compiled container, whose runtime expects these processes on each replica."""

    def resize(spec: dict[str, Any]) -> None:
        spec["nprocs"] = nprocs
        if not has_parameter:
            spec.pop("workers", None)

    *command, _ = StepCommand.of([*container["command"], *container["args"]]).edited(resize)
    return {**container, "command": command}


def with_resources(container: Json, pool: Pool) -> Json:
    """Set limits in both of KFP's spellings, since backends differ in which they read."""
    cpu, memory = pool.cpu, pool.memory
    resources = {k: v for k, v in container.get("resources", {}).items() if k != "accelerator"}
    limits = {
        "Cpu": cpu and (f"{cpu:g}", cpu),
        "Memory": memory and (memory, memory_bytes(memory) / 1e9),
    }
    for name, limit in limits.items():
        if limit:
            old = name.lower()
            resources[f"resource{name}Limit"], resources[f"{old}Limit"] = limit
            # A request above its limit is refused; one from a parameter cannot be compared.
            if resources.get(f"{old}Request", float("inf")) > limit[1]:
                resources.pop(f"{old}Request", None)
                resources.pop(f"resource{name}Request", None)
    if pool.accelerator_count:
        count = str(pool.accelerator_count)
        resources["accelerator"] = {
            "type": pool.accelerator_type,
            "count": count,
            "resourceType": pool.accelerator_type,
            "resourceCount": count,
        }
    others = {key: value for key, value in container.items() if key != "resources"}
    return {**others, "resources": resources} if resources else others


def on_own_machines(decision: Decision) -> Decision:
    """A copy that notes what is ignored, where no platform provides containers or hardware."""
    decision, ignored = decision.copy(), []
    pools = decision.pools if decision.is_selected else []
    if any(p.machine_type or p.accelerator_count or p.cpu or p.memory for p in pools):
        ignored.append("the hardware")
    if decision.settings.image:
        ignored.append("the image")
    ignored += [f"kfp-kubernetes' {key}" for key in sorted(decision.task.kubernetes)]
    if ignored:
        decision.notes.append(f"ignored on this target: {', '.join(ignored)}")
    return decision


def expand_env(entries: Sequence[Mapping[str, str]], base: Mapping[str, str]) -> dict[str, str]:
    """`$(NAME)` is an earlier variable's value, and `$$` is `$`."""
    env: dict[str, str] = {}

    def value_of(found: re.Match[str]) -> str:
        return env.get(found[1], base.get(found[1], found[0])) if found[1] else "$"

    for entry in entries:
        env[entry["name"]] = re.sub(r"\$\$|\$\((\w+)\)", value_of, entry.get("value", ""))
    return env
