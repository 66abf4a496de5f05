"""Give each pool its price from the config's. trainpool has no prices of its own."""

from dataclasses import replace

from trainpool.config.layers import Config, merged, section
from trainpool.config.schema import Prices
from trainpool.errors import did_you_mean
from trainpool.ir.loops import is_in_loop
from trainpool.planning import machines
from trainpool.planning.decision import Decision
from trainpool.results import Pool, TaskPlan, hardware, per_hour

_ANY_NVIDIA, _DEFAULT = "nvidia.com/gpu", "default"
_STRATEGIES = ("spot", "flex_start")


class _Table:
    """The prices for one choice of a task. A key such as `NAME/spot` holds for that strategy."""

    def __init__(self, config: Config, strategy: str | None) -> None:
        self.prices, self.notes = section(config, "prices", Prices), list[str]()
        self._strategy = (strategy or "").lower()
        # The accelerators of machines that have a price without them.
        self.left_out: list[str] = []
        # The replicas with accelerators that have only the default.
        self.at_default: list[str] = []
        self._by_key: dict[tuple[str, str], float] = {}
        for path, setting in merged(config, "prices").items():
            if path[1:2] == ("per_hour",) and path[2:]:
                name, _, last = path[2].strip().lower().rpartition("/")
                last = last.replace("-", "_")
                key = (_folded(name), last) if last in _STRATEGIES else (_folded(path[2]), "")
                if self._by_key.setdefault(key, setting.value) != setting.value:
                    raise setting.error("an earlier key names the same hardware. Keep one.")

    def of(self, pool: Pool, model: str | None) -> float | None:
        """`model` is the accelerator as the config names it. Kubernetes knows only its vendor."""
        machine, count = self._find(pool.machine_type), pool.accelerator_count
        known = machines.machines().get(pool.machine_type or "")
        if machine is not None and (not count or (known and known.built_in)):
            return machine
        is_nvidia = (pool.accelerator_type or "NVIDIA").startswith("NVIDIA")
        names = model, pool.accelerator_type, _ANY_NVIDIA if is_nvidia else None
        each = self._find(*names) if count else None
        if each is not None:
            return (machine or 0) + count * each
        price = self._find(_DEFAULT) if machine is None else machine
        if price is not None and count:
            if machine is not None:
                self.left_out.append(model or pool.accelerator_type or _ANY_NVIDIA)
            else:
                self.at_default.append(hardware([pool]))
            self.notes.append(
                f"its accelerators have no price, so {hardware([pool])} counts as {price:g} an hour"
            )
        return price

    def _find(self, *names: str | None) -> float | None:
        for name in filter(None, names):
            for strategy in (self._strategy, ""):
                if (price := self._by_key.get((_folded(name), strategy))) is not None:
                    if not strategy and self._strategy in _STRATEGIES:
                        self.notes.append(
                            f"{name}/{self._strategy} has no price, so {name}'s counts"
                        )
                    return price
        return None


def _folded(name: str) -> str:
    return machines.accelerator_name(name.strip().lower())


def priced(decision: Decision, named: list[Pool], config: Config) -> Decision:
    """After the target has completed the `named` pools, and put its own name for an accelerator."""
    settings = decision.settings
    if not (settings.max_cost or merged(config, "prices")):
        return decision
    table, decision = _Table(config, settings.vertex.strategy), decision.copy()
    decision.pools = [
        replace(pool, price=table.of(pool, named[-1 if number else 0].accelerator_type))
        for number, pool in enumerate(decision.pools)
    ]
    decision.notes += table.notes
    if unpriced := next((pool for pool in decision.pools if pool.price is None), None):
        key = unpriced.machine_type or unpriced.accelerator_type or _DEFAULT
        what = "a replica" if key == _DEFAULT else hardware([unpriced])
        problem = (
            f"there is no price for {what}.{did_you_mean(key, table.prices.per_hour)} "
            f"Add `{key}: PRICE` under prices.per_hour."
        )
        if settings.max_cost:
            raise decision.error("max_cost", problem)
        decision.notes.append(problem)
        return decision
    decision.currency = table.prices.currency
    if settings.max_cost:
        _check_limit(decision, table)
    return decision


def _check_limit(decision: Decision, table: _Table) -> None:
    task = decision.task
    for name in table.left_out:
        raise decision.error(
            "max_cost",
            f"there is no price for {name}, which its machine's price leaves out. Add "
            f"`{name}: PRICE` under prices.per_hour, with 0 if the machine's includes it.",
        )
    if table.at_default:
        decision.warnings.append(
            f"max_cost counts {table.at_default[0]} at `default`. If it costs more, give its price"
        )
    if not any(table.prices.per_hour.values()):
        raise decision.error(
            "max_cost", "every price is 0, so it would never be reached. Correct them."
        )
    # One choice may be the user's own machines, and another a cloud's.
    if not per_hour(decision.pools):
        decision.warnings.append("its price is 0, so max_cost does not stop it")
    specs = (each.spec for each in (task, *task.ancestors))
    if any(spec.get("retryPolicy", {}).get("maxRetryCount") for spec in specs):
        raise decision.error(
            "max_cost",
            f"{task.path} has set_retry, and no try can learn what the last one has spent. "
            "Use `max_restarts` in place of set_retry.",
        )
    if is_in_loop(task):
        decision.notes.append("max_cost holds for each iteration of its loop, not for their sum")


def notes_on_compiled(plan: TaskPlan, config: Config) -> list[str]:
    if not merged(config, "prices"):
        return []
    table = _Table(config, plan.settings.get("vertex.strategy"))
    model = plan.settings.get("primary_pool.accelerator_type")
    if all(table.of(pool, model) in (None, pool.price) for pool in plan.pools):
        return []
    return ["it keeps the prices that it was compiled with, and the config's differ"]
