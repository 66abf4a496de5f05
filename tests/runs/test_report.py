"""The report, read back as a browser would parse it."""

import math
import re
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

from trainpool.errors import InputError
from trainpool.results import Artifact, RunStatus, TaskExecution, TaskStatus
from trainpool.runs.report import chart
from trainpool.runs.report.curves import Curve
from trainpool.runs.report.log import Findings
from trainpool.runs.report.page import write_report
from trainpool.runtime.system import events


def at(seconds):
    return f"2026-01-01T00:{seconds // 60:02}:{seconds % 60:02}.000+00:00"


def logged(step, **values):
    return events.line("metrics", time=1.0, values={"step": step, **values}).decode().rstrip()


TRAIN = TaskExecution("train", "succeeded", "1", [], "train", at(0), at(100), path="train")
# As earlier releases' runtimes wrote them. test_events.py has this release's.
PREFIX = "[trainpool] metrics "
RESTARTING = "[trainpool] restarting all ranks (1 of 3)"
LOST = "[trainpool] train failed on replica 1: the replica was lost: it closed the connection"
GONE = "[trainpool] replica 1 is gone; starting it again"


def page(*logs, **fields):
    """Each of `logs` is an execution and its lines."""
    status = RunStatus("0007", "runs/0007", "succeeded", executions=[each for each, _ in logs])
    lines = ((each, line) for each, own in logs for line in own)
    write_report(replace(status, **fields), lines, Path("report.html"))
    return BeautifulSoup(Path("report.html").read_bytes().decode(), "html.parser")


def table(found, selector):
    rows = found.select(f"{selector} tr")
    return [[" ".join(cell.text.split()) for cell in row.select("th, td")] for row in rows]


def points(path):
    numbers = list(map(float, re.findall(r"[^Mh ]+", path["d"].replace("h0", ""))))
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def test_it_shows_the_run_and_its_tasks_in_time():
    model = Artifact("gs://bucket/model", {"accuracy": 0.5})
    stale = replace(TRAIN, task="old", label="old", started="2020-01-01T00:00:00Z", cached=True)
    failed = TaskExecution("judge", "failed", "2", started=at(100), finished=at(150))
    found = page(
        (replace(TRAIN, parameters={"lr": 0.1}, outputs={"model": model}), []),
        (stale, []),
        (failed, []),
        state="failed",
        error="judge failed on rank 1: ValueError",
        started=at(0),
        finished=at(200),
        parameters={"epochs": 20000.0},
        outputs={"best": [1, 2]},
        tasks={"train": TaskStatus("succeeded"), "publish": TaskStatus("skipped")},
    )
    assert found.h1.span.text == "failed" and "took 3m20s" in found.header.text
    assert found.select_one("#failure").text == "judge failed on rank 1: ValueError"
    assert table(found, "#timeline tbody") == [
        ["train", "succeeded", "1m40s", ""],
        ["old", "cached", "", "from an earlier run"],
        ["judge", "failed", "50s", ""],
        ["publish", "skipped", "", "not started"],
    ]
    styles = [bar["style"] for bar in found.select(".bar")]
    assert styles == ["left:0.0%;width:50.0%", "left:50.0%;width:25.0%"]
    assert table(found, "#parameters") == [["epochs", "20000"]]
    assert table(found, "#outputs") == [["best", "[1, 2]"]]
    assert table(found, ".task") == [
        ["lr", "0.1"],
        ["model", "gs://bucket/model"],
        ["model.accuracy", "0.5"],
    ]


def test_a_running_task_reaches_the_present():
    found = page((replace(TRAIN, state="running", finished=None), []), state="running")
    assert found.select_one(".bar.running")["style"] == "left:0.0%;width:100.0%"


def test_a_run_with_no_times_or_no_tasks_has_a_report():
    found = page((TaskExecution("train", "succeeded", started="damaged"), []))
    assert table(found, "#timeline tbody") == [["train", "succeeded", "", "no times were recorded"]]
    assert "No task has started" in page(state="pending").text


def test_each_metric_of_each_task_has_a_chart():
    inner = replace(TRAIN, id="2", path="inner/train")
    found = page(
        (
            TRAIN,
            [logged(0, loss=4, lr=1), "[rank 0] noise", logged(10, loss=2), logged(20, loss=0)],
        ),
        (inner, [logged(5, loss=7)]),
    )
    assert [[each.text for each in part.select("h2, b")] for part in found.select("section")] == [
        ["train: curves", "loss", "lr"],
        ["inner/train: curves", "loss"],
    ]
    assert points(found.select_one(".line")) == [(64, 22), (294, 127), (524, 232)]
    # A single point has no line to be seen by.
    assert points(found.select(".dots")[-1]) == [(294, 127)]


def test_a_sweep_has_a_curve_and_a_row_for_each_iteration():
    logs = [
        (
            replace(
                TRAIN,
                id=str(n),
                index=[n],
                label=f"train[{n}: lr={n}]",
                parameters={"lr": n, "epochs": 3},
                outputs={"Output": n / 2},
            ),
            [logged(1, loss=100), logged(2, loss=n)],
        )
        for n in reversed(range(50))
    ]
    found = page(*logs)
    curves = found.select(".curve")
    assert [c.title.text for c in curves] == [
        f"train[{n}: lr={n}]: {n} at step 2" for n in range(50)
    ]
    assert len({curve["stroke"] for curve in curves}) == 50
    rows = table(found, ".sweep")
    assert rows[0] == ["Iteration", "State", "lr", "loss", "Output"] and len(rows) == 51
    assert rows[4] == ["train[3: lr=3]", "succeeded", "3", "3", "1.5"]


def test_steps_that_go_back_start_another_line():
    steps = [0, 10, 20, 30, 10, 20, 30, 40]
    found = page((TRAIN, [logged(step, loss=n) for n, step in enumerate(steps)]))
    assert found.select_one(".line")["d"].count("M") == 2
    assert [x for x, _ in points(found.select_one(".redone"))] == [64, 179, 294, 409]
    assert found.select_one(".marks")["d"].startswith("M179 ")


@pytest.mark.parametrize(
    "values",
    [
        [1, math.nan, 2, math.inf, -math.inf],
        [math.nan],
        [-1.7e308, 1.7e308],
        [5e-324, 1e-323],
        [5e-324, 1e-100, 1.7e308],
        [1, 1 + 1e-11],
        [0, 0],
    ],
)
def test_any_numbers_stay_inside_the_chart(values):
    found = page(
        (
            TRAIN,
            [
                logged(abs(v) if v > 1e300 and v != math.inf else n, loss=v)
                for n, v in enumerate(values)
            ],
        )
    )
    drawn = [point for path in found.select(".dots") for point in points(path)]
    assert len(drawn) == sum(map(math.isfinite, values))
    assert all(chart.LEFT <= x <= chart.RIGHT for x, _ in drawn)
    assert all(chart.TOP <= y <= chart.BOTTOM for _, y in drawn)
    crosses = "".join(path["d"] for path in found.select(".crosses"))
    assert crosses.count("M") == len(values) - len(drawn)
    ticks = [text.text for text in found.select("text[text-anchor=end]")]
    assert len(set(ticks)) == len(ticks)


def test_a_long_curve_keeps_its_spikes_and_its_ends():
    curve, odd = Curve(), {777: 99.0, 30_001: -5.0, 41_234: math.inf}
    for step in [*range(50_000), *range(45_003, 45_100)]:
        curve.add(step, odd.get(step, math.sin(step)))
    kept = [sample.step for sample in curve.samples()]
    assert len(kept) < 1000 and {0, *odd, 49_999, 45_003} <= set(kept) and kept[-1] == 45_099


def test_a_long_log_takes_no_more_memory():
    def held(count):
        tracemalloc.start()
        found = Findings()
        for n in range(count):
            for line in (logged(n % 7, loss=n, **{f"m{n}": 1}), f"[trainpool] warning: {n}"):
                found.read(line)
            for line in (LOST, RESTARTING, LOST)[: 3 * (n < count / 2)]:
                found.read(line)
            found.read("text" * 1000)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert found.restart_count == count / 2
        return size

    assert held(1800) < 1.2 * held(600)


def restarts(*lines):
    return table(page((TRAIN, lines)), "#restarts tbody")


def test_a_restart_has_its_cause():
    assert restarts(
        logged(40, loss=1),
        "[trainpool] train failed on rank 1 (replica 0): ValueError: bad shard",
        "[rank 0] unrelated",
        "  Traceback",
        RESTARTING,
        "[rank 0] [trainpool] restarting all ranks (9 of 9)",
        "[trainpool] train failed on rank 0 (replica 0): the last one",
    ) == [
        [
            "train",
            "40",
            "train failed on rank 1 (replica 0): ValueError: bad shard Traceback",
            "restarting all ranks (1 of 3)",
        ]
    ]


@pytest.mark.parametrize(
    ("lines", "causes"),
    [
        ([GONE, LOST, RESTARTING] * 2, ["train failed on replica 1"] * 2),
        ([LOST, RESTARTING, GONE] * 2, ["train failed on replica 1"] * 2),
        ([LOST, GONE, RESTARTING], ["train failed on replica 1"]),
        (
            [GONE.replace("1", "0"), LOST, RESTARTING],
            ["replica 0 is gone", "train failed on replica 1"],
        ),
        (
            [
                "[trainpool] the job was preempted, which costs no restart. Once admitted again it",
                "[trainpool] train was stopped by SIGTERM on replica 1. No outputs were published.",
                "[trainpool] waiting for the platform to bring the replica back, or to end the job",
            ],
            ["the job was preempted, which costs no restart"],
        ),
    ],
)
def test_a_lost_replica_is_one_restart_whoever_tells_of_it(lines, causes):
    assert [row[2].partition(":")[0] for row in restarts(*lines)] == causes


def test_a_task_that_was_tried_again_shows_each_try():
    first = replace(TRAIN, id="0", state="failed", error="exit code 1")
    found = page((first, [logged(3, loss=2)]), (TRAIN, [logged(3, loss=1)]))
    assert [key.text for key in found.select(".legend span")] == ["train (try 1)", "train (try 2)"]
    assert table(found, "#restarts tbody") == [
        ["train (try 1)", "3", "exit code 1", "the task was tried again"]
    ]
    assert not found.select("#failure")


def test_warnings_are_shown_once():
    lines = ["[trainpool] warning: slow", "[rank 1] [trainpool] warning: slow"]
    found = page((TRAIN, [*lines, f"{PREFIX}1.0 {{broken", f"{PREFIX}1.0 [", logged(1, loss=1)]))
    slow, skipped = table(found, "#warnings")
    assert slow == ["train", "slow 2 times"] and skipped[1].startswith("skipped a line")
    assert len(found.select(".curve")) == 1


def test_users_text_stays_text():
    def everywhere(text):
        each = TaskExecution(text, "failed", "1", [0], text, text, text, path=text, error=text)
        each = replace(each, parameters={text: text}, outputs={text: Artifact(text, {text: 1})})
        lines = [
            logged(1, **{text: 1}),
            f"[trainpool] warning: {text}",
            LOST + text,
            text,
            RESTARTING,
        ]
        other = replace(each, id="2", parameters={text: [text]})
        fields = dict.fromkeys(("id", "url", "error", "pipeline", "started"), text)
        return page(
            (each, lines), (other, lines), parameters={text: text}, outputs={text: text}, **fields
        )

    def shape(found):
        return [(tag.name, sorted(tag.attrs)) for tag in found.find_all()]

    text = "javascript:\"' x=y></title></svg></style><b>{{ 1 }}&amp;é"
    found = everywhere(f"{text}\ud800\0")
    assert shape(found) == shape(everywhere("plain"))
    assert table(found, "#parameters") == [[f"{text}\\ud800\\x00"] * 2]
    assert not found.select("script, link, [src], [href]") and "url(" not in found.style.text


def test_a_runs_page_is_a_link():
    assert page(url='https://example.test/?a="&b').a["href"] == 'https://example.test/?a="&b'


@pytest.mark.parametrize("name", [".", "file/report.html", "x" * 300])
def test_a_path_that_cannot_be_written_is_refused(name):
    Path("file").touch()
    with pytest.raises(InputError, match="cannot write it"):
        write_report(RunStatus("1", "", "running"), [], Path(name))
