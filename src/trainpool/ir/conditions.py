"""The conditions that `dsl.If` compiles to: comparisons in CEL, joined by `&&`."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|&&|\|\||!(?!=)|\b(?:true|false)\b""")
_IN_PYTHON = {"&&": " and ", "||": " or ", "!": " not ", "true": "True", "false": "False"}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_CASTS = {"int": int, "double": float}


def operands(condition: str) -> list[str]:
    """The names of the inputs that it compares. Raises ValueError if it cannot be read."""
    subscripts = (node for node in ast.walk(_parsed(condition)) if isinstance(node, ast.Subscript))
    return [ast.literal_eval(node.slice) for node in subscripts]


def holds(condition: str, values: Mapping[str, Any]) -> bool:
    def value_of(node: ast.expr) -> Any:
        match node:
            case ast.Subscript():
                return values.get(ast.literal_eval(node.slice))
            case ast.BoolOp():
                return (all if isinstance(node.op, ast.And) else any)(map(value_of, node.values))
            case ast.UnaryOp(op=ast.Not()):
                return not value_of(node.operand)
            case ast.Compare(ops=[sign], comparators=[right]) if type(sign) in _COMPARISONS:
                return _COMPARISONS[type(sign)](value_of(node.left), value_of(right))
            case ast.Call(func=ast.Name(id=name), args=[argument]) if name in _CASTS:
                value = value_of(argument)
                return None if value is None else _CASTS[name](value)
        return ast.literal_eval(node)

    return bool(value_of(_parsed(condition)))


def _parsed(condition: str) -> ast.expr:
    text = _TOKEN.sub(lambda found: _IN_PYTHON.get(found[0], found[0]), condition)
    try:
        return ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        raise ValueError(condition) from None
