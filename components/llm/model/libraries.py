"""Set the libraries up for a training."""

from __future__ import annotations

import contextlib
import importlib
import logging
import sys
from typing import Any

import torch
import transformers
from transformers.integrations import sdpa_attention


def set_up() -> None:
    # KFP's executor turns on INFO for every library, and these would log each request.
    for library in ("httpx", "httpx2"):
        logging.getLogger(library).setLevel(logging.WARNING)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # It would build a plan for each new shape, at about a second each.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if torch.cuda.is_available():
        # With fewer heads of keys, float32 and older GPUs have only the quadratic kernel.
        vars(sdpa_attention)["use_gqa_in_sdpa"] = lambda *_, **__: False
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    import_without_kernels("bitsandbytes")


def import_without_kernels(name: str) -> None:
    """peft imports bitsandbytes, which on some CPUs runs native code from the Hub."""
    modules: dict[str, Any] = sys.modules
    before = modules.pop("kernels", None)
    modules["kernels"] = None
    try:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    finally:
        del modules["kernels"]
        if before:
            modules["kernels"] = before
