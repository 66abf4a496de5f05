"""One pipeline and one set of assertions, for every target."""

from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.contract.checks")

from tests.contract.checks import TEXT, block, check  # noqa: E402

PIPELINE = str(Path(__file__).with_name("pipeline.py"))
__all__ = ["PIPELINE", "TEXT", "block", "check"]
