"""`trainpool preview`: its flags, and how it shows rows."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from trainpool.cli.streams import plain, show_progress

if TYPE_CHECKING:
    from trainpool.api.preview import Piece, Preview


@click.command(
    epilog="DATA is a file, a folder, s3://, gs:// or a Hub dataset. But for --rows and --json, "
    "the options are the inputs of finetune, and have its defaults.\n\n"
    "\b\nExample:\n  trainpool preview chats.jsonl --base-model HuggingFaceTB/SmolLM2-135M-Instruct"
)
@click.argument("data", type=click.Path())
@click.option("--base-model", help="A name on the Hub, a folder, s3:// or gs://.")
@click.option("--revision", help="A branch, tag or commit on the Hub.")
@click.option("--split", help="The split of a folder or a Hub dataset.")
@click.option("--messages-column", help="The column of chats.")
@click.option("--prompt-column", help="The column of prompts.")
@click.option("--prompt-template", help="Makes the prompt from columns, such as '{title}: {body}'.")
@click.option("--completion-column", help="The column of answers.")
@click.option("--text-column", help="The column of plain text.")
@click.option(
    "--max-length",
    type=int,
    help="Cut longer rows to this many tokens. Default: refuse what does not fit the model.",
)
@click.option("--eval-fraction", type=float, help="The share of the rows that is held out.")
@click.option("--eval-dataset", type=click.Path(), help="A file or folder of held-out rows.")
@click.option("--seed", type=int, help="Decides which rows are held out.")
@click.option("--rows", type=int, help="How many rows to show. Default: 3.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def preview(data: str, as_json: bool, **options: Any) -> None:
    """Show rows as finetune will train on them."""
    from trainpool.api import preview as previewing

    show_progress(verbose=False)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    found = previewing.preview(data, **{k: v for k, v in options.items() if v is not None})
    click.echo(json.dumps(found.to_dict(), indent=2) if as_json else "\n".join(_lines(found)))
    for warning in found.warnings:
        click.echo(f"warning: {plain(warning)}", err=True)


def _lines(found: Preview) -> Iterator[str]:
    for example in found.examples:
        cut = f" (cut to {found.max_length:,} tokens)" if example.cut else ""
        yield f"--- {plain(example.place)}{cut}"
        yield "".join(map(_piece, example.pieces)).rstrip("\n") + "\n"
    if found.examples:
        yield "What is learned stands between ⟦ and ⟧."
    yield (
        f"Rows: {found.rows:,}, with {found.training_rows:,} to train on and "
        f"{found.held_out_rows:,} held out.\n"
        f"Tokens: {found.tokens:,}, with {found.learned_tokens:,} learned. The longest row "
        f"has {found.longest_row:,}."
    )
    if found.cut_rows:
        yield (
            f"Rows cut to {found.max_length:,} tokens: {found.cut_rows:,}, with "
            f"{found.left_out_rows:,} left out for having no answer left."
        )
    else:
        yield "No row is cut."


def _piece(piece: Piece) -> str:
    text = plain(piece.text)
    if not piece.learned:
        return text
    return f"⟦{text if os.environ.get('NO_COLOR') else click.style(text, fg='green')}⟧"
