"""Read and write compiled pipelines as YAML."""

import contextlib
import functools
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from trainpool.config import yaml_guard
from trainpool.config.reader import describe_yaml_error
from trainpool.errors import InputError
from trainpool.ir.pipeline import Pipeline

LIMITS = yaml_guard.Limits(
    depth=64, values=1_000_000, bytes=64 << 20, digits=1000, remedy="Split the pipeline."
)
_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_BaseDumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_EXPECTED = "Give a .py file, package.module:function, or YAML that KFP v2 compiled."
# As YAML defines them.
_BREAK = r"[\n\r\x85\u2028\u2029]"
_UNPRINTABLE = r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]"
# PyYAML takes these for text, and Go's parser in KFP's server for a boolean, a number or a date.
_NO_TEXT_IN_GO = re.compile(
    r"[yYnN]|[-+]?((\.[0-9_]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9_]+)?|0[oOxXbB][0-9a-fA-F_]+)"
    r"|[0-9]{4}(-[0-9]{1,2}){2}([Tt ].*)?"
)
_tag_of = functools.lru_cache(4096)(yaml.resolver.Resolver().resolve)


class _Dumper(_BaseDumper):  # type: ignore[misc]
    """Writes no aliases. PyYAML's general way would take half the time of compiling."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _tag_of(kind, value if kind is yaml.ScalarNode else None, implicit)

    def represent_data(self, data: Any) -> Any:
        if type(data) is str:
            style = "'" if _NO_TEXT_IN_GO.fullmatch(data) else None
            return yaml.ScalarNode("tag:yaml.org,2002:str", data, style=style)
        if type(data) is dict:
            pairs = [tuple(map(self.represent_data, pair)) for pair in sorted(data.items())]
            return yaml.MappingNode("tag:yaml.org,2002:map", pairs, flow_style=False)
        return super().represent_data(data)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def parse(text: str, origin: str) -> Pipeline:
    try:
        # Through JSON, so that no two parts are one object behind a YAML alias.
        documents = json.loads(json.dumps(_documents(text, origin), default=str))
    except yaml.YAMLError as error:
        if not is_comment(_written_by_kfp(text)):
            raise InputError(
                f"{origin}: a line break or a control character in a default or the description "
                "broke the comment that KFP writes at the top. Use `trainpool compile` on the "
                "pipeline's source, or delete the lines above `components:`."
            ) from None
        raise InputError(f"{describe_yaml_error(error, text, origin)} {_EXPECTED}") from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{origin}: a value cannot be read: {error}. {_EXPECTED}") from None
    spec = documents[0] if documents and isinstance(documents[0], dict) else {}
    if "argoproj.io" in str(spec.get("apiVersion", "")):
        raise InputError(f"{origin}: this is KFP v1 (Argo) YAML. Compile it again with kfp 2.")
    if not {"root", "components", "deploymentSpec"} <= spec.keys():
        config = (
            " It looks like a config: pass it with -c." if "distributed_training" in spec else ""
        )
        raise InputError(f"{origin}: this is not a compiled pipeline. {_EXPECTED}{config}")
    if len(documents) > 2:
        raise InputError(f"{origin}: it has {len(documents)} documents; KFP writes one or two.")
    header = "".join(itertools.takewhile(lambda line: line[0] == "#", text.splitlines(True)))
    pipeline = Pipeline(spec, documents[1] if documents[1:] else None, header, origin)
    _check_shape(pipeline)
    return pipeline


def _documents(text: str, origin: str) -> list[Any]:
    if text.lstrip().startswith(("{", "[")):
        yaml_guard.check_json(text, origin, LIMITS)
        with contextlib.suppress(ValueError):
            return [json.loads(text)]
    yaml_guard.check_yaml(text, origin, _Loader, LIMITS)
    return [found for found in yaml.load_all(text, _Loader) if found is not None]


def _written_by_kfp(text: str) -> str:
    header, found, _ = text.partition("\ncomponents:\n")
    return header if found and header.startswith("# PIPELINE DEFINITION") else ""


def is_comment(header: str) -> bool:
    """KFP copies defaults and the description into its header as they are."""
    lines = re.split(_BREAK, header)
    return not re.search(_UNPRINTABLE, header) and all(x.lstrip(" ")[:1] in "#" for x in lines)


def as_comment(header: str) -> str:
    if is_comment(header):
        return header
    unsafe = rf"{_BREAK}(?!#|\Z)|{_UNPRINTABLE}"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], header)


def _check_shape(pipeline: Pipeline) -> None:
    try:
        for task in pipeline.tasks:
            if not task.is_dag:
                pipeline.executors[task.component["executorLabel"]]
                "".join([*task.command, *task.env, *task.env.values(), *task.kubernetes])
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{pipeline.origin}: this compiled pipeline is damaged ({error!r}). Compile it again."
        ) from None


def dump(pipeline: Pipeline) -> str:
    documents = [pipeline.spec, *([pipeline.platform] if pipeline.platform else [])]
    body = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=True)
    return as_comment(pipeline.header) + str(body)


def write(text: str, path: Path) -> None:
    """An existing file is replaced whole or not at all."""
    try:
        if path.exists() and not path.is_file():
            # Such as /dev/stdout, whose reader may have seen enough.
            with contextlib.suppress(BrokenPipeError):
                path.write_text(text, encoding="utf-8")
            return
        real = path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        draft = real.with_name(f".{real.name}.{os.getpid()}")
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror}. Choose another.") from None
