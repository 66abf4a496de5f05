"""Who ends up with the alias, for runs that overlap in any way and die at any point."""

import random
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from kfp import dsl

from trainpool.compiler.registry_rules import Refusal
from trainpool.components.registry import gate
from trainpool.components.registry.base import Registry, Request, Version


class Died(Exception):
    pass


class Shelf(Registry):
    """What all three registries promise: each call is atomic, and nothing more."""

    scoring = "Record one"

    def __init__(self, request, state, before_call):
        super().__init__(request)
        self._state, self._turn = state, before_call

    def read(self):
        self._turn()
        holder = self._state.get(self.request.alias)
        self._turn()
        return holder, list(self._state["versions"])

    def add(self, facts):
        self._turn()
        number = len(self._state["versions"]) + 1
        self._state["versions"].append(Version(number, str(number), facts))
        return self._state["versions"][-1]

    def set_alias(self, version):
        self._turn()
        self._state[self.request.alias] = version.name

    def set_fact(self, version, name, value):
        self._turn()
        old = self._state["versions"][version.number - 1]
        self._state["versions"][version.number - 1] = replace(old, facts={**old.facts, name: value})


@pytest.fixture
def state():
    Path("weights").write_text("1")
    return {"versions": []}


def register(state, score, run=None, before_call=lambda: None, **inputs):
    inputs = {"alias": "champion", "first_run": run or str(len(state["versions"])), **inputs}
    request = Request("tickets", "mlflow", score=score, model=dsl.Model(uri="weights"), **inputs)
    return gate.register(Shelf(request, state, before_call))


def held(state):
    return float(state["versions"][int(state["champion"]) - 1].facts["score"])


def at_once(state, scores, draw, deaths):
    """Each call goes to a run that `draw` chooses. A run that dies is retried."""
    turns, back, outcomes = {s: threading.Semaphore(0) for s in scores}, threading.Semaphore(0), {}

    def run(score):
        def wait():
            back.release()
            turns[score].acquire()
            if draw.random() < deaths:
                raise Died

        while score not in outcomes:
            try:
                outcomes[score] = register(state, score, f"run {score}", wait)
            except Died:
                continue
            except Exception as error:
                outcomes[score] = error
        back.release()

    for score in scores:
        threading.Thread(target=run, args=(score,), daemon=True).start()
        back.acquire()
    while going := [score for score in scores if score not in outcomes]:
        chosen = draw.choice(going)
        for _ in range(draw.choice([1, 1, 3, 9])):
            if chosen not in outcomes:
                turns[chosen].release()
                back.acquire()
    return outcomes


@pytest.mark.parametrize("deaths", [0, 0.1])
@pytest.mark.parametrize("scores", [(0.7, 0.9), (0.7, 0.8, 0.9)])
def test_the_best_of_overlapping_runs_has_the_alias(state, scores, deaths):
    for seed in range(100):
        state = {"versions": []}
        register(state, 0.5)
        outcomes = at_once(state, scores, random.Random(seed), deaths)
        assert held(state) == 0.9 and not outcomes[0.9].why_not, seed
        assert all(isinstance(each, gate.Outcome) for each in outcomes.values()), seed
        made = [each.facts["score"] for each in state["versions"]]
        assert len(made) == len(set(made)), seed


def test_a_version_that_was_rolled_back_stays_so(state):
    register(state, 0.5), register(state, 0.9)
    state["champion"] = "1"
    assert register(state, 0.9, run="1").why_not and state["champion"] == "1"
    assert register(state, 0.7) == gate.Outcome("3") and held(state) == 0.7


def test_a_run_that_died_for_good_does_not_undo_later_rollbacks(state):
    def die_once_added():
        if state["versions"]:
            raise Died

    with pytest.raises(Died):
        register(state, 0.5, before_call=die_once_added)
    register(state, 0.6), register(state, 0.9)
    state["champion"] = "2"
    register(state, 0.7)
    assert held(state) == 0.7


@pytest.mark.parametrize(("goal", "worse", "better"), [("max", -0.1, 0.1), ("min", 0.1, -0.1)])
def test_a_tie_does_not_win(state, goal, worse, better):
    outcomes = [
        register(state, s, f"{n}", goal=goal) for n, s in enumerate([0.0, worse, 0.0, better])
    ]
    assert [each.version for each in outcomes] == ["1", "", "", "2"]


def test_scores_that_cannot_be_compared(state):
    register(state, 0.5)
    with pytest.raises(Refusal, match="was judged with the goal max"):
        register(state, 0.1, goal="min")
    with pytest.raises(Refusal, match="nothing shows that this model is better"):
        register(state, None)
    assert [register(state, None, alias="newest").version for _ in range(2)] == ["2", "3"]
    with pytest.raises(Refusal, match="version 3 .* no recorded score"):
        register(state, 0.9, alias="newest")
    assert (state["champion"], state["newest"], len(state["versions"])) == ("1", "3", 3)
