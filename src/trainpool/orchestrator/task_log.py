"""Pass a task's own output on to the terminal, and keep all of it in the run's folder."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from trainpool.runs import progress
from trainpool.runs.log_lines import Chatter, split_rank
from trainpool.runs.usage import UsageLines
from trainpool.runtime.ranks.metrics_log import MetricsLog
from trainpool.runtime.system.events import WARNING
from trainpool.runtime.system.logs import LogFile
from trainpool.runtime.system.processes import in_thread
from trainpool.targets.events import Event, Reader, is_event

_LOG = logging.getLogger("trainpool")
_PULL_S = 0.1


class TaskOutput:
    def __init__(self, label: str, log: str, masked: Callable[[bytes], bytes]) -> None:
        self._prefix = f"{label} | "
        self._log = LogFile(log)
        self._masked = masked
        # trainpool's own, each once, for the run's summary.
        self.warnings: dict[str, None] = {}
        self.usage = UsageLines()
        self._chatter, self._reader = Chatter(), Reader()
        self._progress = progress.Progress(label, self._warn, progress.show)
        # The end of what the task wrote to stderr.
        self.errors = ""
        self._verbose = _LOG.isEnabledFor(logging.DEBUG)
        self._lock = threading.Lock()

    def write(self, stream: int, lines: bytes) -> None:
        with self._lock:
            lines = self._masked(lines)
            text = (lines + self._log.write(lines)).decode(errors="replace")
            # Most output is only the ranks', and need not be taken apart.
            if "[trainpool] " in text:
                text = _without(text, self._take)
                self._progress.draw()
            if stream == 2:
                self.errors = (self.errors + text)[-(1 << 15) :]
            elif not self._verbose and (self._chatter.dumping or "[KFP Executor" in text):
                text = _without(text, lambda line: self._chatter.has(*split_rank(line)))
            if text:
                progress.show(self._prefix + text[:-1].replace("\n", "\n" + self._prefix) + "\n")

    def close(self) -> None:
        with self._lock:
            self._progress.close()

    @contextlib.contextmanager
    def following(self, path: Path) -> Iterator[None]:
        """Pass on a file of metrics, for a task that has no runtime to do that."""
        log, ended = MetricsLog(str(path), self._masked), threading.Event()

        def pull() -> None:
            while not ended.wait(_PULL_S):
                self.write(2, log.pull())

        thread = in_thread(pull)
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self.write(2, log.pull(last=True))
            path.unlink(missing_ok=True)

    def _take(self, line: str) -> bool:
        match event := self._reader.read(line):
            case Event(kind="metrics"):
                self._progress.feed(event)
            case Event(kind="usage"):
                self.usage.feed(event)
            case Event(kind="warning"):
                self.warnings[event.text] = None
        return is_event(line)

    def _warn(self, text: str) -> None:
        self.warnings[text] = None
        progress.show(f"{self._prefix}{WARNING}{text}\n")


def _without(text: str, is_taken: Callable[[str], bool]) -> str:
    return "".join(f"{line}\n" for line in text.split("\n")[:-1] if not is_taken(line))
