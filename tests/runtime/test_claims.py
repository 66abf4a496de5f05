"""One process holds a folder, on a mount whose locks no other machine sees."""

import os
import signal

from tests.rigs.processes import Started

# Each stands for a machine of its own.
CLAIM = """\
import fcntl, os, time
from trainpool.runtime.step.checkpoint_dir import Key, Training, claims
fcntl.flock, claims._machine = lambda *_: None, os.getpid
print("has", Training("", Key("saved", "saved", {}), {}, "run", "execution", "log").checkpoints.folder + ".", flush=True)
time.sleep(600)
"""


def start():
    return Started(["python3", "-c", CLAIM], {"TRAINPOOL_PEER_TIMEOUT": "4"})


def test_runs_that_start_together_get_a_folder_each_and_a_dead_ones_is_taken_over():
    runs = {run.says("has").stdout.split()[-1]: run for run in [start() for _ in range(3)]}
    assert sorted(runs) == ["saved-2.", "saved-3.", "saved."]
    runs["saved."].signal(signal.SIGKILL)
    runs["saved."] = start().says("has")
    assert runs["saved."].stdout == "has saved.\n"
    assert len({name.split(".")[1] for name in os.listdir("saved") if "witness" in name}) == 1
    for run in runs.values():
        run.signal(signal.SIGKILL)
