"""How a script takes False or an empty list, read on each rank from its own declarations."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def spellings(
    values: Mapping[str, Any], placed: set[str], folder: Path, script: str
) -> dict[str, list[str]]:
    """To pass nothing would leave the script its own default, and to `bool` any text is true."""
    spelled, own = {}, [folder / script]
    for name, value in values.items():
        if value == [] and name not in placed and _has_items_by_default(name, own):
            spelled[name] = ["", f"--{name}"]
        if value is not False:
            continue
        others = folder.rglob("*.py") if folder != Path("/") else ()
        found = false_as(name, own) or false_as(name, others)
        if name in placed and "bool" not in found:
            continue
        if len(found) != 1 or found & {"?", "bool"}:
            sys.exit(
                f"{name} is False, and nothing shows how the script takes that. Give "
                f'script_component its texts for True and for False, such as booleans={{"{name}": '
                f'("--{name}", "--no-{name}")}} or ("--{name}=True", "--{name}=False"). The second '
                'is "" if False is the default, or for argparse\'s type=bool.'
            )
        spelled[name] = ["", found.pop()]
    return spelled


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


def _has_items_by_default(name: str, files: Iterable[Path]) -> bool:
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
