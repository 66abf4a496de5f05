"""Say where one of PyTorch's own images, such as the default one, cannot run a task."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trainpool.ir.pipeline import Task
from trainpool.planning import machines
from trainpool.runtime.step.install import split_prelude
from trainpool.runtime.variables import PIP_OVERRIDE

# Google's, the registry's or PyTorch's own image can take its place through `image`.
TORCH_IMAGE = "pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime"
_IMAGE = re.compile(r"(?:^|/)pytorch/pytorch:(\d{1,3})\.(\d{1,3})[.\d]*-cuda(\d{1,3})\.(\d{1,3})")


def for_gpus(image: str, accelerators: Iterable[str | None]) -> str:
    """The build of the default image that runs on them. That for CUDA 13 needs a newer driver."""
    generations = {machines.table()["generations"].get(name) for name in accelerators}
    is_new = image == TORCH_IMAGE and "blackwell" in generations
    return image.replace("cuda12.6", "cuda13.0") if is_new else image


def hardware_warnings(image: str, machine_type: str | None, accelerator: str | None) -> list[str]:
    if not (found := _IMAGE.search(image)):
        return []
    torch, cuda = (int(found[1]), int(found[2])), (int(found[3]), int(found[4]))
    if machines.has_trait(machine_type, "arm") or accelerator == "NVIDIA_GB200":
        return [
            f"{machine_type or accelerator} has Arm CPUs, and {image} is built for x86-64 only, "
            "so it cannot start there. Use an image built for arm64, or another machine."
        ]
    generation = machines.table()["generations"].get(accelerator)
    # From PyTorch's release notes. Only some of its builds for CUDA 12.8 and 12.9 kept Volta.
    keeps_volta = cuda < (13, 0) and (2, 8) <= torch < (2, 11)
    is_dropped = generation == "pascal" or (generation == "volta" and not keeps_volta)
    if (is_dropped and cuda >= (12, 8)) or (generation == "blackwell" and cuda < (12, 8)):
        return [
            f"the torch in {image} cannot run on {accelerator}. Use another GPU, or an image such "
            f"as pytorch/pytorch:2.13.0-cuda{'12.6' if is_dropped else '13.0'}-cudnn9-runtime."
        ]
    return []


def unselected_notes(task: Task) -> list[str]:
    """Such a task stays as KFP compiled it."""
    image = str(task.container.get("image", ""))
    if not (found := _IMAGE.search(image)):
        return []
    asked = task.container.get("resources", {}).get("accelerator", {})
    accelerator = machines.accelerator_name(asked.get("resourceType") or asked.get("type") or "")
    notes = hardware_warnings(image, None, accelerator)
    prelude = split_prelude(task.command)[0]
    is_managed = (int(found[1]), int(found[2])) >= (2, 10)
    if is_managed and prelude and PIP_OVERRIDE not in prelude and PIP_OVERRIDE not in task.env:
        notes.append(
            f"{image} refuses KFP's pip install (PEP 668). Select the task, or call "
            f'.set_env_variable("{PIP_OVERRIDE}", "1") on it.'
        )
    return [f"{task.path}: {note}" for note in notes]
