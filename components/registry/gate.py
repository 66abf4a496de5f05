"""Decide whether a model is registered, and which version ends up with the alias.

No registry can move an alias only if it has not moved meanwhile. So a run reads again after each
write, and gives the alias to the best of the versions whose runs overlapped its own. It tells those
from older ones, which a person may have rolled back, by two facts of a version: `settled`, which is
set last, and `since`, the number of the first version that may have been under way beside it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from trainpool.compiler.registry_rules import Refusal

from .base import Registry, Request, Version

_MOST_MOVES = 20


@dataclass(frozen=True)
class Outcome:
    version: str = ""
    # Why it is not registered.
    why_not: str = ""


def under_threshold(request: Request) -> str:
    """Why it does not pass, or nothing."""
    score, threshold, is_max = request.score, request.threshold, request.goal == "max"
    if score is None or threshold is None or (score >= threshold if is_max else score <= threshold):
        return ""
    return f"its score {score} is {'below' if is_max else 'above'} the threshold {threshold}."


def register(registry: Registry) -> Outcome:
    request = registry.request
    # Before the holder is read, so that a version which is settled here has had its turn by then.
    _, before = registry.read()
    own = next((each for each in before if each.facts.get("key") == request.key), None)
    if own is None:
        holder = look(registry)[0] if request.alias else None
        if why_not := holder and _loses_to(registry, holder):
            return Outcome(why_not=why_not)
        own = registry.add(_facts(request, before))
    registry.finish(own)
    if not request.alias:
        return Outcome(own.name)
    holder, _ = look(registry)
    if "settled" not in own.facts or holder == own:
        holder = _settle(registry, own)
    if holder == own:
        return Outcome(own.name)
    who = f"version {holder.name} has it now" if holder else "it was taken off"
    return Outcome(own.name, f"it is version {own.name}, without the alias {request.alias}: {who}.")


def look(registry: Registry) -> tuple[Version | None, list[Version]]:
    """The version that has the alias, and all of them."""
    alias, (name, versions) = registry.request.alias, registry.read()
    holder = next((each for each in versions if each.name == name), None)
    if name and not holder:
        raise Refusal(f"alias: {alias} names version {name}, which does not exist. Remove it.")
    return holder, versions


def merit(registry: Registry, version: Version) -> float:
    """Higher is better."""
    request = registry.request
    place = f"alias: version {version.name} of {request.name} has the alias {request.alias}"
    try:
        score = float(version.facts.get("score", "nan"))
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise Refusal(
            f"{place}, and no recorded score to beat. {registry.scoring}, or take the alias off it."
        )
    if (goal := version.facts.get("goal", request.goal)) != request.goal:
        raise Refusal(
            f"{place}, and was judged with the goal {goal}, so the scores cannot be compared. "
            "Give that goal, or use another alias."
        )
    return _signed(score, goal)


def _signed(score: float, goal: str) -> float:
    return score if goal == "max" else -score


def _loses_to(registry: Registry, holder: Version) -> str:
    """Why the new model does not take the alias, or nothing."""
    request = registry.request
    if request.score is None:
        if not holder.facts.get("key") or "score" in holder.facts:
            raise Refusal(
                f"score: version {holder.name} has the alias {request.alias}, and nothing shows "
                "that this model is better. Pass `score`."
            )
    elif _signed(request.score, request.goal) <= merit(registry, holder):
        return (
            f"its score {request.score} does not beat the {holder.facts['score']} of version "
            f"{holder.name}, which has the alias {request.alias}."
        )
    return ""


def _facts(request: Request, before: list[Version]) -> dict[str, str]:
    facts = {"key": request.key, "run": request.run}
    facts |= {name: request.origin.get(name) for name in ("pipeline", "commit")}  # type: ignore[misc]
    if "dirty" in request.origin:
        facts["dirty"] = str(request.origin["dirty"]).lower()
    if request.score is not None:
        facts |= {"score": repr(request.score), "goal": request.goal}
    if request.alias:
        unsettled = (v for v in _rivals(request, before, 0) if "settled" not in v.facts)
        following = max((each.number for each in before), default=0) + 1
        since = min([following, *(int(each.facts["since"]) for each in unsettled)])
        facts |= {"alias": request.alias, "since": str(since)}
    return {name: value for name, value in facts.items() if value}


def _rivals(request: Request, versions: list[Version], since: int) -> list[Version]:
    later = (each for each in versions if each.number >= since and "since" in each.facts)
    return [each for each in later if each.facts.get("alias") == request.alias]


def _settle(registry: Registry, own: Version) -> Version:
    request = registry.request

    def rank(version: Version) -> tuple[float, int]:
        if request.score is None:
            return "score" in version.facts, version.number
        return merit(registry, version), -version.number

    for _ in range(_MOST_MOVES):
        holder, versions = look(registry)
        rivals = _rivals(request, versions, int(own.facts["since"]))
        # Another run's version counts only if it can be served, and compared.
        goal = own.facts.get("goal")
        able = [each for each in rivals if each.is_whole and each.facts.get("goal") == goal]
        best = max([*([holder] if holder else []), *able, own], key=rank)
        if best == holder:
            # The others too: one whose run has died would else count as under way for ever.
            for each in (each for each in able if "settled" not in each.facts):
                registry.set_fact(each, "settled", "true")
            return best
        registry.set_alias(best)
    raise Refusal(
        f"alias: {request.alias} keeps moving, and may not be on the best version. See what else "
        "sets it, and retry."
    )
