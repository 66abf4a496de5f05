"""`trainpool launch`, which takes torchrun's spellings of its flags too."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click import option

from trainpool.cli.streams import show_progress
from trainpool.config import durations
from trainpool.config.limits import MAX_PROCESSES, MAX_REPLICAS
from trainpool.errors import InputError

_UNSUPPORTED = {
    "rdzv": "The rendezvous is static: give each machine --node-rank and --primary HOST:PORT.",
    "run-path|start-method": "Ranks are always fresh interpreters. Leave it out.",
    "log|redirects|tee|local-ranks-filter|r$|t$": "Each rank's log is kept under .trainpool/runs.",
    "shutdown-timeout": "Use --grace-period.",
    "monitor-interval|role|local-addr|event-log-handler|numa-binding|signals-to-handle"
    "|virtual-local-rank|duplicate-std": "Leave it out.",
}


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            flag = error.option_name
            for pattern, remedy in _UNSUPPORTED.items():
                if re.match(pattern, flag.lstrip("-")):
                    raise InputError(
                        f"{flag}: this flag of torchrun is not supported. {remedy}"
                    ) from None
            raise


def _count(text: str, limit: int = MAX_REPLICAS) -> int:
    least, _, most = str(text).partition(":")
    if not least.isdecimal() or not float(least) or (most and most != least):
        elastic = " A group has a fixed size." if most else ""
        raise ValueError(f"expected a whole number of 1 or more, not {text}.{elastic}")
    if float(least) > limit:
        raise ValueError(f"expected at most {limit:,}, not {text}.")
    return int(least)


def _processes(text: str) -> int | str:
    return text if text in ("auto", "gpu", "cpu") else _count(text, MAX_PROCESSES)


def _duration(
    name: str, text: str, parse: Any = durations.positive_seconds
) -> Callable[[Any], Any]:
    return option(name, type=parse, metavar="TIME", help=text)


@click.command(
    cls=_Command,
    context_settings={
        "allow_interspersed_args": False,
        # torchrun takes each flag with underscores too.
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
    epilog="\b\nExamples:\n  trainpool launch --nproc-per-node 2 train.py --epochs 5\n"
    "  trainpool launch --hostfile hosts.txt --sync-dir . train.py",
)
@option("--replicas", "--nnodes", type=_count, metavar="N", help="Default: 1, or every host.")
@option(
    "--nproc-per-node",
    type=_processes,
    metavar="P",
    help="Or gpu, cpu, auto. Default: slots, or 1.",
)
@option("--launcher", type=click.Choice(["torchrun", "direct"]), help="direct needs no torch.")
@option("--max-restarts", type=click.IntRange(0), metavar="N", help="Of the whole group.")
@option("--independent-ranks", is_flag=True, help="The ranks train separate models on purpose.")
@_duration("--join-timeout", "How long to wait for all machines. Default: 45m.")
@_duration("--hang-timeout", "End a group that shows no progress for this long.")
@_duration("--timeout", "The limit for the whole launch.")
@_duration("--grace-period", "Between SIGTERM and SIGKILL. Default: 30s.", durations.seconds)
@option("--checkpoint-dir", metavar="DIR", help="Shared by all machines. A rerun resumes from it.")
@option("--env", multiple=True, metavar="NAME[=VALUE]", help="Pass a variable to every rank.")
@option("--hostfile", type=click.Path(path_type=Path), help="Start one replica a host, over ssh.")
@option(
    "--sync-dir", type=click.Path(path_type=Path), help="Copy this to the hosts, and run in it."
)
@option("--exclude", multiple=True, metavar="PATTERN", help="Leave this of --sync-dir out.")
@option("--include", multiple=True, metavar="PATTERN", help="Copy this, though git ignores it.")
@option("--python", metavar="PATH", help="The interpreter on the hosts. Default: python3.")
@option("--ssh-config", type=click.Path(exists=True), help="In place of ~/.ssh/config.")
@option("--work-dir", metavar="DIR", help="Where copies go on the hosts. Default: /tmp.")
@option("--node-rank", type=click.IntRange(0), metavar="I", help="This machine's number, by hand.")
@option("--primary", metavar="HOST:PORT", help="Where the others find machine 0.")
@option("--job-id", "--rdzv-id", metavar="ID", help="The same on all machines, new for each job.")
@option("--master-addr", metavar="HOST", help="torchrun's name for the host of --primary.")
@option("--master-port", type=click.IntRange(1, 65535), metavar="PORT", help="And for its port.")
@option("--standalone", is_flag=True, help="On this machine only, which is the default.")
@option("--print-commands", is_flag=True, help="Print each machine's line, and start nothing.")
@option("-m", "--module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@option("--no-python", is_flag=True, help="SCRIPT is a program of its own.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def launch(**given: Any) -> None:
    """Run a script as torchrun would, here or on other machines."""
    from trainpool.runtime.system.processes import STOP_CODES, on_stop_signal

    # An import could swallow a KeyboardInterrupt, and there is nothing to clean up yet.
    on_stop_signal(lambda number: os._exit(128 + number))
    from trainpool.api import launch
    from trainpool.cli.launch_flags import Flags

    show_progress(False)
    flags = Flags(**given)
    flags.check()
    if flags.print_commands:
        click.echo(flags.commands())
        return
    script, env = flags.workload(), flags.variables()
    if flags.hosts:
        copy = flags.sync_dir, flags.exclude, flags.include
        verdict = launch.on_hosts(script, env, flags.hosts, flags.access(), *copy)
    else:
        verdict = launch.on_this_machine(script, env, flags.topology())
    if verdict.code:
        click.echo(verdict.report, err=True)
    sys.stderr.flush()
    # Threads may be blocked in a name lookup.
    os._exit(verdict.code if verdict.code in (0, *STOP_CODES) else 1)
