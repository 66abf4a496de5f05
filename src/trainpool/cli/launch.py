"""`trainpool launch`, which takes torchrun's spellings of its flags too."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trainpool.cli.options import show_progress
from trainpool.config import durations
from trainpool.errors import InputError

if TYPE_CHECKING:
    from trainpool.hosts.hostfile import Host
    from trainpool.runtime.script import Script

_PORT = 29500
_UNSUPPORTED = {
    "rdzv": "The rendezvous is static: give each machine --node-rank and --primary HOST:PORT.",
    "run-path|start-method": "Ranks are always fresh interpreters. Leave it out.",
    "log|redirects|tee|local-ranks-filter|r$|t$": "Each rank's log is kept under .trainpool/runs.",
    "shutdown-timeout": "Use --grace-period.",
    "monitor-interval|role|local-addr|event-log-handler|numa-binding|signals-to-handle"
    "|virtual-local-rank|duplicate-std": "Leave it out.",
}
_FOR_HOSTS = ("sync_dir", "python", "ssh_config", "work_dir")
_POLICY = ("max_restarts", "launcher", "join_timeout", "hang_timeout", "timeout", "grace_period")


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            flag = error.option_name
            for pattern, remedy in _UNSUPPORTED.items():
                if re.match(pattern, flag.lstrip("-").replace("_", "-")):
                    raise InputError(
                        f"{flag}: this flag of torchrun is not supported. {remedy}"
                    ) from None
            raise


def _count(text: str) -> int:
    least, _, most = str(text).partition(":")
    if not least.isdecimal() or not int(least) or (most and most != least):
        elastic = " A group has a fixed size." * bool(most)
        raise ValueError(f"expected a whole number of 1 or more, not {text}.{elastic}")
    return int(least)


def _processes(text: str) -> int | str:
    return text if text in ("auto", "gpu", "cpu") else _count(text)


def _option(*names: str, **settings: Any) -> Callable[[Any], Any]:
    """Each flag is also taken with underscores, which --help does not repeat."""
    others = [f"--{name[2:].replace('-', '_')}" for name in names if "-" in name[2:]]
    key = next(name for name in names if name.startswith("--"))[2:].replace("-", "_")

    class Option(click.Option):
        def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
            shown, self.opts = self.opts, [*self.opts, *others]
            super().add_to_parser(parser, ctx)
            self.opts = shown

    return click.option(*names, key, cls=Option, **settings)


def _duration(
    name: str, text: str, parse: Any = durations.positive_seconds
) -> Callable[[Any], Any]:
    return _option(name, type=parse, metavar="TIME", help=text)


@click.command(
    cls=_Command,
    context_settings={"allow_interspersed_args": False},
    epilog="\b\nExamples:\n  trainpool launch --nproc-per-node 2 train.py --epochs 5\n"
    "  trainpool launch --hostfile hosts.txt --sync-dir . train.py",
)
@_option("--replicas", "--nnodes", type=_count, metavar="N", help="Default: 1, or every host.")
@_option(
    "--nproc-per-node",
    type=_processes,
    metavar="P",
    help="Or gpu, cpu, auto. Default: slots, or 1.",
)
@_option("--launcher", type=click.Choice(["torchrun", "direct"]), help="direct needs no torch.")
@_option("--max-restarts", type=click.IntRange(0), metavar="N", help="Of the whole group.")
@_duration("--join-timeout", "How long to wait for all machines. Default: 45m.")
@_duration("--hang-timeout", "End a group that shows no progress for this long.")
@_duration("--timeout", "The limit for the whole launch.")
@_duration("--grace-period", "Between SIGTERM and SIGKILL. Default: 30s.", durations.seconds)
@_option("--checkpoint-dir", metavar="DIR", help="Shared by all machines. A rerun resumes from it.")
@_option("--env", multiple=True, metavar="NAME[=VALUE]", help="Pass a variable to every rank.")
@_option("--hostfile", type=click.Path(path_type=Path), help="Start one replica a host, over ssh.")
@_option(
    "--sync-dir", type=click.Path(path_type=Path), help="Copy this to the hosts, and run in it."
)
@_option("--python", metavar="PATH", help="The interpreter on the hosts. Default: python3.")
@_option("--ssh-config", type=click.Path(exists=True), help="In place of ~/.ssh/config.")
@_option("--work-dir", metavar="DIR", help="Where copies go on the hosts. Default: /tmp.")
@_option("--node-rank", type=click.IntRange(0), metavar="I", help="This machine's number, by hand.")
@_option("--primary", metavar="HOST:PORT", help="Where the others find machine 0.")
@_option("--master-addr", metavar="HOST", help="torchrun's name for the host of --primary.")
@_option("--master-port", type=click.IntRange(1, 65535), metavar="PORT", help="And for its port.")
@_option("--standalone", is_flag=True, help="On this machine only, which is the default.")
@_option("--print-commands", is_flag=True, help="Print each machine's line, and start nothing.")
@_option("-m", "--module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@_option("--no-python", is_flag=True, help="SCRIPT is a program of its own.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def launch(**given: Any) -> None:
    """Run a script as torchrun would, here or on other machines."""
    from trainpool import launching

    show_progress(False)
    _check_combination(given)
    env = dict(map(_variable, given["env"]))
    hosts = _hosts(given)
    replicas = len(hosts) or given["replicas"] or 1
    script, primary = _script(given, hosts, replicas), _primary(given)
    if given["print_commands"]:
        click.echo(_commands(given, script, hosts, primary))
        return
    if hosts:
        from trainpool.hosts.connection import Access

        options = {key: given[key] for key in _FOR_HOSTS[1:] if given[key]}
        access = Access(primary=primary, **options)
        verdict = launching.on_hosts(script, env, hosts, access, given["sync_dir"])
    else:
        verdict = launching.on_this_machine(script, env, _seat(given, replicas, primary))
    if verdict.code:
        click.echo(verdict.report, err=True)
    sys.stderr.flush()
    # Threads may be blocked in a name lookup.
    os._exit(verdict.code if verdict.code in (0, 129, 130, 143) else 1)


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _check_combination(given: dict[str, Any]) -> None:
    used = {key for key, value in given.items() if value is not None and value is not False}
    apart = [("module", "no_python"), ("primary", "master_addr"), ("primary", "master_port")]
    apart += [("node_rank", "hostfile"), ("node_rank", "print_commands")]
    apart += [("standalone", key) for key in ("hostfile", "primary", "print_commands")]
    apart += [("print_commands", key) for key in _FOR_HOSTS]
    for one, other in apart:
        if {one, other} <= used:
            raise InputError(f"{_flag(one)} and {_flag(other)} exclude each other. Keep one.")
    for key in used & set(_FOR_HOSTS) if "hostfile" not in used else ():
        raise InputError(f"{_flag(key)} is for --hostfile. Add that, or leave this out.")
    if not os.path.isabs(given["work_dir"] or "/"):
        raise InputError("--work-dir: give a full path, such as /scratch.")


def _variable(text: str) -> tuple[str, str]:
    from trainpool.runtime.variables import set_for_each_rank

    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise InputError(f"--env: {name!r} is not a variable's name. Give NAME or NAME=VALUE.")
    if set_for_each_rank(name):
        raise InputError(f"--env {name}: trainpool sets or clears this for each rank. Remove it.")
    if not equals and name not in os.environ:
        raise InputError(f"--env {name}: it is not set here. Export it, or give {name}=VALUE.")
    return name, value if equals else os.environ[name]


def _hosts(given: dict[str, Any]) -> list[Host]:
    if not given["hostfile"]:
        return []
    from trainpool.hosts import hostfile

    listed = hostfile.read_hosts(given["hostfile"])
    return hostfile.take(listed, given["replicas"] or len(listed), given["hostfile"])


def _script(given: dict[str, Any], hosts: Sequence[Host], replicas: int) -> Script:
    from trainpool.runtime.script import Script
    from trainpool.runtime.spec import Policy

    policy = {
        key + "_s" * (key in _POLICY[2:]): given[key] for key in _POLICY if given[key] is not None
    }
    return Script(
        name=os.path.basename(given["script"].rstrip("/")),
        arguments=[*["-m"] * given["module"], given["script"], *given["args"]],
        nprocs=_nprocs(given, hosts, replicas),
        is_python=not given["no_python"],
        policy=Policy(**policy),
        checkpoint_dir=given["checkpoint_dir"],
    )


def _nprocs(given: dict[str, Any], hosts: Sequence[Host], replicas: int) -> list[int]:
    asked = given["nproc_per_node"]
    if hosts:
        from trainpool.hosts.hostfile import check_slots

        if isinstance(asked, str) and not all(host.slots for host in hosts):
            raise InputError(f"--nproc-per-node {asked}: give a number, or slots=N for each host.")
        return [check_slots(h, asked) if isinstance(asked, int) else h.slots or 1 for h in hosts]
    if isinstance(asked, str) and not given["print_commands"]:
        from trainpool.runtime.local import visible_gpus

        gpus = 0 if asked == "cpu" else len(visible_gpus())
        if asked == "gpu" and not gpus:
            raise InputError("--nproc-per-node gpu: this machine shows no GPU. Give a number.")
        sharing = 1 if given["node_rank"] is not None or _primary(given) else replicas
        asked = max((gpus or os.cpu_count() or 1) // sharing, 1)
    return [asked or 1] * replicas


def _primary(given: dict[str, Any]) -> str | None:
    host, port = given["master_addr"] or "", given["master_port"]
    host = f"[{host}]" if ":" in host else host
    return given["primary"] or (f"{host}:{port}" if port else host) or None


def _seat(given: dict[str, Any], replicas: int, primary: str | None) -> Any:
    from trainpool.hosts.address import split_address
    from trainpool.runtime.topology import Seat

    index, (host, port) = given["node_rank"], split_address(primary or "")
    if (index or 0) >= replicas:
        raise InputError(
            f"--node-rank {index}: with --replicas {replicas}, the machines are numbered 0 to "
            f"{replicas - 1}. Give every machine --replicas with the size of the group."
        )
    if replicas == 1 or (index is None and not host):
        if primary:
            click.echo(
                f"note: on one machine the ranks meet at a free port, not {primary}", err=True
            )
        return None
    if not host and not port:
        raise InputError("--node-rank needs --primary HOST:PORT, the address of machine 0.")
    if index is None and given["primary"]:
        raise InputError(
            "--primary needs this machine's --node-rank, --hostfile or --print-commands."
        )
    return Seat(index or 0, replicas, host or "127.0.0.1", port or _PORT)


def _commands(
    given: dict[str, Any], script: Script, hosts: Sequence[Host], primary: str | None
) -> str:
    from trainpool.hosts.address import split_address

    host, port = split_address(primary or "")
    host = host or (hosts[0].name if hosts else "")
    if not host:
        raise InputError("--print-commands needs --primary HOST:PORT, or --hostfile.")
    shared = [
        "--primary",
        f"[{host}]:{port or _PORT}" if ":" in host else f"{host}:{port or _PORT}",
    ]
    for key in (*_POLICY, "checkpoint_dir"):
        if (value := given[key]) is not None:
            shared += [
                _flag(key),
                f"{value:f}".rstrip("0").rstrip(".") if key in _POLICY[2:] else str(value),
            ]
    pairs = [text.partition("=") for text in given["env"]]
    shared += [part for name, _, _ in pairs for part in ("--env", name)]
    shared += [*["--no-python"] * given["no_python"], *script.arguments]
    # As assignments, so that the values stay out of process listings.
    assigned = "".join(f"{name}={shlex.quote(value)} " for name, equals, value in pairs if equals)
    lines = []
    for index, nproc in enumerate(script.nprocs):
        own = ["--replicas", len(script.nprocs), "--nproc-per-node", nproc, "--node-rank", index]
        command = shlex.join(["trainpool", "launch", *map(str, own), *shared])
        lines.append(assigned + command + (f"  # on {hosts[index].label}" if hosts else ""))
    return "\n".join(lines)
