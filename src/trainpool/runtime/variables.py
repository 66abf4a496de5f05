"""The environment variables through which an image or a local run steers the runtime."""

# Do not run KFP's pip install; check that the listed packages are present instead.
SKIP_INSTALL = "TRAINPOOL_SKIP_INSTALL"
# Seconds of silence after which another machine counts as lost.
PEER_TIMEOUT = "TRAINPOOL_PEER_TIMEOUT"
# Where ranks keep checkpoints.
CHECKPOINT_DIR = "TRAINPOOL_CHECKPOINT_DIR"

# Everything below is between trainpool's own processes, and is kept from the ranks.
PRIVATE = "_TRAINPOOL_"
# Standard input stays open as long as the parent lives.
LIFELINE = PRIVATE + "LIFELINE"
# "INDEX HOST:PORT" of a local replica.
REPLICA = PRIVATE + "REPLICA"
# A folder for the verdict and one log per rank.
RECORD_DIR = PRIVATE + "RECORD_DIR"
# The folder of the local run. Its presence means that no platform is involved.
RUN_DIR = PRIVATE + "RUN_DIR"
# The folder that stands in for the /gcs mount in a local run.
GCS_ROOT = PRIVATE + "GCS_ROOT"
