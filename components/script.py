"""Bring your own code: a typed component made from a torchrun script, unedited."""

import itertools
import json
import keyword
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kfp import dsl

from trainpool.components import builder
from trainpool.components.script_runner import PATHS, SIZES, placed_in
from trainpool.errors import InputError, did_you_mean, listing
from trainpool.packaging import archive, credentials, sources
from trainpool.packaging.project import Packed
from trainpool.runtime.step import log_files
from trainpool.runtime.step.project import SCRIPT, ArchiveRef

_TYPES = (bool, int, float, str, list, dict)
_ARTIFACTS = (dsl.Dataset, dsl.Model, dsl.Metrics, dsl.Artifact)
_RESERVED = (*PATHS, "files", "run", "dict", "locals", "inputs")
_USE_A_SECRET = "Name a secret under `secret_env`, and read that variable in the script."
_FUNCTION = '''\
def run_script({signature}){returns}:
    """Run a training script.

    Args:
        dataset: What the script reads, as `{{dataset}}` or `$TRAINPOOL_DATASET`.
        model: The folder that it writes to, as `{{model}}` or `$TRAINPOOL_MODEL_DIR`.
        metrics: The JSON object that rank 0 writes to `{{metrics}}` or `$TRAINPOOL_METRICS_FILE`.
        files: What it wrote in its copy of the project.
    """
    inputs = dict(locals())
    from trainpool.components.script_runner import run

    return run(inputs)
'''


def script_component(
    path_or_module: builder.Location,
    source: builder.Location | None = None,
    *,
    args: Sequence[str] = (),
    parameters: Mapping[str, Any] | None = None,
    inputs: Mapping[str, type] | None = None,
    outputs: Mapping[str, type] | None = None,
    name: str = "train",
    in_image: bool = False,
    base_image: str = builder.TORCH_IMAGE,
    packages_to_install: Sequence[str] = (),
    exclude: Sequence[str] = (),
    include: Sequence[str] = (),
    requirements: builder.Location | None = None,
    booleans: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    require_model: bool | None = None,
) -> Any:
    """Make a KFP component that runs a script on every rank.

    Args:
        path_or_module: A `.py` file, or a module as for `python -m`.
        source: The folder that is copied with it, and in which it runs. Default: the config's
            `source`, or else the file alone.
        args: The script's arguments. They may hold `{dataset}`, `{model}`, `{metrics}`,
            `{checkpoints}`, `{replicas}`, `{nproc_per_node}`, and the name of any parameter or
            input in braces.
        parameters: The component's own inputs: for each name a default, or a type if it is
            required. One that `args` does not name is passed as `--name=value`.
        inputs: More artifacts that it takes, such as `{"valid": Dataset}`. The script gets each as
            a path, in the same way as a parameter.
        outputs: The script's metrics that it also gives as numbers, such as `{"accuracy": float}`.
        name: The component's name, and so its task's.
        in_image: The script is in `base_image`, and nothing is copied.
        base_image: An image that has torch.
        packages_to_install: What the script needs besides.
        exclude: What in `source` is not copied, as gitignore patterns.
        include: What in `source` is copied although git ignores it.
        requirements: A requirements.txt or pyproject.toml to install from.
        booleans: What to write for True and for False, such as `("--{name}", "--no-{name}")`: one
            pair for all booleans, or a pair for each name.
        require_model: Fail if the script saves nothing but logs in `{model}`. Default: true if
            `args` has `{model}`.
    """
    parameters = dict(parameters or {})
    artifacts = _declared("inputs", inputs, _ARTIFACTS, parameters)
    numbers = _declared("outputs", outputs, (float, int), {**parameters, **artifacts})
    if isinstance(args, str):
        raise InputError('args: give a list, such as ["--out", "{model}"].')
    words = [str(arg) for arg in args]
    _refuse_credentials(words)
    used = placed_in(words)
    known = [*PATHS, *SIZES, *parameters, *artifacts]
    for unknown in sorted(used - set(known)):
        raise InputError(
            f"args: {{{unknown}}} is none of {listing(known)}."
            f"{did_you_mean(unknown, known)} As text, write {{{{{unknown}}}}}."
        )
    types = {key: _type_of(key, value).__name__ for key, value in parameters.items()}
    if in_image and source is not None:
        raise InputError("source: with in_image, nothing is copied. Keep one of the two.")
    if source is None and (exclude or include):
        raise InputError("exclude and include choose among the files of `source`. Pass that too.")
    own = None
    if source is not None:
        own = builder.pack_source(source, builder.patterns(exclude), builder.patterns(include))
    start, packed = _start(os.fspath(path_or_module), own, in_image)
    spelled = _spellings(booleans or {}, [key for key in types if types[key] == "bool"])
    if require_model is None and "model" in used:
        require_model = True
    call = {
        "start": start,
        "folder": packed and packed.ref.folder,
        "args": words,
        "types": types,
        "inputs": list(artifacts),
        "outputs": numbers,
        "booleans": spelled,
        "require_model": bool(require_model),
    }
    files = {
        **builder.other_module(log_files),
        **builder.own_modules("file_endings", "script_flags", "script_runner"),
        **builder.requirement_files(requirements, own),
        "script.json": json.dumps(call).encode(),
    }
    defaults = {key: value for key, value in parameters.items() if not isinstance(value, type)}
    code = ["script_component", start, words, defaults]
    return builder.make_component(
        _function(parameters, types, "dataset" in used, artifacts, numbers),
        name,
        files,
        code=[*code, spelled] if spelled else code,
        more=[packed] if packed else [],
        settings={"has_files_output": True, "args": words, "require_model": require_model},
        hides_frameworks=True,  # The script has a process of its own.
        base_image=base_image,
        packages_to_install=list(packages_to_install),
    )


def _refuse_credentials(words: list[str]) -> None:
    """As `--flag=value`, or as `--flag value`."""
    for number, (before, word) in enumerate(itertools.pairwise(["", *words]), 1):
        flag, _, value = word.partition("=")
        named = before if before.startswith("-") and not word.startswith("-") else ""
        if credentials.is_credential(flag, value) or credentials.is_credential(named, word):
            raise InputError(
                f"args: item {number} is a credential, and would be copied with the code. "
                f"{_USE_A_SECRET}"
            )


def _spellings(
    booleans: Sequence[str] | Mapping[str, Sequence[str]], names: list[str]
) -> dict[str, list[str]]:
    pairs = booleans if isinstance(booleans, Mapping) else dict.fromkeys(names, booleans)
    for name, pair in pairs.items():
        if name not in names:
            raise InputError(
                f"booleans: {name} is no bool in `parameters`.{did_you_mean(name, names)}"
            )
        if not isinstance(pair, tuple | list) or [type(text) for text in pair] != [str, str]:
            raise InputError(
                "booleans: give the text for True and the text for False, such as "
                '("--{name}", "--no-{name}") or ("--{name}=True", "--{name}=False").'
            )
    return {name: [text.replace("{name}", name) for text in pair] for name, pair in pairs.items()}


def _start(
    script: str, source: builder.Source | None, in_image: bool
) -> tuple[list[str], Packed | None]:
    """What follows `python`, and the archive in which that is."""
    if not script.endswith(".py") and re.fullmatch(r"\w+(\.\w+)*", script):
        return ["-m", script], source.packed if source else None
    if source:
        return [f"./{sources.locate(script, source.folder, source.listing)}"], source.packed
    if in_image:
        return [script], None
    if not os.path.isfile(script):
        raise InputError(f"{script}: no such file. If it is in the image, pass in_image=True.")
    alone = archive.pack_files([(Path(script).name, script)])
    if why := credentials.by_contents(script, sources.head_of(script)):
        raise InputError(f"{script}: {why}, and would be copied. {_USE_A_SECRET}")
    alone.origin = Path(script).resolve().parent
    ref = ArchiveRef(alone.digest, SCRIPT, [SCRIPT], alone.fingerprint)
    return [f"./{Path(script).name}"], Packed(alone, ref)


def _is_usable(name: str) -> bool:
    is_word = re.fullmatch(r"[a-z][a-z0-9_]*", str(name)) and not keyword.iskeyword(name)
    return bool(is_word) and name not in _RESERVED


def _declared(
    key: str, given: Mapping[str, type] | None, kinds: Sequence[type], taken: Mapping[str, Any]
) -> dict[str, str]:
    """The name of each one's type."""
    choices = listing(kind.__name__ for kind in kinds)
    if not isinstance(given or {}, Mapping):
        raise InputError(f"{key}: give a mapping from each name to one of {choices}.")
    for name, kind in (given or {}).items():
        if not _is_usable(name) or name in (*taken, *SIZES):
            raise InputError(
                f"{key}: {name!r} cannot name one. Use lowercase letters, digits and _, and none "
                f"of {listing([*_RESERVED, *SIZES, *taken])}."
            )
        if kind not in kinds:
            raise InputError(f"{key}: {name}: give one of the types {choices}, not {kind!r}.")
    return {name: kind.__name__ for name, kind in (given or {}).items()}


def _type_of(name: str, value: Any) -> type:
    if not _is_usable(name):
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


def _function(
    parameters: Mapping[str, Any],
    types: Mapping[str, str],
    needs_dataset: bool,
    artifacts: Mapping[str, str],
    numbers: Mapping[str, str],
) -> Any:
    required = [f"{n}: {types[n]}" for n, value in parameters.items() if isinstance(value, type)]
    optional = [
        f"{n}: {types[n]} = {v!r}" for n, v in parameters.items() if not isinstance(v, type)
    ]
    dataset = "dataset: Input[Dataset]" if needs_dataset else "dataset: Input[Dataset] = None"
    outputs = "model: Output[Model], metrics: Output[Metrics], files: Output[Artifact]"
    more = [f"{name}: Input[{kind}]" for name, kind in artifacts.items()]
    signature = [outputs, *required, *more, dataset, *optional]
    fields = ", ".join(f"({name!r}, {kind})" for name, kind in numbers.items())
    returns = fields and f' -> NamedTuple("Outputs", [{fields}])'
    text = _FUNCTION.format(signature=", ".join(signature), returns=returns)
    scope = {**vars(dsl), "NamedTuple": NamedTuple, "__name__": __name__}
    return builder.function_from(text, "run_script", scope)
