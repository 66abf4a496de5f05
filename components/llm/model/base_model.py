"""The base model: whether it can be trained, and its weights, whole or a part at a time."""

from __future__ import annotations

import copy
import functools
import gc
import logging
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import transformers

from ...training.parallel import blocks
from ...training.recipe import BadInput
from . import pretrained

CAUSAL = "AutoModelForCausalLM"
# The parts of a model that text does not pass through.
_NOT_TEXT = r"(.*\.)?[a-z_]*(vision|visual|audio|image|speech|multi_modal|vqmodel)[a-z_]*\..*"
# transformers lists these as causal, and they cannot learn from one sequence of text.
_REFUSED = ("cpmant", "xlnet")
_SMALL, PART_BYTES = 16 << 20, 2 << 30


class Base:
    def __init__(self, folder: str, kind: str = CAUSAL, **settings: Any) -> None:
        """`settings` change the model's config. Only the config is read here."""
        self.folder, self.kind, self.settings = folder, kind, settings
        self.config = pretrained.load("AutoConfig", folder, **settings)
        # The weights that its files lack, which start at random.
        self.missing: set[str] = set()
        # For a head of another size, the rows of the base's own with which it starts.
        self.kept_rows: list[int] = []

    @property
    def is_quantized(self) -> bool:
        return bool(getattr(self.config, "quantization_config", None))

    @functools.cached_property
    def outline(self) -> Any:
        """The model with no weights. One that cannot be trained is refused here."""
        config, why = self.config, ""
        if self.kind == CAUSAL:
            is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
            is_encoder |= config.model_type == "bert-generation"
            if getattr(config, "is_encoder_decoder", False):
                why = "it has an encoder and a decoder"
            elif is_encoder and not getattr(config, "is_decoder", False):
                why = "it is an encoder, which finetune_classifier can train"
            elif config.model_type in _REFUSED or config.model_type.endswith("_assistant"):
                why = "it does not predict the next token from text alone"
        try:
            if not why:
                with torch.device("meta"):
                    return getattr(transformers, self.kind).from_config(copy.deepcopy(config))
        except ImportError as error:
            said = " ".join(str(error).split())[:200]
            raise BadInput(
                f"base_model: a model of type {config.model_type} needs a package. Add it with "
                f"`requirements` in the config. {said}"
            ) from None
        except ValueError as error:
            why = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise BadInput(
            f"base_model: a model of type {config.model_type} cannot be trained here: {why}. "
            "Name another model."
        )

    def load(self, dtype: Any, **options: Any) -> Any:
        model, found = pretrained.load(
            self.kind,
            self.folder,
            dtype=dtype,
            # Those would be code from the Hub, and other arithmetic than was tested.
            use_kernels=False,
            ignore_mismatched_sizes=self.kind != CAUSAL,
            output_loading_info=True,
            **self.settings,
            **options,
        )
        resized = {key if isinstance(key, str) else key[0] for key in found["mismatched_keys"]}
        self.missing |= {*found["missing_keys"], *resized}
        self._refuse_gaps(model)
        for name in resized if self.kept_rows else ():
            if not (new := tensors(model)[name]).is_meta:
                old = tensors(Base(self.folder, self.kind).part([name]))[name]
                new.data[: len(self.kept_rows)] = old.data[self.kept_rows]
        return model

    def _refuse_gaps(self, model: Any) -> None:
        gaps = self.missing
        if self.kind != CAUSAL:
            # BERT's pooler serves only the head.
            body = f"{model.base_model_prefix}."
            gaps = {name for name in gaps if name.startswith(body) and ".pooler." not in name}
        if gaps:
            raise BadInput(
                f"base_model: its files lack {len(gaps)} of its weights, or have them in another "
                f"size, such as {min(gaps)}. They would be random. Save the whole model again, or "
                "name another."
            )

    def parts(self, most_bytes: float) -> list[list[str]]:
        """The names of the weights, in groups. Blocks and tied weights are not divided."""
        model = self.outline
        together: dict[Any, list[Any]] = {}
        homes = {each: block for block in blocks(model) for each in block.parameters()}
        for name, tensor in tensors(model).items():
            together.setdefault(homes.get(tensor, tensor), []).append((name, tensor.nbytes))
        parts: list[list[str]] = []
        size = 0
        for named in together.values():
            own = sum(count for _, count in named)
            if not parts or size + own > most_bytes:
                parts, size = [*parts, []], 0
            parts[-1] += [name for name, _ in named]
            size += own
        return parts

    def part(self, names: Collection[str], dtype: Any = "auto") -> Any:
        """The model as its files have it, with all but these weights on the meta device."""
        wanted = set(names)
        places = {name: "cpu" if name in wanted else "meta" for name in tensors(self.outline)}
        # Both take the rest for offloaded.
        logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = self.load(dtype, device_map=places if "meta" in places.values() else "cpu")
        vars(model).pop("hf_device_map", None)
        return model

    def weights(self, say: Callable[[str], None]) -> Iterator[tuple[str, Any]]:
        """Each in turn, with a small part of the model in memory."""
        size = sum(each.nbytes for each in self.outline.parameters())
        parts = self.parts(min(max(size / 16, _SMALL), PART_BYTES))
        for number, names in enumerate(parts, 1):
            if size > PART_BYTES:
                say(f"loading part {number} of {len(parts)}")
            found = tensors(self.part(names))
            # Reference cycles would keep each part's weights, and its files mapped.
            gc.collect()
            yield from ((name, found.pop(name)) for name in names)


def tensors(model: Any) -> dict[str, Any]:
    """By the names that they have in the base model, with or without adapters on it."""
    named = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    return {re.sub(r"(\.token_adapter)?\.base_layer\.", ".", name): each for name, each in named}


def is_for_text(name: str) -> bool:
    return not re.fullmatch(_NOT_TEXT, name)
