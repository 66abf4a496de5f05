"""What the runtime tells programs: one line of JSON for each event, in the task's log.

Every line of a rank begins with its number, so none can pass for an event.
"""

from __future__ import annotations

import json
import zlib
from typing import Any

from .secrets import hidden_text

PREFIX, VERSION = "[trainpool] event ", 1
# Ranks, and components that run without a runtime, have only this label to mark a warning.
WARNING = "[trainpool] warning: "
# Relays and platforms break a line that is too long.
_LONGEST_TEXT = 1 << 14
_is_read = True


def mute() -> None:
    """For `launch`, whose output goes straight to a person."""
    global _is_read
    _is_read = False


def line(kind: str, **fields: Any) -> bytes:
    # Secrets are hidden first: JSON would escape them into a form that is not looked for.
    texts = {k: hidden_text(v)[:_LONGEST_TEXT] for k, v in fields.items() if isinstance(v, str)}
    event = {"version": VERSION, "kind": kind, **fields, **texts}
    return f"{PREFIX}{json.dumps(event, separators=(',', ':'))}\n".encode()


def with_words(words: str, kind: str, **fields: Any) -> bytes:
    """The event, and then the same for people. `echo` lets a reader know those lines."""
    # The words may quote what a user's program wrote.
    shown = hidden_text(words and f"{words}\n".replace(f"\n{PREFIX}", f"\n {PREFIX}")).encode()
    echo = [zlib.crc32(each) for each in shown.splitlines() if each.startswith(b"[trainpool] ")]
    return line(kind, **fields, echo=echo) + shown if _is_read else shown


def warning(text: str) -> bytes:
    return with_words(WARNING + text, "warning", text=text)
