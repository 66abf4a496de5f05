"""Send a pipeline's archives and local data to the store, each named by its contents."""

import functools
import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainpool.compiler import local_paths, routes
from trainpool.compiler.rewrite import Rewrite
from trainpool.errors import InputError, listing
from trainpool.ir.pipeline import Json
from trainpool.packaging import buckets as store
from trainpool.packaging import credentials, sources
from trainpool.results import UploadResult, size_text
from trainpool.runtime.system import transfer

_LOG = logging.getLogger("trainpool")
_AT_ONCE = 8


def upload_archives(done: Rewrite) -> UploadResult:
    result = UploadResult([], [])
    buckets = functools.cache(store.open_bucket)
    for route in done.routes:
        if not route.uri or "://" not in route.uri:
            continue
        bucket = buckets(route.uri.rpartition("/")[0])
        if bucket.has_archive(route.uri, route.digest, route.archive):
            result.present.append(route.uri)
        elif route.archive is None:
            raise InputError(f"{routes.missing(route, done.pipeline)} The store lacks it too.")
        else:
            size = size_text(route.archive.size)
            sent = bucket.write(route.uri, route.archive.path)
            (result.uploaded if sent else result.present).append(route.uri)
            if sent:
                _LOG.info("uploaded the %s (%s) to %s", route.role, size, route.uri)
    return result


def upload_data(done: Rewrite, parameters: Json, sends: bool = True) -> None:
    """The pipeline and `parameters` then name the copies, even without `sends`."""
    buckets = functools.cache(store.open_bucket)

    @functools.cache
    def upload(path: Path) -> str:
        root = done.target.store(done.pipeline)
        if not root:
            raise InputError(
                f"{path}: dsl.importer names this path, so it must be uploaded. "
                f"{done.target.traits.store_remedy}"
            )
        try:
            return _upload(path, root, buckets(root) if sends else None)
        except OSError as error:
            raise InputError(f"{error.filename}: cannot read it: {error.strerror}.") from None

    local_paths.replace_paths(done, parameters, upload)


def _upload(path: Path, root: str, bucket: store.Bucket | None) -> str:
    """It keeps its name, since readers go by a file's ending."""
    files, digest = _data_files(path), hashlib.sha256()
    for name, source in files.items():
        with source.open("rb") as file:
            digest.update(b"%s\0%s\0" % (os.fsencode(name), transfer.hash_of(file).encode()))
    folder = f"{root}/data/{digest.hexdigest()}"
    if bucket is None:
        return f"{folder}/{path.name}"

    def send(name: str) -> int | None:
        uri, size = f"{folder}/{name}", files[name].stat().st_size
        found = bucket.find(uri)
        if found and found.size != size:
            raise store.altered(uri)
        if not found and size > 64 << 20:
            _LOG.info("uploading %s (%s)", files[name], size_text(size))
        return size if not found and bucket.write(uri, files[name]) else None

    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        sent = [size for size in pool.map(send, files) if size is not None]
    finally:
        pool.shutdown(cancel_futures=True)
    if sent:
        _LOG.info("uploaded %s (%s) to %s/%s", path, size_text(sum(sent)), folder, path.name)
    return f"{folder}/{path.name}"


def _data_files(path: Path) -> dict[str, Path]:
    """git is not asked, since data is what it usually ignores."""
    files, withheld = {}, []
    for _, inside, source in transfer.below([str(path)]):
        name = f"{path.name}/{inside}".rstrip("/")
        if os.path.isfile(source) and not {".git", ".trainpool"} & set(inside.split("/")):
            why = credentials.by_name(name) or credentials.by_contents(
                name, sources.head_of(source)
            )
            # It may be data that is needed, so to leave it out could change the result.
            if why == credentials.HOLDS_A_SECRET:
                raise InputError(f"{source}: {why}, and would be uploaded. Take that out of it.")
            if why:
                withheld.append(f"{name} ({why})")
            else:
                files[name] = Path(source)
    left_out = f"left out {listing(withheld, 8)}"
    if not files:
        why = left_out if withheld else "it has no files"
        raise InputError(f"{path}: nothing to upload for dsl.importer: {why}. Check the path.")
    if withheld:
        _LOG.warning("%s: %s", path, left_out)
    return files
