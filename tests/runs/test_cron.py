"""Cron lines keep their meaning, and the printed crontab line fires when it should."""

import itertools
import os
import re
import shutil
import subprocess
import zoneinfo
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from cronsim import CronSim

from trainpool.api import crontab
from trainpool.config import cron
from trainpool.errors import InputError

NOW = datetime(2027, 3, 26, 12, tzinfo=timezone.utc)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("0 3 * * *", "0 3 * * *"),
        ("  00\t03  * *   * ", "0 3 * * *"),
        ("0 3 * JUL,jan Mon-WED", "0 3 * 1,7 1-3"),
        ("0 3 * December friday", "0 3 * 12 5"),
        ("0 3 * * 7", "0 3 * * 0"),
        ("0 3 * * 5-7", "0 3 * * 0,5,6"),
        ("0 3 * * fri-sun", "0 3 * * 0,5,6"),
        ("0 3 * * sun-sun", "0 3 * * 0"),
        ("0 3 * * 1-7", "0 3 * * *"),
        ("*/15 9-17 */2 * *", "*/15 9-17 */2 * *"),
        ("5/10 * * * *", "5-55/10 * * * *"),
        ("@Daily", "0 0 * * *"),
        ("@weekly", "0 0 * * 0"),
        ("0 0 29 2 *", "0 0 29 2 *"),
        # With both day fields limited, either is enough, and a * in front would change that.
        ("0 0 1-31/2 * mon", "0 0 1-31/2 * 1"),
        ("0 0 1-31 * mon", "0 0 * * *"),
        ("0 0 13 * 0-6", "0 0 * * *"),
        ("0 0 30 2 mon", "0 0 30 2 1"),
        ("0 0 */1 * mon", "0 0 * * 1"),
    ],
)
def test_a_line_is_normalised(given, expected):
    assert cron.normalised(given) == expected == cron.normalised(expected)


def test_it_fires_as_the_line_that_was_given():
    days = ["*", "*/1", "*/3", "1-31", "1-31/3", "2/7", "13", "1,2,3,15", "31"]
    weekdays = ["*", "*/2", "0-7", "0-6/2", "1-7/2", "7", "sat,sun", "2/2"]
    refused = []
    for day, weekday in itertools.product(days, weekdays):
        given = f"7,37 3 {day} 1-11/2 {weekday}"
        try:
            times = cron.next_times(given, "UTC", NOW, count=60)
        except InputError:
            refused.append((day, weekday))
        else:
            assert times == list(itertools.islice(CronSim(given, NOW), 60)), given
    assert all(day == "*/3" or weekday == "*/2" for day, weekday in refused)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("0 0 3 * * *", "6 fields, not five.*none for seconds"),
        ("0 3 * *", "4 fields"),
        ("", "0 fields"),
        (None, "must be text"),
        ("0 3 L * *", "day of the month is 'l'.*no L"),
        ("0 3 15W * *", "no L, W"),
        ("0 3 * * 5L", "day of the week.*no L"),
        ("0 3 * * mon#2", "no L, W, #"),
        ("0 3 ? * mon", r"or \?"),
        ("60 3 * * *", "minute cannot be '60'. Use 0 to 59"),
        ("0 22-2 * * *", "hour cannot be '22-2'.*rising"),
        ("*/0 * * * *", "minute cannot be"),
        ("0 3 0 * *", "1 to 31"),
        ("0 3 * mon *", "month cannot be 'mon'"),
        ("0 3 * * 1,", "day of the week cannot be"),
        ("\u0663 3 * * *", "minute cannot be"),
        ("0 3 30 feb *", "never fires"),
        ("0 3 31 4,6 *", "never fires"),
        ("0 3 */2 * mon", "both in a crontab"),
        ("@reboot", "the shorthands are @hourly"),
        ("CRON_TZ=UTC 0 3 * * *", "--timezone"),
    ],
)
def test_a_bad_line_is_refused(given, said):
    with pytest.raises(InputError, match=f"^the cron line {re.escape(repr(given))}: .*{said}"):
        cron.normalised(given)


def test_a_zone_is_found_in_any_letter_case():
    assert cron.zone_name("america/new york") == "America/New_York"
    assert cron.zone_name("utc") == "UTC"


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        ("Europe/Pariss", " Did you mean Europe/Paris?"),
        ("tokyo", " Did you mean Asia/Tokyo?"),
        ("GMT+2", ""),
        ("zone.tab", ""),
        ("", ""),
    ],
)
def test_an_unknown_zone_is_refused(given, hint):
    with pytest.raises(InputError, match=re.escape(f"{given!r} is unknown.{hint} Give an IANA")):
        cron.zone_name(given)


def test_the_next_times_follow_the_zones_clock():
    times = cron.next_times("0 3 * * *", "Europe/Paris", NOW)
    assert [f"{time.astimezone(timezone.utc):%d %H}" for time in times] == [
        "27 02",
        "28 01",
        "29 01",
    ]


def as_cron_reads(line):
    """A crontab line's times, and the command that cron gives to sh."""
    *when, command = line.split(" ", 5)
    # A bare % would end the command, and crons differ over two backslashes.
    assert not re.search(r"(?<!\\)%|\\\\|\n", command)
    return " ".join(when), command.replace("\\%", "%")


@pytest.mark.parametrize(
    ("when", "zone"),
    [
        ("0 3 * * *", "Europe/Paris"),
        ("10 0 27 * 1", "Asia/Kolkata"),
        ("45 23 * 3 6", "Australia/Lord_Howe"),
    ],
)
def test_the_crontab_line_keeps_the_zone_on_a_machine_in_another(when, zone, monkeypatch):
    monkeypatch.setattr(crontab, "_MACHINE_ZONE", "missing")
    wakes, command = as_cron_reads(crontab.line(when, zone, ["p.py"], allow_overlap=False))
    is_due, end = command.partition(" && ")[0], NOW + timedelta(days=3)

    def times(line, start):
        return [int(t.timestamp()) for t in itertools.takewhile(end.__gt__, CronSim(line, start))]

    script = f'date() {{ command date -d "@$now" "$@"; }}; for now; do {is_due} && echo $now; done'
    woken = map(str, times(wakes, NOW))
    fired = subprocess.run(["sh", "-c", script, "sh", *woken], capture_output=True).stdout.split()
    assert list(map(int, fired)) == times(when, NOW.astimezone(zoneinfo.ZoneInfo(zone))) != []


def test_the_machines_own_zone_needs_no_clock(monkeypatch):
    monkeypatch.setattr(crontab, "_MACHINE_ZONE", "missing")
    line = crontab.line("0 3 * * *", "UTC", ["p.py"], allow_overlap=True)
    assert line.startswith("0 3 * * * cd ") and "flock" not in line


def test_the_crontab_line_does_not_start_while_the_last_run_goes_on(monkeypatch):
    # The run itself starts the line once more.
    again = 'echo ran; [ "$INNER" ] || INNER=1 sh ./line; echo "again: $?"'
    monkeypatch.setattr(crontab, "_trainpool", lambda: [shutil.which("sh"), "-c", again])
    Path("line").write_text(as_cron_reads(crontab.line("0 3 * * *", None, ["p.py"], False))[1])
    subprocess.run(["sh", "./line"], env={"PATH": os.defpath}, check=True)
    assert next(Path(".trainpool").glob("cron-*.log")).read_text() == "ran\nagain: 1\n"


@pytest.mark.parametrize("value", ["two\nlines", "x" * 1000])
def test_what_a_crontab_cannot_hold_is_refused(value):
    with pytest.raises(InputError, match="move the values to a config file"):
        crontab.line("0 3 * * *", None, ["p.py", "--param", f"a={value}"], False)
