"""How a script takes False or an empty list, read on each rank from its own declarations."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path


def false_as(name: str, files: Iterable[Path]) -> set[str]:
    """What each declaration needs: "" for no flag, a flag, "bool" for `type=bool`, or "?"."""
    flags = _flags(name)
    found = set()
    for call in _calls(files, name.split("_")[0]):
        options = {each.arg: ast.unparse(each.value) for each in call.keywords}
        texts = [str(each.value) for each in call.args if isinstance(each, ast.Constant)]
        own = next((text for text in texts if text.partition("/")[0].strip() in flags), None)
        function = ast.unparse(call.func).rpartition(".")[2]
        if function == "set_defaults" and options.get(name, "False") != "False":
            found.add("?")
        elif own and function in ("add_argument", "add_option", "option", "Option"):
            found.add(_spelling(own, function, options))
    return found


def has_items_by_default(name: str, files: Iterable[Path]) -> bool:
    """Then to pass no flag for an empty list would leave the script those items."""
    flags = _flags(name)
    return any(
        option.arg == "default" and ast.unparse(option.value) not in ("None", "[]", "()")
        for call in _calls(files, name.split("_")[0])
        if any(isinstance(each, ast.Constant) and each.value in flags for each in call.args)
        for option in call.keywords
    )


def _flags(name: str) -> set[str]:
    return {f"--{name}", f"--{name.replace('_', '-')}"}


def _spelling(flag: str, function: str, options: dict[str | None, str]) -> str:
    action = options.get("action", "")
    if "/" in flag:
        return flag.partition("/")[2].strip()
    if action.endswith("BooleanOptionalAction"):
        return f"--no-{flag[2:]}"
    if action == "'store_true'" or options.get("is_flag") == "True":
        return "" if options.get("default", "False") == "False" else "?"
    return "bool" if function == "add_argument" and options.get("type") == "bool" else "?"


def _calls(files: Iterable[Path], word: str) -> Iterator[ast.Call]:
    for path in files:
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if word.encode() in (text := path.read_bytes()):
                yield from (
                    node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)
                )
