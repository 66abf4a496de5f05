"""Standard output and error whose reader may leave, as `head` does, with no effect on the run."""

from __future__ import annotations

import errno
import io
import re
import sys
from typing import Any

from trainpool.errors import TrainpoolError

# A closed pipe, socket or terminal.
_READER_LEFT = (errno.EPIPE, errno.ECONNRESET, errno.EIO)


class _Output(io.FileIO):
    _is_lost = False

    def write(self, data: Any) -> int:
        try:
            if not self._is_lost:
                return super().write(data)
        except OSError as error:
            self._is_lost = True
            if self.fileno() == 1 and error.errno not in _READER_LEFT:
                raise TrainpoolError(
                    f"cannot write to standard output: {error.strerror}. Send it elsewhere."
                ) from None
        return len(data)


def plain(text: str) -> str:
    """A file's name or a server's answer must not steer the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def has_reader() -> bool:
    return not getattr(getattr(sys.stdout.buffer, "raw", None), "_is_lost", False)


def outlive_readers() -> None:
    for name in ("stdout", "stderr"):
        old = getattr(sys, name)
        if old and old is getattr(sys, f"__{name}__"):
            raw = _Output(old.fileno(), "w", closefd=False)
            by_line = old.line_buffering or old.write_through
            new = io.TextIOWrapper(io.BufferedWriter(raw), old.encoding, old.errors, None, by_line)
            setattr(sys, name, new)
