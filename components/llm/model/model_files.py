"""Write a whole model's files a shard at a time, with all else that its base has."""

from __future__ import annotations

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors
import transformers
from safetensors.torch import load_file, save_file

from . import pretrained
from .base_model import CAUSAL, Base, tensors


class Shards:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._files: list[Path] = []

    def add(self, model: Any) -> None:
        """Its weights that are not on the meta device, by the names that other programs expect."""
        state = {name: value for name, value in model.state_dict().items() if not value.is_meta}
        if model.can_generate():
            # transformers loads settings that it then refuses to save. The base's are copied.
            model.generation_config = transformers.GenerationConfig()
        self._dtype = model.dtype
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            model.save_pretrained(scratch, state_dict=state, max_shard_size="1000GB")
            for file in Path(scratch).iterdir():
                is_weights = file.suffix == ".safetensors"
                file.replace(self._new_file() if is_weights else self._folder / file.name)

    def finish(self, base: Base) -> None:
        if base.kind == CAUSAL and not base.is_quantized:
            self._add_the_rest(base)
        count = len(self._files)
        if count == 1:
            self._files[0].replace(self._folder / "model.safetensors")
            return
        files = [
            file.replace(self._folder / f"model-{number:05}-of-{count:05}.safetensors")
            for number, file in enumerate(self._files, 1)
        ]
        index = {
            "metadata": {"total_size": sum(file.stat().st_size for file in files)},
            "weight_map": {name: file.name for file in files for name in _names(file)},
        }
        (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))

    def _add_the_rest(self, base: Base) -> None:
        """Of some models, such as Qwen3.5, transformers loads only the part that is for text."""
        held = {file: _names(file) for file in Path(base.folder).glob("model*.safetensors")}
        theirs, ours = set().union(*held.values()), set().union(*map(_names, self._files))
        starts = [s for s in ("", "language_model.") if {s + name for name in ours} <= theirs]
        if not starts:
            return
        start = starts[0]
        for file in self._files if start else []:
            named = {start + name: value.clone() for name, value in load_file(file).items()}
            save_file(named, file, {"format": "pt"})
        # A tied weight may be in the base's files under its second name too.
        rest = theirs - {start + name for name in (*ours, *tensors(base.outline))}
        for file in sorted(held):
            if names := held[file] & rest:
                with safetensors.safe_open(file, "pt") as weights:
                    named = {name: weights.get_tensor(name) for name in names}
                    save_file(named, self._new_file(), {"format": "pt"})
        if type(base.outline.config) is not type(base.config):
            config = pretrained.load("AutoConfig", base.folder)
            config.dtype = config.get_text_config().dtype = self._dtype
            config.save_pretrained(self._folder)

    def _new_file(self) -> Path:
        self._files.append(self._folder / f"part-{len(self._files)}")
        return self._files[-1]


def add_serving_files(base: Base, folder: str, ends: tuple[int, ...]) -> None:
    """`ends` are the tokens that the model has learned to end an answer with."""
    for pattern in pretrained.SERVING:
        for file in Path(base.folder).glob(pattern):
            if file.is_file() and not Path(folder, file.name).exists():
                shutil.copyfile(file, Path(folder, file.name))
    if base.kind == CAUSAL:
        settings = pretrained.generation(base.folder)
        stops = list(dict.fromkeys([*settings["eos_token_id"], *ends]))
        settings["eos_token_id"] = stops if stops[1:] else next(iter(stops), None)
        Path(folder, "generation_config.json").write_text(json.dumps(settings, indent=2))


def _names(file: Path) -> set[str]:
    with safetensors.safe_open(file, "pt") as weights:
        return set(weights.keys())
