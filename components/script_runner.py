"""The body of the component that `script_component` makes. It runs on each rank."""

from __future__ import annotations

import filecmp
import json
import math
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainpool.components.file_endings import with_ending
from trainpool.components.script_flags import spellings
from trainpool.runtime.step.log_files import has_more_than_logs

# `{{name}}` is the text `{name}`.
PLACEHOLDER = re.compile(r"\{(\{\w+\})\}|(?<!\$)\{(\w+)\}")
PATHS = {
    "dataset": "TRAINPOOL_DATASET",
    "model": "TRAINPOOL_MODEL_DIR",
    "metrics": "TRAINPOOL_METRICS_FILE",
    "checkpoints": "TRAINPOOL_CHECKPOINT_DIR",
}
SIZES = {"replicas": "GROUP_WORLD_SIZE", "nproc_per_node": "LOCAL_WORLD_SIZE"}
# Looked for in the model's folder. Hugging Face's Trainer writes the second.
_METRICS_FILES = ("metrics.json", "all_results.json")


def run(inputs: Mapping[str, Any]) -> tuple[float, ...] | None:
    """On rank 0, returns the values of the component's `outputs`, if it has any."""
    root = Path(__file__).parents[2]
    call = json.loads((root / "script.json").read_text())
    start, folder = _locate(call["start"], call["folder"], root.parent)
    values = {name: inputs[name] for name in call["types"]}
    # Some backends pass an integer as 20.0.
    values.update(
        {name: int(values[name]) for name, kind in call["types"].items() if kind == "int"}
    )
    placed = placed_in(call["args"])
    unspelled = {name: value for name, value in values.items() if name not in call["booleans"]}
    booleans = {**spellings(unspelled, placed, folder or Path.cwd(), start[-1]), **call["booleans"]}
    model, files = (Path(inputs[name].path).absolute() for name in ("model", "files"))
    for output in (model, files):
        output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        paths = {
            "dataset": _path_of("dataset", inputs["dataset"], scratch) if inputs["dataset"] else "",
            "model": str(model),
            "metrics": f"{scratch}/metrics.json",
            "checkpoints": os.environ.get(PATHS["checkpoints"], ""),
        }
        env = {**os.environ, **{PATHS[name]: path for name, path in paths.items() if path}}
        if "checkpoints" in placed and not paths["checkpoints"]:
            # New for each attempt: where replicas share no disk, only some ranks would resume.
            attempt = env.get("TORCHELASTIC_RESTART_COUNT", "0")
            paths["checkpoints"] = f"{files}/checkpoints-attempt-{attempt}"
            os.makedirs(paths["checkpoints"], exist_ok=True)
        sizes = {name: env.get(variable, "1") for name, variable in SIZES.items()}
        values.update({name: _path_of(name, inputs[name], scratch) for name in call["inputs"]})
        words = arguments(call["args"], values, {**sizes, **paths}, booleans)
        is_first = os.environ.get("RANK", "0") == "0"
        if is_first:
            print(f"[trainpool] running: {shlex.join(['python', *start, *words])}", flush=True)
        code = _call([sys.executable, "-u", *start, *words], env, folder)
        if code:
            # The script has said what went wrong, and a traceback from here would bury that.
            sys.exit(128 - code if code < 0 else code)
        if is_first:
            candidates = [Path(paths["metrics"]), *(model / name for name in _METRICS_FILES)]
            _log_metrics(candidates, inputs["metrics"], inputs["files"].path)
    if not has_more_than_logs(model):
        _say_empty("model" in placed, call["require_model"])
    found, wanted = inputs["metrics"].metadata, call["outputs"] if is_first else {}
    return tuple(_number(name, kind, found) for name, kind in wanted.items()) or None


def _path_of(name: str, artifact: Any, scratch: str) -> str:
    path = os.path.abspath(artifact.path)
    is_dataset = artifact.schema_title == "system.Dataset"
    return with_ending(path, f"{scratch}/{name}") if is_dataset else path


def _number(name: str, kind: str, metrics: Mapping[str, Any]) -> float:
    """An output's name has only lowercase letters, digits and _, so `val/Acc` is `val_acc`."""
    alike = [key for key in metrics if re.sub(r"[^a-z0-9]", "_", key.lower()) == name]
    if name not in metrics and len(alike) != 1:
        has = f"have only {', '.join(sorted(metrics))}" if metrics else "are empty"
        sys.exit(
            f"outputs: there is no metric {name}: the script's metrics {has}. Have rank 0 write a "
            "JSON object with it to {metrics}, or to metrics.json in {model}."
        )
    value = metrics[name if name in metrics else alike[0]]
    if type(value) not in (int, float):
        sys.exit(f"outputs: the metric {name} is {value!r}, and only a finite number can be one.")
    if kind == "int" and value % 1:
        sys.exit(f"outputs: the metric {name} is {value}, which is no int. Declare it as float.")
    return int(value) if kind == "int" else float(value)


def _say_empty(is_given: bool, is_required: bool) -> None:
    text = "the model is empty: " + (
        "the script was given {model}, and saved nothing there but logs. See where it saves."
        if is_given
        else "pass {model} to the script as its output folder."
    )
    if is_required:
        text += " If it is to save none, pass require_model=False."
    # Another rank may have saved it, so the runtime speaks only if every rank says this.
    if stem := os.environ.get("_TRAINPOOL_PROBE"):
        Path(f"{stem}.empty").write_text(json.dumps([text, is_required]))
    elif is_required:
        sys.exit(text)
    else:
        print(f"[trainpool] warning: {text}")


def _locate(start: list[str], own: str | None, unpacked: Path) -> tuple[list[str], Path | None]:
    """A script with no source of its own runs from its place in the config's, if that has it."""
    if own != "script" or not (unpacked / "project").is_dir():
        return start, unpacked / own if own else None
    script = unpacked / own / start[0]
    found = (path for path in (unpacked / "project").rglob("*") if path.name == script.name)
    same = (path for path in sorted(found) if filecmp.cmp(path, script, shallow=False))
    return [str(next(same, script))], None


def placed_in(args: list[str]) -> set[str]:
    """The names of their placeholders."""
    return {found[2] for arg in args for found in PLACEHOLDER.finditer(arg) if found[2]}


def arguments(
    args: list[str],
    values: Mapping[str, Any],
    given: Mapping[str, str],
    booleans: Mapping[str, list[str]],
) -> list[str]:
    """A parameter that no placeholder names becomes a flag of its own name."""
    spelled = {name: pair[not values[name]] for name, pair in booleans.items()}
    known, result = {**given, **values, **spelled}, []
    for arg in args:
        name = arg[1:-1] if PLACEHOLDER.fullmatch(arg) else ""
        whole = spelled[name].split() if name in spelled else known.get(name)
        filled = PLACEHOLDER.sub(lambda found: found[1] or _text(known[found[2]]), arg)
        result += list(map(_text, whole)) if isinstance(whole, list) else [filled]
    placed = placed_in(args)
    for name, value in values.items():
        if name in placed:
            continue
        if name in spelled:
            result += spelled[name].split()
        elif isinstance(value, bool):
            result += [f"--{name}"] if value else []
        elif isinstance(value, list):
            result += [f"--{name}", *map(_text, value)] if value else []
        else:
            result.append(f"--{name}={_text(value)}")
    return result


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _call(command: list[str], env: dict[str, str], folder: Path | None) -> int:
    # The script, not this process, is the rank whose stack and exception are reported.
    supervised = env.pop("_TRAINPOOL_PROBE_TAKEN", None)
    env.pop("_KFP_RUNTIME", None)
    with socket.socket() as holder:
        if "LOCAL_RANK" not in env:
            # Under stock KFP there is no launcher: this is a group of one.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            env.update(dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0"))
            env.update(WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", TORCHELASTIC_RESTART_COUNT="0")
            env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(holder.getsockname()[1]))
        child = subprocess.Popen(command, env=env, cwd=folder)
        # trainpool signals the whole process group, and the script must hear it once.
        signal.signal(signal.SIGTERM, lambda n, _: None if supervised else child.send_signal(n))
        return child.wait()


def _log_metrics(candidates: list[Path], metrics: Any, files: str) -> None:
    path = next((path for path in candidates if path.is_file()), None)
    try:
        text = path.read_text(encoding="utf-8-sig") if path else "{}"
        found = json.loads(text, parse_float=_finite, parse_constant=_finite).items()
    except (ValueError, AttributeError):
        # Failing would throw away the model as well.
        shutil.copy(str(path), files)
        print("[trainpool] warning: the metrics are not one JSON object, and are kept in `files`.")
        return
    metrics.metadata.update(found)


def _finite(text: str) -> float | str:
    """The platforms cannot store NaN, at any depth, and would fail the step."""
    number = float(text)
    return number if math.isfinite(number) else str(number)
