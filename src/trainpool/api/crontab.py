"""Write the crontab line that runs a pipeline from this machine, which has no service for it."""

import hashlib
import json
import os
import re
import shlex
import sys
import zoneinfo
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from pathlib import Path
from typing import Any

from trainpool.config import cron
from trainpool.config.layers import Config, config_files, origins_of
from trainpool.errors import InputError, listing

# Debian's cron refuses a longer command.
_LONGEST = 998
_MACHINE_ZONE = "/etc/localtime"


def run_arguments(
    pipeline: Any, config: Config, parameters: Mapping[str, Any], cache: bool
) -> list[str] | None:
    """For `trainpool run`, or None where no flags give this pipeline and config."""
    kinds = {kind for kind, _ in origins_of(config)}
    if (
        not isinstance(pipeline, str | os.PathLike)
        or "values" in kinds
        or {"default", "file"} <= kinds
    ):
        return None
    arguments = [os.fspath(pipeline)]
    for kind, value in origins_of(config):
        if kind == "file":
            arguments += ["-c", value]
        elif kind == "set":
            arguments += [word for assignment in value for word in ("--set", assignment)]
    for name, value in parameters.items():
        if value is not None:
            text = value if isinstance(value, str | os.PathLike) else json.dumps(value, default=str)
            arguments += ["--param", f"{name}={text}"]
    return [*arguments, "--cache"] if cache else arguments


def notes(target: str, config: Config, arguments: Sequence[str], catch_up: bool) -> Iterator[str]:
    """What a run from cron will lack."""
    if catch_up:
        yield "Cron does not make up missed runs."
    texts = [*arguments, *(file.read_text(errors="replace") for file in config_files(config))]
    named = re.findall(r"(?<!\$)\$\{(?:oc\.env:\s*)?(\w+)", "\n".join(texts))
    if names := sorted(set(named) & os.environ.keys() - {"HOME", "LOGNAME"}):
        yield f"Cron lacks this shell's variables: set {listing(names)} above the line."
    if target == "ssh":
        yield "Cron has no ssh agent: the hosts need a key that works without one."


def line(when: str, zone: str | None, arguments: Sequence[str], allow_overlap: bool) -> str:
    """`when` is normalised, and `arguments` follow `trainpool run`."""
    words = [*_trainpool(), "run", *arguments]
    digest = hashlib.sha256(ascii(arguments).encode()).hexdigest()[:8]
    stem = f".trainpool/cron-{digest}"
    lock = [] if allow_overlap else ["flock", "-n", f"{stem}.lock"]
    steps = [
        shlex.join(["cd", os.getcwd()]),
        "mkdir -p .trainpool",
        f"{shlex.join([*lock, *words])} >>{stem}.log 2>&1",
    ]
    if zone and (shifts := _minutes_ahead(cron.zone(zone))) != {0}:
        when, is_due = _in_zone(when, zone, shifts)
        steps.insert(0, is_due)
    # Cron ends a command at a bare %, and some crons halve backslashes. Each stands in quotes.
    command = " && ".join(steps).replace("\\", "\\''").replace("%", "\\%")
    if "\n" in command or len(os.fsencode(command)) > _LONGEST:
        raise InputError(
            f"A crontab line cannot hold a line break, or more than {_LONGEST} bytes. To get one, "
            "move the values to a config file."
        )
    return f"{when} {command}"


def _trainpool() -> list[str]:
    """Cron's PATH does not have it."""
    script = Path(sys.executable).with_name("trainpool")
    if script.is_file():
        return [str(script)]
    return [sys.executable, "-m", "trainpool"]


def _minutes_ahead(zone: tzinfo) -> set[int]:
    """Of this machine's clock, at any time of the coming year."""
    try:
        with open(_MACHINE_ZONE, "rb") as file:
            own: tzinfo = zoneinfo.ZoneInfo.from_file(file)
    except (OSError, ValueError):
        own = timezone.utc
    now = datetime.now(timezone.utc)
    days = (now + timedelta(days=day) for day in range(366))
    clocks = ([day.astimezone(each).replace(tzinfo=None) for each in (zone, own)] for day in days)
    return {(there - here) // timedelta(minutes=1) for there, here in clocks}


def _in_zone(when: str, zone: str, shifts: set[int]) -> tuple[str, str]:
    """Debian's cron ignores CRON_TZ, so the line wakes every hour and reads that zone's clock."""
    fields, values = when.split(), cron.values_of(when)
    minute, hour, day, month, weekday = (
        ".." if field == "*" else f"({'|'.join(f'{value:02}' for value in own)})"
        for field, own in zip(fields, values, strict=True)
    )
    either = "*" not in (fields[2], fields[4])
    days = f"({day} ..|.. {weekday})" if either else f"{day} {weekday}"
    wake = fields[0]
    if any(shift % 60 for shift in shifts):
        wake = ",".join(map(str, sorted({(m - s) % 60 for m in values[0] for s in shifts})))
    # Cron may start a job late, so the minute is checked only where waking does not settle it.
    if len({shift % 60 for shift in shifts}) == 1:
        minute = ".."
    pattern = shlex.quote(f"{minute} {hour} {month} {days}")
    clock = f"TZ={shlex.quote(zone)} date '+%M %H %m %d 0%w'"
    return f"{wake} * * * *", f"{clock} | grep -qxE {pattern}"
