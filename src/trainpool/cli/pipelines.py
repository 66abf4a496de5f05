"""The commands that act on a pipeline."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

import trainpool
from trainpool.cli.options import Options, declare
from trainpool.errors import Interrupted, RunFailed, listing


@contextlib.contextmanager
def show_local_run(options: Options) -> Iterator[None]:
    """Around a local run, to show how far it got if it does not succeed."""
    try:
        yield
    except (RunFailed, Interrupted) as ending:
        # The iterations that did succeed are of use.
        if options.as_json or any(task.iterations for task in ending.result.tasks.values()):
            options.show(ending.result)
        if isinstance(ending, Interrupted):
            click.echo(str(ending), err=True)
        raise


@declare("plan pipeline.py -c vertex.yaml", "pipeline", takes_params=True)
@click.option("--like", metavar="RUN", help="Forecast time and cost from this finished run.")
@click.option(
    "--batch",
    type=click.Choice(["fixed", "growing"], case_sensitive=False),
    help="For --like: whether the global batch grows with the ranks.",
)
def plan(options: Options, pipeline: str, like: str | None, batch: str | None) -> None:
    """Show what each task will run as, what it costs, and what is copied to it."""
    options.show(trainpool.plan(pipeline, options.config(), options.parameters(), like, batch))


@declare("compile pipeline.py -c vertex.yaml -o pipeline.yaml", "pipeline", takes_params=True)
@click.option("-o", "--output", required=True, type=click.Path(), help="The file to write.")
def compile_(options: Options, pipeline: str, output: str) -> None:
    """Write ordinary KFP YAML."""
    from trainpool.packaging.code_folder import beside

    done = trainpool.compile(pipeline, options.config(), output, options.parameters())
    if options.as_json:
        options.show(done)
    first = sorted(done.tasks, key=lambda task: not task.is_selected)
    what = listing((f"{task.name} as a {task.runs_as}" for task in first), 5)
    click.echo(f"wrote {output} for {done.target}: {what or 'no task is selected'}", err=True)
    if stored := [archive.uri for archive in done.archives if archive.uri]:
        send = f" Unless trainpool submits it, first run: {options.command('upload', output)}"
        keep = f"Keep {beside(Path(output))}/ beside it."
        click.echo(keep + send if any("://" in uri for uri in stored) else keep, err=True)


@declare("upload pipeline.yaml", "pipeline")
def upload(options: Options, pipeline: str) -> None:
    """Send a compiled pipeline's archives to its store."""
    options.show(trainpool.upload(pipeline, options.config()))


@declare(
    "run pipeline.py --set distributed_training.replicas=2 --param epochs=5",
    "pipeline",
    takes_params=True,
)
@click.option("--cache", is_flag=True, help="Skip tasks whose code and inputs are unchanged.")
def run(options: Options, pipeline: str, cache: bool) -> None:
    """Run on this machine or the ssh hosts; never in a cloud."""
    with show_local_run(options):
        options.show(trainpool.run(pipeline, options.config(), options.parameters(), cache))


@declare("submit pipeline.py -c vertex.yaml --wait", "pipeline", takes_params=True)
@click.option("--wait", is_flag=True, help="Follow the run, and exit 1 unless it succeeds.")
def submit(options: Options, pipeline: str, wait: bool) -> None:
    """Start a run on Vertex AI or Kubeflow Pipelines.

    PIPELINE may also be NAME@VERSION, from `trainpool publish`.
    """
    from trainpool.cli.following import show_submitted

    started = trainpool.submit(pipeline, options.config(), options.parameters())
    show_submitted(options, started, wait)


@declare("publish pipeline.py -c vertex.yaml --version 1.0.0", "pipeline", takes_params=True)
@click.option("--version", required=True, metavar="V", help="Such as 1.0.0, or a commit.")
def publish(options: Options, pipeline: str, version: str) -> None:
    """Make a version in KFP or Artifact Registry, which never changes."""
    done = trainpool.publish(pipeline, version, options.config(), options.parameters())
    reference = f"{done.name}@{done.version}"
    if options.as_json:
        options.show(done)
    else:
        click.echo(reference)
    said = f"published {reference}" if done.created else f"{reference} is there already, unchanged"
    click.echo(f"{said}: {done.url}", err=True)


@declare("check -c config/kubeflow.yaml", takes_params=True)
@click.argument("pipeline", required=False, type=click.Path())
def check(options: Options, pipeline: str | None) -> None:
    """Prove your set-up with a tiny job. Exits 1 if anything fails.

    With PIPELINE, the job also has the image, resources and volumes of its selected tasks.
    """
    result = trainpool.check(options.config(), pipeline, options.parameters())
    options.show(result)
    if not result.ok:
        raise click.exceptions.Exit(1)


COMMANDS = (plan, compile_, upload, run, submit, publish, check)
