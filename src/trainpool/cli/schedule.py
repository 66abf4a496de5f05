"""`trainpool schedule`: run a pipeline at the times of a crontab line."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import click

from trainpool.cli.options import Options, shared_options

if TYPE_CHECKING:
    from trainpool.results import Schedule, ScheduleList


def _example(words: str) -> str:
    return f"\b\nExample:\n  trainpool schedule {words} -c vertex.yaml"


_CREATE = _example('create pipeline.py --cron "0 3 * * *" --timezone Europe/Paris')


@click.group(epilog=_CREATE)
def schedule() -> None:
    """Run a pipeline at set times, on Vertex AI or Kubeflow."""


@schedule.command(epilog=_CREATE)
@click.argument("pipeline", type=click.Path())
@click.option("--cron", required=True, metavar="LINE", help="Five fields, as in a crontab.")
@click.option("--timezone", metavar="ZONE", help="Such as Europe/Paris. Default: the platform's.")
@click.option("--allow-overlap", is_flag=True, help="Start a run while the last one goes on.")
@click.option("--catch-up", is_flag=True, help="Make up the runs that were missed.")
@click.option("--cache", is_flag=True, help="Skip the tasks whose inputs are unchanged.")
@shared_options
def create(
    options: Options,
    pipeline: str,
    cron: str,
    timezone: str | None,
    allow_overlap: bool,
    catch_up: bool,
    cache: bool,
) -> None:
    """Schedule the pipeline as it is now. For local and ssh, print a crontab line."""
    from trainpool.api import schedules

    config, parameters = options.config(), options.parameters()
    try:
        made = schedules.create_schedule(
            pipeline, cron, config, parameters, timezone, allow_overlap, catch_up, cache
        )
    except schedules.NoScheduler as refusal:
        flags = [("-c", name) for name in options.files]
        flags += [("--set", override) for override in options.overrides]
        flags += [("--target", options.target)] if options.target else []
        flags += [("--param", param) for param in options.params]
        arguments = [pipeline, *(word for flag in flags for word in flag), *["--cache"] * cache]
        raise refusal.with_line(arguments, allow_overlap, catch_up) from None
    _show(options, made)
    if made.state == "paused":
        resume = options.command("schedule", "resume", made.id)
        click.echo(f"It was there already, and is paused. To start it: {resume}", err=True)


@schedule.command("list", epilog=_example("list"))
@shared_options
def list_(options: Options) -> None:
    """List the schedules, each with its next time."""
    from trainpool.api import schedules

    _note_unused_parameters(options)
    _show_all(options, schedules.list_schedules(options.config()))


@schedule.command(epilog=_example("pause ID"))
@click.argument("id")
@shared_options
def pause(options: Options, id: str) -> None:
    """Start no more runs. Those that have started go on."""
    from trainpool.api import schedules

    _note_unused_parameters(options)
    _show(options, schedules.pause_schedule(id, options.config()))


@schedule.command(epilog=_example("resume ID"))
@click.argument("id")
@shared_options
def resume(options: Options, id: str) -> None:
    """Start runs again."""
    from trainpool.api import schedules

    _note_unused_parameters(options)
    _show(options, schedules.resume_schedule(id, options.config()))


@schedule.command(epilog=_example("delete ID"))
@click.argument("id")
@shared_options
def delete(options: Options, id: str) -> None:
    """Remove a schedule. On Kubeflow, that may end its runs too."""
    from trainpool.api import schedules

    _note_unused_parameters(options)
    _show(options, schedules.delete_schedule(id, options.config()))


def _note_unused_parameters(options: Options) -> None:
    if options.params:
        click.echo("warning: --param applies to schedule create only, and is not used.", err=True)


def _show(options: Options, found: Schedule) -> None:
    if options.as_json:
        click.echo(json.dumps(found.to_dict(), indent=2))
        return
    click.echo(f"Schedule {found.id}: {found.state}")
    rows = [("pipeline", found.pipeline), ("cron", found.cron), ("time zone", found.timezone)]
    rows += [("" if n else "next", time) for n, time in enumerate(_next_times(found))]
    _print_columns(rows, "  ")


def _show_all(options: Options, found: ScheduleList) -> None:
    if options.as_json:
        click.echo(json.dumps(found.to_dict(), indent=2))
    elif found.schedules:
        rows = [
            (s.id, s.pipeline, s.state, s.cron, s.timezone, "".join(_next_times(s)[:1]))
            for s in found.schedules
        ]
        _print_columns([("Id", "Pipeline", "State", "Cron", "Time zone", "Next"), *rows])
    else:
        click.echo("There are no schedules.")


def _next_times(found: Schedule) -> list[str]:
    """By the clock of the schedule's own zone."""
    from trainpool.config import cron

    times = (datetime.fromisoformat(time) for time in found.next_times)
    return [f"{time.astimezone(cron.zone(found.timezone)):%a %Y-%m-%d %H:%M %Z}" for time in times]


def _print_columns(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    # Other people name schedules too, and a control character must not reach the terminal.
    cells = [[cell if cell.isprintable() else json.dumps(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        click.echo((indent + "  ".join(padded)).rstrip())
