"""Bring your own code: a typed component made from a torchrun script, unedited."""

from __future__ import annotations

import json
import keyword
import linecache
import logging
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kfp import dsl

from trainpool import sources
from trainpool.components import packing
from trainpool.components.script_runner import PATHS, PLACEHOLDER
from trainpool.errors import InputError, did_you_mean, listing

LIMIT_KIB = 48
_TYPES = (bool, int, float, str, list, dict)
_RESERVED = (*PATHS, "run", "dict", "locals", "inputs")
_FUNCTION = '''\
def run_script({signature}):
    """Run a training script.

    Args:
        dataset: What the script reads, as `{{dataset}}` or `$TRAINPOOL_DATASET`.
        model: The folder that it writes to, as `{{model}}` or `$TRAINPOOL_MODEL_DIR`.
        metrics: The JSON object that rank 0 writes to `{{metrics}}` or `$TRAINPOOL_METRICS_FILE`.
    """
    inputs = dict(locals())
    from trainpool.components.script_runner import run

    run(inputs)
'''


def script_component(
    path_or_module: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *,
    args: Sequence[str] = (),
    parameters: Mapping[str, Any] | None = None,
    name: str = "train",
    in_image: bool = False,
    base_image: str = packing.TORCH_IMAGE,
    packages_to_install: Sequence[str] = (),
) -> Any:
    """Make a KFP component that runs a script on every rank.

    Args:
        path_or_module: A `.py` file, or a module as for `python -m`.
        source: The folder that travels with it, and in which it runs. Default: the file alone.
        args: The script's arguments. They may hold `{dataset}`, `{model}`, `{metrics}`,
            `{checkpoints}`, and any parameter's name in braces.
        parameters: The component's own inputs: for each name a default, or a type if it is
            required. One that `args` does not name is passed as `--name=value`.
        name: The component's name, and so its task's.
        in_image: The script is in `base_image`, and nothing travels.
        base_image: An image that has torch.
        packages_to_install: What the script needs besides.
    """
    parameters = dict(parameters or {})
    if isinstance(args, str):
        raise InputError('args: give a list, such as ["--out", "{model}"].')
    words = [str(arg) for arg in args]
    used = {found[2] for word in words for found in PLACEHOLDER.finditer(word) if found[2]}
    for unknown in sorted(used - {*PATHS, *parameters}):
        raise InputError(
            f"args: {{{unknown}}} is none of {listing([*PATHS, *parameters])}."
            f"{did_you_mean(unknown, [*PATHS, *parameters])} As text, write {{{{{unknown}}}}}."
        )
    start, files = _source(os.fspath(path_or_module), source, in_image)
    types = {key: _type_of(key, value).__name__ for key, value in parameters.items()}
    order = {"start": start, "args": words, "types": types}
    packed = _pack(files, {"order.json": json.dumps(order).encode()}, source or path_or_module)
    return packing.make_component(
        _function(parameters, types, "dataset" in used),
        name,
        packed,
        base_image=base_image,
        packages_to_install=list(packages_to_install),
    )


def _source(script: str, source: Any, in_image: bool) -> tuple[list[str], dict[str, Path]]:
    is_module = not script.endswith(".py") and bool(re.fullmatch(r"\w+(\.\w+)*", script))
    start = ["-m", script] if is_module else [script]
    if in_image and source is not None:
        raise InputError("source: with in_image, nothing travels. Keep one of the two.")
    if in_image or (is_module and source is None):
        return start, {}
    if source is None:
        if not os.path.isfile(script):
            raise InputError(f"{script}: no such file. If it is in the image, pass in_image=True.")
        return [f"./{Path(script).name}"], {Path(script).name: Path(script)}
    found = sources.list_folder(Path(source))
    if found.note:
        logging.getLogger("trainpool").warning("%s: %s", source, found.note)
    start = start if is_module else [f"./{sources.locate(script, Path(source), found)}"]
    return start, {name: Path(source, name) for name in found.files}


def _pack(files: Mapping[str, Path], more: Mapping[str, bytes], origin: object) -> bytes:
    sizes = {name: path.stat().st_size for name, path in files.items()}
    # No text packs to a thousandth, so a large folder need not be read to be refused.
    if sum(sizes.values()) < LIMIT_KIB << 20:
        contents = {f"source/{name}": path.read_bytes() for name, path in files.items()}
        runnable = [f"source/{name}" for name, path in files.items() if path.stat().st_mode & 0o100]
        if len(packing.archive(contents)) <= LIMIT_KIB << 10:
            own = packing.own_modules("script_runner")
            return packing.archive({**contents, **more, **own}, runnable)
    largest = sorted(sizes, key=lambda name: (-sizes[name], name))[:5]
    raise InputError(
        f"{origin}: compressed, it is over the {LIMIT_KIB} KiB that can travel in a pipeline. The "
        f"largest files: {listing(f'{name} ({sizes[name] / 1024:,.0f} KiB)' for name in largest)}. "
        "List what is not needed in .gitignore, or build it into an image and pass base_image=... "
        "and in_image=True."
    )


def _type_of(name: str, value: Any) -> type:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or keyword.iskeyword(name) or name in _RESERVED:
        raise InputError(
            f"parameters: {name!r} cannot name one. Use lowercase letters, digits and _, and none "
            f'of {listing(_RESERVED)}. `args` can give it any flag: ["--the-flag", "{{name}}"].'
        )
    kind = value if isinstance(value, type) else type(value)
    try:
        json.dumps(None if kind is value else value, allow_nan=False)
    except (TypeError, ValueError):
        kind = object
    if kind not in _TYPES:
        raise InputError(
            f"parameters: {name}: give a bool, int, float, str, list or dict, or its type."
        )
    return kind


def _function(parameters: Mapping[str, Any], types: Mapping[str, str], needs_dataset: bool) -> Any:
    """KFP takes a component's inputs from a function's signature, and its code from the source."""
    required = [f"{n}: {types[n]}" for n, value in parameters.items() if isinstance(value, type)]
    optional = [
        f"{n}: {types[n]} = {v!r}" for n, v in parameters.items() if not isinstance(v, type)
    ]
    dataset = "dataset: Input[Dataset]" if needs_dataset else "dataset: Input[Dataset] = None"
    signature = ["model: Output[Model]", "metrics: Output[Metrics]", *required, dataset, *optional]
    text = _FUNCTION.format(signature=", ".join(signature))
    filename = f"<script_component {zlib.crc32(text.encode())}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
    scope = {**vars(dsl), "__name__": __name__}
    exec(compile(text, filename, "exec", dont_inherit=True), scope)
    return scope["run_script"]
