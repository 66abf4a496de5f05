import gc
import sys

import pytest
from kfp import local


def pytest_collection_finish():
    """Trainings in this process are tiny, so nearly all their time would be overhead."""
    if torch := sys.modules.get("torch"):
        # It was imported before OMP_NUM_THREADS was set, and its threads spin on a busy machine.
        torch.set_num_threads(1)
    # Each training collects garbage, and would go through all of torch's and transformers' objects.
    gc.collect()
    gc.freeze()


@pytest.fixture
def stock(monkeypatch):
    from kfp.local import config

    monkeypatch.setattr(config.LocalExecutionConfig, "instance", None)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    local.init(local.SubprocessRunner(use_venv=False))


@pytest.fixture(scope="session")
def chat_model():
    """The folder of a real chat model, without its weights."""
    from trainpool.components.llm.model import pretrained

    return pretrained.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", "", "", weights=False)


@pytest.fixture(scope="session")
def loaded_tokenizer(chat_model):
    from trainpool.components.llm.model import pretrained

    return pretrained.load_tokenizer(chat_model)


@pytest.fixture
def tokenizer(loaded_tokenizer):
    """A test may give it another template."""
    template = loaded_tokenizer.chat_template
    yield loaded_tokenizer
    loaded_tokenizer.chat_template = template
