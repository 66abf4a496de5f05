"""`trainpool preview`: its flags, and how it shows rows."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from trainpool.cli.options import show_progress

if TYPE_CHECKING:
    from trainpool.api.preview import Piece, Preview

# The data's own control characters must not reach the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_Command = Callable[..., None]


def _input(name: str, kind: Any, meaning: str) -> Callable[[_Command], _Command]:
    return click.option(f"--{name}", type=kind, help=meaning)


@click.command(
    epilog="DATA is a file, a folder, s3://, gs:// or a Hub dataset. But for --rows and --json, "
    "the options are the inputs of finetune, and have its defaults.\n\n"
    "\b\nExample:\n  trainpool preview chats.jsonl --base-model HuggingFaceTB/SmolLM2-135M-Instruct"
)
@click.argument("data", type=click.Path())
@_input("base-model", str, "A name on the Hub, a folder, s3:// or gs://.")
@_input("revision", str, "A branch, tag or commit on the Hub.")
@_input("split", str, "The split of a folder or a Hub dataset.")
@_input("messages-column", str, "The column of chats.")
@_input("prompt-column", str, "The column of prompts.")
@_input("prompt-template", str, "Makes the prompt from columns, such as '{title}: {body}'.")
@_input("completion-column", str, "The column of answers.")
@_input("text-column", str, "The column of plain text.")
@_input(
    "max-length",
    int,
    "Cut longer rows to this many tokens. Default: refuse what does not fit the model.",
)
@_input("eval-fraction", float, "The share of the rows that is held out.")
@_input("eval-dataset", click.Path(), "A file or folder of held-out rows.")
@_input("seed", int, "Decides which rows are held out.")
@_input("rows", int, "How many rows to show. Default: 3.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def preview(data: str, as_json: bool, **options: Any) -> None:
    """Show rows as finetune will train on them."""
    from trainpool.api import preview as previewing

    show_progress(verbose=False)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    found = previewing.preview(data, **{k: v for k, v in options.items() if v is not None})
    click.echo(json.dumps(found.to_dict(), indent=2) if as_json else _page(found))
    for warning in found.warnings:
        click.echo(f"warning: {_visible(warning)}", err=True)


def _page(found: Preview) -> str:
    lines = []
    for example in found.examples:
        cut = f" (cut to {found.max_length:,} tokens)" if example.cut else ""
        lines += [
            f"--- {_visible(example.place)}{cut}",
            "".join(map(_piece, example.pieces)).rstrip("\n"),
            "",
        ]
    if lines:
        lines.append("What is learned stands between ⟦ and ⟧.")
    return "\n".join(
        [
            *lines,
            f"Rows: {found.rows:,}, with {found.training_rows:,} to train on and "
            f"{found.held_out_rows:,} held out.",
            f"Tokens: {found.tokens:,}, with {found.learned_tokens:,} learned. The longest row "
            f"has {found.longest_row:,}.",
            f"Rows cut to {found.max_length:,} tokens: {found.cut_rows:,}, with "
            f"{found.left_out_rows:,} left out for having no answer left."
            if found.cut_rows
            else "No row is cut.",
        ]
    )


def _piece(piece: Piece) -> str:
    text = _visible(piece.text)
    if not piece.learned:
        return text
    return f"⟦{text if os.environ.get('NO_COLOR') else click.style(text, fg='green')}⟧"


def _visible(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
