"""The folders of a rehearsed step: stand-ins where the platforms mount buckets, and no bucket."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trainpool.errors import InputError, listing
from trainpool.runtime.group.supervisor import Command
from trainpool.runtime.system.folders import is_under

# Where KFP looks for gs://, s3:// and minio://.
BUCKETS = ("gcs", "s3", "minio")
_SCRIPT = ["-I", "-S", str(Path(__file__).with_name("private_root.py"))]
_DRIVERS = re.compile("gcsfuse|s3fs|mountpoint-s3|goofys|geesefs|rclone|blobfuse|juicefs", re.I)


@functools.cache
def are_allowed() -> bool:
    with tempfile.TemporaryDirectory() as root:
        command = [sys.executable, *_SCRIPT, "{}", os.path.realpath(root), "-V"]
        # Its own session: a Ctrl-C that ended it would pass for a no.
        return not subprocess.run(command, capture_output=True, start_new_session=True).returncode


def stand_ins(home: Path) -> dict[str, Path]:
    return {f"/{name}": home / name for name in BUCKETS}


def mounted(command: Command, folders: Mapping[str, Path], record: Path) -> Command:
    """A Python's command that has each folder at its path, where this machine allows that."""
    # The user may have chosen to keep the runs themselves in a bucket.
    real = [path for path in _mounted_buckets() if not is_under(os.path.realpath(record), [path])]
    if not are_allowed():
        if real:
            raise InputError(
                f"a rehearsal could write to the bucket at {listing(real)}, and this machine "
                "allows no private mount that would prevent it. Unmount it, or rehearse elsewhere."
            )
        return command
    for folder in [record / ".root", *(each for each in folders.values() if not each.exists())]:
        folder.mkdir(parents=True, exist_ok=True)
    listed = json.dumps({**dict.fromkeys(real), **{at: str(f) for at, f in folders.items()}})
    python, *rest = command.arguments
    root = os.path.realpath(record / ".root")
    return replace(command, arguments=[python, *_SCRIPT, listed, root, *rest])


def _mounted_buckets() -> list[str]:
    found, places = [], [os.path.realpath(f"/{name}") for name in BUCKETS]
    with contextlib.suppress(FileNotFoundError), open("/proc/self/mountinfo", "rb") as table:
        for fields, _, rest in (line.partition(b" - ") for line in table):
            escaped = fields.split()[4]
            path = os.fsdecode(re.sub(rb"\\(\d{3})", lambda n: bytes([int(n[1], 8)]), escaped))
            is_bucket = _DRIVERS.search(os.fsdecode(b" ".join(rest.split()[:2])))
            # One that this user cannot reach needs no guard.
            if (is_bucket or is_under(path, places)) and os.path.exists(path):
                found.append(path)
    return found
