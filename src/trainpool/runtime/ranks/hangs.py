"""Describe a group that has stopped making progress."""

from __future__ import annotations

import linecache
import re
from collections.abc import Mapping

from .failures import name_ranks

# A rank's frames, and how many collectives it has reached.
Stack = tuple[str, int]
NO_STACK = "(no Python stack: the process is stopped, is not Python, or is out of reach)"
_FRAMES = 8
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_WAITING = re.compile(r"torch/(distributed|nn/parallel|autograd)/")


def main_stack(dump: str) -> str:
    """The main thread's frames from a faulthandler dump, innermost first."""
    frames = []
    for path, line, function in _FRAME.findall(dump.strip().rpartition("\n\n")[2]):
        if "/kfp/dsl/executor" in path:
            break
        source = linecache.getline(path, int(line)).strip() if line.isdecimal() else ""
        # Each rank has its code in a different temporary folder.
        path = re.sub(r".*/(?=ephemeral_component\.py)|^/.*?/unpacked/", "", path)
        frames.append(f'File "{path}", line {line} in {function}: {source[:120]}'.rstrip(": "))
    return "\n".join(frames) or NO_STACK


def report(task: str, quiet_s: float, stacks: Mapping[int, Stack], size: int) -> str:
    """Equal stacks are folded, and the rank that has reached the fewest collectives leads.

    Its stack alone would mislead: NCCL's calls return at once, and the others wait in `.item()`.
    Among equals, the odd one leads: not waiting in torch, and shared by fewest.
    """
    groups: dict[Stack, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        groups.setdefault(stack, []).append(rank)

    def innocence(stack: Stack) -> tuple[int, bool, int]:
        return stack[1], bool(_WAITING.search(stack[0].partition("\n")[0])), len(groups[stack])

    ordered = sorted(groups, key=innocence)
    blamed = f" on {name_ranks(groups[ordered[0]])}" if ordered else ""
    lines = [
        f"{task} failed{blamed}: the group hung, with no output and no collective for "
        f"{quiet_s:g} s (hang_timeout). Stacks, innermost call first:"
    ]
    for text, count in ordered:
        frames = text.splitlines()
        if len(frames) > _FRAMES:
            frames = [*frames[: _FRAMES - 4], "...", *frames[-3:]]
        reached = f" {count} collectives reached" if count else ""
        lines += [f"{name_ranks(groups[text, count])}:{reached}", *(f"  {at}" for at in frames)]
    if others := set(range(size)) - set(stacks):
        lines.append(f"{name_ranks(others)}: already returned")
    return "\n".join(lines)
