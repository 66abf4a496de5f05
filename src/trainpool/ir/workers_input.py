"""Lead the pipeline input that counts a task's workers to that task, at any depth."""

import re

from trainpool.ir.archives import CHECK_STEP, Carrier, can_take_inputs
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.runtime.specs.task import MOST_WORKERS, WORKERS

_INTEGER = {"parameterType": "NUMBER_INTEGER"}
# kfp.local refuses a command that lacks the name in the comment.
_CHECK = f"""\
import sys # kfp.dsl.executor_main
name,least,value=sys.argv[1:]
if not(float(value).is_integer() and int(least)<=float(value)<={MOST_WORKERS}):
 wanted='a whole number from %s to {MOST_WORKERS:,}'%least
 sys.exit('the parameter %s takes %s, not %s.'%(name,wanted,value))
"""


def connect(task: Task, name: str) -> list[Json]:
    """Return the specs of the tasks at the top that are this task, or hold it."""
    through = f"{WORKERS}-{name}"
    task.define("input", "parameters", WORKERS, dict(_INTEGER))

    def lead(dag: Json, source: str) -> list[Json]:
        holders = []
        for spec in dag["dag"].get("tasks", {}).values():
            held = Task(task.pipeline, "", spec, None)
            if spec is task.spec:
                held.bind("parameters", WORKERS, {"componentInputParameter": source})
            elif held.is_dag and lead(held.component, through):
                held.define("input", "parameters", through, dict(_INTEGER))
                held.bind("parameters", through, {"componentInputParameter": source})
            else:
                continue
            holders.append(spec)
        return holders

    return lead(task.pipeline.spec["root"], name)


def check_first(
    pipeline: Pipeline, holders: list[Json], name: str, least: int, carrier: Carrier
) -> None:
    """Add a step that refuses a wrong value, where no other runs before machines are asked for."""
    step = CHECK_STEP + re.sub("_+", "-", name.lower()).rstrip("-")
    waiting = [spec for spec in holders if can_take_inputs(spec)]
    for spec in waiting:
        spec["dependentTasks"] = sorted({*spec.get("dependentTasks", []), step})
    if not waiting:
        return
    executor = carrier.executor(_CHECK, name, str(least), "{{$.inputs.parameters['value']}}")
    task = pipeline.add_step(step, executor)
    pipeline.spec["root"]["dag"]["tasks"][step] = task.spec
    task.spec["cachingOptions"] = {"enableCache": True}
    task.define("input", "parameters", "value", dict(_INTEGER))
    task.bind("parameters", "value", {"componentInputParameter": name})
