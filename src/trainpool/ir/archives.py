"""The tasks that supply archives, and the hidden inputs through which other tasks take them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from trainpool.ir.pipeline import ALWAYS, Json, Pipeline, Task, at, step_spec
from trainpool.runtime.specs.task import FROM_TEXT, HIDDEN

# Format 2 has archives that several steps write, a part each.
_PRODUCER = re.compile(rf"{HIDDEN}(?!holder)([a-z]+)-([0-9a-f]{{12}})(?:-part-(\d+))?")
_INPUT = re.compile(rf"{HIDDEN}([0-9a-f]{{12}})")
CHECK_STEP = HIDDEN + "check-"
# A group that never runs, and in it a step for each archive whose command is the archive's text.
_HOLDERS, _HOLDER = HIDDEN + "archives", HIDDEN + "holder-"
NEVER = {"condition": "false"}
_OUTPUT = "artifact"
_PATH = f"{{{{$.outputs.artifacts['{_OUTPUT}'].path}}}}"
ANY_ARTIFACT = {"schemaTitle": "system.Artifact", "schemaVersion": "0.0.1"}
# kfp.local refuses a command that lacks the name in the comment, and sees only the outputs that
# a step reports.
_WRITE = f"""\
import base64,json,os,sys # kfp.dsl.executor_main
path,given,text=sys.argv[1:]
os.makedirs(os.path.dirname(path),exist_ok=True)
with open(path,'wb') as file:file.write(base64.b85decode(text.translate({FROM_TEXT})))
own=json.loads(given)['outputs']
if own['artifacts']['{_OUTPUT}']['artifacts'][0]['uri']==path:
 with open(own['outputFile'],'w') as file:json.dump(dict(artifacts=own['artifacts']),file)
"""


@dataclass(frozen=True)
class Carrier:
    """Where the step that writes a carried archive runs."""

    image: str
    python: str
    kubernetes: Json

    def executor(self, program: str, *arguments: str) -> Json:
        command = [self.python, "-c", program]
        return {"container": {"image": self.image, "command": command, "args": [*arguments]}}


@dataclass(frozen=True)
class Reader:
    """A program that finds a held archive. It takes a path, the digest, and these arguments."""

    program: str
    arguments: list[str]


@dataclass
class Producer:
    """A step that writes a carried archive, or an importer that names a stored one."""

    role: str
    # The start of the archive's digest, which is all that a pipeline tells.
    key: str
    digest: str = ""
    # Of a stored one, with what the plan says of it.
    uri: str | None = None
    facts: Json = field(default_factory=dict)
    # Of a carried one. A held text is in the command of another step.
    text: str = ""
    carrier: Carrier | None = None
    is_held: bool = False

    @property
    def name(self) -> str:
        return f"{HIDDEN}{self.role}-{self.key}"


def key_of(digest: str) -> str:
    return digest[:12]


def is_producer(task: Task) -> bool:
    return bool(_PRODUCER.fullmatch(task.name))


def importers(pipeline: Pipeline) -> list[Task]:
    """The user's own."""
    return [task for task in pipeline.tasks if task.importer and not is_producer(task)]


def is_added(task: Task) -> bool:
    """A step of trainpool's own, which is none of the user's concern unless it fails."""
    return _supplies(task.name) or task.name.startswith(CHECK_STEP)


def _supplies(name: str) -> bool:
    return bool(_PRODUCER.fullmatch(name)) or name == _HOLDERS or name.startswith(_HOLDER)


def ask_for(task: Task, key: str) -> None:
    # KFP lets a task that ignores failures take only optional inputs from other tasks.
    optional = {} if can_take_inputs(task.spec) else {"isOptional": True}
    task.define("input", "artifacts", HIDDEN + key, {"artifactType": ANY_ARTIFACT, **optional})


def asked_by(component: Json) -> list[str]:
    names = at(component, "inputDefinitions", "artifacts")
    return [found[1] for name in names if (found := _INPUT.fullmatch(name))]


def can_take_inputs(task_spec: Json) -> bool:
    """Kubeflow runs an exit task once after each task that it depends on, so it gets none."""
    return at(task_spec, "triggerPolicy").get("strategy") != ALWAYS


def producers_in(pipeline: Pipeline) -> dict[str, Producer]:
    """By the start of their digests."""
    found: dict[str, Producer] = {}
    tasks = {task.name: task for task in pipeline.tasks if _supplies(task.name)}
    named = filter(None, map(_PRODUCER.fullmatch, tasks))
    for name in sorted(named, key=lambda name: float(name[3] or "inf")):
        task, holder = tasks[name[0]], tasks.get(_HOLDER + name[2])
        producer = found.setdefault(name[2], Producer(name[1], name[2]))
        if task.importer:
            producer.uri = at(task.importer, "artifactUri").get("constant")
            producer.facts = at(task.importer, "metadata")
        elif task.container:
            producer.text += holder.command[-1].partition(":")[2] if holder else task.command[-1]
            producer.carrier = Carrier(task.container["image"], task.command[0], task.kubernetes)
            producer.is_held = bool(holder)
    return found


def are_connected(pipeline: Pipeline) -> bool:
    """Not where `distribute` has left producers in each use of a component."""
    homes = (task.parent for task in pipeline.tasks if is_producer(task))
    return all(home is None or not can_take_inputs(home.spec) for home in homes)


def connect(pipeline: Pipeline, producers: Mapping[str, Producer], reader: Reader | None) -> None:
    """Put these in place of any earlier ones, at the top, and lead each to the tasks that ask."""
    components = pipeline.spec["components"]
    exits = [task for task in pipeline.tasks if not can_take_inputs(task.spec) and task.is_dag]
    for task in [task for task in pipeline.tasks if _supplies(task.name)]:
        if label := components.pop(task.component_name, {}).get("executorLabel"):
            del pipeline.executors[label]
            pipeline.platform_executors("kubernetes").pop(label, None)
    homes = [pipeline.spec["root"], *(task.component for task in exits)]
    for dag in _dags(pipeline.spec["root"], components, set()):
        is_home = any(dag is home for home in homes)
        _connect_dag(dag, components, producers if is_home else None)
    pipeline.forget_tasks()
    for name, spec in (pair for home in homes for pair in home["dag"]["tasks"].items()):
        if found := _PRODUCER.fullmatch(name):
            _define(pipeline, spec, producers[found[2]], reader)
    if reader:
        _hold(pipeline, producers)


def _hold(pipeline: Pipeline, producers: Mapping[str, Producer]) -> None:
    """It is the group that is skipped, since a step's own driver would copy its container."""
    tasks = {}
    for key, each in producers.items():
        if each.carrier and not each.uri:
            executor = each.carrier.executor("pass", f"{each.digest}:{each.text}")
            tasks[_HOLDER + key] = pipeline.add_step(_HOLDER + key, executor).spec
    if not tasks:
        return
    pipeline.spec["components"][f"comp-{_HOLDERS}"] = {"dag": {"tasks": tasks}}
    group = {**step_spec(_HOLDERS), "triggerPolicy": {**NEVER}}
    pipeline.spec["root"]["dag"]["tasks"][_HOLDERS] = group


def _dags(dag: Json, components: Json, seen: set[str]) -> Iterator[Json]:
    """Innermost first."""
    for spec in list(dag["dag"].get("tasks", {}).values()):
        name = spec["componentRef"]["name"]
        if "dag" in components.get(name, {}) and name not in seen:
            seen.add(name)
            yield from _dags(components[name], components, seen)
    yield dag


def _connect_dag(dag: Json, components: Json, producers: Mapping[str, Producer] | None) -> None:
    """Without producers of its own, the DAG takes the archives as inputs."""
    tasks = dag["dag"].setdefault("tasks", {})
    for name in list(filter(_supplies, tasks)):
        del tasks[name]
    for spec in list(tasks.values()):
        after = [name for name in spec.pop("dependentTasks", []) if not _PRODUCER.fullmatch(name)]
        for key in asked_by(components[spec["componentRef"]["name"]]):
            source: Json = {"componentInputArtifact": HIDDEN + key}
            if producers is None:
                inputs = dag.setdefault("inputDefinitions", {}).setdefault("artifacts", {})
                inputs[HIDDEN + key] = {"artifactType": ANY_ARTIFACT}
            else:
                name = producers[key].name
                tasks[name] = step_spec(name)
                made = {"producerTask": name, "outputArtifactKey": _OUTPUT}
                source = {"taskOutputArtifact": made}
                after.append(name)
            spec.setdefault("inputs", {}).setdefault("artifacts", {})[HIDDEN + key] = source
        if after:
            spec["dependentTasks"] = sorted(after)


def _define(pipeline: Pipeline, spec: Json, producer: Producer, reader: Reader | None) -> None:
    task, carrier = pipeline.add_step(producer.name, {}, spec), producer.carrier
    if producer.uri:
        named = {"artifactUri": {"constant": producer.uri}, "typeSchema": ANY_ARTIFACT}
        task.executor["importer"] = {**named, "metadata": producer.facts}
        task.give("uri", producer.uri)
    elif carrier:
        command = [_WRITE, _PATH, "{{$}}", producer.text]
        if reader:
            command = [reader.program, _PATH, producer.digest, *reader.arguments]
        task.executor.update(carrier.executor(*command))
        task.set_kubernetes(carrier.kubernetes)
    task.define("output", "artifacts", _OUTPUT, {"artifactType": ANY_ARTIFACT})
    # A new artifact would make each task that takes it miss its own cache.
    spec["cachingOptions"] = {"enableCache": True}
