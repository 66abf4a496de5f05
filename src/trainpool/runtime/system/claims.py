"""Keep a folder for one process, also on a mount that has no locks, such as Vertex's /gcs.

A claim is a file. Whoever sees no other claim after making their own holds the folder, and from
then on shows that they live by making files with new names. Only listings are trusted: such a
mount remembers a file's state, and machines' clocks differ.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import itertools
import os
import random
import time
import zlib

from .. import variables
from .logs import say
from .processes import in_thread

LOCK, _CLAIM = ".trainpool-lock", ".trainpool-witness-"


def claim(folder: str) -> str | None:
    """Returns the claim's path, or None while another process holds the folder."""
    # Left open, so that the lock lasts exactly as long as this process.
    lock = os.open(os.path.join(folder, LOCK), os.O_RDWR | os.O_CREAT, 0o666)
    with contextlib.suppress(OSError):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return None
    silence_s = variables.peer_timeout_s()
    while True:
        # A new name each time: network file systems remember that a name was not found.
        own = os.path.join(folder, f"{_CLAIM}{_machine()}-{os.getpid()}-{os.urandom(6).hex()}")
        open(own, "w").close()
        others = {name for name in _claims(folder) if name != own and not _has_ended(name)}
        if not others:
            in_thread(_beat, own, silence_s / 10)
            return own
        os.remove(own)
        if _lives(folder, others, silence_s):
            os.close(lock)
            return None


def release(own: str) -> None:
    for path in [own, *glob.glob(f"{glob.escape(own)}.*")]:
        with contextlib.suppress(OSError):
            os.remove(path)


def _claims(folder: str) -> set[str]:
    return {os.path.join(folder, name) for name in os.listdir(folder) if name.startswith(_CLAIM)}


def _machine() -> int:
    """The same wherever a process id means the same."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return zlib.crc32(file.read() + os.readlink(b"/proc/self/ns/pid"))
    return 0


def _has_ended(path: str) -> bool:
    machine, pid, *_ = [*path.rpartition(_CLAIM)[2].split("-"), ""]
    is_here = machine == str(_machine()) != "0"
    if ended := is_here and not os.path.exists(f"/proc/{pid}"):
        release(path)
    return ended


def _beat(own: str, every_s: float) -> None:
    for count in itertools.count():
        with contextlib.suppress(OSError):
            if not os.path.exists(own):
                return release(own)
            open(f"{own}.{count}", "w").close()
            os.remove(f"{own}.{count - 1}")
        time.sleep(every_s)


def _lives(folder: str, others: set[str], silence_s: float) -> bool:
    say(f"{folder} is claimed; waiting up to {silence_s:g} s to see whether that run lives")
    deadline = time.monotonic() + silence_s
    while time.monotonic() < deadline:
        # At random, so that two who came at the same moment do not meet again.
        time.sleep(random.SystemRandom().uniform(0, silence_s / 20))
        found = _claims(folder)
        if any(name.rpartition(".")[2].isdecimal() for name in found - others):
            return True
        if not found & others:
            return False
    for path in others:
        release(path)
    return False
