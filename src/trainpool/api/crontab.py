"""Write the crontab line that runs a pipeline from this machine, which has no service for it."""

import hashlib
import os
import shlex
import sys
import zoneinfo
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from pathlib import Path

from trainpool.config import cron
from trainpool.errors import InputError

# Debian's cron refuses a longer command.
_LONGEST = 998
_MACHINE_ZONE = "/etc/localtime"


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
    return [sys.executable, "-c", "from trainpool.cli import main; main()"]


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
