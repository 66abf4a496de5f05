"""What ranks append to $TRAINPOOL_METRICS_LOG reaches the log, the terminal and a pipe."""

import contextlib
import json
import os
import pty
from pathlib import Path

import pytest

import trainpool
from tests.cli.conftest import compiled
from tests.rigs import processes
from tests.rigs.processes import overrides, wait_for
from trainpool.runs.metrics import Metrics
from trainpool.runs.progress import Progress
from trainpool.runtime.ranks.metrics_log import fields_of
from trainpool.targets.events import Event, metrics_in

LOGGING = """\
from kfp import dsl

@dsl.component(base_image="python:3.11")
def train():
    import json, os, time
    rank = int(os.environ.get("RANK", 0))
    with open(os.environ["TRAINPOOL_METRICS_LOG"], "a", buffering=1) as file:
        for step in range(1, 1001):
            print(json.dumps({"step": step, "total_steps": 2000, "loss": rank + 1 / step}), file=file)
        print("loss: 3", "[1]", sep="\\n", file=file)
        while not os.path.exists("go on"):
            time.sleep(0.02)
        file.write('{"step": 2000, "loss": 0.25}')

@dsl.pipeline
def logging():
    train()
"""
GROUP = overrides(enabled_for_node_names="train", replicas=2, launcher="direct")


@pytest.mark.parametrize("selection", [GROUP, []], ids=["selected", "not selected"])
def test_rank_0s_lines_reach_the_log_and_a_pipe_gets_few(command, selection):
    Path("p.py").write_text(LOGGING)
    Path("go on").touch()
    done = command("run", "p.py", *selection, "--json")
    assert "train | step 2000/2000  loss 0.25" in done.stderr and done.stderr.count("/2000") < 9
    assert "\r" not in done.stderr and done.stderr.count("skipped a line") == 1
    assert "'loss: 3'" in done.json["tasks"]["train"]["warnings"][0]
    events = filter(None, (metrics_in(line.text) for line in trainpool.get_run("last").logs()))
    points = list(filter(None, map(Metrics(print).parse, events)))
    assert [p.values["loss"] for p in points] == [*(1 / step for step in range(1, 1001)), 0.25]
    assert "step 2000/2000" in command("logs", "last").stdout


def test_a_terminal_gets_a_bar_while_it_trains():
    started = []
    for arguments in (["run", compiled(LOGGING), *GROUP], ["logs", "last", "-f"]):
        (ours, theirs), seen = pty.openpty(), bytearray()
        os.set_blocking(ours, False)
        started.append(processes.trainpool(*arguments, stdout=theirs, stderr=theirs))

        def has_bar(ours=ours, seen=seen):
            with contextlib.suppress(BlockingIOError):
                seen += os.read(ours, 1 << 16)
            return "\rtrain |██████      | step 1000/2000  loss 0.001".encode() in seen

        wait_for(has_bar, lambda seen=seen: seen.decode(errors="replace"))
    Path("go on").touch()
    assert [each.wait() for each in started] == [0, 0]


def shown(*points):
    lines, warnings = [], []
    progress = Progress("train", warnings.append, lines.append, may_draw=False)
    for time_s, fields in points:
        text = fields if isinstance(fields, str) else json.dumps(fields)
        progress.feed(Event("metrics", time=time_s, **fields_of(text)))
    progress.close()
    return lines[-1].removeprefix("train | ").strip(), len(warnings)


def test_the_rate_and_the_time_left():
    first = 0, {"step": 100, "total_steps": 10_000, "loss": 1}
    assert shown(first, (10, {"step": 200, "loss": 0.5}), (10, {"acc": 0.9, "phase": "x"})) == (
        "step 200/10000  loss 0.5  10.0 steps/s  16m20s left  acc 0.9",
        0,
    )
    # After a restart, the time that was lost is no part of the rate.
    assert "2.0 s/step  5h31m left" in shown(first, (900, {"step": 50}), (920, {"step": 60}))[0]
    assert shown((0, {"loss": 2}), (0, {"loss": float("nan")}))[0] == "step 2  loss nan"
    assert shown((0, {"tokens": 12007.3}))[0] == "step 1  tokens 12,007"
    bad = [
        '{"step": "x"}',
        '{"step": -1}',
        '{"step": NaN}',
        "[" * 9999,
        '{"loss": 1' + "0" * 999 + "}",
    ]
    assert shown(first, *((1, text) for text in bad)) == ("step 100/10000  loss 1", 1)
