"""`trainpool init`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click


@click.command(epilog="\b\nExample:\n  trainpool init my-project")
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
def init(folder: Path) -> None:
    """Write a small working project. Files that exist are kept."""
    from trainpool import scaffold

    for path, written in scaffold.write_project(folder):
        click.echo(f"wrote {path}" if written else f"kept {path}, which exists")
    enter = f"cd {shlex.quote(str(folder))}\n  " if folder != Path() else ""
    click.echo(
        f"\nNext:\n  {enter}trainpool run pipeline.py\n"
        "  trainpool run pipeline.py --set distributed_training.replicas=2",
        err=True,
    )
