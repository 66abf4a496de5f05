"""The body of `pick_best`."""

from __future__ import annotations

import json
import os
import shutil
import sys
from typing import Any

from trainpool.compiler.registry_rules import Refusal, check_goal, is_finite


def run(models: list[Any] | None, scores: Any, goal: str, output: Any) -> tuple[float, int]:
    try:
        check_goal(goal)
        models, scores = _matched(models or [], _flat(scores))
        index = _best(scores, goal)
        best, score = models[index], scores[index]
        _copy(best, output)
    except (Refusal, OSError) as refusal:
        sys.exit(str(refusal))
    print(f"The best of {len(scores)} is number {index}, with the score {score}: {best.uri}")
    return float(score), index


def _flat(scores: Any) -> list[Any]:
    """Over nested loops, scores are collected as lists of lists, and models as one list."""
    if isinstance(scores, list):
        return [each for inner in scores for each in _flat(inner)]
    is_encoded = isinstance(scores, str) and scores.startswith(("{", "["))
    return _flat(json.loads(scores)) if is_encoded else [scores]


def _matched(models: list[Any], scores: list[Any]) -> tuple[list[Any], list[Any]]:
    """The models in the order of their scores, and those as numbers."""
    if not models:
        raise Refusal("models: the sweep is empty. Give its loop at least one item.")
    if len(models) != len(scores):
        raise Refusal(
            f"there are {len(models)} models and {len(scores)} scores. Give one for each."
        )
    if not all(isinstance(each, dict) and "model" in each for each in scores):
        return models, scores
    by_uri = {model.uri: model for model in models}
    if sorted(model.uri for model in models) != sorted(each["model"] for each in scores):
        raise Refusal("the models are not those that were scored. Run again with caching off.")
    return [by_uri[each["model"]] for each in scores], [each["score"] for each in scores]


def _best(scores: list[Any], goal: str) -> int:
    for score in scores:
        if type(score) not in (int, float) and str(score) not in ("nan", "inf", "-inf"):
            raise Refusal(f"scores: {score!r} is no number. Collect a float or an int.")
    usable = [index for index, score in enumerate(scores) if is_finite(score)]
    if not usable:
        raise Refusal("scores: each is NaN or infinite. See the logs of the tasks that gave them.")
    if others := [str(index) for index, score in enumerate(scores) if not is_finite(score)]:
        print(f"[trainpool] warning: left out, for a NaN or infinite score: {', '.join(others)}.")
    return (max if goal == "max" else min)(usable, key=scores.__getitem__)


def _copy(best: Any, output: Any) -> None:
    """Kubeflow takes no output that lies outside the run's own folder, as a cached model does."""
    if os.path.isdir(best.path):
        # Without copytree, which sets times and modes that a mounted bucket may refuse.
        for folder, _, names in os.walk(best.path, followlinks=True):
            place = os.path.join(output.path, os.path.relpath(folder, best.path))
            os.makedirs(place, exist_ok=True)
            for name in names:
                shutil.copyfile(os.path.join(folder, name), os.path.join(place, name))
    elif os.path.isfile(best.path):
        output.uri += os.path.splitext(best.path)[1]
        shutil.copyfile(best.path, output.path)
    else:
        raise Refusal(f"the best model has no files at {best.uri}. Save it at its output's path.")
    # KFP's own keys say where the original is, and that a preview lies beside it.
    output.metadata.update({k: v for k, v in best.metadata.items() if not k.startswith("_kfp_")})
