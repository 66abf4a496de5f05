"""Follow a run's logs. KFP gives only whole ones, so each read skips what was shown before."""

import logging
import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import IO

from trainpool.errors import UnknownAnswer, listing
from trainpool.results import FINAL_STATES, TaskExecution
from trainpool.targets.kubeflow.client.pod_logs import LAUNCHERS, Noise, NoLog, NoRoute, PodLogs

_LOG = logging.getLogger("trainpool")
_POLL_S, _SLOWEST_POLL_S = 2.0, 60.0
_BYTES_PER_S = 1 << 20
_BLOCK = 1 << 20
_LANDMARKS = 16


class KubeflowLogs:
    def __init__(self, logs: PodLogs, url: str) -> None:
        self._logs, self._url = logs, url
        self.interval_s = _POLL_S
        self._cursors: dict[str, _Cursor] = {}
        self._done: set[str] = set()

    def read(
        self, executions: Sequence[TaskExecution], is_last: bool
    ) -> Iterator[tuple[TaskExecution, str]]:
        missing: dict[str, str] = {}
        downloaded, took_s = 0, 0.0
        followed = {key for key, cursor in self._cursors.items() if cursor.offset} | self._done
        for execution in filter(self._has_more, executions):
            if not execution.id:
                missing[execution.label] = f"KFP does not name its pod. See {self._url}"
                continue
            cursor = self._cursors.setdefault(execution.id, _Cursor(execution.label))
            has_ended, start = execution.state in FINAL_STATES, time.monotonic()
            try:
                with self._logs.whole(execution.id, has_ended, bool(cursor.offset)) as file:
                    took_s += time.monotonic() - start
                    for line in cursor.new_lines(file, is_last or has_ended):
                        yield execution, line
            except NoRoute as error:
                raise UnknownAnswer(
                    f"the log of {execution.label} cannot be read: {error}"
                ) from None
            except NoLog as error:
                # A lost pod's log may have been followed under the id that the next pod has now.
                pod_id, is_lost, _ = execution.id.partition("~")
                if execution.started and not (is_lost and pod_id in followed):
                    missing[execution.label] = str(error)
                continue
            if has_ended:
                self._done.add(execution.id)
                del self._cursors[execution.id]
            else:
                downloaded += cursor.offset
        # The longer the logs, the less often the server is asked for all of them.
        if downloaded > _BYTES_PER_S:
            wanted_s = max(_POLL_S, downloaded / _BYTES_PER_S, 2 * took_s)
            self.interval_s = min(_SLOWEST_POLL_S, wanted_s)
        else:
            self.interval_s = _POLL_S
        if missing and is_last:
            _LOG.warning(
                "the log of %s cannot be read to its end: %s. A log goes with its pod, unless the "
                "install archives it.",
                listing(missing, 5),
                next(iter(missing.values())).rstrip("."),
            )

    def _has_more(self, execution: TaskExecution) -> bool:
        # For a pod that has not started, the server may give the archive of one of the same name.
        has_started = execution.state not in ("pending", "skipped") and not execution.cached
        return has_started and execution.id not in self._done


class _Cursor:
    """A place in one log.

    Mostly a download starts with the one before. It does not once Kubernetes has rotated the log,
    when the archive takes over, or when the pod is a new one. Then the place is found again by
    the last lines shown.
    """

    def __init__(self, label: str) -> None:
        self._label, self._noise = label, Noise()
        self.offset, self._checksum = 0, 0
        # The launcher's first line, which has the time.
        self._opening: str | None = None
        # Of the lines that were shown: how many, and the hashes of the last ones.
        self._count = 0
        self._landmarks: deque[int] = deque(maxlen=_LANDMARKS)

    def new_lines(self, file: IO[bytes], is_whole: bool) -> Iterator[str]:
        opening = _opening(file, is_whole)
        if opening is None:
            return
        if not self.offset and not opening:
            self._warn_of_rotation("its first lines are")
        if _checksum(file, self.offset) != self._checksum:
            offset = self._find_place(file, opening)
            if offset is None:
                return
            self.offset, self._checksum, self._noise = offset, _checksum(file, offset) or 0, Noise()
        self._opening = opening or self._opening
        for data in _lines(file, self.offset, is_whole):
            self.offset += len(data)
            self._checksum = zlib.crc32(data, self._checksum)
            if not self._noise.has(line := _text(data)):
                self._count += 1
                self._landmarks.append(hash(line))
                yield line

    def _find_place(self, file: IO[bytes], opening: str) -> int | None:
        """None where the file has nothing to go on with."""
        if opening and self._opening not in (None, opening):
            _LOG.warning("%s: its pod was lost, and Argo has started the step again.", self._label)
            self._count, self._landmarks = 0, deque(maxlen=_LANDMARKS)
        recent: deque[int] = deque(maxlen=len(self._landmarks) or 1)
        found = None if self._count else 0
        for count, (line, end) in enumerate(_own_lines(file) if self._count else (), 1):
            recent.append(hash(line))
            if recent == self._landmarks:
                found = end
                # Lines may repeat, so go on to where these should be.
                if count >= self._count:
                    break
            # The archive may order the lines of two streams in another way.
            elif opening and count == self._count and found is None:
                found = end
        if found is not None or opening:
            return found
        self._warn_of_rotation("lines since the last read may be")
        return 0

    def _warn_of_rotation(self, what: str) -> None:
        _LOG.warning(
            "%s: Kubernetes has rotated its log, so %s missing. Where the install archives logs, "
            "`trainpool logs` has them all once the step has ended.",
            self._label,
            what,
        )


def _opening(file: IO[bytes], is_whole: bool) -> str | None:
    """KFP's launcher writes first. Empty where its line is gone, and None before there is one."""
    for data in _lines(file, 0, is_whole):
        if not data.startswith(b"time="):
            return _text(data) if LAUNCHERS.match(_text(data)) else ""
    return None


def _own_lines(file: IO[bytes]) -> Iterator[tuple[str, int]]:
    """Each with the offset of its end."""
    offset, noise = 0, Noise()
    for data in _lines(file, 0, True):
        offset += len(data)
        if not noise.has(line := _text(data)):
            yield line, offset


def _lines(file: IO[bytes], offset: int, is_whole: bool) -> Iterator[bytes]:
    """A last line with no end waits for it, unless the log `is_whole`."""
    file.seek(offset)
    while data := file.readline(_BLOCK):
        if not (data.endswith(b"\n") or is_whole or len(data) == _BLOCK):
            return
        yield data


def _text(data: bytes) -> str:
    return data.decode(errors="replace").removesuffix("\n").removesuffix("\r")


def _checksum(file: IO[bytes], length: int) -> int | None:
    """Of the file's start, or None where it is not that long."""
    file.seek(0)
    checksum = 0
    while length:
        if not (data := file.read(min(length, _BLOCK))):
            return None
        checksum, length = zlib.crc32(data, checksum), length - len(data)
    return checksum
