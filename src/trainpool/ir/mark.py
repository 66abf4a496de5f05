"""The mark on a rewritten executor: what it was made for, so that it is never rewritten twice."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

from trainpool.errors import InputError
from trainpool.ir.pipeline import Task
from trainpool.runtime.spec import pack, unpack

VARIABLE = "TRAINPOOL_REWRITE"
FORMAT = 1


@dataclass(frozen=True)
class Mark:
    target: str
    # The fields of the task's plan, less those that depend on where the config was.
    plan: dict[str, Any]
    tags: list[str]
    # The component's own install script, so that a local run can say what is missing.
    prelude: str | None

    def encode(self) -> str:
        fields = {"plan": self.plan, "tags": self.tags, "prelude": self.prelude}
        return f"v{FORMAT}:{self.target}:{pack(fields)}"


def read(task: Task) -> Mark | None:
    text = task.env.get(VARIABLE)
    if text is None:
        return None
    version, _, rest = text.partition(":")
    if version != f"v{FORMAT}":
        raise InputError(
            f"task {task.path} was rewritten in format {version}, and this release reads "
            f"v{FORMAT}. Upgrade trainpool, or compile the pipeline's source again."
        )
    target, _, packed = rest.partition(":")
    try:
        return Mark(target, **unpack(packed))
    except (zlib.error, ValueError, TypeError):
        raise InputError(
            f"task {task.path}: {VARIABLE} is damaged. Compile the pipeline's source again."
        ) from None
