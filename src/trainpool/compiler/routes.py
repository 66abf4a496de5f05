"""Choose how each archive reaches its tasks: carried in the pipeline, or stored in a bucket."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainpool.config.layers import top_level
from trainpool.errors import InputError
from trainpool.ir import archives as ir
from trainpool.ir.archives import Carrier, Producer, Reader
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.packaging import archive as archives
from trainpool.packaging import code_folder, component, source_size
from trainpool.packaging.archive import Archive
from trainpool.results import ArchivePlan, size_text
from trainpool.runtime.step.project import PROJECT, SOURCE, ArchiveRef
from trainpool.targets import containers
from trainpool.targets.base import Target

# What the rewritten pipeline is for. `distribute` can count on nothing but the pipeline itself.
Purpose = Literal["run", "compile", "submit", "distribute"]


@dataclass
class Route:
    """One archive, and its way to the tasks that take it."""

    role: str
    digest: str
    # Unknown where it is stored, and no copy lies beside the compiled file.
    archive: Archive | None
    tasks: list[str] = field(default_factory=list)
    # None where it is in the tasks' own commands.
    producer: Producer | None = None
    carrier: Carrier | None = None

    @property
    def uri(self) -> str | None:
        return self.producer.uri if self.producer else None

    @property
    def is_ours(self) -> bool:
        """The runtime, or the code of a bundled component."""
        names = self.archive.files if self.archive and self.role != SOURCE else ()
        return any(name.startswith(("trainpool/", "trainpool_runtime/")) for name in names)

    def store_at(self, uri: str) -> None:
        assert self.archive
        facts = {"files": len(self.archive.files), "bytes": self.archive.size}
        self.producer = Producer.importing(self.role, self.digest, uri, facts)

    def carry(self, reader: Reader | None) -> None:
        assert self.archive and self.carrier
        text = self.archive.text
        self.producer = Producer.carrying(self.role, self.digest, text, self.carrier, reader)


class Router:
    def __init__(self, pipeline: Pipeline, target: Target) -> None:
        self._pipeline, self._target = pipeline, target
        self.notes: list[str] = []
        self._routes = {key: self._known(s) for key, s in ir.producers_in(pipeline).items()}
        self._inline: dict[str, Route] = {}
        # The bundled components that are not selected, and have archives in their commands.
        self._unselected: dict[Task, Carrier] = {}
        self._new: list[Route] = []
        self._rewired = not ir.are_connected(pipeline)

    @property
    def routes(self) -> list[Route]:
        return [*self._routes.values(), *self._inline.values()]

    def add(self, task: Task, ref: ArchiveRef, archive: Archive | None, carrier: Carrier) -> None:
        """Have the archive reach the task, unless its command holds it."""
        role, key = SOURCE if ref.role == PROJECT else ref.role, ir.key_of(ref.digest)
        if ref.text:
            self._inline.setdefault(key, Route(role, ref.digest, archive)).tasks += [task.path]
            return
        if not ir.can_take_inputs(task.spec):
            raise too_large_for_exit_task(task)
        self._rewired |= key not in ir.asked_by(task.component)
        ir.ask_for(task, ref.digest)
        if key not in self._routes:
            if archive is None:
                raise InputError(
                    f"task {task.path}: its {role} is too large to be part of a component, and "
                    f"{self._pipeline.origin} lacks it. Give trainpool the pipeline's Python file."
                )
            self._routes[key] = Route(role, ref.digest, archive, [], None, carrier)
            self._new.append(self._routes[key])

    def add_unselected(self, task: Task) -> None:
        """A bundled component stays as it is, but for the inputs of archives that it lacks."""
        place = f"task {task.path}"
        for ref in component.without_archives(task.command, place)[1]:
            carrier = self._target.carrier(task, None)
            self.add(task, ref, component.archive_of(ref, place), carrier)
            if ref.text and ir.can_take_inputs(task.spec):
                self._unselected[task] = carrier

    def connect(self, purpose: Purpose, parameters: Json) -> bool:
        """Edit the pipeline, and say whether that was needed."""
        self._list_tasks()
        if purpose == "run":
            self._use_local_files()
        else:
            self._choose(purpose, parameters)
        if self._rewired:
            self._connect()
        return self._rewired

    def _list_tasks(self) -> None:
        for route in self._routes.values():
            route.tasks = []
        for task in self._pipeline.tasks:
            for key in [] if task.is_dag else ir.asked_by(task.component):
                if key not in self._routes:
                    raise InputError(
                        f"task {task.path}: nothing in {self._pipeline.origin} supplies its "
                        f"archive {key}. Compile the pipeline's source again."
                    )
                self._routes[key].tasks.append(task.path)

    def _connect(self) -> None:
        for route in self._routes.values():
            if not route.uri:
                route.carry(self._target.traits.reader and self._target.traits.reader())
        ir.connect(self._pipeline, {k: r.producer for k, r in self._routes.items() if r.producer})

    def _known(self, producer: Producer) -> Route:
        pipeline = self._pipeline
        if producer.uri is None:
            place = f"{pipeline.origin}: task {producer.name}"
            archive = archives.from_text(producer.text, producer.key, place)
            return Route(producer.role, archive.digest, archive, [], producer, producer.carrier)
        name = producer.uri.rpartition("/")[2]
        route = Route(producer.role, name.removesuffix(archives.SUFFIX), None, [], producer)
        path = pipeline.file and code_folder.beside(pipeline.file) / name
        if path and path.is_file():
            route.archive = archives.from_file(path)
            if route.archive.digest != route.digest:
                raise InputError(
                    f"{path}: it was altered or cut short. Copy it again, or compile the "
                    "pipeline's source again."
                )
        return route

    def _use_local_files(self) -> None:
        for route in self._routes.values():
            if route.archive is None:
                raise InputError(missing(route, self._pipeline))
            if route.uri or not route.producer or route.producer.holder:
                route.store_at(str(route.archive.path))
                self._rewired = True

    def _store_all(self) -> None:
        """What a compiled file carries stays there, unless the config names a store."""
        named = top_level(self._target.config, "store")
        wanted = [route for route in self._routes.values() if not route.uri] if named else self._new
        if wanted and (store := self._target.store(self._pipeline)):
            for route in wanted:
                route.store_at(f"{store}/{route.digest}{archives.SUFFIX}")
            self._rewired, self._new = True, []

    def _choose(self, purpose: Purpose, parameters: Json) -> None:
        target = self._target
        if purpose == "submit":
            self._store_all()
        for route in sorted(self._new, key=_text_size, reverse=True):
            size = 0 if route.uri else _text_size(route)
            # Where archives are held, our own code is no reason to need an upload.
            if size <= target.traits.carried_safely or (route.is_ours and target.traits.reader):
                continue
            is_stored = self._store(route, purpose, size > target.traits.carried_at_most)
            if not is_stored and target.traits.carrying_risk:
                self.notes.append(
                    f"the {route.role} of {route.tasks[0]} is carried as {size:,} bytes of text, "
                    f"and {target.traits.carrying_risk}. Set `store` to avoid that."
                )
        while self._new or self._unselected:
            if self._rewired:
                self._connect()
            found = target.workflow_size(self._pipeline, parameters)
            if not found or found.is_safe:
                return
            if self._unselected:
                self._empty_commands()
                return self._choose(purpose, parameters)
            carried = sorted((route for route in self._new if not route.uri), key=_text_size)
            # A run that is too large even without them is none of their doing.
            if not (carried and found.is_mostly(sum(map(_text_size, carried)))):
                return
            if not self._store(carried[-1], purpose, found.is_hopeless, found.describe()):
                return

    def _empty_commands(self) -> None:
        """The Workflow has a command again for each execution, and a held archive once."""
        for task, carrier in self._unselected.items():
            self._pipeline.unshare(task)
            place = f"task {task.path}"
            for ref in component.without_archives(task.command, place)[1]:
                self.add(task, ref._replace(text=""), component.archive_of(ref, place), carrier)
            command = component.without_texts(task.container["command"])
            task.set_container({**task.container, "command": command})
        moved = {task.path for task in self._unselected}
        for route in self._inline.values():
            route.tasks = [path for path in route.tasks if path not in moved]
        self._inline = {key: route for key, route in self._inline.items() if route.tasks}
        self._unselected = {}
        self._list_tasks()

    def _store(self, route: Route, purpose: Purpose, needed: bool, why: str = "") -> bool:
        assert route.archive
        target = self._target
        try:
            store = None if purpose == "distribute" else target.store(self._pipeline)
        except InputError:
            # Such as an unset variable, which is no error while the archive can be carried.
            if needed:
                raise
            return False
        if store is not None:
            route.store_at(f"{store}/{route.archive.name}" if store else route.archive.name)
        elif needed:
            most = size_text(target.traits.carried_at_most * 4 // 5)
            remedy = target.traits.store_remedy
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
        archive, producer = route.archive, route.producer
        facts = producer.importer.get("metadata", {}) if producer else {}
        size = archive.size if archive else int(facts.get("bytes", 0))
        how: Literal["carried", "stored", "inline"] = "inline"
        room: int | None = component.INLINE_BYTES - size
        if route.uri:
            how, room = (
                "stored",
                source_size.BYTES - sum(archive.files.values()) if archive else None,
            )
        elif producer:
            target = self._target
            is_bound = target.traits.carrying_risk or (
                top_level(target.config, "store") and not route.is_ours
            )
            most = target.traits.carried_safely if is_bound else target.traits.carried_at_most
            rooms = [most - _text_size(route), workflow_room]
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


def missing(route: Route, pipeline: Pipeline) -> str:
    folder = code_folder.beside(pipeline.file or Path("pipeline.yaml"))
    return (
        f"{folder / route.digest}{archives.SUFFIX}: no such file. It is the {route.role} of "
        f"{route.tasks[0]}. Keep {folder.name}/ beside the compiled file, or compile again."
    )


def too_large_for_exit_task(task: Task) -> InputError:
    return InputError(f"task {task.path}: its code is too large. {containers.size_remedy(task)}")


def _text_size(route: Route) -> int:
    return route.archive.text_size if route.archive else 0
