"""Describe a model's folder as MLflow's loaders expect, without importing its framework."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainpool.compiler.registry_rules import Refusal

from .base import Request, failure, warn

Files = Mapping[str, Path]
# By the end of a class's name, or an adapter's `task_type`: the pipeline's task, and its model.
_TASKS = {
    "ForCausalLM|(?<!WithLM)LMHeadModel|CAUSAL_LM": ("text-generation", "CausalLM"),
    "ForSequenceClassification|SEQ_CLS": ("text-classification", "SequenceClassification"),
    "ForTokenClassification|TOKEN_CLS": ("token-classification", "TokenClassification"),
    "ForMaskedLM": ("fill-mask", "MaskedLM"),
}
_OF_A_TOKENIZER = re.compile(
    r"(?!model\.|adapter_|pytorch_model)[^/]*\.(json|txt|model|jinja|tiktoken|codes|spm)"
    r"|additional_chat_templates/.*"
)
_JOBLIB = "import joblib\n\n\ndef _load_pyfunc(path):\n    return joblib.load(path)\n"


@dataclass
class _Format:
    pyfunc: dict[str, Any]
    packages: list[str]
    flavors: dict[str, Any] = field(default_factory=dict)
    # Files that it needs in a second place, and texts that it needs.
    copies: dict[str, Path] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


def arranged(request: Request, scratch: Path) -> tuple[list[tuple[str, Path]], str]:
    """Each file with its place, and the folder among them that is the model.

    The model's own files keep their places, so its framework can load a download as well.
    """
    files = request.files
    saved = [posixpath.dirname(name) for name in files if posixpath.basename(name) == "MLmodel"]
    if "" in saved or len(saved) == 1:
        return list(files.items()), min(saved)
    found = None if saved else _transformers(request, scratch) or _one_file(files)
    if not found:
        warn(
            "MLflow has no loader for these files, so they can only be downloaded. For one that "
            "loads, save one MLflow model in the folder, as with mlflow.pytorch.save_model."
        )
        return list(files.items()), ""
    python = platform.python_version()
    env = {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}
    flavors = {"python_function": {**found.pyfunc, "env": env}, **found.flavors}
    pip = ["-r requirements.txt"]
    # JSON is YAML too.
    texts = {
        "MLmodel": json.dumps({"flavors": flavors}, indent=2),
        "requirements.txt": "\n".join(["mlflow", *found.packages, ""]),
        "python_env.yaml": json.dumps({"python": python, "dependencies": pip}),
        "conda.yaml": json.dumps({"dependencies": [f"python={python}", "pip", {"pip": pip}]}),
        **found.texts,
    }
    for name, text in texts.items():
        (scratch / posixpath.basename(name)).write_text(text)
    written = {name: scratch / posixpath.basename(name) for name in texts}
    return list({**written, **found.copies, **files}.items()), ""


def _read(files: Files, name: str) -> dict[str, Any]:
    with contextlib.suppress(KeyError, ValueError):
        if isinstance(found := json.loads(files[name].read_bytes()), dict):
            return found
    return {}


def _transformers(request: Request, scratch: Path) -> _Format | None:
    files, metadata = request.files, request.model.metadata
    config, adapter = _read(files, "config.json"), _read(files, "adapter_config.json")
    kind = str(adapter.get("task_type") or [*(config.get("architectures") or []), ""][0])
    # `finetune` keeps a base whole that also takes images, and has trained its part for text.
    if kind.endswith("ForConditionalGeneration") and metadata.get("format") in ("full", "merged"):
        kind = "CAUSAL_LM"
    task = next((task for end, task in _TASKS.items() if re.search(f"({end})$", kind)), None)
    if not task or "tokenizer_config.json" not in files:
        return None
    flavor: dict[str, Any] = {
        "task": task[0],
        "pipeline_model_type": f"AutoModelFor{task[1]}",
        # Given an adapter's folder, transformers loads its base too.
        "model_binary": ".",
        "components": ["tokenizer"],
        "tokenizer_type": "AutoTokenizer",
    }
    version = config.get("transformers_version")
    packages = ["torch", "accelerate", f"transformers>={version}" if version else "transformers"]
    own = {name: path for name, path in files.items() if _OF_A_TOKENIZER.fullmatch(name)}
    copies = {f"components/tokenizer/{name}": path for name, path in own.items()}
    if adapter and not config:
        keys, base = _base_of(adapter, scratch)
        flavor, copies, packages = flavor | keys, copies | base, [*packages, "peft"]
    pyfunc = {"loader_module": "mlflow.transformers"}
    return _Format(pyfunc, packages, {"transformers": flavor}, copies)


def _base_of(adapter: Mapping[str, Any], scratch: Path) -> tuple[dict[str, Any], dict[str, Path]]:
    """What the flavor says of an adapter's base, and its files if it is not on the Hub."""
    name, revision = str(adapter.get("base_model_name_or_path")), adapter.get("revision")
    folder = Path(re.sub("^gs://", "/gcs/", name))
    if name.startswith(("s3://", "gs://")) and not os.path.isfile(folder / "config.json"):
        folder = _download(name, scratch / "base")
    if os.path.isfile(folder / "config.json"):
        files = {f"base/{path.name}": path for path in folder.iterdir() if path.is_file()}
        return {"model_binary": "base", "peft_adaptor": "."}, files
    if "://" in name or folder.is_absolute():
        raise Refusal(
            f"model: it is an adapter for {name}, which this step cannot read, so MLflow could "
            "not load it. Train with merge=True, or take the base from the Hub."
        )
    # transformers would take the base's newest revision.
    pinned = {"source_model_name": name, "source_model_revision": revision, "peft_adaptor": "."}
    pinned |= {"tokenizer_name": name, "tokenizer_revision": revision}
    return (pinned if revision else {}), {}


def _download(uri: str, folder: Path) -> Path:
    """Without its subfolders, which may hold checkpoints."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    try:
        store: Any = get_artifact_repository(uri.rstrip("/"))
        folder.mkdir()
        for file in (each for each in store.list_artifacts() if not each.is_dir):
            store.download_artifacts(file.path, str(folder))
    except Exception as error:  # Each client raises its own kinds.
        remedy = "Give this step the training's access to that bucket, under `steps`, and retry."
        raise failure("model: the adapter's base", uri, error, remedy) from None
    return folder


def _one_file(files: Files) -> _Format | None:
    """Of several, as with a scaler beside a classifier, none is the whole model."""
    found = {name: own for name, path in files.items() if "/" not in name and (own := _file(path))}
    pickles = {name for name in files if name.endswith((".pkl", ".pickle", ".joblib"))}
    return found.popitem()[1] if len(found) == 1 and pickles <= found.keys() else None


def _file(path: Path) -> _Format | None:
    with path.open("rb") as file:
        head, name = file.read(1 << 20), path.name
    if re.match(rb'\s*\{\s*"learner"|\{L\0{7}\x07learner', head):
        pyfunc = {"loader_module": "mlflow.xgboost", "data": name}
        return _Format(pyfunc, ["xgboost", "pandas"], {"xgboost": {"data": name}})
    is_sklearn = head.startswith(b"\x80") and b"sklearn." in head[:200]
    if name.endswith(".joblib") or (is_sklearn and b"joblib.numpy_pickle" in head):
        # MLflow's own loader takes only a plain pickle.
        pyfunc = {"loader_module": "trainpool_joblib", "code": "code", "data": name}
        return _Format(pyfunc, ["scikit-learn"], texts={"code/trainpool_joblib.py": _JOBLIB})
    if is_sklearn:
        pyfunc = {"loader_module": "mlflow.sklearn", "model_path": name}
        flavor = {"pickled_model": name, "serialization_format": "pickle"}
        return _Format(pyfunc, ["scikit-learn"], {"sklearn": flavor})
    return None
