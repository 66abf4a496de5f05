"""The lines of a summary that say where the tasks' time went."""

from collections.abc import Iterator, Mapping, Sequence

from trainpool.results import GpuUse, TaskResult, TaskStatus, hours_text, size_text
from trainpool.runs.progress import duration_text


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
        if task.slowest_rank is not None:
            yield f"  rank {task.slowest_rank} held the others up"
        if task.gpus:
            yield f"  GPUs: {_gpus(task.gpus)}"
    hours = [task.gpu_hours for task, _ in timed.values() if task.gpu_hours]
    if len(hours) > 1:
        yield f"In all: {hours_text(sum(hours))} GPU-hours"


def _gpus(gpus: Sequence[GpuUse]) -> str:
    parts = [", ".join(dict.fromkeys(gpu.name for gpu in gpus))]
    if uses := sorted({round(gpu.mean_use) for gpu in gpus if gpu.mean_use is not None}):
        parts.append(f"{uses[0]} to {uses[-1]}% busy" if len(uses) > 1 else f"{uses[0]}% busy")
    fullest = max(gpus, key=lambda gpu: gpu.peak_memory_bytes or 0)
    if fullest.peak_memory_bytes and fullest.memory_bytes:
        used, whole = size_text(fullest.peak_memory_bytes), size_text(fullest.memory_bytes)
        parts.append(f"memory up to {used} of {whole}")
    return ", ".join(parts)
