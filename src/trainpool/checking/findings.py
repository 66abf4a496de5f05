"""Judge what a probe has reported, and say what to do about each thing that failed."""

import json
from collections import Counter
from collections.abc import Iterator

from trainpool.checking.pipeline import Probe
from trainpool.checking.probe import PREFIX
from trainpool.errors import listing
from trainpool.ir.pipeline import Json
from trainpool.results import Check, LogLine, RunStatus, TaskPlan, shape, size_text
from trainpool.runtime.specs.verdict import UNSHARED
from trainpool.targets.base import Target
from trainpool.targets.events import parse

_PORTS = (
    "The replicas must reach each other on any port. Check firewalls and NetworkPolicies, or set "
    "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME under `env`."
)
_SECRET_REMEDIES = {
    "kubeflow": "Create that Secret and key in the run's namespace.",
    "vertex": "Give that secret a value in Secret Manager.",
}


def findings(
    probe: Probe, plan: TaskPlan, target: Target, status: RunStatus, lines: list[LogLine]
) -> Iterator[Check]:
    """What was never reached is left out."""
    own_lines = [each for each in lines if each.task == probe.task]
    said = [each.text for each in own_lines if each.text.startswith(PREFIX)]
    own = status.tasks.get(probe.task)
    facts: Json = json.loads(said[-1].removeprefix(PREFIX)) if said else {}
    facts = (own and own.outputs.get("Output")) or facts
    errors = {each.task: each.error for each in status.executions if each.error}
    has_ended_well = bool(own and own.state == "succeeded")
    error = errors.get(probe.task) or status.error or f"the run is {status.state}."
    if not (facts or has_ended_well):
        is_supply = probe.task not in errors and errors.keys() - {probe.collect}
        # The runtime itself refuses a folder that the replicas do not share.
        events = (parse(each.text) for each in own_lines if each.rank is None)
        name = "checkpoint_dir" if any(e and e.cause == UNSHARED for e in events) else "job"
        yield Check("code" if is_supply else name, False, error)
        return
    source = " and your source" if probe.take("source") else ""
    yield Check("code", True, f"trainpool's runtime{source} arrived")
    yield Check(
        "job", True, f"a {plan.runs_as} of {shape(plan.pools)} (replicas x processes) started"
    )
    if "gpus" in facts:
        yield Check("ranks", True, f"{facts['ranks']} of {plan.world_size} reached each other")
        yield _gpus(facts["gpus"], plan, target)
        yield from _secrets(probe, facts["missing"], target)
    elif facts:
        yield Check("ranks", False, f"{error}\n{_PORTS}")
    yield from _checkpoints(probe, facts, plan)
    if "sums" in facts:
        yield _all_reduce(facts)
    elif "gpus" in facts:
        yield Check("all_reduce", False, f"{error}\n{_PORTS}")
    collect = status.tasks.get(probe.collect)
    if collect and collect.state == "succeeded":
        yield Check("output", True, "a file from each replica reached the next step")
    elif has_ended_well or "sums" in facts:
        yield Check("output", False, errors.get(probe.collect) or error)


def of_logs(
    probes: list[Probe], status: RunStatus, lines: list[LogLine], problem: str
) -> Iterator[Check]:
    """`problem` is why the log could not be read."""
    # Vertex AI lists a task only once it has come to it.
    states = [status.tasks[each.task].state for each in probes if each.task in status.tasks]
    if problem or any(line.text.startswith(PREFIX) for line in lines):
        yield Check("logs", not problem, problem or "the ranks' lines can be read")
    elif "succeeded" in states:
        remedy = "Check that the platform keeps logs, and that you may read them."
        yield Check("logs", False, f"the log has none of the ranks' lines. {remedy}")


def _gpus(seen: list[list[str]], plan: TaskPlan, target: Target) -> Check:
    wanted = [pool.accelerator_count for pool in plan.pools for _ in range(pool.replicas)]
    for replica, (names, count) in enumerate(zip(seen, wanted, strict=True)):
        if len(names) < count and target.is_cloud:
            return Check(
                "gpus",
                False,
                f"torch sees {len(names)} of the {count} GPUs of replica {replica}. Use an image "
                "whose torch is built for a CUDA version that the machine's driver supports.",
            )
    counts = Counter(name for names in seen for name in names)
    found = listing(f"{count} x {name}" for name, count in counts.items())
    return Check("gpus", True, found or "none is needed, and torch sees none")


def _secrets(probe: Probe, missing: list[list[str]], target: Target) -> Iterator[Check]:
    for name in probe.secrets:
        if lacking := [replica for replica, names in enumerate(missing) if name in names]:
            remedy = _SECRET_REMEDIES.get(target.name, f"Run: export {name}=...")
            detail = f"it is missing or empty on replica {listing(lacking, 4)}. {remedy}"
            yield Check(f"secret {name}", False, detail)
        else:
            yield Check(f"secret {name}", True, "every replica has it")


def _checkpoints(probe: Probe, facts: Json, plan: TaskPlan) -> Iterator[Check]:
    name = "checkpoint_dir"
    if probe.no_volume:
        remedy = "Name the pipeline whose task mounts it, as in: trainpool check pipeline.py"
        yield Check(name, False, f"{probe.no_volume} is on no volume of the check's job. {remedy}")
    elif problem := facts.get("checkpoint_problem"):
        yield Check(name, False, f"{problem}. Use a folder that all replicas share and may write.")
    elif "checkpoint_problem" in facts:
        yield Check(name, True, f"replica 0 read what replica {plan.replicas - 1} wrote")


def _all_reduce(facts: Json) -> Check:
    right = facts["ranks"] * (facts["ranks"] + 1) / 2
    if wrong := {value for pair in facts["sums"] for value in pair} - {right}:
        detail = f"the sum is {listing(sorted(wrong), 3)}, and should be {right:g}."
        return Check("all_reduce", False, f"{detail} Try another image, or other machines.")
    rate = f", at {size_text(facts['bytes_per_s'])}/s" if facts["ranks"] > 1 else ""
    return Check("all_reduce", True, f"the sum is right with {facts['backend']}{rate}")
