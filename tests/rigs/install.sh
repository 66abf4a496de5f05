#!/bin/sh
# Installs, inside the clone, the servers that the tests start. Without micromamba it does nothing.
set -eu
command -v micromamba > /dev/null || exit 0
export MAMBA_ROOT_PREFIX="$PWD/build/mamba" MAMBA_REGISTER_ENVS=false
[ -x .venv/kubernetes/bin/kube-apiserver ] || micromamba create --yes --quiet \
    --prefix "$PWD/.venv/kubernetes" --channel conda-forge kubernetes-server=1.34.3 etcd=3.4.16
[ -x .venv/seaweedfs/bin/weed ] || micromamba create --yes --quiet \
    --prefix "$PWD/.venv/seaweedfs" --channel conda-forge seaweedfs=4.18
[ -x /usr/sbin/sshd ] || [ -x .venv/openssh/bin/sshd ] || micromamba create --yes --quiet \
    --prefix "$PWD/.venv/openssh" --channel conda-forge openssh
