"""The options that the pipeline commands share."""

from __future__ import annotations

import contextlib
import functools
import logging
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from trainpool.cli.streams import plain
from trainpool.config.targets import TARGETS
from trainpool.errors import InputError

if TYPE_CHECKING:
    from trainpool.config.layers import Config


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


def shared_options(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def call(**arguments: Any) -> None:
        show_progress(arguments["verbose"])
        shared = {name: arguments.pop(name) for name in Options.__dataclass_fields__}
        function(Options(**shared), **arguments)

    for option in reversed(_DECLARED):
        call = option(call)
    return call


def declare(name: str, argument: str, example: str) -> Callable[[Callable[..., None]], Any]:
    def decorate(function: Callable[..., None]) -> click.Command:
        epilog = f"\b\nExample:\n  trainpool {name} {example}"
        if argument == "pipeline":
            forms = "file.py, file.py:function, package.module:function or compiled YAML"
            epilog = f"PIPELINE is {forms}.\n\n{epilog}"
        else:
            epilog = f"RUN is a run's id, or `last`.\n\n{epilog}"
        # As a path, so that the shell completes it.
        kind = click.Path() if argument == "pipeline" else str
        with_argument = click.argument(argument, type=kind)(shared_options(function))
        return click.command(name, epilog=epilog)(with_argument)

    return decorate


def note_unused_parameters(options: Options) -> None:
    if options.parameters():
        click.echo(
            "warning: --param applies to commands that plan or start runs, and is not used.",
            err=True,
        )


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from trainpool.runs.progress import above_bars

        label = "warning: " if record.levelno >= logging.WARNING else ""
        # A closed terminal or pipe must not end the training.
        with contextlib.suppress(OSError), above_bars():
            click.echo(label + plain(record.getMessage()), err=True)


def show_progress(verbose: bool) -> None:
    log = logging.getLogger("trainpool")
    log.handlers, log.propagate = [_Progress()], False
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
