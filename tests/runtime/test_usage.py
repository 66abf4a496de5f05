"""The usage line: where the time went, and what the GPUs did."""

import json
import os
import re
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.rigs.marks import repeats
from tests.rigs.processes import trainpool, wait_for
from tests.runtime.conftest import Scenario, for_people, usage_lines
from trainpool.runtime.group import usage
from trainpool.runtime.group.gpu_use import GpuUse

TIMES = ("waiting_s", "setup_s", "running_s", "lost_s")
ONE_REPLICA = {"launcher": "direct", "replicas": 1, "vertex": {"strategy": "standard"}}
# As NVIDIA's manual gives --format=csv,noheader,nounits: memory in MiB, and [N/A] under MIG.
NVIDIA_SMI = """\
#!/usr/bin/env python3
import os, sys
assert sys.argv[2:] == ["--format=csv,noheader,nounits"]
names = ["uuid", "index", "name", "utilization.gpu", "memory.used", "memory.total"]
for values in (
    ["GPU-aa11", 0, "NVIDIA L4", 87, 20000, 23034],
    ["GPU-bb22", 1, "NVIDIA L4", 0, 3, 23034],
    ["GPU-cc33", 2, "NVIDIA A100-SXM4-40GB", "[N/A]", "[Insufficient Permissions]", 40960],
    ["GPU-dd44", 3, "NVIDIA L4", 0, 3, 23034],
):
    gpu = dict(zip(names, values))
    print(*(gpu[name] for name in sys.argv[1].removeprefix("--query-gpu=").split(",")), sep=", ")
print("Unable to determine the device handle for GPU4: 0000:C1:00.0: Unknown Error")
with open(f"queries-{os.getppid()}", "a") as file:
    file.write(".")
sys.exit(255)
"""


def with_nvidia_smi(text, visible):
    Path("bin").mkdir()
    Path("bin/nvidia-smi").write_text(text)
    Path("bin/nvidia-smi").chmod(0o755)
    return {
        "PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": visible,
    }


def test_the_time_is_divided_at_joining_starting_and_the_last_checkpoint():
    job = Scenario({"0@0": "save_and_fail", "*@0": "train"}, launcher="direct", max_restarts=1)
    earlier = job.folder / "trainpool-checkpoints" / "old" / "weights"
    earlier.parent.mkdir(parents=True)
    earlier.touch()
    os.utime(earlier, (1000, 1000))
    primary = job.start(0)
    wait_for(lambda: (job.folder / "trainpool-checkpoints").exists() and listens(job))
    late_at = time.time()
    worker = job.start(1)
    first, second, last = lines = usage_lines(primary.ends_with(0))
    assert not usage_lines(worker.ends_with(0))
    for line in lines:
        assert (line["began"], line["saved_at"]) == (first["began"], 1000)
        assert sum(line[name] for name in TIMES) == pytest.approx(
            line["ended"] - line["began"], abs=0.01
        )
        assert (line["slowest_rank"], line["gpus"], line["gpu_count"]) == (None, [], 0)
    assert [line["is_last"] for line in lines] == [False, False, True]
    assert first["began"] + first["waiting_s"] > late_at and first["setup_s"] > 0
    assert first["running_s"] < 0.5 and first["lost_s"] == 0
    saved_at = (earlier.parents[1] / "step-1").stat().st_mtime
    assert second["lost_s"] == pytest.approx(second["ended"] - saved_at, abs=0.25)
    assert last["lost_s"] == second["lost_s"] >= 1 and last["running_s"] > second["running_s"] > 0.7


def listens(job):
    return f":{job.port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


def test_a_line_in_between_and_the_ranks_second_start_change_nothing_else(monkeypatch, capfd):
    now = [0]
    monkeypatch.setattr(usage, "time", SimpleNamespace(time=lambda: 0, monotonic=lambda: now[0]))
    clock = usage.Usage()
    for passed_s, event in [
        (3, lambda: clock.on_start(None)),
        (20, lambda: clock.on_joined(1)),
        (300, lambda: clock.is_due and clock.report()),
        (80, lambda: clock.is_due and clock.report()),
        (0, clock.on_restart),
        (2, lambda: clock.on_start(None)),
        (20, lambda: clock.on_joined(1)),
        (50, lambda: clock.on_joined(1)),
        (0, clock.report),
    ]:
        now[0] += passed_s
        event()
    lines = usage_lines(SimpleNamespace(stderr=capfd.readouterr().err))
    assert [[line[name] for name in TIMES] for line in lines] == [[3, 0, 320, 0], [3, 0, 51, 421]]


def test_an_attempt_without_a_checkpoint_is_lost_unless_it_is_the_last():
    job = Scenario({"1": "raise_error"}, **ONE_REPLICA, max_restarts=1)
    first, second, last = usage_lines(job.start(0).ends_with(1))
    assert first["saved_at"] is None and second["running_s"] < second["lost_s"]
    assert last["running_s"] > second["running_s"] and last["lost_s"] == second["lost_s"]


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_primary_that_is_told_to_stop_writes_a_last_line(max_restarts):
    job = Scenario({"*": "train"}, **ONE_REPLICA, max_restarts=max_restarts)
    primary = job.start(0).says("round 0", times=2)
    stopped_at = time.time()
    primary.signal(signal.SIGTERM)
    _, last = usage_lines(primary.ends_with(143))
    assert last["ended"] > stopped_at - 0.01


@pytest.mark.parametrize("samples", [1, *repeats(5)])
def test_gpus_are_sampled_and_an_idle_one_is_named(samples):
    env = with_nvidia_smi(NVIDIA_SMI, "0,GPU-bb,2")
    primary, worker = Scenario({"*": "train_until_told"}, launcher="direct").start_all(env)
    primary.says("round 0")
    logs = [Path(f"queries-{machine.pid}") for machine in (primary, worker)]
    wait_for(lambda: all(log.exists() for log in logs))
    before = {log: log.stat().st_size for log in logs}
    # One more query shows that the last was delivered.
    wait_for(lambda: all(log.stat().st_size > size + samples for log, size in before.items()))
    Path("finish").touch()
    worker.ends_with(0)
    last = usage_lines(primary.ends_with(0))[-1]
    keys = ("index", "name", "mean_use", "peak_use", "peak_memory_bytes", "memory_bytes")
    assert sorted(tuple(gpu[key] for key in keys) for gpu in last["gpus"]) == [
        (0, "NVIDIA L4", 87, 87, 20000 << 20, 23034 << 20),
        (1, "NVIDIA L4", 0, 0, 3 << 20, 23034 << 20),
        (2, "NVIDIA A100-SXM4-40GB", None, None, None, 40960 << 20),
    ]
    assert last["gpu_count"] == 3
    if samples == 5:
        assert re.findall(r"warning: (.*) of replica . stood idle", primary.stderr) == ["GPU 1"]


def test_launch_has_no_usage_line_and_outlives_an_nvidia_smi_that_hangs():
    env = with_nvidia_smi("#!/bin/sh\ntouch asked\nexec sleep 3600\n", "0")
    script = "until [ -e asked ]; do sleep 0.02; done"
    done = trainpool("launch", "--launcher=direct", "--no-python", "sh", "-c", script, env=env)
    assert done.ends_with(0, within_s=25).output == ""


def sample(machine, uses, pause_s=10):
    rows = [
        [f"GPU-{machine}-{n}", n, use, 80000, 81559, "NVIDIA H100 80GB HBM3"]
        for n, use in enumerate(uses)
    ]
    return {"rows": rows, "pause_s": pause_s}


def test_a_large_job_lists_its_least_used_gpus_and_warns_once_while_it_runs(capfd):
    gpus, said = GpuUse(), []
    for _ in range(70):
        for replica in range(32):
            gpus.on_sample(replica, sample(replica, [90] * 5 + [50, 1, 0]), True)
        said.append(for_people(capfd.readouterr().err))
    (warning,) = filter(None, said)
    assert said.index(warning) == 60 and "GPUs 6-7 of replicas 0-31 stood idle" in warning
    summary = gpus.summary()
    assert summary["gpu_count"] == 256 and {gpu["index"] for gpu in summary["gpus"]} == {6, 7}
    assert len(summary["gpus"]) == 64 and len(json.dumps(summary)) < 15_000


def test_only_the_time_of_the_ranks_counts_and_a_new_machine_adds_no_gpu(capfd):
    gpus = GpuUse()
    for _ in range(100):
        gpus.on_sample(0, sample("first", [0]), False)
    gpus.on_sample(0, sample("first", [20], pause_s=1), True)
    gpus.on_sample(0, sample("second", [100], pause_s=3), True)
    gpus.warn_of_idle()
    (gpu,) = gpus.summary()["gpus"]
    assert (gpu["mean_use"], gpu["peak_use"], capfd.readouterr().err) == (80, 100, "")
