"""What `schedule` does without a platform: read the cron line, and write one for a crontab."""

import fcntl
import os
import re
import subprocess
from datetime import datetime, timezone
from pathlib import Path

import pytest

import trainpool
from tests.rigs.marks import repeats
from tests.rigs.vertex_user import give
from trainpool.api import crontab
from trainpool.config import cron

PIPELINE = """\
from kfp import dsl

@dsl.container_component
def note(text: str):
    return dsl.ContainerSpec("python:3.11", ["sh", "-c", 'printf "got %s.\\\\n" "$0"'], [text])

@dsl.pipeline
def nightly(text: str):
    note(text=text)
"""
CREATE = ["schedule", "create", "pipeline.py"]


def refusal(capsys, *arguments):
    done = give(capsys, *arguments, code=2)
    assert not done.stdout
    return done.stderr


def as_cron_runs(line):
    """Cron ends the command at a bare %, and takes the backslash from any other."""
    command = re.split(r"(?<!\\)%", line.split(" ", 5)[5])[0]
    return ["/bin/sh", "-c", command.replace("\\%", "%")]


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("@Weekly", "0 0 * * 0"),
        ("0,30  9-17 * jan,March FRI-SUN", "0,30 9-17 * 1,3 0,5,6"),
        ("0-59/15 3 * * 7", "*/15 3 * * 0"),
        # Either day may match, and the first always does.
        ("0 0 1-31 * mon", "0 0 * * *"),
        ("0 0 1-31/2 * mon", "0 0 1-31/2 * 1"),
    ],
)
def test_a_line_is_written_so_that_every_platform_reads_it_alike(given, written):
    assert cron.normalised(given) == written


def test_the_next_times_follow_the_zones_clock_when_it_changes():
    times = cron.next_times("0 9 * * *", "Europe/Paris", datetime(2027, 3, 27, tzinfo=timezone.utc))
    assert [f"{t.astimezone(timezone.utc):%d %H}" for t in times] == ["27 08", "28 07", "29 07"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["0 0 3 * * *"], "it has 6 fields, not five"),
        ([""], "it has 0 fields"),
        (["0 24 * * *"], "the hour cannot be '24'. Use 0 to 23"),
        (["*/0 * * * *"], "the minute cannot be '*/0'"),
        (["0 0 * * fun"], "the day of the week cannot be 'fun'"),
        (["0 0 L * *"], "a crontab has no L"),
        (["0 0 30 feb *"], "it never fires"),
        (["0 0 */2 * mon"], "means both in a crontab"),
        (["@reboot"], "the shorthands are"),
        (["CRON_TZ=UTC 0 3 * * *"], "Give that with --timezone"),
        (["@daily", "--timezone", "paris"], "Did you mean Europe/Paris?"),
        (["@daily", "--timezone", "../../etc/passwd"], "is unknown"),
    ],
)
def test_a_bad_line_or_zone(capsys, flags, cause):
    said = refusal(capsys, *CREATE, "--target", "vertex", "--cron", *flags)
    assert cause in said and len(said.splitlines()) == 1


def test_a_target_without_a_service_has_no_schedules(capsys):
    assert "crontab -l" in refusal(capsys, "schedule", "list")
    assert "the target is ssh" in refusal(capsys, "schedule", "pause", "1", "--target", "ssh")
    assert "crontab -e" not in refusal(capsys, *CREATE, "--cron", "@daily")


def test_a_line_for_ssh_says_what_cron_lacks(capsys, monkeypatch):
    monkeypatch.setenv("HOSTFILE", "hosts")
    Path("pipeline.py").write_text(PIPELINE)
    Path("ssh.yaml").write_text("target: ssh\nssh:\n  hostfile: ${HOSTFILE}\n")
    Path("hosts").write_text("192.0.2.1 slots=1\n")
    flags = ["-c", "ssh.yaml", "--param", "text=a", "--cache", "--allow-overlap", "--catch-up"]
    said = refusal(capsys, *CREATE, "--cron", "@daily", *flags)
    assert "run pipeline.py -c ssh.yaml --param text=a --cache >>" in said and "flock" not in said
    for note in ("set HOSTFILE above the line", "no ssh agent", "not make up missed runs"):
        assert note in said


def test_the_line_has_the_flags_of_the_config_however_that_was_given(capsys):
    Path("pipeline.py").write_text(PIPELINE)
    Path("own.yaml").write_text("parameters: {text: a}")
    flags = ["-c", "own.yaml", "--set", "parameters.text=b", "--target", "local"]
    said = refusal(capsys, *CREATE, "--cron", "@daily", *flags)
    assert "pipeline.py -c own.yaml --set parameters.text=b --set target=local >>" in said
    with pytest.raises(trainpool.InputError, match="run pipeline.py -c own.yaml --param text=3 >>"):
        trainpool.create_schedule("pipeline.py", "@daily", "own.yaml", {"text": 3})
    with pytest.raises(trainpool.InputError, match=r"or use this machine's cron\.$"):
        trainpool.create_schedule("pipeline.py", "@daily", {"parameters": {"text": "a"}})


@pytest.mark.slow
def test_the_crontab_line_runs_the_pipeline_and_never_twice_at_once(capsys, monkeypatch):
    folder, text = Path("100% Ann's").absolute(), "50% of $HOME, a\\%b"
    folder.mkdir()
    monkeypatch.chdir(folder)
    Path("pipeline.py").write_text(PIPELINE)
    said = refusal(capsys, *CREATE, "--cron", "0 3 * * mon", "--param", f"text={text}")
    line = said.splitlines()[-1]
    assert line.startswith("0 3 * * 1 cd ") and "crontab -e" in said
    bare = {"cwd": "/", "env": {"PATH": "/usr/bin:/bin", "HOME": str(folder)}}
    code = subprocess.run(as_cron_runs(line), **bare).returncode
    (log,) = folder.glob(".trainpool/cron-*.log")
    assert code == 0 and f"got {text}." in log.read_text(), log.read_text()
    with log.with_suffix(".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert subprocess.run(as_cron_runs(line), **bare).returncode == 1
    assert log.read_text().count("got 50%") == 1


@pytest.mark.parametrize(
    ("zone", "wakes", "due", "not_due"),
    [
        ("America/New_York", "0", ["2027-01-04 08:00", "2027-07-05 07:00"], ["2027-01-04 07:00"]),
        ("Asia/Kolkata", "30", ["2027-01-03 21:30"], ["2027-01-04 21:30"]),
        *repeats(("Australia/Lord_Howe", "0,30", ["2027-07-04 16:30"], ["2027-07-04 17:00"])),
    ],
)
def test_a_line_in_another_zone_reads_that_zones_clock(monkeypatch, zone, wakes, due, not_due):
    monkeypatch.setattr(crontab, "_MACHINE_ZONE", "absent")
    monkeypatch.setattr(crontab, "_trainpool", lambda: ["true"])
    line = crontab.line("0 3 * * 1", zone, [], allow_overlap=True)
    assert line.startswith(f"{wakes} * * * * ")
    Path("date").write_text('#!/bin/sh\nexec /bin/date -d "$NOW UTC" "$@"\n')
    Path("date").chmod(0o755)
    for now in [*due, *not_due]:
        env = {"PATH": f"{os.getcwd()}:/usr/bin:/bin", "NOW": now}
        assert (subprocess.run(as_cron_runs(line), env=env).returncode == 0) == (now in due)
