"""The core: from a compiled pipeline and a config to a plan, and to the rewritten pipeline."""

from dataclasses import dataclass, replace

from trainpool.compiler import compiled, leaks, outside_data, registering
from trainpool.compiler.altered import refuse_altered
from trainpool.compiler.routes import Purpose, Route, Router, too_large_for_exit_task
from trainpool.config.layers import Config, giving_way, merged, top_level
from trainpool.config.per_task import Block, Steps
from trainpool.config.settings import needed
from trainpool.errors import InputError
from trainpool.ir import first_run, graph, mark, workers_input
from trainpool.ir.archives import ANY_ARTIFACT, Carrier, can_take_inputs
from trainpool.ir.pipeline import Json, Pipeline, Task, at
from trainpool.packaging import component
from trainpool.packaging.component import Part
from trainpool.planning import images, prices, rewritten, selection, sizing, steps
from trainpool.planning.code import Code, CodeCollector
from trainpool.planning.decide import decide, decide_step
from trainpool.planning.decision import Decision
from trainpool.results import Plan
from trainpool.runtime.step.kept_files import BESIDE_OUTPUTS, OUTPUT
from trainpool.runtime.step.project import PROJECT, SOURCE, ArchiveRef
from trainpool.targets import containers, get_target
from trainpool.targets.base import Target


@dataclass(frozen=True)
class Rewrite:
    pipeline: Pipeline
    target: Target
    plan: Plan
    changed: bool
    routes: list[Route]
    # The places of credentials.
    leaks: list[str]

    def refuse_leaks(self) -> None:
        if self.leaks:
            raise InputError(
                f"{self.leaks[0]}: this is a credential, and everyone who can read the compiled "
                "pipeline or the run would have it. Name a secret under `secret_env` instead, and "
                "read that variable in your code."
            )


def configured_target(config: Config) -> str | None:
    setting = top_level(config, "target")
    return str(needed(setting)) if setting else None


def rewrite(
    pipeline: Pipeline,
    config: Config,
    purpose: Purpose = "compile",
    parameters: Json | None = None,
    selected: list[Task] | None = None,
) -> Rewrite:
    """Edit `pipeline` in place. For a run, a cloud target gives way to this machine.

    `parameters` only tell how long the loops are, and which size the plan shows.
    """
    graph.check(pipeline)
    marks = {task: found for task in pipeline.tasks if (found := mark.read(task))}
    config = giving_way(config) if marks else config
    block, parameters, is_run = Block(config), parameters or {}, purpose == "run"
    target = get_target(_choose_target(config, marks, is_run), config)
    # Like a compiled file, a version may get the rest of its values from each run.
    checked_for = "compile" if purpose == "publish" else purpose
    registers = registering.prepare(pipeline, target, checked_for, parameters)
    # `distribute` of a component has no other steps.
    entries = Steps(config if selected is None else Config([]))
    if selected is None:
        selected = selection.select(pipeline, block)
    sizing.declare(pipeline, block, selected)
    decisions = [
        _checked(decide(task, block.resolve(task.names), target), target)
        for task in selected
        if task not in marks
    ]
    chosen = [*(task for task in marks if marks[task].is_selected), *(d.task for d in decisions)]
    given, notes_on_steps = steps.resolve(pipeline, entries, set(chosen), target)
    for decision in decisions:
        decision.notes += steps.withheld(decision.task, entries, decision.values)
    plans, targets = {}, {task: get_target(found.target, config) for task, found in marks.items()}
    for task, found in marks.items():
        if found.is_selected:
            resolved = compiled.settings_of_selected(task, block, task in selected)
        else:
            compiled.refuse_selecting(task, block)
            resolved = given.get(task, {})
        plans[task] = compiled.plan_of(task, found, resolved, targets[task], is_run)
    decisions += [target.check(decide_step(t, given[t], target)) for t in given if t not in marks]
    refuse_altered(pipeline, chosen, parameters, target)
    leaked = leaks.places(pipeline, decisions, parameters)
    naming_data = outside_data.in_containers(pipeline) if target.is_cloud else set()
    router, collector = Router(pipeline, target), CodeCollector()
    checks = []
    for decision in decisions:
        if decision.is_selected:
            carrier = _give_code(decision, collector.collect(decision), target, router)
            if decision.workers:
                name, least = decision.workers.parameter, target.traits.least_workers
                holders = workers_input.connect(decision.task, name)
                if least:
                    checks.append((holders, name, least, carrier))
            _set_container(decision, target)
        else:
            _rewrite_step(decision, collector, target, router)
        plans[decision.task] = decision.summary()
    for task, planned in plans.items():
        own = targets.get(task, target)
        if planned.fallbacks:
            rehearsed = "a rehearsal runs the first choice only"
            planned.notes.append(rehearsed if is_run else own.traits.fallbacks_note)
        plans[task] = sizing.for_parameters(task, planned, parameters, own)
    stock = [task for task in pipeline.tasks if not (found := mark.read(task)) or found.is_bare]
    for task in stock:
        router.add_unselected(task)
    notes = selection.left_out(pipeline, chosen) + target.check_pipeline(pipeline)
    notes += sizing.notes(pipeline) + notes_on_steps
    for task in stock if target.is_cloud else []:
        notes += images.unselected_notes(task)
    tasks = [plans[task] for task in pipeline.tasks if task in plans]
    # Last, since new steps make the pipeline list its tasks anew.
    for check in checks:
        workers_input.check_first(pipeline, *check)
    registering.place_pairs(pipeline, target)
    changed = router.connect(purpose, parameters) or bool(decisions) or registers
    if target.is_cloud and not is_run:
        # Any run of a version may name data where its defaults name none.
        known = {"submit": parameters, "publish": dict.fromkeys(pipeline.inputs, "/")}.get(purpose)
        caching = merged(config, target.name).get((target.name, "enable_caching"))
        trusts = bool(caching and caching.value is True)
        for task in list(outside_data.tasks(pipeline, router.routes, known, naming_data, trusts)):
            first_run.add(task, target.traits.run_placeholder)
            changed = True
    size = target.workflow_size and target.workflow_size(pipeline, parameters)
    notes += router.notes + (size.warnings() if size else [])
    unchecked = [*target.traits.unchecked, *(size.unchecked() if size else [])] if tasks else []
    archives = router.plans(size.room_for_text if size else None)
    plan = Plan(target.name, tasks, notes, unchecked, archives, size.newest if size else None)
    return Rewrite(pipeline, target, plan, changed, router.routes, leaked)


def add_parameters(pipeline: Pipeline, config: Config) -> None:
    """The inputs that the rewrite will add, so that a run's values can be checked before it."""
    block = Block(giving_way(config) if any(map(mark.read, pipeline.tasks)) else config)
    if block.names_a_parameter():
        sizing.declare(pipeline, block, selection.select(pipeline, block))


def _checked(decision: Decision, target: Target) -> Decision:
    first, fallbacks = prices.priced(target.check(decision), decision.pools, target.config), {}
    for number, fallback in decision.fallbacks.items():
        try:
            fallbacks[number] = prices.priced(target.check(fallback), fallback.pools, target.config)
        except InputError as error:
            raise InputError(f"{error}\nThat is in fallback {number}.") from None
    return replace(first, fallbacks=fallbacks)


def _choose_target(config: Config, marks: dict[Task, mark.Mark], here: bool) -> str:
    setting = top_level(config, "target")
    wanted = None if setting and setting.gives_way else configured_target(config)
    named = {wanted or "local", *(found.target for found in marks.values())}
    if here and all(get_target(name, config).executes_here for name in named):
        return "local"
    for task, found in marks.items():
        wanted = wanted or found.target
        if found.target != wanted:
            raise InputError(
                f"{setting.place if setting else task.pipeline.origin}: target: {task.path} was "
                f"compiled for {found.target}, not {wanted}, and is never rewritten twice. "
                "Compile the pipeline's source for the target that you want."
            )
    return wanted or "local"


def _rewrite_step(
    decision: Decision, collector: CodeCollector, target: Target, router: Router
) -> None:
    task = decision.task
    if decision.is_bare:
        task.pipeline.unshare(task)
        text = rewritten.make_mark(decision, target.name, []).encode()
        task.set_container(containers.bare_container(decision))
        return mark.write(task, text)
    code, spare = collector.collect(decision), ""
    if decision.settings.source and not can_take_inputs(task.spec):
        spare = f" If it needs no source, add `{task.name}: {{source: null}}` under `steps`."
    known = len(decision.warnings)
    try:
        _give_code(decision, code, target, router)
        _set_container(decision, target)
    except InputError as error:
        raise InputError(f"{error}{spare}") from None
    # Only its size is left to be judged by now.
    decision.warnings[known:] = [text + spare for text in decision.warnings[known:]]


def _give_code(decision: Decision, code: Code, target: Target, router: Router) -> Carrier:
    task = decision.task
    task.pipeline.unshare(task)
    carrier = target.carrier(task, decision)
    is_exempt = decision.is_job and target.traits.exit_jobs_take_inputs
    takes_inputs = is_exempt or can_take_inputs(task.spec)
    runtime = target.runtime() if decision.is_selected else containers.small_runtime()
    runtime = runtime if takes_inputs else runtime.dense
    parts = [Part(ArchiveRef(runtime.digest, "runtime", []), runtime), *code.parts]
    if not takes_inputs:
        parts = [_inline(task, part) for part in parts]
    for part in parts:
        router.add(task, part, carrier)
    for choice in (decision, *decision.fallbacks.values()):
        choice.command, choice.refs = code.command, [part.ref for part in parts[1:]]
    return carrier


def _set_container(decision: Decision, target: Target) -> None:
    task = decision.task
    if target.traits.keeps_only_outputs and _needs_files_output(decision):
        task.define("output", "artifacts", BESIDE_OUTPUTS, {"artifactType": ANY_ARTIFACT})
    submitted = decision.fallbacks.values() if target.traits.client_falls_back else ()
    others, container = list(map(target.rewrite, submitted)), target.rewrite(decision)
    text = rewritten.make_mark(decision, target.name, others).encode()
    if others and len(text) > target.traits.carried_safely:
        raise decision.error("fallbacks", f"they are too large. {containers.size_remedy()}")
    task.set_container(container)
    mark.write(task, text)


def _needs_files_output(decision: Decision) -> bool:
    """A script has one of its own."""
    outputs = at(decision.task.component, "outputDefinitions", "artifacts")
    is_script = "run_script" in decision.task.command and OUTPUT in outputs
    has_source = any(ref.role in (SOURCE, PROJECT) for ref in decision.refs)
    # Two replicas may write an output that is one file.
    return not is_script and bool(has_source or (decision.is_job and outputs))


def _inline(task: Task, part: Part) -> Part:
    ref, archive = part
    if archive is None or archive.size > 2 * component.INLINE_BYTES:
        raise too_large_for_exit_task(task)
    return Part(ref._replace(text=archive.text), archive)
