"""The kinds of value that config keys take, each in the spellings that people use."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic_core import CoreSchema, core_schema

from trainpool.config.durations import positive_seconds, seconds
from trainpool.config.limits import MAX_PROCESSES, MAX_REPLICAS
from trainpool.errors import did_you_mean, listing

_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_MEMORY = re.compile(rf"({_NUMBER})\s*([KMGTPE]i?)?B?", re.IGNORECASE)
_MAX_WORD = 4096
_MAX_CPUS = 100_000
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "y", "1"), True),
    **dict.fromkeys(("false", "no", "off", "n", "0"), False),
}


@dataclass(frozen=True)
class Parameter:
    """A number that a pipeline input gives."""

    parameter: str
    default: int | None = None


def shown(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        return "a mapping" if isinstance(value, dict) else "a list"
    written = str(value).lower() if isinstance(value, bool) else str(value)
    return f"{written[:200]}..." if written[200:] else written or "an empty value"


def text(value: Any) -> str:
    if value is None or isinstance(value, dict | list | tuple):
        raise ValueError(f"expected text, not {shown(value)}. Quote it if it is meant as text.")
    if "\0" in str(value):
        raise ValueError("text cannot hold a zero byte. Remove it.")
    return str(value).lower() if isinstance(value, bool) else str(value)


def word(value: Any) -> str:
    if not text(value).strip():
        raise ValueError("it is empty. Give a value, or null for the default.")
    if len(text(value)) > _MAX_WORD:
        raise ValueError(f"expected a name or path of at most {_MAX_WORD:,} characters.")
    return text(value).strip()


def words(value: Any) -> tuple[str, ...]:
    return tuple(map(word, value if isinstance(value, list | tuple) else [value]))


def whole_number(value: Any, least: int, most: int = 1_000_000) -> int:
    digits = str(value).strip()
    if not re.fullmatch(r"\+?[0-9]+(\.0+)?", digits) or float(digits) < least:
        raise ValueError(f"expected a whole number of {least} or more, not {shown(value)}.")
    if float(digits) > most:
        raise ValueError(f"expected at most {most:,}, not {shown(value)}.")
    return int(float(digits))


def workers(value: Any) -> int | Parameter:
    if not isinstance(value, Mapping):
        return whole_number(value, 0)
    form = "Write {parameter: workers, default: 3}."
    for key in (str(key) for key in value if key not in ("parameter", "default")):
        raise ValueError(f"unknown key {key}.{did_you_mean(key, ['parameter', 'default'])} {form}")
    name, default = str(value.get("parameter") or "").strip(), value.get("default")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,59}", name):
        raise ValueError(f"`parameter` takes a name of up to 60 letters, digits and _. {form}")
    try:
        return Parameter(
            name, None if default is None else whole_number(default, 0, MAX_REPLICAS - 1)
        )
    except ValueError as error:
        raise ValueError(f"the default of {name}: {error}") from None


def processes(value: Any) -> int | str:
    if str(value).strip().lower() == "auto":
        return "auto"
    try:
        return whole_number(value, 1, MAX_PROCESSES)
    except ValueError:
        problem = f"expected auto or a number from 1 to {MAX_PROCESSES}, not {shown(value)}."
        raise ValueError(problem) from None


def boolean(value: Any) -> bool:
    if str(value).strip().lower() not in _BOOLEANS:
        raise ValueError(f"expected true or false, not {shown(value)}.")
    return _BOOLEANS[str(value).strip().lower()]


def cpus(value: Any) -> float:
    found = re.fullmatch(rf"({_NUMBER}|\.[0-9]+)(m?)", str(value).strip())
    if not found or not float(found[1]):
        raise ValueError(f"expected a number of CPUs such as 8 or 500m, not {shown(value)}.")
    count = float(found[1]) / (1000 if found[2] else 1)
    if count > _MAX_CPUS:
        raise ValueError(f"expected at most {_MAX_CPUS:,} CPUs, not {shown(value)}.")
    return count


def memory(value: Any) -> str:
    """As a Kubernetes quantity."""
    found = _MEMORY.fullmatch(str(value).strip())
    if not found or not found[2] or not float(found[1]):
        raise ValueError(f"expected an amount with a unit, such as 32Gi, not {shown(value)}.")
    if memory_bytes(found[0]) > 1024**5:
        raise ValueError(f"expected at most 1Pi, not {shown(value)}.")
    return found[1] + found[2].capitalize()


def memory_bytes(quantity: str) -> float:
    found = _MEMORY.fullmatch(quantity)
    assert found, quantity
    unit = (found[2] or "").capitalize()
    power = " KMGTPE".index(unit[:1] or " ")
    return float(float(found[1]) * (1024 if unit.endswith("i") else 1000) ** power)


def money(value: Any) -> float:
    written = str(value).strip()
    if (
        not re.fullmatch(rf"\+?({_NUMBER}|\.[0-9]+)([eE]-?[0-9])?", written)
        or float(written) > 1e12
    ):
        raise ValueError(
            f"expected an amount of 0 or more, such as 2.5, not {shown(value)}. Write it with a "
            "decimal point, and no sign of a currency."
        )
    return float(written)


def cost_limit(value: Any) -> float:
    if not money(value):
        raise ValueError("with 0, the task could never run. Give more, or null for no limit.")
    return money(value)


def store(value: Any) -> str:
    # Placeholders, quotes and queries would be read differently by each platform.
    found = re.fullmatch(r"(?i:(gs|s3|minio))://([a-z0-9][\w.-]*(/[\w.=+@-]+)*)/*", word(value))
    if not found or {".", ".."} & set(found[2].split("/")):
        raise ValueError(
            f"expected gs://, s3:// or minio:// with BUCKET/FOLDER, not {shown(value)}. A folder's "
            "name takes letters, digits and . _ - = + @."
        )
    return f"{found[1].lower()}://{found[2]}"


class Kind:
    """Tells pydantic how a value is read, and how the reference and an editor describe it."""

    def __init__(self, read: Callable[[Any], Any], title: str, *types: str, **schema: Any) -> None:
        self._read = read
        # Any value may be a string, since it may come from a variable.
        self._schema = {"title": title, **(schema or {"type": [*types, "string"]})}

    def __get_pydantic_core_schema__(self, *_: Any) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self._read)

    def __get_pydantic_json_schema__(self, *_: Any) -> dict[str, Any]:
        return dict(self._schema)


def one_of(*choices: str) -> Kind:
    def fold(name: str) -> str:
        return re.sub(r"[-_ ]", "", name.lower())

    def choose(value: Any) -> str:
        for choice in choices:
            if fold(choice) == fold(text(value)):
                return choice
        hint = did_you_mean(text(value), choices)
        raise ValueError(f"{shown(value)} is not one of {listing(choices)}.{hint}")

    spellings = sorted({s for c in choices for s in (c, c.lower(), c.upper())})
    options = [{"enum": spellings}, {"type": "string", "pattern": r"\$\{"}]
    return Kind(choose, ", ".join(choices), anyOf=options)


Text = Annotated[str, Kind(text, "text", "number", "boolean")]
Word = Annotated[str, Kind(word, "text", "number")]
Words = Annotated[tuple[str, ...], Kind(words, "list", "array")]
Count = Annotated[int, Kind(lambda value: whole_number(value, 0), "number", "integer")]
Size = Annotated[int, Kind(lambda value: whole_number(value, 1, MAX_REPLICAS), "number", "integer")]
Workers = Annotated[int | Parameter, Kind(workers, "number or parameter", "integer", "object")]
Processes = Annotated[int | Literal["auto"], Kind(processes, "number or auto", "integer")]
Boolean = Annotated[bool, Kind(boolean, "true or false", "boolean")]
Seconds = Annotated[float, Kind(seconds, "duration", "number")]
Timeout = Annotated[float, Kind(positive_seconds, "duration", "number")]
Cpus = Annotated[float, Kind(cpus, "number", "number")]
Price = Annotated[float, Kind(money, "amount", "number")]
CostLimit = Annotated[float, Kind(cost_limit, "amount", "number")]
Store = Annotated[str, Kind(store, "URI")]
Memory = Annotated[str, Kind(memory, "amount")]
