"""Fetch and load a base model."""

from __future__ import annotations

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from ...training.recipe import BadInput
from ..data import remote_files

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx")
# What a model has for serving, and for passing it on, besides weights and their config.
SERVING = (
    *("*processor_config.json", "chat_template.json", "tekken.json", "*.model", "*.tiktoken"),
    *("vocab.*", "merges.txt", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*"),
    *(f"{kind}_*.py" for kind in ("configuration", "modeling", "tokenization", "*processing")),
)


def fetch(name: str, revision: str, scratch: str, weights: bool = True) -> str:
    """Returns a folder on this machine."""
    is_folder = os.path.isdir(os.path.expanduser(name))
    if revision and (is_folder or remote_files.is_remote(name)):
        raise BadInput("revision: only a model on the Hub has one. Leave it empty.")
    if remote_files.is_remote(name):
        return remote_files.download(
            name, scratch, "base_model", lambda file: weights or not file.endswith(_WEIGHTS)
        )
    if is_folder:
        return os.path.abspath(os.path.expanduser(name))
    import huggingface_hub

    def download(*patterns: str, ignored: Any = ("*/*", "consolidated*")) -> str:
        # Repositories often hold the same weights in several formats.
        options: Any = {"allow_patterns": patterns, "ignore_patterns": ignored}
        return str(huggingface_hub.snapshot_download(name, revision=revision or None, **options))

    try:
        # With the config, since the Hub's client complains if nothing matches.
        download("config.json", "additional_chat_templates/*.jinja", ignored=None)
        small = "*.json", "*.txt", "*.jinja", *SERVING
        folder = download(*small, "*.safetensors") if weights else download(*small)
        is_whole = not weights or any(Path(folder).glob("*.safetensors"))
        return folder if is_whole else download("pytorch_model*.bin")
    except Exception as error:  # Its errors come from several libraries, with no common base.
        said = str(error).strip().partition("\n")[0][:200]
        raise BadInput(
            f"base_model: {name} is no folder here, and the Hub did not give it: {said} Check the "
            "name. A gated or private model needs HF_TOKEN in secret_env."
        ) from None


def weight_files(folder: str) -> list[Path]:
    return sorted([*Path(folder).glob("*.safetensors")] or Path(folder).glob("pytorch_model*.bin"))


def digest(folder: str) -> str:
    """Of the weights, which is the same from the Hub and from a copy."""
    whole = hashlib.sha256()
    for path in weight_files(folder):
        # The Hub's cache names a large file by its SHA-256. With Xet, that is a link in turn.
        known = path.readlink().name if path.is_symlink() else ""
        if not re.fullmatch("[0-9a-f]{64}", known):
            own = hashlib.sha256()
            with path.open("rb") as file:
                while block := file.read(1 << 24):
                    own.update(block)
            known = own.hexdigest()
            print(f"read {path.name}", flush=True)
        whole.update(known.encode())
    return whole.hexdigest()


def load_tokenizer(folder: str) -> Any:
    tokenizer = load("AutoTokenizer", folder)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise BadInput("base_model: its tokenizer is empty. Save the tokenizer with the model.")
    return tokenizer


def limits(folder: str) -> tuple[int, int]:
    """How many tokens a row may have, and how many different ones there are."""
    config = load("AutoConfig", folder).get_text_config()
    names = "max_position_embeddings", "max_seq_len"
    # Some say -1 for no limit.
    most = max(0, *(getattr(config, name, None) or 0 for name in names))
    return most or 10**9, getattr(config, "vocab_size", None) or 10**9


def generation(folder: str) -> dict[str, Any]:
    """The settings with which it generates. `eos_token_id` is a list."""
    import transformers

    if Path(folder, "generation_config.json").exists():
        load("GenerationConfig", folder)
        found = json.loads(Path(folder, "generation_config.json").read_bytes())
    else:
        config = load("AutoConfig", folder)
        found = transformers.GenerationConfig.from_model_config(config).to_diff_dict()
    found.pop("_from_model_config", None)
    stops = found.get("eos_token_id")
    return {**found, "eos_token_id": [stops] if isinstance(stops, int) else stops or []}


def load(kind: str, folder: str, **options: Any) -> Any:
    # It takes seconds, which a mistake in the data need not wait for.
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(
            folder, trust_remote_code=False, **options
        )
    except (OSError, ValueError) as error:
        said = str(error).strip().partition("\n")[0][:300]
        raise BadInput(f"base_model: transformers cannot load it: {said}") from None
