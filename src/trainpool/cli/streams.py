"""Standard output and error whose reader may leave, as `head` does, with no effect on the run."""

import contextlib
import errno
import io
import logging
import re
import sys
from typing import Any

import click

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


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from trainpool.runs.progress import above_bars

        label = "warning: " if record.levelno >= logging.WARNING else ""
        # A closed terminal or pipe must not end the training.
        with contextlib.suppress(OSError), above_bars():
            click.echo(label + plain(record.getMessage()), err=True)


def show_progress(verbose: bool) -> None:
    log = logging.getLogger("trainpool")
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
