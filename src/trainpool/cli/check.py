"""The command that proves a set-up."""

from __future__ import annotations

import click

from trainpool.cli.options import Options, shared_options
from trainpool.cli.pipelines import show

_EPILOG = (
    "With PIPELINE, the job also has the image, resources and volumes of its selected tasks.\n\n"
    "\b\nExample:\n  trainpool check -c config/kubeflow.yaml"
)


@click.command(epilog=_EPILOG)
@click.argument("pipeline", required=False, type=click.Path())
@shared_options
def check(options: Options, pipeline: str | None) -> None:
    """Prove your set-up with a tiny job. Exits 1 if anything fails."""
    from trainpool.api import check as checking

    result = checking.check(options.config(), pipeline, options.parameters())
    show(options, result)
    if not result.ok:
        raise click.exceptions.Exit(1)
