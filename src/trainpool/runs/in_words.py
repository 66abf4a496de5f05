"""Where tasks' time and money go, as the sentences of a plan, a summary and a report."""

from collections.abc import Iterator, Mapping, Sequence

from trainpool.results import GpuUse, Step, TaskPlan, TaskResult, TaskStatus, Usage, size_text
from trainpool.runs.text import duration_text, hours_text, money_text

PARTS = {
    "computing": "computing",
    "data": "waiting for data",
    "communicating": "communicating",
    "waiting": "waiting for a slower rank",
}
_ADVICE = {
    "computing": "Computing takes most of a step, so more replicas or faster GPUs should help.",
    "data": "Waiting for data holds the step up. More DataLoader workers usually help, or "
    "preparing the data beforehand.",
    "communicating": "Communicating holds the step up, so more replicas will help little. A larger "
    "batch or gradient accumulation usually helps, or more GPUs on fewer machines.",
    "waiting": "Waiting for a slower rank holds the step up. Even batches usually help, and less "
    "work that only one rank does.",
}
# From these shares on, a part is worth a sentence.
_MUCH_OVERHEAD, _MUCH_COMPUTING = 0.3, 0.75


def time_lines(tasks: Mapping[str, TaskResult | TaskStatus]) -> Iterator[str]:
    # A task that is not selected has nothing but its running time.
    timed = {name: (t, t.time) for name, t in tasks.items() if t.time and t.time.setup_s}
    for name, (task, time) in timed.items():
        parts = [
            f"waiting {duration_text(time.waiting_s)}",
            f"set-up {duration_text(time.setup_s)}",
            f"running {duration_text(time.running_s)}",
        ]
        if time.lost_s:
            parts.append(f"lost to restarts {duration_text(time.lost_s)}")
        if task.gpu_hours:
            parts.append(f"{hours_text(task.gpu_hours)} GPU-hours")
        summed = ", over its iterations" if len(task.iterations or []) > 1 else ""
        yield f"Time of {name}{summed}: {', '.join(parts)}"
        yield from (f"  {line}" for line in of_usage(task))
        if task.slowest_rank is not None:
            yield f"  rank {task.slowest_rank} held the others up"
        if task.gpus:
            yield f"  GPUs: {_gpus(task.gpus)}"
    hours = [task.gpu_hours for task, _ in timed.values() if task.gpu_hours]
    if len(hours) > 1:
        yield f"In all: {hours_text(sum(hours))} GPU-hours"
    costs = [(task.cost, task.currency) for task, _ in timed.values() if task.cost is not None]
    if len(costs) > 1:
        total = money_text(sum(cost for cost, _ in costs), costs[0][1])
        yield f"Estimated cost of these {len(costs)} tasks: {total}"


def cost_lines(task: TaskPlan) -> Iterator[str]:
    if task.cost_per_hour is not None:
        yield f"estimated cost: {money_text(task.cost_per_hour, task.currency)} an hour"
    for each in task.forecast or []:
        span = f"{duration_text(each.low_s)} to {duration_text(each.high_s)}"
        cost = "" if each.cost is None else f", about {money_text(each.cost, task.currency)}"
        mark = "  <- planned" if each.replicas == task.replicas else ""
        yield f"forecast for {each.replicas:>3}: {duration_text(each.seconds)} ({span}){cost}{mark}"
    if task.pays_up_to:
        yield (
            f"More machines stop paying past {task.pays_up_to}: twice as many would be less than "
            "a third faster."
        )
    elif task.forecast:
        yield "More machines pay as far as this run can show."
    yield from (f"- {text}" for text in task.assumptions)


def of_usage(usage: Usage) -> Iterator[str]:
    if step := usage.step:
        rate = f", {1 / step.seconds:.3g} steps a second" if step.seconds else ""
        exchanged = f", {size_text(step.bytes)} exchanged" if step.bytes else ""
        shares = ", ".join(f"{PARTS[part]} {share:.0%}" for part, share in shares_of(step).items())
        yield f"A step: {step.seconds:.3g} s{rate}{exchanged}" + (f"; {shares}" if shares else "")
        if text := _advice(step):
            yield text
    if usage.cost is not None:
        lost = {"restarts": usage.cost_of_restarts, "waiting ranks": usage.cost_of_waiting}
        parts = [f"{money_text(cost, usage.currency)} to {to}" for to, cost in lost.items() if cost]
        of_which = f", of which it lost {' and '.join(parts)}" if parts else ""
        yield f"Estimated cost: {money_text(usage.cost, usage.currency)}{of_which}"


def shares_of(step: Step) -> dict[str, float]:
    return {} if step.computing is None else {part: getattr(step, part) or 0 for part in PARTS}


def _advice(step: Step) -> str:
    shares = shares_of(step)
    if shares.pop("computing", 0) >= _MUCH_COMPUTING:
        return _ADVICE["computing"]
    worst = max(shares, key=shares.__getitem__, default="")
    if not worst or shares[worst] < _MUCH_OVERHEAD:
        return ""
    if worst == "communicating" and step.overlapped is None:
        return f"Under NCCL, some of this may hide behind the computing. If not: {_ADVICE[worst]}"
    return _ADVICE[worst]


def _gpus(gpus: Sequence[GpuUse]) -> str:
    parts = [", ".join(dict.fromkeys(gpu.name for gpu in gpus))]
    if uses := sorted({round(gpu.mean_use) for gpu in gpus if gpu.mean_use is not None}):
        parts.append(f"{uses[0]} to {uses[-1]}% busy" if len(uses) > 1 else f"{uses[0]}% busy")
    fullest = max(gpus, key=lambda gpu: gpu.peak_memory_bytes or 0)
    if fullest.peak_memory_bytes and fullest.memory_bytes:
        used, whole = size_text(fullest.peak_memory_bytes), size_text(fullest.memory_bytes)
        parts.append(f"memory up to {used} of {whole}")
    return ", ".join(parts)
