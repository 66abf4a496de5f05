"""Turn a user's requirements into files that pip can install from on another machine."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from trainpool.config.text import read_text
from trainpool.errors import InputError
from trainpool.packaging.archive import Archive
from trainpool.packaging.credentials import has_credential
from trainpool.runtime.step.project import REQUIREMENTS
from trainpool.runtime.system.transfer import is_under

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LIMIT = 4 << 20
_NESTED = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(?!\w+://)([^\s=].*)")
_LOCAL = re.compile(
    r"(?P<flag>(-e|--editable|-f|--find-links)[\s=]*|[\w.-]+(\[.*\])?\s*@\s*)?(file:(//)?)?"
    r"(?P<path>[^\s\[;:@$=<>-][^\[;:@$=<>]*?)(?P<rest>\[.*|\s*;.*|\s+--.*)?"
)


def requirement_files(path: Path, role: str, source: Archive | None) -> dict[str, bytes]:
    """For the component's archive. Nested files are written out, one requirement on each line."""
    lines: dict[bool, list[str]] = {False: [], True: []}
    # uv starts a path at its file. pip starts one where it is run, which is usually the source.
    starts = [source.origin] if source and source.origin and path.suffix != ".toml" else []
    for place, line, constrains in _read(path, False, ()):
        if has_credential(line):
            raise InputError(
                f"{place}: this line has a credential, which would be copied with the code. Write "
                "${NAME} in its place, and give NAME a secret under `secret_env`."
            )
        lines[constrains].append(_portable(line, place, [*starts, path.parent], source))
    texts = {f"{role}.txt": lines[False]}
    if lines[True]:
        lines[False].append(f"-c {role}-constraints.txt")
        texts[f"{role}-constraints.txt"] = lines[True]
    return {f"{REQUIREMENTS}/{name}": "\n".join(own).encode() for name, own in texts.items()}


def _read(path: Path, constrains: bool, above: tuple[Path, ...]) -> Iterator[tuple[str, str, bool]]:
    if path.resolve() in above:
        raise InputError(f"{path}: it includes itself. Remove that line.")
    text = read_text(path, _LIMIT)
    if path.suffix.lower() == ".toml":
        yield from ((str(path), line, constrains) for line in _dependencies(path, text))
        return
    number, counted = 1, 0
    for found in re.finditer(r"(?:.*\\\n)*.+", text):
        number, counted = number + text.count("\n", counted, found.start()), found.start()
        line = " ".join(re.sub(r"(?m)(^|\s)#.*|\\$", " ", found[0]).split())
        if nested := _NESTED.fullmatch(line):
            inner = path.parent / nested[2].strip("'\"")
            yield from _read(inner, constrains or "-c" in nested[1], (*above, path.resolve()))
        elif line:
            yield f"{path}:{number}", line, constrains


def _dependencies(path: Path, text: str) -> list[str]:
    try:
        fields = tomllib.loads(text)
        sources = fields.get("tool", {}).get("uv", {}).get("sources", {})
        by_name = {canonicalize_name(name): source for name, source in sources.items()}
        return [_from_its_source(line, by_name, path) for line in fields["project"]["dependencies"]]
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from None
    except (LookupError, TypeError, AttributeError):
        raise InputError(
            f"{path}: it has no `dependencies` under [project]. Name a requirements.txt."
        ) from None


def _from_its_source(line: str, sources: Mapping[Any, Any], path: Path) -> str:
    """pip would look the name up on its index, where it may be somebody else's package."""
    try:
        wanted = Requirement(line)
    except InvalidRequirement:
        return line
    source = sources.get(canonicalize_name(wanted.name))
    if source is None:
        return line
    extras = f"[{','.join(sorted(wanted.extras))}]" if wanted.extras else ""
    marker = f" ; {wanted.marker}" if wanted.marker else ""
    keys = source.keys() - {"editable", "subdirectory"} if isinstance(source, dict) else set()
    if keys == {"path"}:
        return f"{os.path.join('.', source['path'])}{extras}{marker}"
    if keys - {"rev", "tag", "branch"} in ({"git"}, {"url"}):
        revision = "".join(f"@{source[key]}" for key in sorted(keys - {"git", "url"}))
        url = source.get("url") or f"git+{source['git'].removeprefix('git+')}{revision}"
        inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        return f"{wanted.name}{extras} @ {url}{inside}{marker}"
    raise InputError(
        f"{path}: [tool.uv.sources] says where {wanted.name} comes from in a way that pip cannot "
        "follow. Give it one `path`, `git` or `url`, or name a requirements.txt instead."
    )


def _portable(line: str, place: str, starts: list[Path], source: Archive | None) -> str:
    """pip will run in the copy of the source, so a path must lead to what travels."""
    local = _LOCAL.fullmatch(line)
    if local and (local["flag"] or re.search(r"^\.|/|\.(whl|zip|tar\.gz)$", local["path"])):
        origin = source.origin if source else None
        for start in starts:
            name = os.path.relpath((start / local["path"]).resolve(), origin)
            if source and (name == "." or any(is_under(each, [name]) for each in source.files)):
                is_index = line.startswith(("-f", "--find-links"))
                # pip would take a bare . for the folder of the requirements file.
                index = "file:." if name == "." else shlex.quote(f"./{name}")
                path = f"-f {index}" if is_index else f"./{name}"
                return path + (local["rest"] or "")
        raise InputError(
            f"{place}: {local['path']} is a path on this machine that is not copied. Put it in "
            "`source`, and in `include` if git ignores it; or name a version in its place."
        )
    if not line.startswith("-") and not re.match(r"[\w+]+://|\$\{", line):
        try:
            Requirement(line.partition(" --")[0])
        except InvalidRequirement:
            raise InputError(
                f"{place}: pip cannot read `{line[:80]}`. Expected a line such as numpy==2.1, in "
                "a requirements.txt; a pyproject.toml also does."
            ) from None
    return line
