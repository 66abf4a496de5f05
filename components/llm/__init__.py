"""The fine-tuning code that travels inside `finetune`."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """The libraries' objects all last, and collecting among them would take a rank seconds."""
    usual = gc.get_threshold()
    # Not `gc.disable`, which the runtime's sampler switches from another thread.
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*usual)
