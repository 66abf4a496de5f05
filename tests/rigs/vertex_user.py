"""Gives commands in the test's own process, on the stand-in's network and with a clock of its own.

Each start of the real command would import Google's SDK again, and really wait.
"""

import functools
import heapq
import importlib
import itertools
import json
import logging
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import trainpool
from tests.rigs.google_cloud import BUCKET
from tests.rigs.vertex_backend import read_ir
from trainpool import cli

_WAITERS = [
    "trainpool.runs.handle",
    "trainpool.targets.service",
    "trainpool.targets.vertex.client.cloud_logging",
    "trainpool.targets.vertex.client.failures",
    "trainpool.targets.vertex.client.fallbacks",
    "trainpool.targets.vertex.client.logs",
    "trainpool.targets.waiting",
]
BLOCK = {"enabled_for_node_names": ["train"], "replicas": 2, "nproc_per_node": 2}
EXITED = "The replica workerpool0-0 exited with a non-zero status of 1."


@functools.cache
def spec_of(pipeline):
    with tempfile.TemporaryDirectory() as folder:
        config = {"target": "vertex", "distributed_training": BLOCK}
        trainpool.compile(pipeline, config, f"{folder}/compiled.yaml")
        return read_ir(f"{folder}/compiled.yaml")


class Clock:
    """In place of the module `time`. It moves only when someone sleeps."""

    def __init__(self):
        self._start, self._passed, self._due, self._order = time.time(), 0.0, [], itertools.count()
        # Of the user's machine, against Google's.
        self.ahead_s = 0.0

    def googles(self):
        return self._start + self._passed

    def time(self):
        return self.googles() + self.ahead_s

    def monotonic(self):
        return self._passed

    def after(self, seconds, action):
        heapq.heappush(self._due, (self._passed + seconds, next(self._order), action))

    def sleep(self, seconds):
        assert seconds >= 0
        end = self._passed + seconds
        while self._due and self._due[0][0] <= end:
            self._passed, _, action = heapq.heappop(self._due)
            action()
        self._passed = end
        assert end < 1e6, "it would wait for ever"


@dataclass
class Done:
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def lines(self):
        return self.stdout.splitlines()


def give(capsys, *arguments, code=0, call=lambda function: function()):
    """Run the command's own `main`, less what it does to the whole process."""
    log = logging.getLogger("trainpool")
    handlers, propagate, level = log.handlers, log.propagate, log.level
    argv = ["trainpool", *map(str, arguments)]
    capsys.readouterr()
    try:
        with mock.patch.object(sys, "argv", argv), mock.patch.object(cli, "gc"):
            call(cli.main)
    except SystemExit as ending:
        done = Done(*capsys.readouterr())
        assert (ending.code or 0) == code, done.stdout + done.stderr
    finally:
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)
    return done


class User:
    """Has a trainpool.yaml that names the stand-in."""

    def __init__(self, cloud, monkeypatch, capsys):
        self.cloud, self.clock, self._capsys = cloud, Clock(), capsys
        cloud.clock = self.clock.googles
        for name in _WAITERS:
            monkeypatch.setattr(importlib.import_module(name), "time", self.clock)
        for name, value in cloud.env().items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("TRAINPOOL_LOGGING_URL", raising=False)
        vertex = {"project": "the-project", "region": "europe-west4", "api_endpoint": cloud.url}
        vertex["pipeline_root"] = f"gs://{BUCKET}"
        config = {"target": "vertex", "vertex": vertex, "distributed_training": BLOCK}
        Path("trainpool.yaml").write_text(json.dumps(config, indent=1))

    def __call__(self, *arguments, code=0):
        return give(self._capsys, *arguments, code=code, call=self.cloud.host.call)
