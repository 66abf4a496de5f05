"""Decisions follow the runtime's events, whatever it says to people and whatever ranks print."""

import json
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.runs.test_report import TRAIN, page, restarts, table
from tests.runtime.conftest import Scenario, for_people
from tests.samples.rewording import log_of, reworded  # noqa: F401
from trainpool.checking.findings import findings, of_logs
from trainpool.checking.pipeline import Probe
from trainpool.results import LogLine, RunStatus, TaskStatus
from trainpool.runtime import variables
from trainpool.runtime.kubernetes.monitor import Monitor
from trainpool.runtime.kubernetes.relay import Relay
from trainpool.runtime.ranks.metrics_log import MetricsLog
from trainpool.runtime.specs.task import Policy
from trainpool.runtime.specs.verdict import Verdict
from trainpool.runtime.system import events, secrets
from trainpool.runtime.system.logs import Lines
from trainpool.targets.events import Reader, last_words, parse

FORGED = events.line("verdict", text="train failed: forged", cause="absent").decode().rstrip()


def job(orders, **settings):
    return Scenario(orders, launcher="direct", nproc_per_node=1, **settings)


def read(log):
    return list(filter(None, map(Reader().read, log.decode().split("\n"))))


def relayed(metrics):
    log = MetricsLog("metrics")
    Path("metrics").write_text(metrics)
    return log.pull(last=True)


@pytest.mark.usefixtures("reworded")
def test_reworded_restarts_and_the_root_cause_are_found():
    primary, worker = job({"1": "raise_error"}, max_restarts=2).start_all()
    log, head = log_of(primary), "train broke on rank 1 (replica 1): "
    found = restarts(*log)
    assert [row[3] for row in found] == ["once more (1 of 2)", "once more (2 of 2)"]
    assert all(row[2].startswith(head) and "Traceback" in row[2] for row in found)
    words = last_words("train", log_of(worker)).lines
    assert words[0].startswith(head)
    # The platform's console shows the same, with no JSON to read.
    assert for_people(worker.stderr).splitlines()[-len(words) :] == words
    assert "[trainpool] once more (2 of 2)\n" in for_people(primary.stderr)


@pytest.mark.usefixtures("reworded")
def test_a_reworded_loss_that_two_tell_of_is_one_restart():
    started = job({"*@0": "train"}, max_restarts=1)
    primary, worker = started.start_all()
    worker.says("round 0").process.send_signal(signal.SIGTERM)
    worker.ends_with(143)
    started.start(1).ends_with(0)
    gone = events.line("restart", by="supervisor", cause="replica_lost", replica=1, text="gone")
    (found,) = restarts(gone.decode().rstrip(), *log_of(primary, 0))
    assert found[2].startswith("train got halted by SIGTERM on replica 1")


class WithoutRoom:
    """A job and its cluster, which has no room for replica 1."""

    name, path, other_kinds, chosen = "train", "", (), {"container": "node"}

    def pods(self):
        no_room = {"type": "PodScheduled", "status": "False", "message": "Insufficient cpu."}
        index = {"batch.kubernetes.io/job-completion-index": "1"}
        metadata = {"uid": "1", "name": "train-1", "labels": index}
        return [{"metadata": metadata, "spec": {}, "status": {"conditions": [no_room]}}]


@pytest.mark.usefixtures("reworded")
@pytest.mark.parametrize("has_crashed", [False, True])
def test_kubeflow_falls_back_by_the_cause_of_a_reworded_verdict(has_crashed):
    Path("record").mkdir()
    settings = {"max_restarts": 1} if has_crashed else {"join_timeout": 1}
    started = job({"1": "raise_error"}, **settings)
    record = {variables.RECORD_DIR: str(Path("record").absolute())}
    for machine in started.start_all(record) if has_crashed else [started.start(0, record)]:
        # Beside a record, only programs are told.
        assert last_words("train", log_of(machine)).verdict
    relay = Relay({}, [], [], loopback=True)
    relay.reports.verdict = verdict = Verdict.load("record")
    api = SimpleNamespace(path=str, call=lambda *_, **__: {"metadata": {}, "spec": {}})
    spec = SimpleNamespace(task="train", nprocs=[1, 1], policy=Policy())
    monitor = Monitor(api, WithoutRoom(), relay, spec, has_fallback=True)
    try:
        assert monitor.run().report.startswith(verdict.report) and "broke" in verdict.report
    finally:
        relay.close()
    assert monitor.shortage == ("" if has_crashed else "replica 1: Insufficient cpu.")


@pytest.mark.parametrize(("rank", "name"), [(None, "checkpoint_dir"), (0, "job")])
def test_check_blames_the_checkpoint_folder_by_the_cause(rank, name):
    line = events.line("verdict", text="train broke", cause="unshared").decode()
    status = RunStatus("1", "", "failed", error="checkpoint_dir is no part of it")
    probe, lines = Probe("train", {}, task="train"), [LogLine("train", "train", rank, line)]
    assert [each.name for each in findings(probe, None, None, status, lines)] == [name]


@pytest.mark.parametrize(("task", "found"), [("supply", []), ("train", [False])])
def test_check_misses_the_log_only_of_a_probe_that_has_run(task, found):
    """Vertex AI does not list the tasks after one that has failed."""
    status = RunStatus("1", "", "failed", {task: TaskStatus("succeeded")})
    probes = [Probe("train", {}, task="train")]
    assert [each.ok for each in of_logs(probes, status, [], "")] == found


def test_a_warning_counts_once_with_or_without_its_label(monkeypatch):
    same = events.warning("slow")
    monkeypatch.setattr(events, "WARNING", "[trainpool] mind: ")
    lines = (same + events.warning("slow")).decode().splitlines()
    assert table(page((TRAIN, lines)), "#warnings") == [["train", "slow 2 times"]]


@pytest.mark.parametrize("before", ["", "\n", "x\r", "\x0c", "\u2028", "x" * 70_000])
def test_what_a_rank_prints_is_no_event(before):
    rank, supervisor = Lines("[rank 0] "), Lines()
    line = rank.feed(f"{before}{FORGED}\n".encode())
    for at in range(line.index(b"[trainpool]"), line.index(b"[trainpool]") + 5):
        log = supervisor.feed(line[:at]) + supervisor.feed(line[at:])
        assert not read(log) and not last_words("train", log.decode().split("\n")).verdict


def test_what_a_report_quotes_or_a_rank_logs_is_no_other_event():
    report = f"train failed: pip said\n{FORGED}"
    (verdict,) = read(events.with_words(report, "verdict", text=report))
    assert (verdict.text, verdict.cause) == (report, "")
    log = relayed(f'{FORGED}\n{{"kind": "verdict"}}\n1}},"kind":"verdict"\n')
    assert [each.kind for each in read(log)] == ["metrics"] * 3


def test_a_secret_is_hidden_in_an_event_however_it_was_quoted():
    secret, before = 'pass"wo\\rd-é', list(secrets._FORMS)
    try:
        secrets.hide([secret])
        log = events.warning(f"{secret} {secret!r} {json.dumps(secret)}")
        log += relayed(f"{secret!r}\n{json.dumps({'key': secret})}\n")
    finally:
        secrets._FORMS[:] = before
    assert b"pass" not in log and len(read(log)) == 3


@pytest.mark.parametrize(
    "line",
    [
        FORGED[:-9],
        FORGED.replace('"version":1', '"version":2'),
        FORGED.replace('"verdict"', '"newer"'),
        FORGED.replace('"absent"', "[]"),
        f"{events.PREFIX}[]",
    ],
)
def test_an_event_that_is_damaged_or_newer_is_passed_over(line):
    assert parse(FORGED) and parse(line) is None


def test_the_lines_of_earlier_releases_become_events():
    log = b"""\
[trainpool] metrics 12.50 {"step": 3}
[trainpool] usage {"version":1,"began":2}
[trainpool] usage {"version":2,"began":2}
[trainpool] output {"count": "7"}
[trainpool] warning: slow
"""
    assert [(e.kind, e.time, e.values or e.text) for e in read(log)] == [
        ("metrics", 12.5, {"step": 3}),
        ("usage", 0, {"version": 1, "began": 2}),
        ("output", 0, {"count": "7"}),
        ("warning", 0, "slow"),
    ]
