"""Choose how each archive reaches its tasks: carried in the pipeline, or stored in a bucket."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from trainpool.config.layers import top_level
from trainpool.errors import InputError
from trainpool.ir import archives as ir
from trainpool.ir.archives import Carrier, Producer
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.packaging import archive as archives
from trainpool.packaging import code_folder, component, source_size
from trainpool.packaging.archive import Archive
from trainpool.packaging.component import Part
from trainpool.planning.traits import Traits
from trainpool.results import ArchivePlan, size_text
from trainpool.runtime.step.project import PROJECT, SOURCE
from trainpool.targets import containers
from trainpool.targets.base import Target

# What the rewritten pipeline is for. `distribute` can count on nothing but the pipeline itself.
Purpose = Literal["run", "compile", "submit", "publish", "distribute"]


@dataclass
class Route(Producer):
    """One archive, and its way to the tasks. With no `uri` or `carrier`, their commands hold it."""

    # Unknown where it is stored, and no copy lies beside the compiled file.
    archive: Archive | None = None
    tasks: list[str] = field(default_factory=list)
    # The pipeline did not have it yet.
    is_new: bool = False

    @property
    def is_ours(self) -> bool:
        """The runtime, or the code of a bundled component."""
        names = self.archive.files if self.archive and self.role != SOURCE else ()
        return any(name.startswith(("trainpool/", "trainpool_runtime/")) for name in names)

    @property
    def text_size(self) -> int:
        return -(-self.archive.size * 5 // 4) if self.archive else 0


class Router:
    """It is told what the tasks need, chooses the routes, and only then adds their steps."""

    def __init__(self, pipeline: Pipeline, target: Target) -> None:
        self._pipeline, self._target, self._traits = pipeline, target, target.traits
        self._has_named_store = top_level(target.config, "store") is not None
        self.notes: list[str] = []
        self._routes = {key: _known(p, pipeline) for key, p in ir.producers_in(pipeline).items()}
        self._inline: dict[str, Route] = {}
        # The bundled components that are not selected, and have archives in their commands.
        self._unselected: dict[Task, tuple[list[Part], Carrier]] = {}
        self._is_changed = not ir.are_connected(pipeline)

    @property
    def routes(self) -> list[Route]:
        return [*self._routes.values(), *(route for route in self._inline.values() if route.tasks)]

    def add(self, task: Task, part: Part, carrier: Carrier) -> None:
        """Have the archive reach the task, unless its command holds it."""
        ref, archive = part
        role, key = SOURCE if ref.role == PROJECT else ref.role, ir.key_of(ref.digest)
        route = Route(role, key, ref.digest, archive=archive)
        if ref.text:
            self._inline.setdefault(key, route).tasks.append(task.path)
            return
        if key not in self._routes:
            if archive is None:
                raise InputError(
                    f"task {task.path}: its {role} is too large to be part of a component, and "
                    f"{self._pipeline.origin} lacks it. Give trainpool the pipeline's Python file."
                )
            self._routes[key] = replace(route, carrier=carrier, is_new=True)
            self._is_changed = True
        if key not in ir.asked_by(task.component):
            ir.ask_for(task, key)
            self._is_changed = True

    def add_unselected(self, task: Task) -> None:
        """A bundled component stays as it is, but for the inputs of archives that it lacks."""
        parts = component.parts_of(task.command, f"task {task.path}")[1]
        for part in parts:
            if not (part.ref.text or ir.can_take_inputs(task.spec)):
                raise too_large_for_exit_task(task)
            carrier = self._target.carrier(task, None)
            self.add(task, part, carrier)
            if part.ref.text and ir.can_take_inputs(task.spec):
                self._unselected[task] = parts, carrier

    def connect(self, purpose: Purpose, parameters: Json) -> bool:
        """Edit the pipeline, and say whether that was needed."""
        self._list_tasks()
        if purpose == "run":
            self._use_local_files()
        else:
            self._store_by_size(purpose)
            self._fit_the_run(purpose, parameters)
        self._write(self._pipeline)
        return self._is_changed

    def _list_tasks(self) -> None:
        for route in self._routes.values():
            route.tasks = []
        for task in (task for task in self._pipeline.tasks if not task.is_dag):
            for key in ir.asked_by(task.component):
                if key not in self._routes:
                    raise InputError(
                        f"task {task.path}: nothing in {self._pipeline.origin} supplies its "
                        f"archive {key}. Compile the pipeline's source again."
                    )
                self._routes[key].tasks.append(task.path)

    def _write(self, pipeline: Pipeline) -> None:
        """Into the pipeline, or into a copy that is to be measured."""
        if self._is_changed:
            _connect(pipeline, self._routes.values(), self._traits)

    def _move(self, route: Route, uri: str) -> None:
        assert route.archive
        route.uri, self._is_changed = uri, True
        route.facts = {"files": len(route.archive.files), "bytes": route.archive.size}

    def _use_local_files(self) -> None:
        for route in self._routes.values():
            if route.archive is None:
                raise InputError(missing(route, self._pipeline))
            if route.uri or route.is_new or route.is_held:
                self._move(route, str(route.archive.path))

    def _store_by_size(self, purpose: Purpose) -> None:
        if purpose in ("submit", "publish"):
            self._store_all()
        traits = self._traits
        for route in self._carried():
            size = route.text_size
            # Where archives are held, our own code is no reason to need an upload.
            if size <= traits.carried_safely or (route.is_ours and traits.reader):
                continue
            is_stored = self._store(route, purpose, size > traits.carried_at_most)
            if not is_stored and traits.carrying_risk:
                self.notes.append(
                    f"the {route.role} of {route.tasks[0]} is carried as {size:,} bytes of text, "
                    f"and {traits.carrying_risk}. Set `store` to avoid that."
                )

    def _store_all(self) -> None:
        """What a compiled file carries stays there, unless the config names a store."""
        wanted = [r for r in self._routes.values() if self._has_named_store or r.is_new]
        wanted = [route for route in wanted if not route.uri]
        if wanted and (store := self._target.store(self._pipeline)):
            for route in wanted:
                self._move(route, f"{store}/{route.digest}{archives.SUFFIX}")

    def _fit_the_run(self, purpose: Purpose, parameters: Json) -> None:
        """Where the platform limits a run as a whole."""
        estimate = self._target.workflow_size
        while estimate and (self._carried() or self._unselected):
            trial = Pipeline(*copy.deepcopy((self._pipeline.spec, self._pipeline.platform)))
            self._write(trial)
            found, carried = estimate(trial, parameters), self._carried()
            if found.is_safe:
                return
            if self._unselected:
                self._empty_commands()
                self._store_by_size(purpose)
                continue
            # A run that is too large even without them is none of their doing.
            if not found.is_mostly(sum(route.text_size for route in carried)):
                return
            if not self._store(carried[0], purpose, found.is_hopeless, found.describe()):
                return

    def _carried(self) -> list[Route]:
        """The new archives that are not stored, largest first."""
        carried = (route for route in self._routes.values() if route.is_new and not route.uri)
        return sorted(carried, key=lambda route: -route.text_size)

    def _empty_commands(self) -> None:
        """The Workflow has a command again for each execution, and a held archive once."""
        for task, (parts, carrier) in self._unselected.items():
            self._pipeline.unshare(task)
            task.container["command"] = component.without_texts(task.container["command"])
            for part in parts:
                self.add(task, part.as_input(), carrier)
        emptied, self._unselected = {task.path for task in self._unselected}, {}
        for route in self._inline.values():
            route.tasks = [path for path in route.tasks if path not in emptied]
        self._list_tasks()

    def _store(self, route: Route, purpose: Purpose, needed: bool, why: str = "") -> bool:
        assert route.archive
        try:
            store = None if purpose == "distribute" else self._target.store(self._pipeline)
        except InputError:
            # Such as an unset variable, which is no error while the archive can be carried.
            if needed:
                raise
            return False
        if store is not None:
            self._move(route, f"{store}/{route.archive.name}" if store else route.archive.name)
        elif needed:
            most = size_text(self._traits.carried_at_most * 4 // 5)
            remedy = self._traits.store_remedy
            if purpose == "distribute":
                remedy = "KFP's own compiler cannot store it: use `trainpool compile` or `submit`."
            raise InputError(
                f"task {route.tasks[0]}: its {route.role} has {size_text(route.archive.size)} "
                f"compressed, and {why or f'a pipeline can carry {most}'}. Its largest parts: "
                f"{source_size.largest_parts(route.archive.files)}. Exclude what is not needed, or "
                f"store it. {remedy}"
            )
        return store is not None

    def plans(self, workflow_room: int | None) -> list[ArchivePlan]:
        order = ["source", "script", "modules", "component", "runtime"]
        routes = sorted(self.routes, key=lambda route: (order.index(route.role), route.tasks))
        return [self._plan(route, workflow_room) for route in routes]

    def _plan(self, route: Route, workflow_room: int | None) -> ArchivePlan:
        archive, facts = route.archive, route.facts
        size = archive.size if archive else int(facts.get("bytes", 0))
        how: Literal["carried", "stored", "inline"] = "inline"
        room: int | None = component.INLINE_BYTES - size
        if route.uri:
            how = "stored"
            room = source_size.BYTES - sum(archive.files.values()) if archive else None
        elif route.carrier:
            traits = self._traits
            is_bound = traits.carrying_risk or (self._has_named_store and not route.is_ours)
            most = traits.carried_safely if is_bound else traits.carried_at_most
            rooms = [most - route.text_size, workflow_room]
            how, room = "carried", min(room for room in rooms if room is not None) * 4 // 5
        return ArchivePlan(
            role=route.role,
            digest=route.digest,
            tasks=route.tasks,
            file_count=len(archive.files) if archive else int(facts.get("files", 0)),
            size_bytes=size,
            route=how,
            uri=route.uri,
            room_bytes=room and max(room, 0),
            files=list(archive.files) if archive else [],
            left_out=dict(archive.left_out) if archive else {},
        )


def carry_instead(pipeline: Pipeline, routes: list[Route], traits: Traits) -> bool:
    """Take the archives back from the store, if all are small and were put there just now."""
    stored = [route for route in routes if route.uri]
    if not all(route.carrier and route.text_size <= traits.carried_safely for route in stored):
        return False
    for route in stored:
        route.uri = None
    _connect(pipeline, (route for route in routes if route.carrier), traits)
    return True


def _known(producer: Producer, pipeline: Pipeline) -> Route:
    route = Route(**vars(producer))
    if route.uri is None:
        place = f"{pipeline.origin}: task {route.name}"
        route.archive = archives.from_text(route.text, route.key, place)
        return replace(route, digest=route.archive.digest)
    name = route.uri.rpartition("/")[2]
    route.digest = name.removesuffix(archives.SUFFIX)
    path = pipeline.file and code_folder.beside(pipeline.file) / name
    if path and path.is_file():
        route.archive = archives.from_file(path)
        if route.archive.digest != route.digest:
            raise InputError(
                f"{path}: it was altered or cut short. Copy it again, or compile the "
                "pipeline's source again."
            )
    return route


def _connect(pipeline: Pipeline, routes: Iterable[Route], traits: Traits) -> None:
    producers = {route.key: route for route in routes}
    for route in producers.values():
        if route.archive and not route.uri:
            route.text = route.archive.text
    ir.connect(pipeline, producers, traits.reader() if traits.reader else None)


def missing(route: Route, pipeline: Pipeline) -> str:
    folder = code_folder.beside(pipeline.file or Path("pipeline.yaml"))
    return (
        f"{folder / route.digest}{archives.SUFFIX}: no such file. It is the {route.role} of "
        f"{route.tasks[0]}. Keep {folder.name}/ beside the compiled file, or compile again."
    )


def too_large_for_exit_task(task: Task) -> InputError:
    return InputError(f"task {task.path}: its code is too large. {containers.size_remedy(task)}")
