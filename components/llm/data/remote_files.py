"""Reach folders, s3:// and gs://, and download from them."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from pyarrow import fs

from ...training.recipe import BadInput

# pyarrow would go on trying in silence for 15 minutes, also when it has no credentials.
_PATIENCE = timedelta(seconds=60)


def is_remote(uri: str) -> bool:
    return "://" in uri


def as_rehearsed(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """A rehearsal reads its data from the real bucket, and exports to a folder of its own."""
    if "TRAINPOOL_REHEARSAL" not in os.environ:
        return inputs
    rehearsal = json.loads(os.environ["TRAINPOOL_REHEARSAL"])
    for name, value in rehearsal["reading"].items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    return {**inputs, "export_uri": inputs["export_uri"] and rehearsal["export"]}


def open_store(uri: str, name: str) -> tuple[Any, str]:
    scheme, _, path = uri.rstrip("/").partition("://")
    env = os.environ.get
    if not is_remote(uri):
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(uri))
    if scheme == "s3" and path:
        endpoint = env("AWS_ENDPOINT_URL_S3") or env("AWS_ENDPOINT_URL")
        region = env("AWS_REGION") or env("AWS_DEFAULT_REGION") or (endpoint and "us-east-1")
        region = region or fs.resolve_s3_region(path.partition("/")[0])
        return fs.S3FileSystem(region=region, endpoint_override=endpoint), path
    if scheme == "gs" and path:
        options = {}
        if emulator := env("STORAGE_EMULATOR_HOST"):
            how, _, host = emulator.rpartition("://")
            options = {"anonymous": True, "scheme": how or "http", "endpoint_override": host}
        return fs.GcsFileSystem(retry_time_limit=_PATIENCE, **options), path
    raise BadInput(f"{name}: {uri} is not a folder, s3://BUCKET/PATH or gs://BUCKET/PATH.")


def files_in(system: Any, path: str) -> list[str]:
    if system.get_file_info(path).is_file:
        return [path]
    found = system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    return sorted(info.path for info in found if info.is_file)


def download(uri: str, folder: str, name: str, wanted: Any = None) -> str:
    """Returns where it now is. `wanted` chooses among a folder's files by their names."""
    try:
        system, path = open_store(uri, name)
        found, local = files_in(system, path), Path(folder, name, os.path.basename(path))
        for remote in filter(wanted, found):
            if ".." in remote.split("/"):
                raise BadInput(f"{name}: {remote} has `..` in its name. Rename it.")
            copy = Path(f"{local}{remote.removeprefix(path)}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            if wanted and not copy.exists():
                print(f"fetching {copy.name}", file=sys.stderr, flush=True)
                fs.copy_files(remote, str(copy), source_filesystem=system, chunk_size=32 << 20)
        if found and not wanted:
            fs.copy_files(path, str(local), source_filesystem=system, chunk_size=32 << 20)
    except OSError as error:
        raise BadInput(
            f"{name}: cannot read {uri}: {error}. Check the name and credentials."
        ) from None
    if not found:
        raise BadInput(f"{name}: there is nothing at {uri}. Check the name.")
    return str(local)
