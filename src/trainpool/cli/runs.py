"""The commands that act on runs."""

import json

import click

import trainpool
from trainpool.cli.options import Options, declare
from trainpool.cli.pipelines import show_local_run


@declare("runs --state failed -c vertex.yaml")
@click.option("--state", help="Only pending, running, succeeded, failed or cancelled runs.")
@click.option("--limit", default=20, show_default=True, help="The most runs to list.")
def runs(options: Options, state: str | None, limit: int) -> None:
    """List the target's runs, newest first."""
    found = trainpool.list_runs(options.config(), state, limit)
    options.show(found)
    if len(found.runs) == limit and not options.as_json:
        click.echo("There may be older runs. --limit shows more.", err=True)


@declare("status last -c vertex.yaml", "run")
def status(options: Options, run: str) -> None:
    """Show a run's state. Exits 1 if it failed or was cancelled."""
    found = trainpool.get_run(run, options.config()).status()
    options.show(found)
    if found.state in ("failed", "cancelled"):
        raise click.exceptions.Exit(1)


@declare("cancel last -c vertex.yaml", "run")
def cancel(options: Options, run: str) -> None:
    """Stop a run and its jobs."""
    attached = trainpool.get_run(run, options.config())
    attached.cancel()
    found = attached.status()
    options.show(found)
    if found.state in ("pending", "running"):
        check = options.command("status", attached.id)
        click.echo(f"The run is being stopped. To confirm: {check}", err=True)


@declare("logs last train --rank 0 -f", "run")
@click.argument("task", required=False)
@click.option("--rank", type=int, help="Only the lines of this rank.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
def logs(options: Options, run: str, task: str | None, rank: int | None, follow: bool) -> None:
    """Print the logs of a run, of a TASK, or of an iteration such as 'train[1]'."""
    from trainpool.cli.following import show_logs

    found = show_logs(trainpool.get_run(run, options.config()), task, rank, follow, options)
    for each in found.executions:
        if each.cached and task in (None, each.task):
            click.echo(f"{each.label}: its outputs and its log are an earlier run's", err=True)
    # A local task's log ends before the report of its failure.
    if found.state in ("failed", "cancelled") or (follow and found.state == "succeeded"):
        cause = f": {found.error}" if found.error else ""
        click.echo(f"run {found.id} {found.state}{cause}", err=True)


@declare("retry last --set distributed_training.replicas=2", "run", takes_params=True)
@click.option("--wait", is_flag=True, help="Follow a submitted run; exit 1 unless it succeeds.")
@click.option("--pipeline", type=click.Path(), help="Its file, if the run does not say.")
def retry(options: Options, run: str, wait: bool, pipeline: str | None) -> None:
    """Finish a failed run: reuse what succeeded, and resume the rest."""
    from trainpool.cli.following import show_submitted

    with show_local_run(options):
        result = trainpool.retry(run, options.config(), options.parameters(), pipeline)
    if isinstance(result, trainpool.RunResult):
        options.show(result)
    else:
        show_submitted(options, result, wait)


@declare("compare 7 last", "run")
@click.argument("others", nargs=-1, metavar="RUN...")
def compare(options: Options, run: str, others: tuple[str, ...]) -> None:
    """Show what differs between runs. -v also shows what is the same."""
    options.show(trainpool.compare([run, *others], options.config()))


@declare("report 7 last -o report.html", "run")
@click.argument("others", nargs=-1, metavar="[RUN]...")
@click.option("-o", "--output", type=click.Path(), help="Default: report-RUN.html.")
def report(options: Options, run: str, others: tuple[str, ...], output: str | None) -> None:
    """Write one HTML file about a run, or about several side by side."""
    path = str(trainpool.report([run, *others], output, options.config()))
    click.echo(json.dumps({"path": path}) if options.as_json else path)


COMMANDS = (runs, status, logs, cancel, retry, compare, report)
