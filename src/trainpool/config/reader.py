"""Read YAML or JSON as people save it, remembering where each key stood."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from trainpool.config.text import read_text
from trainpool.config.yaml_guard import Limits, check_yaml
from trainpool.errors import InputError

MAX_BYTES = 1 << 20
_LIMITS = Limits(depth=32, values=50_000, bytes=16 << 20, digits=MAX_BYTES, remedy="Use fewer.")

KeyPath = tuple[str, ...]
_CORE_TAG = "tag:yaml.org,2002:"


class Plain(str):
    """An unquoted scalar. What it means is left to the key: `010` may be text or ten."""


@dataclass
class Document:
    data: Any
    name: str
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def place(self, path: KeyPath) -> str:
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.name}:{self.lines[path]}" if path else self.name


def read_file(path: Path) -> Document:
    return parse(read_text(path, MAX_BYTES), str(path))


def parse(text: str, name: str) -> Document:
    document = Document(None, name)
    if _is_json(text):
        text = text.replace("\t", " ")
    try:
        check_yaml(text, name, yaml.SafeLoader, _LIMITS)
        roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if root.value != ""]
    except yaml.YAMLError as error:
        raise InputError(describe_yaml_error(error, text, name)) from None
    if len(roots) > 1:
        raise _error(roots[1], name, "a second document. Give each its own file and -c.")
    document.data = _build(roots[0], (), document) if roots else None
    return document


def describe_yaml_error(error: yaml.YAMLError, text: str, name: str) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        line = text.count("\n", 0, error.position) + 1
        return f"{name}:{line}: a control character. Remove it."
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return f"{name}: not valid YAML: {error}"
    if text[mark.index : mark.index + 1] == "\t":
        return f"{name}:{mark.line + 1}: a tab. YAML takes spaces only; replace it."
    hint = "Check the indentation, and quote values that hold `: `, `${` or start with `*`."
    return f"{name}:{mark.line + 1}: not valid YAML: {getattr(error, 'problem', '')}. {hint}"


def typed(value: Any) -> Any:
    """Give unquoted scalars the types that JSON would: for values that no schema describes."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Plain):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]*)", value):
        return int(value)
    if re.fullmatch(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", value):
        return float(value)
    return str(value)


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _build(node: yaml.Node, path: KeyPath, document: Document) -> Any:
    def below(key: str, start: yaml.Node, value: yaml.Node) -> Any:
        document.lines[(*path, key)] = start.start_mark.line + 1
        return _build(value, (*path, key), document)

    _check_tag(node, document.name)
    if isinstance(node, yaml.MappingNode):
        return {key: below(key, *pair) for key, pair in _entries(node, document.name).items()}
    if isinstance(node, yaml.SequenceNode):
        return [below(str(number), item, item) for number, item in enumerate(node.value)]
    if node.tag == _CORE_TAG + "null":
        return None
    if isinstance(node, yaml.ScalarNode) and node.style:
        # JSON writes an emoji as two escapes, which YAML leaves apart.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return Plain(node.value)


def _entries(node: yaml.Node, name: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    _check_tag(node, name)
    if not isinstance(node, yaml.MappingNode):
        raise _error(node, name, "`<<` takes a mapping, such as `<<: *base`.")
    bases = []
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        _check_tag(key, name)
        if key.tag == _CORE_TAG + "merge":
            for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                bases.append(_entries(base, name))
        elif not isinstance(key, yaml.ScalarNode):
            raise _error(key, name, "a key must be text. Quote it.")
        elif key.value in own:
            first = own[key.value][0].start_mark.line + 1
            problem = f"{key.value} is given again, after line {first}. Keep one, or merge the two."
            raise _error(key, name, problem)
        else:
            own[key.value] = (key, value)
    return {key: pair for entries in [*bases[::-1], own] for key, pair in entries.items()}


def _check_tag(node: yaml.Node, name: str) -> None:
    if not node.tag.startswith(_CORE_TAG) or "python/" in node.tag:
        raise _error(node, name, f"the tag {node.tag} is not read. Remove it.")


def _error(node: yaml.Node, name: str, problem: str) -> InputError:
    return InputError(f"{name}:{node.start_mark.line + 1}: {problem}")
