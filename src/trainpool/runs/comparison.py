"""Put the facts of several runs side by side, and tell which of them differ."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainpool.results import Comparison, Fact
from trainpool.runs.facts import SECTIONS, facts_of, gap_in
from trainpool.runs.report.log import RunLog
from trainpool.runs.text import fine_duration_text, hours_text, number

# No two runs take the same time. It is a difference only beyond both of these.
_NOISE_SHARE = 0.1
_NOISE = {"_s": 10.0, "gpu_hours": 0.01, "_cost": 0.01, "_second": 0.0, "_share": 0.05}
_COMMIT_LENGTH, _LONGEST_HEAD, _MOST_DEPTH = 10, 12, 6


def compared(runs: Sequence[RunLog]) -> Comparison:
    ids = [run.status.id for run in runs]
    values: dict[str, dict[int, Any]] = defaultdict(dict)
    # The groups that each fact is in, and the runs in which each group is whole.
    homes: dict[str, set[str]] = defaultdict(set)
    whole: dict[str, set[int]] = defaultdict(set)
    for place, run in enumerate(runs):
        for group in facts_of(run):
            whole[group.name] |= {place} if group.is_whole else set()
            for name, value in group.facts.items():
                values[f"{group.name}.{name}"][place] = value
                homes[f"{group.name}.{name}"].add(group.name)
    facts: dict[str, Fact] = {}
    for name, given in values.items():
        known = {**{place: None for home in homes[name] for place in whole[home]}, **given}
        facts |= {each.name: each for each in _facts(name, known, len(ids))}
    order = list(SECTIONS)
    kept = [fact for fact in facts.values() if not _is_echo(fact, facts)]
    kept.sort(key=lambda fact: order.index(fact.section))
    gaps = {run.status.id: gap_in(run.status) for run in runs}
    notes = [f"Run {run} does not record {gap}." for run, gap in gaps.items() if gap]
    if any(fact.unknown for fact in kept if fact.differs):
        notes.append("A ? is not recorded, or belongs to a task that the run lacks.")
    return Comparison(ids, {f.name: f.values for f in kept if f.differs}, kept, notes)


def _facts(name: str, known: dict[int, Any], count: int, depth: int = 0) -> Iterator[Fact]:
    """Mappings are taken apart, so that only the keys that differ stand out."""
    present = [value for value in known.values() if value is not None]
    if any(present) and depth < _MOST_DEPTH and all(isinstance(value, dict) for value in present):
        for key in sorted({key for value in present for key in value}):
            inner = {place: (value or {}).get(key) for place, value in known.items()}
            yield from _facts(f"{name}.{key}", inner, count, depth + 1)
    elif present and (any(present) or not name.startswith("time.")):
        unknown = [place for place in range(count) if place not in known]
        fact = Fact(name, [known.get(place) for place in range(count)], False, unknown)
        yield replace(fact, differs=_differ(fact, list(known.values())))


def _differ(fact: Fact, values: list[Any]) -> bool:
    least = next((noise for end, noise in _NOISE.items() if fact.name.endswith(end)), None)
    if fact.section == "time" and least is not None:
        numbers = [value for value in values if value is not None]
        return bool(max(numbers) - min(numbers) > max(least, _NOISE_SHARE * max(numbers)))
    return len(set(map(_key, values))) > 1


def _key(value: Any) -> str:
    """NaN equals itself, and 2.0 equals 2, since a platform has one kind of number."""

    def parse(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.dumps(json.loads(json.dumps(value, default=str), parse_float=parse), sort_keys=True)


def _is_echo(fact: Fact, facts: dict[str, Fact]) -> bool:
    """Whether the pipeline returns this output, or the task this metric, under the same name."""
    task, _, output = fact.label.partition(".")
    twins = (facts.get(f"results.{n}") for n in (output, f"{task}.{output.partition('.')[2]}"))
    return fact.section == "results" and any(t and t.values == fact.values for t in twins)


def in_columns(found: Comparison) -> list[Fact]:
    """An error is too long for a column, and is shown by itself."""
    return [fact for fact in found.facts if fact.name != "run.error"]


def sections(facts: Iterable[Fact]) -> dict[str, list[Fact]]:
    """By their titles."""
    found = defaultdict(list)
    for fact in facts:
        found[SECTIONS[fact.section]].append(fact)
    return dict(found)


def heads(found: Comparison) -> list[str]:
    """A platform's ids are too long to head a column."""
    return [run if len(run) <= _LONGEST_HEAD else f"#{n}" for n, run in enumerate(found.runs, 1)]


def title(fact: Fact) -> str:
    """Within its section. A time has its unit in its text."""
    return fact.label.removesuffix("_s") if fact.section == "time" else fact.label


def texts(fact: Fact, most: int) -> list[str]:
    """For people, in at most so many characters each. Values that differ also read differently."""
    distinct = len(set(map(_key, fact.values)))
    for digits in range(6, 18):
        found = [_text(fact, value, digits) for value in fact.values]
        if len(set(found)) >= distinct:
            break
    else:
        is_short = fact.section == "time" or fact.name == "code.commit"
        found = found if is_short else [json.dumps(value, default=str) for value in fact.values]
    long = [text for text in found if len(text) > most]
    if len({text[: most - 3] for text in long}) < len(set(long)):
        alike = itertools.takewhile(lambda own: len(set(own)) == 1, zip(*long, strict=False))
        start = max(0, len(list(alike)) - most // 3)
        found = [f"...{text[start:]}" if start and text in long else text for text in found]
    cut = (text if len(text) <= most else f"{text[: most - 3]}..." for text in found)
    unknown = "-" if fact.section == "time" else "?"
    return [unknown if place in fact.unknown else text for place, text in enumerate(cut)]


def _text(fact: Fact, value: Any, digits: int) -> str:
    if value is None:
        return "-"
    if fact.section == "time" and fact.name.endswith(tuple(_NOISE)):
        if fact.name.endswith("_share"):
            return f"{value:.0%}"
        return fine_duration_text(value) if fact.name.endswith("_s") else hours_text(value)
    if fact.name == "code.commit":
        return str(value)[:_COMMIT_LENGTH]
    if isinstance(value, float):
        return number(value, digits).replace(",", "")
    is_plain = isinstance(value, str) and value.isprintable() and value.strip("-? ")
    is_plain = is_plain and value == value.strip()
    return value if is_plain else json.dumps(value, ensure_ascii=False, default=str)
