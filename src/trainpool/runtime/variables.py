"""The environment variables through which an image or a local run steers the runtime."""

import os
import re
from collections.abc import Mapping

from .errors import Problem

# Do not run KFP's pip install; check that the listed packages are present instead.
SKIP_INSTALL = "TRAINPOOL_SKIP_INSTALL"
# Seconds of silence after which another machine counts as lost.
PEER_TIMEOUT = "TRAINPOOL_PEER_TIMEOUT"
# Where ranks keep checkpoints.
CHECKPOINT_DIR = "TRAINPOOL_CHECKPOINT_DIR"
# The file to which a rank appends its progress.
METRICS_LOG = "TRAINPOOL_METRICS_LOG"
# How many ranks use each GPU, where a local run has too few.
RANKS_PER_GPU = "TRAINPOOL_RANKS_PER_GPU"

# Everything below is between trainpool's own processes, and is kept from the ranks.
PRIVATE = "_TRAINPOOL_"
# Standard input stays open as long as the parent lives.
LIFELINE = PRIVATE + "LIFELINE"
# "INDEX HOST:PORT" of a replica that trainpool itself started.
REPLICA = PRIVATE + "REPLICA"
# A folder for the verdict and one log per rank.
RECORD_DIR = PRIVATE + "RECORD_DIR"
# The folder of the local run. Its presence means that no platform is involved.
RUN_DIR = PRIVATE + "RUN_DIR"
# Tells a local run from an earlier one that had the same folder.
RUN_ID = PRIVATE + "RUN_ID"
# The same for a local run and its retries.
FIRST_RUN = PRIVATE + "FIRST_RUN"
# The folder of a script that has no source, on the user's own machine.
SCRIPT_HOME = PRIVATE + "SCRIPT_HOME"
# A JSON list of the credentials that a local run was given, which its replicas hide as well.
SECRETS = PRIVATE + "SECRETS"
# The folder that stands in for the /gcs mount in a local run.
GCS_ROOT = PRIVATE + "GCS_ROOT"
# A folder of packages that was copied to an ssh host.
LIBRARY = PRIVATE + "LIBRARY"
# For a training pod: its launcher step's address and token, the digest of the work that it will be
# sent, and the code to exit with when the launcher step is gone.
RELAY = PRIVATE + "RELAY"
TOKEN = PRIVATE + "TOKEN"
DIGEST = PRIVATE + "DIGEST"
ORPHAN_CODE = PRIVATE + "ORPHAN_CODE"

# Lets pip install into a Python that its system manages (PEP 668), as in newer PyTorch images.
PIP_OVERRIDE = "PIP_BREAK_SYSTEM_PACKAGES"
PIP_INSTALL = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r"]


def skips_install(env: Mapping[str, str]) -> bool:
    return env.get(SKIP_INSTALL, "") not in ("", "0")


def peer_timeout_s() -> float:
    try:
        return max(float(os.environ.get(PEER_TIMEOUT) or 30), 2.0)
    except ValueError:
        raise Problem(f"{PEER_TIMEOUT} must be a number of seconds.") from None


def set_for_each_rank(name: str) -> bool:
    """Whether a value that the user gives this variable would be replaced or cleared."""
    pattern = (
        r"(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|TF_CONFIG|CLUSTER_SPEC"
        rf"|(PET|TORCHELASTIC|TORCH_ELASTIC|_TRAINPOOL)_.*|{CHECKPOINT_DIR}|TRAINPOOL_REWRITE"
        rf"|{METRICS_LOG}"
    )
    return bool(re.fullmatch(pattern, name))
