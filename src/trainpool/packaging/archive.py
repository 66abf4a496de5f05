"""The one archive format: a tar of plain files, with no times or owners, compressed."""

import atexit
import base64
import contextlib
import functools
import gzip
import hashlib
import importlib.util
import io
import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from trainpool.errors import InputError
from trainpool.runtime.specs.task import FROM_TEXT, as_text
from trainpool.runtime.step.project import ABOUT
from trainpool.runtime.system.transfer import hash_of

SUFFIX = ".archive"
_BLOCK = 1 << 20
# Of our own code, only that of fine-tuning is this large, and its libraries need bzip2 anyway.
_DENSE_FROM = 128 << 10


@dataclass(eq=False)
class Archive:
    """It is named by the SHA-256 of its bytes, which are in memory or in a file."""

    digest: str
    size: int
    data: bytes | Path = field(repr=False)
    # Where its files came from and what was left out there, if this process packed a folder.
    origin: Path | None = None
    left_out: Mapping[str, str] = field(default_factory=dict, repr=False)
    fingerprint: str = ""

    @property
    def name(self) -> str:
        return self.digest + SUFFIX

    @functools.cached_property
    def text(self) -> str:
        with self.open() as file:
            return as_text(file.read())

    @functools.cached_property
    def files(self) -> dict[str, int]:
        """The size of each."""
        with self._tar() as tar:
            return {item.name: item.size for item in tar if item.name != ABOUT}

    @functools.cached_property
    def dense(self) -> "Archive":
        return pack(self.read(), dense=True)

    @functools.cached_property
    def path(self) -> Path:
        """A file that holds it until this process ends."""
        if isinstance(self.data, Path):
            return self.data.absolute()
        path = Path(tempfile.mkdtemp(dir=_scratch()), self.name)
        path.write_bytes(self.data)
        return path

    def open(self) -> IO[bytes]:
        return self.data.open("rb") if isinstance(self.data, Path) else io.BytesIO(self.data)

    def read(self) -> dict[str, bytes]:
        with self._tar() as tar:
            return {item.name: file.read() for item in tar if (file := tar.extractfile(item))}

    @contextlib.contextmanager
    def _tar(self) -> Iterator[tarfile.TarFile]:
        with self.open() as file, tarfile.open(fileobj=file) as tar:
            yield tar


def from_bytes(data: bytes) -> Archive:
    return Archive(hashlib.sha256(data).hexdigest(), len(data), data)


def from_text(text: str, digest: str, place: str) -> Archive:
    """`digest` may be its start only."""
    with contextlib.suppress(ValueError):
        archive = from_bytes(base64.b85decode(text.translate(FROM_TEXT)))
        if archive.digest.startswith(digest):
            return archive
    raise InputError(
        f"{place}: the archive in it was altered. Compile the pipeline's source again."
    )


def from_file(path: Path) -> Archive:
    with path.open("rb") as file:
        return Archive(hash_of(file), file.tell(), path)


def pack(files: Mapping[str, bytes], dense: bool = False, level: int = 9) -> Archive:
    """The same files give the same bytes.

    A `dense` one takes a sixth less room, with bzip2, which a Python built by hand may lack.
    """
    tar = b"".join(
        part
        for name, data in sorted(files.items())
        for part in (_header(name, len(data)), data, _padding(len(data)))
    )
    tar += bytes(2 * tarfile.BLOCKSIZE)
    if dense and importlib.util.find_spec("_bz2"):
        import bz2

        archive = from_bytes(bz2.compress(tar))
    else:
        with gzip.GzipFile("", "wb", level, buffer := io.BytesIO(), 0) as packed:
            packed.write(tar)
        archive = from_bytes(buffer.getvalue())
    archive.files = {name: len(files[name]) for name in sorted(files) if name != ABOUT}
    return archive


def pack_component(files: Mapping[str, bytes]) -> Archive:
    own_bytes = sum(len(data) for name, data in files.items() if name.startswith("trainpool/"))
    return pack(files, dense=own_bytes > _DENSE_FROM)


def pack_files(files: Iterable[tuple[str, str]], about: object = None) -> Archive:
    """Pack pairs of a name and a path, in constant memory.

    Its fingerprint covers the names and contents. Unlike the digest, that does not depend on this
    format, on the version of zlib, or on `about`, which is for the runtime.
    """
    handle, target = tempfile.mkstemp(SUFFIX, dir=_scratch())
    fingerprint, sizes = hashlib.sha256(), {}
    try:
        with (
            open(handle, "wb") as raw,
            gzip.GzipFile("", "wb", 6, raw, 0) as packed,
            io.BufferedWriter(packed, _BLOCK) as tar,
        ):
            for name, path in sorted(files):
                with open(path, "rb", 0) as file:
                    state = os.fstat(file.fileno())
                    sizes[name] = left = state.st_size
                    tar.write(_header(name, left, bool(state.st_mode & 0o100)))
                    fingerprint.update(b"%s\0%d\0" % (os.fsencode(name), left))
                    while left and (block := file.read(min(left, _BLOCK))):
                        tar.write(block)
                        fingerprint.update(block)
                        left -= len(block)
                if left:
                    raise InputError(f"{path}: it shrank while it was packed. Try again.")
                tar.write(_padding(sizes[name]))
            if about:
                text = json.dumps(about, sort_keys=True).encode()
                tar.write(_header(ABOUT, len(text)) + text + _padding(len(text)))
            tar.write(bytes(2 * tarfile.BLOCKSIZE))
    except OSError as error:
        place = error.filename or tempfile.gettempdir()
        raise InputError(f"{place}: cannot pack the source: {error.strerror}.") from None
    archive = from_file(Path(target))
    archive.files, archive.fingerprint = sizes, fingerprint.hexdigest()[:16]
    return archive


def _header(name: str, size: int, executable: bool = False) -> bytes:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = size, 0o755 if executable else 0o644
    return entry.tobuf(tarfile.GNU_FORMAT, "utf-8")


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


@functools.cache
def _scratch() -> str:
    folder = tempfile.mkdtemp(prefix="trainpool-archives-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
