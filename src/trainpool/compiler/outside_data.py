"""Find the tasks that only name their data, as a platform's cache would take the name for it."""

import functools
import json
import re
import tarfile
from collections.abc import Collection, Iterator, Sequence

from trainpool.compiler.routes import Route
from trainpool.ir import archives, first_run, mark, values
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.packaging.archive import Archive
from trainpool.packaging.component import without_archives
from trainpool.runtime.specs.task import HIDDEN
from trainpool.runtime.step.install import split_prelude
from trainpool.runtime.step.project import COMPONENT, SETTINGS
from trainpool.runtime.step.sameness import DRIVERS
from trainpool.targets.retrying import checkpoint_dir

_TEXT_TYPES = ("STRING", "LIST", "STRUCT")
# Of the bundled trainers.
_CHOICES = ("schedule", "strategy", "precision", "report_to")
# Not the places where torch's ranks meet.
_PLACE = re.compile(r"/gcs/|/mnt/nfs/|://(?<!env://)(?<!tcp://)(?!localhost|127\.)")
# Clients of databases, stores and web services, which take names that are no URIs.
_CLIENTS = (
    *DRIVERS,
    *("pymysql", "sqlalchemy", "pymongo", "redis", "snowflake", "databricks", "pyspark", "trino"),
    *("feast", "boto3", "minio", "azure", "google.cloud", "pandas_gbq", "bigframes", "datasets"),
    *("requests", "httpx", "aiohttp", "urllib.request"),
)
_IMPORT = re.compile(rf"(?m)^[ \t]*(from|import) ([\w. ]+, *)*({'|'.join(_CLIENTS)})\b")
_MOUNTS = {"pvcMount", "secretAsEnv", "secretAsVolume"}
_CODE = re.compile(r"(?!trainpool(_runtime)?/|\.|pyproject).*\.(py|sh|ya?ml|json|toml|cfg|ini|gin)")
_SEARCHED_BYTES = 1 << 20


def in_containers(pipeline: Pipeline) -> set[str]:
    """The paths of those whose own container names it. The rewrite encodes that."""
    found = set()
    for task in (task for task in pipeline.tasks if task.container and not mark.read(task)):
        command = split_prelude(without_archives(task.command, f"task {task.path}")[0])[1]
        has_path = any("/" in value for value in task.env.values())
        if has_path or _MOUNTS & task.kubernetes.keys() or any(map(_names_a_place, command)):
            found.add(task.path)
    return found


def tasks(
    pipeline: Pipeline,
    routes: Sequence[Route],
    parameters: Json | None,
    known: Collection[str] = (),
    trusts_cache: bool = False,
) -> Iterator[Task]:
    """`known` is from `in_containers`. A compiled file has None for its `parameters`.

    With `trusts_cache`, only bundled components and tasks with a `checkpoint_dir` count.
    """
    bundled: dict[str, Json] = {}
    for route in routes:
        if route.role == COMPONENT and route.archive and route.is_ours:
            bundled |= dict.fromkeys(route.tasks, json.loads(route.archive.read()[SETTINGS]))
    # In a file, a task that is not selected stays as KFP has compiled it.
    takes_all = parameters is not None and bool(bundled or any(map(mark.read, pipeline.tasks)))
    has_place, importers = functools.cache(_has_place), archives.importers(pipeline)
    for task in pipeline.tasks:
        settings = bundled.get(task.path)
        is_training = bool(settings or checkpoint_dir(task))
        is_counted = bool(mark.read(task)) or (takes_all and _is_users(task))
        if first_run.has(task) or not (is_training or (is_counted and not trusts_cache)):
            continue
        given = parameters
        if given is None:
            given = dict.fromkeys(pipeline.inputs, "/") if is_training else {}
        if (
            task.path in known
            or any("/" in text or "{{$" in text for text in _texts(task, given, settings or {}))
            or _takes_an_import(task, importers)
            or _has_a_secret(task)
            or any(has_place(r.archive) for r in routes if r.archive and task.path in r.tasks)
        ):
            yield task


def _is_users(task: Task) -> bool:
    is_platforms = task.is_google_launcher or task.is_volume_step
    return bool(task.container) and not (is_platforms or archives.is_added(task))


def _has_a_secret(task: Task) -> bool:
    """It logs in somewhere."""
    marked = mark.read(task)
    return bool(marked and any(key.startswith("secret_env.") for key in marked.plan["settings"]))


def _names_a_place(code: str) -> bool:
    """Or imports a client. Outside a comment."""
    return bool(_IMPORT.search(code)) or any(
        "#" not in code[code.rfind("\n", 0, found.start()) + 1 : found.start()]
        for found in _PLACE.finditer(code)
    )


def _has_place(archive: Archive) -> bool:
    if not any(map(_CODE.fullmatch, archive.files)):
        return False
    with archive.open() as packed, tarfile.open(fileobj=packed) as tar:
        files = filter(None, (tar.extractfile(item) for item in tar if _CODE.fullmatch(item.name)))
        return any(_names_a_place(file.read(_SEARCHED_BYTES).decode("latin-1")) for file in files)


def _texts(task: Task, parameters: Json, settings: Json) -> Iterator[str]:
    yield from settings.get("args", [])
    yield from (value for name, value in task.env.items() if name != mark.VARIABLE)
    if marked := mark.read(task):
        yield from marked.plan["env"].values()
    for name, definition in task.inputs.items():
        is_choice = name in _CHOICES and settings.get("compares_data")
        is_text = definition.get("parameterType") in _TEXT_TYPES
        if is_text and not is_choice and not name.startswith(HIDDEN):
            found = values.values_of(task, name, parameters)
            # What another task gives may be anything.
            yield "/" if name in task.bound and not found else json.dumps(found)


def _takes_an_import(task: Task, importers: list[Task]) -> bool:
    # A sub-pipeline may hand on what it imports.
    around = (each for importer in importers for each in (*importer.ancestors, importer))
    beside = {each.name for each in around if each.parent is task.parent}
    return any(
        source["taskOutputArtifact"]["producerTask"] in beside
        if "taskOutputArtifact" in source
        else bool(importers)
        for name, source in task.spec.get("inputs", {}).get("artifacts", {}).items()
        if not name.startswith(HIDDEN)
    )
