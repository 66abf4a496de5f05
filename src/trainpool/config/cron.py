"""Read a cron line as a crontab does, and write it so that every platform reads it the same."""

import calendar
import functools
import itertools
import re
import zoneinfo
from dataclasses import dataclass
from datetime import datetime, timezone, tzinfo

from cronsim import CronSim, CronSimError

from trainpool.errors import InputError, did_you_mean, listing

_EXAMPLE = 'minute, hour, day of the month, month and day of the week, such as "0 3 * * *"'
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_DAYS = "sunday monday tuesday wednesday thursday friday saturday"
_MONTHS = "january february march april may june july august september october november december"
_TERM = re.compile(r"(\*|\d{1,4}(-\d{1,4})?)(/\d{1,4})?", re.ASCII)


@dataclass(frozen=True)
class _Field:
    title: str
    # What CronSim calls its values.
    attribute: str
    values: range
    allowed: str
    names: str = ""


_FIELDS = (
    _Field("minute", "minutes", range(60), "0 to 59"),
    _Field("hour", "hours", range(24), "0 to 23"),
    _Field("day of the month", "days", range(1, 32), "1 to 31"),
    _Field("month", "months", range(1, 13), "1 to 12 or jan to dec", _MONTHS),
    _Field("day of the week", "weekdays", range(7), "0 to 7 or sun to sat", _DAYS),
)


def normalised(line: str) -> str:
    """Numbers, lists, ranges and steps, with 0 for Sunday. Lines that mean the same come out so."""
    try:
        words = _words(line)
        chosen = [_values(word, place) for place, word in enumerate(words)]
        both_must_match = words[2].startswith("*") or words[4].startswith("*")
        return _written(chosen, both_must_match)
    except InputError as error:
        raise InputError(f"the cron line {line!r}: {error}") from None


def values_of(cron: str) -> list[list[int]]:
    """What each field of a normalised line matches."""
    return [_values(word, place) for place, word in enumerate(cron.split())]


def _words(line: str) -> list[str]:
    if not isinstance(line, str):
        raise InputError(f"it must be text, with five fields: {_EXAMPLE}.")
    text = line.strip().lower()
    if text.startswith(("cron_tz=", "tz=")):
        raise InputError("it cannot hold a time zone. Give that with --timezone.")
    if text.startswith("@") and text not in _SHORTHANDS:
        raise InputError(f"the shorthands are {listing(_SHORTHANDS)}. Or give {_EXAMPLE}.")
    words = _SHORTHANDS.get(text, text).split()
    if len(words) != len(_FIELDS):
        extra = " There is none for seconds or the year." if len(words) > len(_FIELDS) else ""
        count = "1 field" if len(words) == 1 else f"{len(words)} fields"
        raise InputError(f"it has {count}, not five. Give {_EXAMPLE}.{extra}")
    return words


def _values(word: str, place: int) -> list[int]:
    field = _FIELDS[place]
    numbers = {
        spelling: str(number)
        for number, name in enumerate(field.names.split(), field.values.start)
        for spelling in (name, name[:3])
    }
    text = re.sub("[a-z]+", lambda found: numbers.get(found[0], found[0]), word)
    if field.names == _DAYS:
        # Sunday also ends a week, as in fri-sun.
        text = re.sub(r"\b([1-7])-0\b", r"\1-7", text)
    if re.search(r"[#?]|(?<![a-z])(l|w|lw)(?![a-z])", text):
        raise InputError(
            f"the {field.title} is {word!r}, but a crontab has no L, W, # or ?. "
            f"Use {field.allowed}, or *, in lists, ranges and steps."
        )
    try:
        if not all(_TERM.fullmatch(term) for term in text.split(",")):
            raise CronSimError
        alone = " ".join(text if other == place else "*" for other in range(len(_FIELDS)))
        found = getattr(CronSim(alone, datetime.now()), field.attribute)
    except CronSimError:
        raise InputError(
            f"the {field.title} cannot be {word!r}. Use {field.allowed}, or *, in lists (1,3), "
            "rising ranges (1-5) and steps (*/2)."
        ) from None
    return sorted({value % 7 for value in found} if field.names == _DAYS else found)


def _written(chosen: list[list[int]], both_must_match: bool) -> str:
    minutes, hours, days, months, weekdays = chosen
    limits_both = len(days) < 31 and len(weekdays) < 7
    if limits_both and both_must_match:
        raise InputError(
            "a step after * in one day field, with the other limited too, means both in a crontab, "
            "and either elsewhere. Put * in one of them, or for either write a range, as in 1-31/2."
        )
    if not limits_both and not both_must_match:
        # Either may match, and one of them always does.
        days, weekdays = list(_FIELDS[2].values), list(_FIELDS[4].values)
    longest = max(calendar.monthrange(2000, month)[1] for month in months)
    if days[0] > longest and not limits_both:
        raise InputError(f"it never fires, as no such month has a day {days[0]}. Choose another.")
    fields = zip((minutes, hours, days, months, weekdays), _FIELDS, strict=True)
    return " ".join(_text(values, field, not limits_both) for values, field in fields)


def _text(values: list[int], field: _Field, may_step_from_star: bool) -> str:
    if len(values) == len(field.values):
        return "*"
    step = values[1] - values[0] if len(values) > 2 else 1
    is_day = field.attribute in ("days", "weekdays")
    if step > 1 and values == list(field.values[::step]) and (may_step_from_star or not is_day):
        return f"*/{step}"
    if step > 1 and len(values) > 4 and values == list(range(values[0], values[-1] + 1, step)):
        return f"{values[0]}-{values[-1]}/{step}"
    terms = []
    for _, pairs in itertools.groupby(enumerate(values), lambda pair: pair[1] - pair[0]):
        run = [str(value) for _, value in pairs]
        terms += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ",".join(terms)


@functools.cache
def _known_zones() -> set[str]:
    return {"UTC", *zoneinfo.available_timezones()} - {"localtime", "Factory"}


def zone_name(given: str) -> str:
    """The IANA name, in its own letter case."""
    known = _known_zones()
    wanted = str(given).strip().replace(" ", "_").lower()
    by_folded = {name.lower(): name for name in known}
    if wanted in by_folded:
        return by_folded[wanted]
    # Etc/GMT+2 is two hours behind, so it is no guess for GMT+2.
    places = sorted(name for name in known if "/" in name and not name.startswith("Etc/"))
    cities = [name for name in places if name.lower().endswith("/" + wanted.rpartition("/")[2])]
    hint = f" Did you mean {cities[0]}?" if cities else did_you_mean(wanted, ["UTC", *places])
    raise InputError(
        f"the time zone {given!r} is unknown.{hint} Give an IANA name, such as Europe/Paris."
    )


def zone(name: str) -> tzinfo:
    return timezone.utc if name == "UTC" else zoneinfo.ZoneInfo(zone_name(name))


def next_times(line: str, zone_given: str, after: datetime, count: int = 3) -> list[datetime]:
    """In that zone."""
    return list(
        itertools.islice(CronSim(normalised(line), after.astimezone(zone(zone_given))), count)
    )
