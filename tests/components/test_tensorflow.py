"""Run by `make test-tensorflow`, in an environment that has TensorFlow and no torch."""

import os
from pathlib import Path

import pytest

from tests.rigs.processes import Started

TRAINPOOL = os.environ.get("TRAINPOOL_TEST_TENSORFLOW")
SCRIPT = Path(__file__).with_name("scripts") / "tensorflow_workers.py"


@pytest.mark.skipif(not TRAINPOOL, reason="`make test-tensorflow` runs this")
@pytest.mark.parametrize("replicas", [1, 2])
def test_multi_worker_mirrored_strategy(replicas):
    done = Started([TRAINPOOL, "launch", "--launcher", "direct", "--replicas", replicas, SCRIPT])
    # Five steps of gradient descent on a mean of squares of 1 to 8, which is 25.5.
    slope = 3 * (1 - (1 - 0.01 * 2 * 25.5) ** 5)
    assert done.ends_with(0).stdout.count(f"workers {replicas} slope {slope:.4f}") == replicas
