"""The options that the commands for pipelines, runs and schedules share."""

from __future__ import annotations

import functools
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from trainpool.cli.streams import show_progress
from trainpool.config.targets import TARGETS
from trainpool.errors import InputError

if TYPE_CHECKING:
    from trainpool.config.layers import Config
    from trainpool.results import Result


@dataclass(frozen=True)
class Options:
    files: tuple[str, ...]
    overrides: tuple[str, ...]
    params: tuple[str, ...]
    target: str | None
    as_json: bool
    verbose: bool

    def config(self) -> Config:
        from trainpool.config.layers import load_config, with_overrides

        config = with_overrides(load_config(*self.files), self.overrides)
        return with_overrides(config, [f"target={self.target}"]) if self.target else config

    def parameters(self) -> dict[str, str]:
        for param in self.params:
            if "=" not in param:
                raise InputError(f"--param {param}: expected name=value, such as epochs=20.")
        return dict(param.split("=", 1) for param in self.params)

    def command(self, *words: str) -> str:
        """Another command, with the options that make it reach the same platform."""
        flags = [("-c", name) for name in self.files] + [("--set", o) for o in self.overrides]
        flags += [("--target", self.target)] if self.target else []
        return shlex.join(["trainpool", *words, *(part for flag in flags for part in flag)])

    def show(self, result: Result) -> None:
        if self.as_json:
            click.echo(json.dumps(result.to_dict(), indent=2))
        else:
            from trainpool.cli import display

            display.show(result, self.verbose)


_DECLARED = [
    click.option(
        "-c",
        "--config",
        "files",
        multiple=True,
        type=click.Path(),
        help="A config file; later ones win. Default: trainpool.yaml, if present.",
    ),
    click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a key."),
    click.option(
        "--param", "params", multiple=True, metavar="NAME=VALUE", help="A pipeline input."
    ),
    click.option(
        "--target",
        type=click.Choice(TARGETS, case_sensitive=False),
        help="Override the config's target.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    click.option("-v", "--verbose", is_flag=True, help="Also show what is done, or each file."),
]
_ARGUMENTS = {
    "pipeline": "PIPELINE is file.py, file.py:function, package.module:function or compiled YAML.",
    "run": "RUN is a run's id, or `last`.",
}
_UNUSED = "warning: --param applies to commands that plan or start runs, and is not used."


def declare(
    example: str, argument: str = "", takes_params: bool = False
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command of a function, which is given the `Options` and then its own flags."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def call(**given: Any) -> None:
            options = Options(**{name: given.pop(name) for name in Options.__dataclass_fields__})
            show_progress(options.verbose)
            if not takes_params and options.parameters():
                click.echo(_UNUSED, err=True)
            function(options, **given)

        for option in reversed(_DECLARED):
            option(call)
        if argument:
            # As a path, so that the shell completes it.
            click.argument(argument, type=click.Path() if argument == "pipeline" else str)(call)
        epilog = f"{_ARGUMENTS.get(argument, '')}\n\n\b\nExample:\n  trainpool {example}"
        return click.command(function.__name__.rstrip("_"), epilog=epilog)(call)

    return decorate
