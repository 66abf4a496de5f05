"""Check pools against the table of Vertex machines, and choose a machine where none is named."""

import difflib
import functools
import re
from dataclasses import replace

from trainpool.config.values import memory_bytes
from trainpool.errors import listing
from trainpool.planning import machines
from trainpool.planning.decision import Decision
from trainpool.planning.machines import Machine
from trainpool.planning.pools import require_one_backend
from trainpool.results import Pool

_GIB = 2**30
_STEP_MAX_CPUS, _STEP_MAX_GB = 96, 624
# What a task that states no limit can count on: the default machine of Google's job wrapper.
_DEFAULT_CPUS, _DEFAULT_GIB = 4, 15

# Vertex's own agents take up to 40% of a machine of 15 GiB. No figure is given for larger ones.
_AGENTS_SHARE, _AGENTS_GIB = 0.4, 6


def check(decision: Decision) -> None:
    decision.pools = [_check_pool(decision, pool) for pool in decision.pools]
    require_one_backend(decision)
    if not decision.is_job:
        decision.notes.append(_what_vertex_chooses(decision.pools[0]))


def step_limits(pool: Pool) -> Pool:
    """A standard step cannot name a machine, so it asks for that machine's size."""
    machine = machines.machines().get(pool.machine_type or "")
    if machine is None:
        return pool
    memory = f"{min(int(machine.gib), _STEP_MAX_GB)}G"
    return replace(pool, cpu=min(machine.cpus, _STEP_MAX_CPUS), memory=memory)


def _what_vertex_chooses(pool: Pool) -> str:
    limits = step_limits(pool)
    gpus = f"{pool.accelerator_count} {pool.accelerator_type}" if pool.accelerator_count else None
    asked = [limits.cpu and f"{limits.cpu:g} CPUs", limits.memory, gpus]
    text = "a standard step cannot name a machine; "
    if not any(asked):
        return text + "Vertex will choose its default, e2-standard-4"
    return text + f"Vertex will choose the nearest with {listing(filter(None, asked))}"


def _check_pool(decision: Decision, pool: Pool) -> Pool:
    key = f"{pool.role}_pool"
    machine = _check_machine_type(decision, f"{key}.machine_type", pool.machine_type)
    known_gpu = _check_accelerator(decision, key, pool)
    if machine:
        _check_pairing(decision, key, pool, machine, known_gpu)
        _check_fit(decision, key, pool, machine)
    elif pool.machine_type is None:
        pool = _choose_machine(decision, key, pool, known_gpu)
    elif not decision.is_job and not (pool.cpu or pool.memory):
        decision.warnings.append(
            f"the size of {pool.machine_type} is unknown, so the step cannot ask for it. "
            f"Set {key}.cpu and {key}.memory."
        )
    if 0 < pool.accelerator_count != pool.nproc_per_node:
        decision.warnings.append(
            f"each replica has {pool.accelerator_count} GPUs and {pool.nproc_per_node} processes. "
            "NCCL refuses two ranks on one GPU, and a GPU without a rank may idle."
        )
    return pool


def _check_machine_type(decision: Decision, key: str, name: str | None) -> Machine | None:
    known = machines.machines()
    if name is None or name in known:
        return known.get(name or "")
    if re.search(r"tpu|^ct\d", name):
        problem = f"{name} is a TPU machine, and a TPU job cannot have replica pools."
        raise decision.error(key, f"{problem} Use a machine with CPUs or GPUs.")
    parts = re.fullmatch(r"([a-z]+\d+[a-z]*)-([a-z]+)-(\d+)([a-z]?)(-[a-z]+)?", name)
    siblings = [other for other in known if other.startswith(name.rpartition("-")[0] + "-")]
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.6)
    classes = {other.split("-")[1] for other in known}
    if parts and name not in machines.table()["not_offered"]:
        misspelt = parts[2] not in classes and difflib.get_close_matches(parts[2], classes, 1, 0.75)
        # A series gains sizes, but only round ones; N1 and the fixed GPU shapes gain none.
        odd_size = siblings and (int(parts[3]) % 8 or name.startswith(("n1-", "a2-", "g2-")))
        if not misspelt and not odd_size:
            _warn_newer(decision, key, name)
            return None
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    valid = siblings or sorted({other.rpartition("-")[0] + "-*" for other in known})
    raise decision.error(key, f"Vertex has no machine {name}.{hint} It has {listing(valid, 30)}.")


def _check_accelerator(decision: Decision, pool_key: str, pool: Pool) -> bool:
    """Whether the table knows the pool's accelerator."""
    key, name = f"{pool_key}.accelerator_type", pool.accelerator_type
    known = machines.accelerators()
    choices = f"Vertex has {listing(known)}."
    if name is None:
        if pool.accelerator_count:
            problem = f"a count needs a type. Set {key}. {choices}"
            raise decision.error(f"{pool_key}.accelerator_count", problem)
        return True
    if "/" in name:
        raise decision.error(key, f"{name} is a Kubernetes resource. Name the model. {choices}")
    if name.startswith("TPU") or name in machines.table()["retired"]:
        why = "a TPU job cannot have replica pools" if "TPU" in name else f"{name} is retired"
        raise decision.error(key, f"{why}. {choices}")
    if name not in known:
        # A new model has a new number; a slip of the finger keeps the number.
        twins = [other for other in known if re.findall(r"\d+", other) == re.findall(r"\d+", name)]
        nearest = difflib.get_close_matches(name, twins, n=1, cutoff=0.85)
        if nearest or not re.fullmatch(r"(NVIDIA|AMD)_\w*\d\w*", name):
            nearest = nearest or difflib.get_close_matches(name, known, n=1, cutoff=0.5)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise decision.error(key, f"Vertex has no accelerator {name}.{hint} {choices}")
        _warn_newer(decision, key, name)
    if not pool.accelerator_count:
        raise decision.error(key, f"a type needs a count. Set {pool_key}.accelerator_count.")
    if ended := machines.table()["support_ended"].get(name):
        decision.warnings.append(f"{decision.place(key)}: support for {name} ended on {ended}")
    return name in known


def _warn_newer(decision: Decision, key: str, name: str) -> None:
    decision.warnings.append(
        f"{decision.place(key)}: {name} is not in the table of {machines.table()['as_of']}, "
        "so it is passed on unchecked"
    )


def _check_pairing(decision: Decision, key: str, pool: Pool, machine: Machine, known: bool) -> None:
    name, count = pool.accelerator_type, pool.accelerator_count
    if machine.takes(name, count) or not (known or machine.built_in or not machine.accelerators):
        return
    other = _smallest(replace(pool, cpu=machine.cpus, memory=None)) or _smallest(pool)
    instead = f", or {other.name}" if other else ""
    if name in machine.accelerators or not count:
        name = name or next(iter(machine.accelerators))
        counts = " or ".join(map(str, machine.accelerators[name]))
        raise decision.error(
            f"{key}.accelerator_count",
            f"{machine.name} has {counts} {name} GPUs, not {count}. "
            f"Use {counts}{instead and f'{instead} with {count}'}.{_counts(name)}",
        )
    offered = listing(machine.accelerators) or "no accelerator"
    raise decision.error(
        f"{key}.accelerator_type",
        f"{machine.name} takes {offered}, not {name}. Use that{instead}.{_counts(name)}",
    )


def _counts(accelerator: str | None) -> str:
    rows = machines.machines().values()
    counts = sorted(
        {n for machine in rows for n in machine.accelerators.get(accelerator or "", [])}
    )
    return f" {accelerator} comes in counts of {listing(counts)}." if counts else ""


def _check_fit(decision: Decision, key: str, pool: Pool, machine: Machine) -> None:
    short = {
        "cpu": (pool.cpu or 0) > machine.cpus,
        "memory": memory_bytes(pool.memory or "0") > machine.gib * _GIB,
    }
    for what in (what for what, is_short in short.items() if is_short):
        problem = f"{machine.name} has only {machine.cpus} CPUs and {machine.gib:g} GiB."
        if f"{key}.{what}" in decision.values:
            raise decision.error(f"{key}.{what}", f"{problem} Lower it, or take a larger machine.")
        decision.warnings.append(f"the task's {what} limit is not met: {problem}")
    if not short["memory"] and memory_bytes(pool.memory or "0") > _free_gib(machine) * _GIB:
        decision.warnings.append(
            f"Vertex's agents may leave only {_free_gib(machine):g} GiB of the {machine.gib:g} of "
            f"{machine.name}, and the task asks for {pool.memory}. Take a larger machine."
        )


def _free_gib(machine: Machine) -> float:
    return machine.gib - min(machine.gib * _AGENTS_SHARE, _AGENTS_GIB)


def _choose_machine(decision: Decision, key: str, pool: Pool, known_gpu: bool) -> Pool:
    if not known_gpu:
        if decision.is_job:
            problem = f"the table cannot tell which machine has {pool.accelerator_type}. Name one."
            raise decision.error(f"{key}.machine_type", problem)
        return pool
    machine = _smallest(pool)
    if machine is None:
        if pool.accelerator_count and not _smallest(replace(pool, cpu=None, memory=None)):
            problem = f"no machine has {pool.accelerator_count}.{_counts(pool.accelerator_type)}"
            raise decision.error(f"{key}.accelerator_count", problem)
        problem = "no machine in the table is that large. Ask for less, or name a machine_type."
        raise decision.error(key, problem)
    if decision.is_job:
        decision.notes.append(f"{machine.name} is the smallest machine that fits")
        decision.origins.setdefault(f"{key}.machine_type", "chosen")
        return replace(pool, machine_type=machine.name)
    if (pool.cpu or 0) > _STEP_MAX_CPUS or memory_bytes(pool.memory or "0") > _STEP_MAX_GB * 1e9:
        raise decision.error(
            key,
            f"a standard step has at most {_STEP_MAX_CPUS} CPUs and {_STEP_MAX_GB} GB. Ask for "
            "less, or make it a job with `vertex: {strategy: standard}`.",
        )
    return pool


@functools.cache
def _smallest(pool: Pool) -> Machine | None:
    order = machines.table()["automatic"]

    def has_memory(machine: Machine) -> bool:
        if not pool.memory:
            return machine.gib >= _DEFAULT_GIB
        return _free_gib(machine) * _GIB >= memory_bytes(pool.memory)

    fitting = [
        (machine.cpus, machine.gib, position, machine.name)
        for machine in machines.machines().values()
        for position, prefix in enumerate(order)
        if machine.name.startswith(prefix)
        and machine.takes(pool.accelerator_type, pool.accelerator_count)
        and machine.cpus >= (pool.cpu or _DEFAULT_CPUS)
        and has_memory(machine)
    ]
    return machines.machines()[min(fitting)[-1]] if fitting else None
