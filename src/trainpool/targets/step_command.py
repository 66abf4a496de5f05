"""The parts of the command that starts a selected task on a replica."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trainpool.runtime.specs.task import pack, unpack


class StepCommand(NamedTuple):
    # As `containers.boot` gives it.
    boot: list[str]
    spec: str
    executor_input: str

    @classmethod
    def of(cls, words: Sequence[str]) -> "StepCommand":
        *boot, spec, executor_input = words
        return cls(boot, spec, executor_input)

    def edited(self, edit: Callable[[dict[str, Any]], None]) -> list[str]:
        """The spec is plain data here: the runtime that reads it may be of an earlier release."""
        spec = unpack(self.spec)
        edit(spec)
        return [*self.boot, pack(spec), self.executor_input]
