"""What is installed in the test cluster: Kubeflow's own manifests where they are at hand.

Without them, its kinds have no schemas and its accounts have roles written here.
"""

import os
from pathlib import Path

import pytest
import yaml

from tests.rigs.processes import ROOT

UPSTREAM = Path(os.environ.get("TRAINPOOL_TEST_CRDS", ROOT.parent / "shared" / "kubeflow-crds"))
RBAC = "rbac.authorization.k8s.io/v1"
TRAINER, OPERATOR = "trainer.kubeflow.org/v1alpha1", "kubeflow.org/v1"
ARGO, KUEUE = "argoproj.io/v1alpha1", "kueue.x-k8s.io/v1beta2"
_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def require_upstream():
    """Under CI too: no clean clone can install them."""
    if not UPSTREAM.is_dir():
        pytest.skip("needs Kubeflow's manifests in $TRAINPOOL_TEST_CRDS: see CONTRIBUTING.md")


def _documents(*names):
    texts = [(UPSTREAM / f"{name}.yaml").read_text() for name in names]
    return [found for text in texts for found in yaml.load_all(text, yaml.CSafeLoader) if found]


def without_schema(api, kind):
    (group, version), plural = api.split("/"), f"{kind.lower()}s"
    served = {"name": version, "served": True, "storage": True}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    spec["versions"] = [{**served, "schema": {"openAPIV3Schema": _ANYTHING}}]
    return {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}


def train_job_kind(version):
    if version == "2.3.0" and not UPSTREAM.is_dir():
        return without_schema(TRAINER, "TrainJob")
    require_upstream()
    return _documents(f"trainer-v{version}/trainjobs")[0]


def pytorch_job_kind():
    if not UPSTREAM.is_dir():
        return without_schema(OPERATOR, "PyTorchJob")
    return _documents("pytorchjobs-v1.9.4")[0]


def _role(kind, name, *resources):
    rule = {"apiGroups": ["*"], "verbs": ["*"], "resources": list(resources)}
    return {"kind": kind, "metadata": {"name": name}, "rules": [rule]}


_BOTH_MAY = ("pods", "pods/log", "services", "jobs", "pytorchjobs", "workflows")


def cluster_roles():
    """Among them `kubeflow-edit`, that of a profile's account."""
    if not UPSTREAM.is_dir():
        return [_role("ClusterRole", "kubeflow-edit", *_BOTH_MAY, "trainjobs", "secrets", "events")]
    # KFP adds this right through a role that is not among the files.
    reader = _role("ClusterRole", "workflows", "workflows")
    reader["metadata"]["labels"] = {
        "rbac.authorization.kubeflow.org/aggregate-to-kubeflow-edit": "true"
    }
    return [
        reader,
        *_documents("kubeflow-cluster-roles", "training-roles-v1.9.4", "trainer-v2.3.0/roles"),
    ]


def runner_role():
    """That of a standalone install's account."""
    if not UPSTREAM.is_dir():
        return _role("Role", "pipeline-runner", *_BOTH_MAY)
    return _documents("pipeline-runner-role")[0]
