"""`trainpool launch`: a script under the runtime, with no pipeline. It imports nothing of KFP's."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainpool.errors import InputError
from trainpool.packaging.git_state import git_fields
from trainpool.runs import json_files
from trainpool.runs.local.folder import RunFolder
from trainpool.runs.local.memory_check import check_memory
from trainpool.runtime import variables
from trainpool.runtime.entrypoints.script import Script
from trainpool.runtime.errors import Problem
from trainpool.runtime.specs.topology import Topology
from trainpool.runtime.specs.verdict import Verdict
from trainpool.runtime.system import processes
from trainpool.runtime.system.logs import write

if TYPE_CHECKING:
    from trainpool.ssh.connection import Access
    from trainpool.ssh.hostfile import Host

_LOG = logging.getLogger("trainpool")
# In a large repository git takes seconds, and then goes on beside the script.
_GIT_WAIT_S = 0.1


class _Recorded:
    """So that `runs`, `status`, `logs` and `cancel` know a script as they know a pipeline."""

    def __init__(self, script: Script) -> None:
        started = {"state": "running", "pipeline": script.name, "started": json_files.now()}
        self._fields: dict[str, Any] = {**started, "outputs": {}, "tasks": {}, "git": None}
        self.folder = RunFolder(self._fields)
        self._fields |= {"id": self.folder.path.name, "run_dir": str(self.folder.path)}
        self.folder.on_cancel(lambda: os.kill(os.getpid(), signal.SIGTERM))
        self._reading = processes.in_thread(self._note_commit)
        self._reading.join(_GIT_WAIT_S)
        self._is_git_slow = self._reading.is_alive()

    def _note_commit(self) -> None:
        if git := git_fields(Path()):
            self._fields["git"] = git
            self.folder.save(self._fields)

    def ended(self, verdict: Verdict) -> Verdict:
        unfinished = "cancelled" if verdict.code in processes.STOP_CODES else "failed"
        state = unfinished if verdict.code else "succeeded"
        ending = {"state": state, "finished": json_files.now(), "error": verdict.report or None}
        self._reading.join()
        # A replica ends all of its children, and git may still have been one.
        if self._is_git_slow and not self._fields["git"]:
            self._note_commit()
        self.folder.save({**self._fields, **ending})
        return verdict


def on_this_machine(script: Script, env: Mapping[str, str], topology: Topology | None) -> Verdict:
    """All the replicas, or with `topology` one of a group that is started by hand."""
    path = script.path
    if path and not os.path.exists(path):
        raise InputError(f"{path}: no such file. For a module, use -m.")
    here = [script.nprocs[topology.index]] if topology else script.nprocs
    remedy = "lower --replicas or --nproc-per-node."
    check_memory(script.name, len(here), sum(here), script.policy.launcher, remedy)
    os.environ.update(env)
    run = record = None
    processes.hold_stop_signals()
    # torchrun works in a folder that cannot be written to, and so must this.
    with contextlib.suppress(InputError):
        run = _Recorded(script)
        record = run.folder.new_execution(script.name)
        os.environ[variables.RECORD_DIR] = str(record)
    if topology is None or topology.replicas == 1:
        script = replace(script, own_checkpoints=str(record / "checkpoints") if record else None)
    with tempfile.TemporaryDirectory(prefix="trainpool-", ignore_cleanup_errors=True) as at:
        try:
            verdict = script.run_replica(topology, at) if topology else script.run_here(at)
        except (Problem, OSError) as error:
            verdict = Verdict(1, f"{script.name} failed: {error}")
    log = record and record / f"rank-{verdict.rank}.log"
    if log and log.exists():
        verdict = replace(verdict, report=f"{verdict.report}\nFull log: {os.path.relpath(log)}")
    return run.ended(verdict) if run else verdict


def on_hosts(
    script: Script,
    env: Mapping[str, str],
    hosts: Sequence[Host],
    access: Access,
    sync_dir: Path | None,
    exclude: Sequence[str],
    include: Sequence[str],
) -> Verdict:
    from trainpool.packaging import absent, sources
    from trainpool.runtime.system.folders import Entry
    from trainpool.ssh.checks import Needs
    from trainpool.ssh.hosts import Hosts
    from trainpool.ssh.job import SshGroup, SshJob, new_folder

    folder, path, files = new_folder(access), script.path, []
    copy = f"{folder}/files"
    if sync_dir:
        listing = sources.list_folder(sync_dir, exclude, include)
        about = absent.describe(sync_dir, listing.left_out, listing.exclude, "--%s {}")
        if listing.note:
            _LOG.warning("--sync-dir %s", listing.note)
        files = [Entry(0, name, str(sync_dir / name)) for name in listing.files]
        if path:
            inside = sources.locate(path, sync_dir, listing)
            script = replace(script, arguments=[inside, *script.arguments[1:]])
    processes.hold_stop_signals()
    run = _Recorded(script) if sync_dir else None
    results = run.folder.path / "results" if run else None
    if run and "absent" in about:
        # A file, since the names may be too many for a command.
        (listed := run.folder.path / ".absent.json").write_text(json.dumps(about["absent"]))
        files.append(Entry(1, "", str(listed)))
        script = replace(script, absent=f"{folder}/absent.json")
    job = SshJob(
        task=script.name,
        entry="script",
        arguments=[script.encode()],
        folder=folder,
        roots=[copy, f"{folder}/absent.json"],
        files=files,
        results=copy,
        destination=results,
        cwd=copy if sync_dir else os.getcwd(),
        env=env,
        max_restarts=script.policy.max_restarts,
    )
    paths = [(os.getcwd(), path)] if path and not sync_dir else []
    with Hosts(hosts, access, write) as connections:
        processes.on_stop_signal(connections.stop)
        needs = Needs(script.policy.launcher == "torchrun", paths=paths)
        verdict = processes.heeding_signals(lambda: SshGroup(connections).run(needs, job))
    if results and results.exists():
        _LOG.info("the files that %s wrote are in %s", script.name, os.path.relpath(results))
    return run.ended(verdict) if run else verdict
