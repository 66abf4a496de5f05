"""Claim `export_uri` for one run, and copy the model there.

pyarrow cannot make an object only if it is absent. But every store lists what was just written, so
whoever sees no other claim after making their own is alone. A claim that is not renewed lapses.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import random
import threading
import time
from pathlib import Path
from typing import Any

from pyarrow import fs

from ..training.checkpoint_folders import this_execution
from ..training.recipe import BadInput
from .data.remote_files import files_in, is_remote, open_store

_CLAIM = ".trainpool-claim-"
_LAPSE_S, _TRIES = 120, 4
_FLEETING = ("overlay", "tmpfs", "ramfs")


class Export:
    def __init__(self, uri: str, in_container: bool) -> None:
        """Claims it before the training, so that a second run for this place pays for none."""
        self._uri, folder = uri, os.environ.get("TRAINPOOL_CHECKPOINT_DIR")
        # Tells a restart that what is at the destination is its own unfinished copy.
        self._begun = Path(folder, "export-begun") if folder else None
        # A run that has taken over the checkpoints takes over the claim.
        owner = this_execution() or os.urandom(8).hex()
        with contextlib.suppress(OSError):
            if folder and (kept := Path(folder, "export-owner")).exists():
                owner = kept.read_text() or owner
            elif folder:
                kept.write_text(owner)
        with self._explained():
            self._system, self._path = open_store(uri, "export_uri")
            if in_container and not is_remote(uri) and _vanishes(self._path):
                raise BadInput(
                    f"export_uri: {uri} would vanish with this container. Use s3://, gs://, or a "
                    "folder on a mounted volume."
                )
            if self._system.get_file_info(self._path).is_file:
                raise BadInput(f"export_uri: {uri} is a file, and is left alone. Name a folder.")
            self._own = f"{self._path}/{_CLAIM}{owner}"
            self._claim()
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._renew, daemon=True)
        self._renewing.start()
        atexit.register(self.release)

    def copy(self, folder: str) -> None:
        with self._explained():
            self._claim()
            if self._begun:
                self._begun.write_text(self._uri)
            files = [file for file in Path(folder).rglob("*") if file.is_file()]
            # The configs go last, so that a copy that is cut short does not load.
            for file in sorted(files, key=lambda file: file.name.endswith("config.json")):
                if file.stat().st_size > 1 << 28:
                    print(f"exporting {file.name}", flush=True)
                path = self._made_ready(f"{self._path}/{file.relative_to(folder)}")
                fs.copy_files(
                    str(file), path, destination_filesystem=self._system, chunk_size=32 << 20
                )
        if self._begun:
            self._begun.unlink()
        self.release()
        print(f"exported to {self._uri}")

    def release(self) -> None:
        if not self._released.is_set():
            self._released.set()
            self._renewing.join()
            self._remove(self._own)

    def _claim(self) -> None:
        for _ in range(_TRIES):
            self._touch()
            found = files_in(self._system, self._path)
            claims = [path for path in found if path.startswith(f"{self._path}/{_CLAIM}")]
            infos = self._system.get_file_info([self._own, *claims])
            times = {info.path: info.mtime_ns for info in infos}
            # By the store's own clock.
            now = times.pop(self._own)
            lapsed = [path for path, at in times.items() if at and now - at > _LAPSE_S * 1e9]
            for path in lapsed:
                self._remove(path)
            if not (others := sorted(set(times) - set(lapsed))):
                break
            self._remove(self._own)
            # At random, so that two who came at the same moment do not meet again.
            time.sleep(random.SystemRandom().random())
        else:
            raise BadInput(
                f"export_uri: another run has claimed {self._uri}. Name a new one. If that run is "
                f"dead, wait {_LAPSE_S} s, or delete {others[0]}."
            )
        ours = self._begun and self._begun.exists() and self._begun.read_text() == self._uri
        if len(found) > len(claims) and not ours:
            self._remove(self._own)
            raise BadInput(
                f"export_uri: {self._uri} is not empty, and is left alone. Name a new one."
            )

    def _renew(self) -> None:
        while not self._released.wait(_LAPSE_S / 6):
            with contextlib.suppress(OSError):
                self._touch()

    def _touch(self) -> None:
        with self._system.open_output_stream(self._made_ready(self._own), None) as claim:
            claim.write(b"A training will export its model here.\n")

    def _made_ready(self, path: str) -> str:
        if not is_remote(self._uri):
            self._system.create_dir(os.path.dirname(path))
        return path

    def _remove(self, path: str) -> None:
        with contextlib.suppress(OSError):
            self._system.delete_file(path)

    @contextlib.contextmanager
    def _explained(self) -> Any:
        try:
            yield
        except OSError as error:
            raise BadInput(
                f"export_uri: cannot write to {self._uri}: {error}. Check the rights and the room."
            ) from None


def _vanishes(path: str) -> bool:
    """By the mount that it is on. One of the pod's own, such as an emptyDir, ends with it."""
    real, mounts = os.path.realpath(path) + "/", {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        fields, _, kind = line.partition(" - ")
        root, place = fields.replace("\\040", "\0").split()[3:5]
        mounts[place.replace("\0", " ").rstrip("/") + "/"] = root, kind.split()[0]
    place = max((place for place in mounts if real.startswith(place)), key=len, default="/")
    return place == "/" or mounts[place][1] in _FLEETING or "~empty-dir" in mounts[place][0]
