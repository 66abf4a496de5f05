"""Hide the task's secrets in whatever leaves this process."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from urllib.parse import quote

# A shorter text would be found where it is no secret.
_SHORTEST = 6
_MASK = b"***"
_FORMS: list[bytes] = []


def forms_of(secrets: Iterable[str]) -> list[bytes]:
    """As they are, as Python, JSON and URLs write them, and line by line. The longest first."""
    texts = set()
    for secret in map(str.strip, secrets):
        texts |= {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]}
        texts |= {quote(os.fsencode(secret), ""), *map(str.strip, secret.splitlines())}
    return sorted((os.fsencode(t) for t in texts if len(t) >= _SHORTEST), key=len, reverse=True)


def hide(secrets: Iterable[str]) -> None:
    _FORMS[:] = sorted({*_FORMS, *forms_of(secrets)}, key=len, reverse=True)


def hidden(data: bytes, forms: list[bytes] = _FORMS) -> bytes:
    for form in forms:
        data = data.replace(form, _MASK)
    return data


def hidden_text(text: str) -> str:
    return hidden(text.encode(errors="replace")).decode(errors="replace")


class Hider:
    """For a stream, whose pieces may end within a secret."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, data: bytes, is_last: bool = False) -> bytes:
        data, held = hidden(self._held + data), 0
        for form in () if is_last else _FORMS:
            at = data.find(form[:1], max(len(data) - len(form) + 1, 0))
            while at >= 0 and not form.startswith(data[at:]):
                at = data.find(form[:1], at + 1)
            held = max(held, len(data) - at if at >= 0 else 0)
        self._held = data[len(data) - held :]
        return data[: len(data) - held]
