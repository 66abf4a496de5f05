"""Load a model as `finetune` does with FSDP, and print what that added to this rank's peak."""

import re
import sys
from pathlib import Path

from trainpool.components import finetune
from trainpool.components.llm.model import trainee
from trainpool.components.llm.model.base_model import Base
from trainpool.components.training.process_group import joined
from trainpool.components.training.recipe import Recipe


def resident(kind: str) -> float:
    """In GiB, with the pages of files that are mapped."""
    return int(re.findall(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


inputs = {name: spec.default for name, spec in finetune.component_spec.inputs.items()}
inputs |= {"base_model": sys.argv[1], "strategy": "fsdp"}
with joined() as group:
    base, recipe = Base(sys.argv[1]), Recipe.from_inputs(inputs)
    trainee.check(base, inputs, recipe)
    before = resident("VmRSS")
    own = trainee.Trainee(base, inputs, recipe, group)
    own.spread(own.trained, "fsdp", group)
    print("peak:", resident("VmHWM"))
    print("added:", resident("VmHWM") - before)
