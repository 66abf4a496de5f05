"""Hide the task's secrets in whatever leaves this process."""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Iterable
from urllib.parse import quote

# A shorter text would be found where it is no secret, so it is hidden only as a word of its own.
_SHORTEST, _SHORTEST_WORD = 6, 4
_MASK = b"***"
_FORMS: list[bytes] = []
_WORDS: set[bytes] = set()


def forms_of(secrets: Iterable[str]) -> list[bytes]:
    """As they are, as Python, JSON, URLs and base64 write them, and by line. The longest first."""
    texts = set()
    for secret in map(str.strip, secrets):
        texts |= {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]}
        texts |= {quote(os.fsencode(secret), ""), *map(str.strip, secret.splitlines())}
        # Base64 takes three bytes at a time, and a user's name may come first, as in a login.
        for rest in (os.fsencode(secret)[start:] for start in range(3)):
            texts.add(base64.b64encode(rest[: len(rest) // 3 * 3]).decode())
    return sorted((os.fsencode(t) for t in texts if len(t) >= _SHORTEST), key=len, reverse=True)


def hide(secrets: Iterable[str]) -> None:
    texts = [secret.strip() for secret in secrets]
    _FORMS[:] = sorted({*_FORMS, *forms_of(texts)}, key=len, reverse=True)
    _WORDS.update(os.fsencode(text) for text in texts if _SHORTEST_WORD <= len(text) < _SHORTEST)


def hidden(data: bytes, forms: list[bytes] = _FORMS) -> bytes:
    for form in forms:
        data = data.replace(form, _MASK)
    return data


def _without_words(data: bytes) -> bytes:
    """A part of a path, a name or a number is no such word."""
    for word in _WORDS:
        data = re.sub(rb"(?<![\w./-])%s(?![\w/-]|\.\w)" % re.escape(word), _MASK, data)
    return data


def hidden_text(text: str) -> str:
    return _without_words(hidden(text.encode(errors="replace"))).decode(errors="replace")


class Hider:
    """For a stream, whose pieces may end within a secret."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, data: bytes, is_last: bool = False) -> bytes:
        data, held = _without_words(hidden(self._held + data)), 0
        for form in () if is_last else (*_FORMS, *_WORDS):
            at = data.find(form[:1], max(len(data) - len(form) + 1, 0))
            while at >= 0 and not form.startswith(data[at:]):
                at = data.find(form[:1], at + 1)
            held = max(held, len(data) - at if at >= 0 else 0)
        self._held = data[len(data) - held :]
        return data[: len(data) - held]
