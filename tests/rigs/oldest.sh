#!/bin/sh
# The oldest versions that trainpool supports, each in an environment of its own under build/.
set -eu
# The package: Python 3.10 and kfp 2.17.
[ -d build/oldest ] || micromamba create --yes --quiet --prefix "$PWD/build/oldest" \
    --channel conda-forge python=3.10 pip "pytorch-cpu=2.4"
build/oldest/bin/pip install --quiet "kfp==2.17.*" "kfp-kubernetes==2.17.*" -e ".[torch,vertex]" \
    beautifulsoup4 gcp-storage-emulator google-cloud-pipeline-components hypothesis jsonschema psutil \
    pytest pytest-timeout pytest-xdist
build/oldest/bin/pytest -q --tb=short -n 2 -m "not slow" tests/cli tests/config tests/ir tests/planning \
    tests/compiler tests/orchestrator tests/runs tests/targets
build/oldest/bin/pytest -q --tb=short -n 2 tests/contract tests/components/test_digits.py -k "2x2 or two_by_two"

# The runtime and the bundled trainer: Python 3.9 and torch 2.4, as an image would have them.
[ -d build/oldest-image ] || micromamba create --yes --quiet --prefix "$PWD/build/oldest-image" \
    --channel conda-forge python=3.9 pip "pytorch-cpu=2.4"
build/oldest-image/bin/pip install --quiet --no-deps "kfp==2.17.*" packaging safetensors
TRAINPOOL_TEST_IMAGE="$PWD/build/oldest-image/bin" build/oldest/bin/pytest -q --tb=short -n 2 \
    tests/runtime/test_faults.py tests/components/test_digits.py -k "torchrun or vertex_commands"
