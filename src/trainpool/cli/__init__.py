"""The `trainpool` command: arguments and display only.

A command calls its twin in `trainpool`, which is imported only then. So `--help` and `launch`
start at once.
"""

import errno
import gc
import os
import sys

import click

from trainpool import __version__
from trainpool.cli import launch
from trainpool.cli.streams import outlive_readers, plain
from trainpool.errors import TrainpoolError


class _Commands(click.Group):
    """`launch` does not wait for the other commands to be imported."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            self.list_commands(ctx)
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        from trainpool.cli import init, pipelines, preview, runs, schedule

        single = init.init, schedule.schedule, preview.preview
        for command in (*single, *pipelines.COMMANDS, *runs.COMMANDS):
            self.add_command(command)
        return super().list_commands(ctx)


@click.group(
    cls=_Commands,
    commands=[launch.launch],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  trainpool init && trainpool run pipeline.py\n\n"
    '\b\nShell completion (also zsh, fish):\n  eval "$(_TRAINPOOL_COMPLETE=bash_source trainpool)"',
)
@click.version_option(__version__, prog_name="trainpool")
def cli() -> None:
    """Take a KFP training step from one machine to many with one config key."""


def _on_dropped(dropped: "sys.UnraisableHookArgs") -> None:
    """A Ctrl-C that comes during an import's callback would be printed, and then forgotten."""
    if dropped.exc_type is KeyboardInterrupt:
        os._exit(130)
    sys.__unraisablehook__(dropped)


def main() -> None:
    sys.unraisablehook = _on_dropped
    # Importing kfp makes many lasting objects, which the collector would walk again and again.
    gc.set_threshold(100_000)
    outlive_readers()
    try:
        sys.exit(cli.main(prog_name="trainpool", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except TrainpoolError as error:
        click.echo(plain(f"error: {error}"), err=True)
        sys.exit(error.exit_code)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) and "temporary dir" not in str(error):
            raise
        click.echo(
            plain(f"error: {error}. Free some space, or set TMPDIR to another disk."), err=True
        )
        sys.exit(1)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)
    finally:
        gc.freeze()
