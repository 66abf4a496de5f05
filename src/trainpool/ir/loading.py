"""Get a compiled pipeline from whatever names one."""

import contextlib
import importlib
import importlib.util
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from trainpool.config.text import read_text
from trainpool.errors import InputError, TrainpoolError, did_you_mean, listing
from trainpool.ir import files, quick_kfp
from trainpool.ir.pipeline import Json, Pipeline

_DOTTED = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")
# Each is given a pipeline before it is read. `training_component` takes its values then.
BEFORE_READING: list[Callable[[Any], None]] = []


def load(source: Any) -> tuple[Pipeline, Callable[[], str]]:
    """The pipeline, and a way to get the text that stock KFP has for it, if that is sound."""
    if not isinstance(source, str | os.PathLike):
        return replace(from_object(source), folder=_folder_of(source)), lambda: _stock_text(source)
    reference = os.fspath(source)
    where, colon, name = reference.rpartition(":")
    if not colon or os.path.exists(reference):
        where, name = reference, ""
    if where.endswith(".py"):
        found, stock = load(_choose(_import(where, lambda: _import_file(Path(where))), where, name))
        return replace(found, folder=Path(where).absolute().parent), stock
    is_file = os.path.exists(where) or where.endswith((".yaml", ".yml", ".json"))
    if _DOTTED.fullmatch(where) and not is_file:
        return load(_choose(_import(where, lambda: _import_module(where)), where, name))
    text = read_text(Path(reference), files.LIMITS.bytes)
    return replace(files.parse(text, reference), file=Path(reference)), lambda: text


def from_object(component: Any) -> Pipeline:
    from google.protobuf.json_format import MessageToDict, SerializeToJsonError
    from kfp.dsl.base_component import BaseComponent

    if not isinstance(component, BaseComponent):
        raise InputError(
            f"{getattr(component, '__name__', type(component).__name__)} is not a pipeline. "
            "Decorate the function with @dsl.pipeline, and pass it without calling it."
        )
    for update in BEFORE_READING:
        update(component)
    try:
        spec = MessageToDict(component.pipeline_spec)
    except (ValueError, SerializeToJsonError) as error:
        raise InputError(
            f"{component.name}: KFP cannot write one of its defaults or constants. Where that is "
            f"infinity or NaN, use a finite number, or None. KFP says: {error}"
        ) from None
    platform = MessageToDict(component.platform_spec)
    header = header_of(spec, component.description or "")
    return Pipeline(spec, platform if platform.get("platforms") else None, header, component.name)


def _folder_of(component: Any) -> Path | None:
    """None for a notebook's, and for an installed one, which may lie in any repository."""
    code = getattr(getattr(component, "pipeline_func", None), "__code__", None)
    path = Path(code.co_filename if code else "")
    return path.absolute().parent if path.is_file() and "-packages" not in str(path) else None


def header_of(spec: Json, description: str) -> str:
    """The comment that KFP writes at the top, which shows the defaults."""
    from kfp.compiler.pipeline_spec_builder import extract_comments_from_pipeline_spec

    return str(extract_comments_from_pipeline_spec(spec, description))


def _stock_text(component: Any) -> str:
    from kfp.compiler import Compiler

    pipeline = from_object(component)
    if not files.is_comment(pipeline.header):
        return files.dump(pipeline)
    with tempfile.TemporaryDirectory() as folder:
        try:
            Compiler().compile(component, f"{folder}/pipeline.yaml")
        except ValueError as error:
            raise InputError(f"{component.name}: KFP cannot compile it: {error}") from None
        with open(f"{folder}/pipeline.yaml", newline="") as file:
            return file.read()


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    # As `python file.py` would, so that it can import its siblings.
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    spec = importlib.util.spec_from_file_location(f"_pipeline_{path.stem}", path.resolve())
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not from bytecode: an edit within the same second would go unseen.
    exec(compile(path.read_bytes(), str(path.resolve()), "exec", dont_inherit=True), vars(module))
    return module


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"{name}: no such file or module. Check the name.") from None


def _import(where: str, do_import: Callable[[], ModuleType]) -> ModuleType:
    try:
        # Standard output is for results.
        with contextlib.redirect_stdout(sys.stderr):
            quick_kfp.import_kfp()
            return do_import()
    except TrainpoolError:
        raise
    except SyntaxError as error:
        place, code = f"{_short(error.filename or where)}:{error.lineno}", error.text
        problem = f"SyntaxError: {error.msg}"
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if _is_users(frame.filename)]
        place = f"{_short(own[-1].filename)}:{own[-1].lineno}" if own else where
        code, problem = own[-1].line if own else None, f"{type(error).__name__}: {error}"
    line = f"\n    {code.strip()}" if code else ""
    raise InputError(f"{place}: importing {where} failed: {problem}{line}")


def _is_users(filename: str) -> bool:
    libraries = (os.path.dirname(os.__file__), str(Path(__file__).parents[1]), "<")
    return not filename.startswith(libraries) and "-packages" not in filename


def _short(filename: str) -> str:
    return filename.removeprefix(os.getcwd() + os.sep)


def _choose(module: ModuleType, where: str, name: str) -> Any:
    from kfp.dsl.base_component import BaseComponent
    from kfp.dsl.graph_component import GraphComponent

    found = {key: value for key, value in vars(module).items() if isinstance(value, BaseComponent)}
    pipelines = {key: value for key, value in found.items() if isinstance(value, GraphComponent)}
    own = [k for k, v in pipelines.items() if v.pipeline_func.__module__ == module.__name__]
    choices = own or list(pipelines)
    if name and hasattr(module, name):
        return getattr(module, name)
    if name:
        known = f" Its pipelines: {listing(choices)}." if choices else ""
        raise InputError(f"{where}: it has no {name}.{did_you_mean(name, found)}{known}")
    if not choices:
        one = f", or name a component, as in {where}:{list(found)[-1]}" if found else ""
        raise InputError(
            f"{where}: it has no pipeline. Decorate a function with @dsl.pipeline{one}."
        )
    if len({id(found[key]) for key in choices}) > 1:
        raise InputError(
            f"{where}: it has several pipelines: {listing(choices)}. "
            f"Name one, as in {where}:{choices[-1]}."
        )
    return found[choices[0]]
