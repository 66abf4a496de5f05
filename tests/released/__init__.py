"""What releases wrote, in one folder for each format version.

Version 1 is commit 7581ac3, and version 2 of the compiled pipeline is commit 6732eb6.
"""

import gzip
import shutil
from pathlib import Path

# What `released` in a folder's pipeline.py returns with its config.yaml.
OUTPUT = {"result": 6, "mode": "$fast"}


def copy_here(version="v1"):
    shutil.copytree(Path(__file__).with_name(version), ".", dirs_exist_ok=True)
    for packed in Path().glob("*.yaml.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
