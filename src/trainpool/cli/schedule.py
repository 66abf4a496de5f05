"""`trainpool schedule`: run a pipeline at the times of a crontab line."""

from typing import Any

import click

import trainpool
from trainpool.cli.options import Options, declare

_CREATE = 'schedule create pipeline.py --cron "0 3 * * *" --timezone Europe/Paris -c vertex.yaml'


@declare(_CREATE, "pipeline", takes_params=True)
@click.option("--cron", required=True, metavar="LINE", help="Five fields, as in a crontab.")
@click.option("--timezone", metavar="ZONE", help="Such as Europe/Paris. Default: the platform's.")
@click.option("--allow-overlap", is_flag=True, help="Start a run while the last one goes on.")
@click.option("--catch-up", is_flag=True, help="Make up the runs that were missed.")
@click.option("--cache", is_flag=True, help="Skip the tasks whose inputs are unchanged.")
def create(options: Options, pipeline: str, cron: str, **flags: Any) -> None:
    """Schedule the pipeline as it is now. For local and ssh, print a crontab line.

    PIPELINE may also be NAME@VERSION, from `trainpool publish`.
    """
    config, parameters = options.config(), options.parameters()
    made = trainpool.create_schedule(pipeline, cron, config, parameters, **flags)
    options.show(made)
    if made.state == "paused":
        resume = options.command("schedule", "resume", made.id)
        click.echo(f"It was there already, and is paused. To start it: {resume}", err=True)


@declare("schedule list -c vertex.yaml")
def list_(options: Options) -> None:
    """List the schedules, each with its next time."""
    options.show(trainpool.list_schedules(options.config()))


@declare("schedule pause ID -c vertex.yaml", "id")
def pause(options: Options, id: str) -> None:
    """Start no more runs. Those that have started go on."""
    options.show(trainpool.pause_schedule(id, options.config()))


@declare("schedule resume ID -c vertex.yaml", "id")
def resume(options: Options, id: str) -> None:
    """Start runs again."""
    options.show(trainpool.resume_schedule(id, options.config()))


@declare("schedule delete ID -c vertex.yaml", "id")
def delete(options: Options, id: str) -> None:
    """Remove a schedule. On Kubeflow, that may end its runs too."""
    options.show(trainpool.delete_schedule(id, options.config()))


@click.group(
    commands=[create, list_, pause, resume, delete], epilog=f"\b\nExample:\n  trainpool {_CREATE}"
)
def schedule() -> None:
    """Run a pipeline at set times, on Vertex AI or Kubeflow."""
