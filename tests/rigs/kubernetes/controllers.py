"""Stand-ins for Kubeflow Trainer, which is not packaged, and for the older training operator."""

from tests.rigs.kubernetes.manifests import TRAINER

_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def _owned(name, owner, version, kind):
    reference = {"apiVersion": version, "kind": kind, "controller": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return {"name": name, "ownerReferences": [reference]}


def _variables(**values):
    return [{"name": f"PET_{name}", "value": str(value)} for name, value in values.items()]


def _service(namespace, metadata, selector):
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    namespace.create("services", {"metadata": metadata, "spec": spec})


def pod_patch(spec):
    if "podSpecOverrides" in spec:
        return {"spec": {k: v for k, v in spec["podSpecOverrides"][0].items() if k != "targetJobs"}}
    if "podTemplateOverrides" in spec:
        return spec["podTemplateOverrides"][0]
    (job,) = spec["runtimePatches"][0]["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
    return job["template"]["spec"]["template"]


def train_job(namespace, job):
    """It skips the JobSet, and makes the Job and Service that one would make."""
    name, trainer, patch = job["metadata"]["name"], job["spec"]["trainer"], pod_patch(job["spec"])
    assert job["spec"]["runtimeRef"]["name"] == "torch-distributed"
    assert not any(entry["name"].startswith("PET_") for entry in trainer["env"])
    assert len(f"{name}-node-0-999-xxxxx") <= 63
    (container,) = patch["spec"]["containers"]
    assert container["name"] == "node" and "env" not in container
    env = _variables(
        NNODES=trainer["numNodes"], MASTER_ADDR=f"{name}-node-0-0.{name}", MASTER_PORT=29500
    )
    env.append({"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": _INDEX}}})
    container = {
        **container,
        "image": trainer["image"],
        "command": trainer["command"],
        "env": trainer["env"] + env,
        "resources": trainer.get("resourcesPerNode", {}),
    }
    selector, metadata = {"jobset.sigs.k8s.io/jobset-name": name}, patch.get("metadata", {})
    spec = {
        **patch["spec"],
        "containers": [container],
        "subdomain": name,
        "restartPolicy": "OnFailure",
    }
    template = {
        "metadata": {**metadata, "labels": {**metadata.get("labels", {}), **selector}},
        "spec": spec,
    }
    count = dict.fromkeys(("completions", "parallelism"), trainer["numNodes"])
    made = {
        "metadata": _owned(f"{name}-node-0", job, TRAINER, "TrainJob"),
        "spec": {"completionMode": "Indexed", "template": template, **count},
    }
    namespace.create("jobs", made, "batch/v1")
    _service(namespace, _owned(name, job, TRAINER, "TrainJob"), selector)


def refuses_change(namespace, created, job):
    """JobSet's webhook, when Trainer updates the JobSet that it made of the suspended job."""
    if job["kind"] != "TrainJob" or pod_patch(created["spec"]) == pod_patch(job["spec"]):
        return False
    name = job["metadata"]["name"]
    message = (
        'TrainJob resources reconciliation failed: admission webhook "vjobset.kb.io" denied the '
        "request: spec.replicatedJobs: Invalid value: field is immutable"
    )
    event = {"type": "Warning", "reason": "TrainJobResourcesCreationFailed", "message": message}
    event["involvedObject"] = {"kind": "TrainJob", "name": name, "namespace": namespace.name}
    namespace.create("events", {"metadata": {"name": name}, **event})
    return True


def pytorch_job(namespace, job):
    name, roles = job["metadata"]["name"], job["spec"]["pytorchReplicaSpecs"]
    seats = [(role, index) for role in sorted(roles) for index in range(roles[role]["replicas"])]
    assert seats[0] == ("Master", 0) and ("Master", 1) not in seats
    for rank, (role, index) in enumerate(seats):
        template = roles[role]["template"]
        (container,) = template["spec"]["containers"]
        assert container["name"] == "pytorch"
        env = _variables(
            NNODES=len(seats), NODE_RANK=rank, MASTER_ADDR=f"{name}-master-0", MASTER_PORT=23456
        )
        own = {"job-name": name, "replica-type": role.lower(), "replica-index": str(index)}
        own = {f"training.kubeflow.org/{key}": value for key, value in own.items()}
        metadata = _owned(f"{name}-{role.lower()}-{index}", job, "kubeflow.org/v1", "PyTorchJob")
        labels = {**template["metadata"]["labels"], **own}
        spec = {**template["spec"], "restartPolicy": roles[role]["restartPolicy"]}
        spec["containers"] = [{**container, "env": container["env"] + env}]
        if role == "Worker":
            waiting = {"name": "init-pytorch", "image": "alpine:3.10"}
            spec["initContainers"] = [*spec.get("initContainers", []), waiting]
        pod = {"metadata": {**template["metadata"], **metadata, "labels": labels}, "spec": spec}
        namespace.create("pods", pod)
        _service(namespace, metadata, own)


def is_suspended(job):
    return bool(job["spec"].get("runPolicy", job["spec"]).get("suspend"))


def _suspend_train_job(namespace, job):
    """JobSet hands the field on, and the real Job controller deletes or makes the pods."""
    change = {"spec": {"suspend": is_suspended(job)}}
    return namespace.call("PATCH", f"jobs/{job['metadata']['name']}-node-0", change, "batch/v1").ok


def _suspend_pytorch_job(namespace, job):
    """False while old pods still have the names that the new ones need."""
    name = job["metadata"]["name"]
    names = [found["metadata"]["name"] for found in namespace.list("pods")]
    own = [found for found in names if found.startswith(name)]
    if is_suspended(job):
        for path in (f"{kind}/{each}" for each in own for kind in ("pods", "services")):
            namespace.call("DELETE", path)
    elif not own:
        pytorch_job(namespace, job)
    return is_suspended(job) or not own


CONTROLLERS = {("trainjobs", TRAINER): train_job, ("pytorchjobs", "kubeflow.org/v1"): pytorch_job}
SUSPENSIONS = dict(zip(CONTROLLERS, (_suspend_train_job, _suspend_pytorch_job), strict=True))
