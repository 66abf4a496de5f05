"""What a registry is asked for, and the few things that each must be able to do."""

from __future__ import annotations

import abc
import functools
import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainpool.compiler.registry_rules import Refusal

# Of a fact's name, where a registry keeps it among the user's own.
PREFIX = "trainpool."


@dataclass
class Request:
    name: str
    registry: str
    address: str = ""
    score: float | None = None
    goal: str = "max"
    threshold: float | None = None
    alias: str = ""
    serving_image: str = ""
    # KFP's artifact. None before the run.
    model: Any = None
    metrics: dict[str, float] = field(default_factory=dict)
    run: str = ""
    # The same for a run and its retries.
    first_run: str = ""
    # What the compiler knew: `pipeline`, `platform`, `commit` and `dirty`. A local run adds its
    # `folder`, a `store` for Vertex AI, and `dry` if it is to write nothing.
    origin: dict[str, Any] = field(default_factory=dict)

    @property
    def is_local(self) -> bool:
        return self.origin.get("platform") == "local"

    @functools.cached_property
    def files(self) -> dict[str, Path]:
        """By their places in the model's folder."""
        top = Path(self.model.path).absolute()
        if top.is_file():
            return {top.name: top}
        nested = (Path(at, n) for at, _, names in os.walk(top, followlinks=True) for n in names)
        found = {path.relative_to(top).as_posix(): path for path in sorted(nested)}
        for path in (path for path in found.values() if not path.exists()):
            raise Refusal(f"model: {path} is a link to nothing. Put the file itself in its place.")
        return found

    @functools.cached_property
    def key(self) -> str:
        """Tells a retry from another registration. A retry may have the same files elsewhere."""
        told = [self.first_run or self.model.uri, self.name, self.alias, self.score]
        digest = hashlib.sha256(repr(told if self.files else [*told, self.model.uri]).encode())
        for name, path in self.files.items():
            digest.update(b"%s\0%d\0" % (os.fsencode(name), path.stat().st_size))
            with path.open("rb") as file:
                while block := file.read(1 << 22):
                    digest.update(block)
        return digest.hexdigest()[:32]


@dataclass(frozen=True)
class Version:
    # Later versions have higher ones.
    number: int
    name: str
    facts: dict[str, str] = field(compare=False)
    # False where a step died between the writes that make it.
    is_whole: bool = field(default=True, compare=False)


class Registry(abc.ABC):
    """The versions of one model."""

    # How a person records a version's score.
    scoring: str

    def __init__(self, request: Request) -> None:
        self.request = request

    @abc.abstractmethod
    def read(self) -> tuple[str | None, list[Version]]:
        """The name of the version that has the request's alias, and then all the versions."""

    @abc.abstractmethod
    def add(self, facts: dict[str, str]) -> Version:
        """Never sends the write twice: one whose answer is lost may have been made."""

    @abc.abstractmethod
    def set_alias(self, version: Version) -> None: ...

    @abc.abstractmethod
    def set_fact(self, version: Version, name: str, value: str) -> None: ...

    def finish(self, version: Version) -> None:  # noqa: B027
        """Do what follows the write that makes a version, unless it is done."""


def facts_in(found: Mapping[str, str]) -> dict[str, str]:
    return {name.removeprefix(PREFIX): v for name, v in found.items() if name.startswith(PREFIX)}


def warn(text: str) -> None:
    print(f"[trainpool] warning: {text}", flush=True)


def failure(registry: str, address: str, error: object, remedy: str) -> Refusal:
    said = " ".join(str(error).split())
    # The cause is at the end of requests' long chain.
    if found := re.search(r"\[Errno -?\d+\] ([^'\")]+)", said):
        said = found[1]
    text = f"{registry} at {address}: {said[:400].rstrip('.')}. {remedy}"
    return Refusal(re.sub(r"(?<=://)[^/\s]*@", "", text))
