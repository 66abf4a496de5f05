"""What the flags of `trainpool launch` come to, taken together."""

from __future__ import annotations

import os
import re
import shlex
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from trainpool.errors import InputError
from trainpool.runtime.entrypoints.script import Script
from trainpool.runtime.group.local import visible_gpus
from trainpool.runtime.specs.task import Policy
from trainpool.runtime.specs.topology import Topology
from trainpool.runtime.variables import set_for_each_rank
from trainpool.ssh import hostfile
from trainpool.ssh.hostfile import Host, join_address, split_address

if TYPE_CHECKING:
    from trainpool.ssh.connection import Access

_PORT = 29500
_ACCESS = ("python", "ssh_config", "work_dir")
_DURATIONS = ("join_timeout", "hang_timeout", "timeout", "grace_period")
_APART = [
    ("module", "no_python"),
    *(("primary", key) for key in ("master_addr", "master_port")),
    *(("node_rank", key) for key in ("hostfile", "print_commands")),
    *(("standalone", key) for key in ("hostfile", "primary", "print_commands")),
    *(("print_commands", key) for key in ("sync_dir", *_ACCESS)),
]


class Flags(SimpleNamespace):
    """An attribute for each flag that `cli.launch` declares. None means that it was not given."""

    def check(self) -> None:
        for one, other in _APART:
            if len(self._given(one, other)) == 2:
                raise InputError(f"{_flag(one)} and {_flag(other)} exclude each other. Keep one.")
        for key in () if self.hostfile else self._given("sync_dir", *_ACCESS):
            raise InputError(f"{_flag(key)} is for --hostfile. Add that, or leave this out.")
        if (self.exclude or self.include) and not self.sync_dir:
            raise InputError("--exclude and --include are for --sync-dir. Add that, or drop them.")
        if not os.path.isabs(self.work_dir or "/"):
            raise InputError("--work-dir: give a full path, such as /scratch.")

    @cached_property
    def hosts(self) -> list[Host]:
        if not self.hostfile:
            return []
        listed = hostfile.read_hosts(self.hostfile)
        return hostfile.take(listed, self.replicas or len(listed), self.hostfile)

    def variables(self) -> dict[str, str]:
        return dict(map(_variable, self.env))

    def workload(self) -> Script:
        policy = self._given("launcher", "max_restarts")
        policy |= {f"{key}_s": value for key, value in self._given(*_DURATIONS).items()}
        return Script(
            name=os.path.basename(self.script.rstrip("/")),
            arguments=self._arguments,
            nprocs=self._nprocs(),
            is_python=not self.no_python,
            policy=Policy(**policy, independent_ranks=self.independent_ranks),
            checkpoint_dir=self.checkpoint_dir,
            job_id=self.job_id,
        )

    def access(self) -> Access:
        from trainpool.ssh.connection import Access

        return Access(primary=self._address, **self._given(*_ACCESS))

    def topology(self) -> Topology | None:
        """This machine's place in a group that is started by hand."""
        index, size, (host, port) = self.node_rank, self._size, split_address(self._address)
        if (index or 0) >= size:
            raise InputError(
                f"--node-rank {index}: with --replicas {size}, the machines are numbered 0 to "
                f"{size - 1}. Give every machine --replicas with the size of the group."
            )
        if size == 1 or (index is None and not host):
            if self._address:
                click.echo(f"note: on one machine, {self._address} is not used.", err=True)
            return None
        if not self._address:
            raise InputError("--node-rank needs --primary HOST:PORT, the address of machine 0.")
        if index is None and self.primary:
            raise InputError("--primary needs this machine's --node-rank, or --print-commands.")
        return Topology(index or 0, size, host or "127.0.0.1", port or _PORT, self.job_id or "")

    def commands(self) -> str:
        """One line for each machine."""
        host, port = split_address(self._address)
        if not (host or self.hosts):
            raise InputError("--print-commands needs --primary HOST:PORT, or --hostfile.")
        shared = ["--primary", join_address(host or self.hosts[0].name, port or _PORT)]
        shared += ["--job-id", self.job_id or os.urandom(4).hex()]
        for key, value in self._given("launcher", "max_restarts", "checkpoint_dir").items():
            shared += [_flag(key), str(value)]
        for key, seconds in self._given(*_DURATIONS).items():
            shared += [_flag(key), f"{seconds:f}".rstrip("0").rstrip(".")]
        shared += ["--independent-ranks"] if self.independent_ranks else []
        shared += [part for name in self.variables() for part in ("--env", name)]
        shared += ["--no-python", *self._arguments] if self.no_python else self._arguments
        # As assignments, so that the values stay out of process listings.
        pairs = (text.split("=", 1) for text in self.env if "=" in text)
        assigned = "".join(f"{name}={shlex.quote(value)} " for name, value in pairs)
        lines = []
        for index, nproc in enumerate(self._nprocs()):
            own = ["--replicas", self._size, "--nproc-per-node", nproc, "--node-rank", index]
            command = shlex.join(["trainpool", "launch", *map(str, own), *shared])
            place = f"  # on {self.hosts[index].label}" if self.hosts else ""
            lines.append(assigned + command + place)
        return "\n".join(lines)

    def _given(self, *keys: str) -> dict[str, Any]:
        values = {key: getattr(self, key) for key in keys}
        return {
            key: value for key, value in values.items() if value is not None and value is not False
        }

    @property
    def _size(self) -> int:
        return len(self.hosts) or self.replicas or 1

    @property
    def _arguments(self) -> list[str]:
        return ["-m", self.script, *self.args] if self.module else [self.script, *self.args]

    @property
    def _address(self) -> str:
        return self.primary or join_address(self.master_addr or "", self.master_port)

    def _nprocs(self) -> list[Any]:
        asked, hosts = self.nproc_per_node, self.hosts
        if hosts and isinstance(asked, int):
            return [hostfile.check_slots(host, asked) for host in hosts]
        if hosts:
            if asked and not all(host.slots for host in hosts):
                raise InputError(
                    f"--nproc-per-node {asked}: give a number, or slots=N for each host."
                )
            return [host.slots or 1 for host in hosts]
        if isinstance(asked, str) and not self.print_commands:
            gpus = 0 if asked == "cpu" else len(visible_gpus())
            if asked == "gpu" and not gpus:
                raise InputError("--nproc-per-node gpu: this machine shows no GPU. Give a number.")
            sharing = 1 if self._given("node_rank", "primary", "master_addr") else self._size
            asked = max((gpus or os.cpu_count() or 1) // sharing, 1)
        return [asked or 1] * self._size


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise InputError(f"--env: {name!r} is not a variable's name. Give NAME or NAME=VALUE.")
    if set_for_each_rank(name):
        raise InputError(f"--env {name}: trainpool sets or clears this for each rank. Remove it.")
    if not equals and name not in os.environ:
        raise InputError(f"--env {name}: it is not set here. Export it, or give {name}=VALUE.")
    return name, value if equals else os.environ[name]
