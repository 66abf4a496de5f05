"""The kinds of training job. Each is a pure function from a description to manifests.

A candidate is one manifest that the launcher step may try, or the reason why there is none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trainpool.errors import listing
from trainpool.ir.pipeline import Json
from trainpool.runtime import variables
from trainpool.runtime.kubernetes.job import JOB_LABEL, MERGE, TASK_LABEL, WHEN, sizes
from trainpool.runtime.specs.task import Policy
from trainpool.targets.kubeflow.compiling.pod import Pod, slot

_NO_SIDECAR = {"sidecar.istio.io/inject": "false"}
# The cluster autoscaler and Karpenter would otherwise evict a pod to free its node.
NO_EVICTION = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
QUEUE = "kueue.x-k8s.io/queue-name"
_PORT = 29500
# Kubernetes' own grace period, and what the runtime needs after its ranks have ended.
_DEFAULT_GRACE_S, _MARGIN_S = 30, 10
# A finished job is removed after this, should its launcher step have been killed.
_KEPT_S = 600
# The exit code of a Job's pod whose launcher step is gone.
_ORPHANED = 75


@dataclass(frozen=True)
class Description:
    pod: Pod
    nprocs: list[int]
    # Of the primary's container, and of a worker's.
    resources: tuple[Json, Json]
    policy: Policy
    # Of the job itself.
    labels: Json
    annotations: Json
    runtime: str | None
    # Whether a parameter counts the workers.
    has_parameter: bool = False

    def size(self, name: str) -> object:
        """A value that follows from the number of replicas."""
        return slot(name) if self.has_parameter else sizes(self.replicas, self.policy)[name]

    @property
    def replicas(self) -> int:
        return len(self.nprocs)

    @property
    def grace_s(self) -> int:
        return math.ceil(self.policy.grace_period_s) + _MARGIN_S

    @property
    def deadline_s(self) -> int | None:
        """A last resort, well after the runtime's own: passing it deletes the logs."""
        policy = self.policy
        limit_s = policy.timeout_s and policy.timeout_s + policy.join_timeout_s + self.grace_s
        return math.ceil(limit_s) if limit_s else None


def _manifest(job: Description, version: str, kind: str, spec: Json) -> Json:
    metadata = {
        "name": slot("name"),
        "labels": {**job.labels, JOB_LABEL: slot("name"), TASK_LABEL: slot("task")},
        "annotations": job.annotations,
        "ownerReferences": [slot("owner")],
    }
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _pod_metadata(job: Description) -> Json:
    return {
        "labels": {**_NO_SIDECAR, **job.pod.labels, JOB_LABEL: slot("name")},
        "annotations": {**_NO_SIDECAR, **NO_EVICTION, **job.pod.annotations},
    }


def _secured(container: Json) -> Json:
    """The step's own context wins: KFP has put the install's rules above the task's in it."""
    context = {**container.get("securityContext", {}), MERGE: slot("security")}
    return {**container, "securityContext": context}


def _container(job: Description, orphan_code: int, *env: Json) -> Json:
    own = {"name": variables.ORPHAN_CODE, "value": str(orphan_code)}
    container = _secured(job.pod.container)
    container["env"] = [*container["env"], own, *env, slot("env")]
    container["volumeMounts"] = [*container["volumeMounts"], slot("workspace_mount")]
    return container


def _pod_spec(job: Description) -> Json:
    spec = {"serviceAccountName": slot("account"), **job.pod.spec}
    spec["volumes"] = [*spec["volumes"], slot("workspace")]
    spec["imagePullSecrets"] = [*spec.get("imagePullSecrets", []), slot("pull_secrets")]
    spec["securityContext"] = slot("pod_security")
    if "initContainers" in spec:
        spec["initContainers"] = list(map(_secured, spec["initContainers"]))
    return {**spec, "terminationGracePeriodSeconds": job.grace_s}


def _template(job: Description, container: Json, **spec: object) -> Json:
    claims = [{"name": claim["name"]} for claim in job.pod.spec.get("resourceClaims", [])]
    container = {**container, "resources": {**container["resources"], "claims": claims}}
    return {
        "metadata": _pod_metadata(job),
        "spec": {**_pod_spec(job), "containers": [container], **spec},
    }


def _candidate(
    title: str, manifest: Json, container: str, lacks: list[str], **more: object
) -> Json:
    plural = f"{manifest['kind'].lower()}s"
    base = {"title": title, "version": manifest["apiVersion"], "plural": plural}
    if lacks:
        return {**base, "refusal": f"it cannot express {listing(lacks)}"}
    return {**base, "manifest": manifest, "container": container, "pod_label": JOB_LABEL, **more}


def _unequal(job: Description) -> list[str]:
    return ["a worker_pool with other hardware"] if job.resources[0] != job.resources[1] else []


def _own_runtime(job: Description) -> list[str]:
    return ["kubeflow.runtime"] if job.runtime else []


def indexed_job(job: Description) -> list[Json]:
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    container = _container(
        job,
        _ORPHANED,
        {"name": "PET_NNODES", "value": job.size("nnodes")},
        {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": index}}},
        {"name": "PET_MASTER_ADDR", "value": slot("primary")},
        {"name": "PET_MASTER_PORT", "value": str(_PORT)},
    )
    container = {**container, "name": "node", "resources": job.resources[0]}
    spec = {
        "completionMode": "Indexed",
        "completions": job.size("replicas"),
        "parallelism": job.size("replicas"),
        "backoffLimit": job.size("failures"),
        "activeDeadlineSeconds": job.deadline_s,
        "podFailurePolicy": {
            "rules": [
                {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [_ORPHANED]}}
            ]
        },
        "ttlSecondsAfterFinished": _KEPT_S,
        "template": _template(job, container, restartPolicy="Never", subdomain=slot("name")),
    }
    selector = {JOB_LABEL: slot("name")}
    service = {
        "metadata": {"name": slot("name"), "labels": selector, "ownerReferences": [slot("owner")]},
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector},
    }
    lacks = _unequal(job) + _own_runtime(job)
    manifest = _manifest(job, "batch/v1", "Job", spec)
    return [_candidate("Job", manifest, "node", lacks, service=service)]


def pytorch_job(job: Description) -> list[Json]:
    restarts = job.policy.max_restarts
    container = {**_container(job, int(not restarts)), "name": "pytorch"}
    roles = zip(("Master", "Worker"), (1, job.size("workers")), job.resources, strict=True)
    spec = {
        "nprocPerNode": str(job.nprocs[0]),
        "runPolicy": {
            # The job counts as done once its master is, while workers may still be uploading.
            "cleanPodPolicy": "None",
            "backoffLimit": job.size("failures"),
            "activeDeadlineSeconds": job.deadline_s,
        },
        "pytorchReplicaSpecs": {
            role: {
                **({} if isinstance(count, int) else {WHEN: "workers"}),
                "replicas": count,
                "restartPolicy": "OnFailure" if restarts else "Never",
                "template": _template(job, {**container, "resources": resources}),
            }
            for role, count, resources in roles
            if count
        },
    }
    manifest = _manifest(job, "kubeflow.org/v1", "PyTorchJob", spec)
    insecure = "the operator's own init container" if job.replicas > 1 else ""
    # The operator adds this init container to each worker, from an image of its own choice.
    more = {"insecure": insecure, "adds": "init-pytorch"}
    return [_candidate("PyTorchJob", manifest, "pytorch", _own_runtime(job), **more)]


# The first version of Trainer that takes each field of a pod or its container.
_TRAINER_SINCE = {
    **dict.fromkeys(("image", "command", "env", "volumeMounts", "volumes"), "2.0"),
    **dict.fromkeys(("nodeSelector", "tolerations", "serviceAccountName"), "2.0"),
    **dict.fromkeys(("labels", "annotations", "affinity", "imagePullSecrets"), "2.1"),
    "securityContext": "2.2",
    "terminationGracePeriodSeconds": "2.3",
    "grace_period": "2.3",
}


def train_jobs(job: Description) -> list[Json]:
    """One apiVersion has had several schemas. A dry run tells which the cluster has.

    Kueue writes a TrainJob back without the fields of 2.3, and its JobSet then refuses to start.
    """
    newest, *older = (_train_job(job, version) for version in ("2.3", "2.2", "2.1", "2.0"))
    if not job.labels.get(QUEUE):
        return [{**newest, "if_queued": "Kueue takes it, and would drop its grace period"}, *older]
    older[0]["title"] += " or 2.3"
    if "refusal" in older[0] and "manifest" in newest:
        older[0]["refusal"] += " in a queue"
    return older


def _train_job(job: Description, version: str) -> Json:
    def has(key: str) -> bool:
        return _TRAINER_SINCE.get(key, "9") <= version

    wanted = [*job.pod.spec, *job.pod.container]
    wanted += [key for key in ("labels", "annotations") if getattr(job.pod, key)]
    if job.policy.grace_period_s > _DEFAULT_GRACE_S:
        wanted.append("grace_period")
    # Pods that exit with an error are started again, whatever the manifest says.
    container = _container(job, 0)
    trainer = {key: container.pop(key) for key in ("image", "command", "env")}
    pod = {key: value for key, value in _pod_spec(job).items() if has(key)}
    if not has("securityContext"):
        del container["securityContext"]
    pod["containers"] = [{"name": "node", **container}]
    spec: Json = {
        "runtimeRef": {"name": job.runtime or "torch-distributed"},
        "trainer": {
            **trainer,
            "numNodes": job.size("replicas"),
            "numProcPerNode": job.nprocs[0],
            "resourcesPerNode": job.resources[0] or None,
        },
    }
    template, warnings = {"metadata": _pod_metadata(job), "spec": pod}, []
    if version == "2.0":
        spec["podSpecOverrides"] = [{"targetJobs": [{"name": "node"}], **pod}]
        warnings = ["Trainer 2.0 cannot turn the Istio sidecar off. Do that in its runtime."]
    elif version == "2.1":
        spec["podTemplateOverrides"] = [{"targetJobs": [{"name": "node"}], **template}]
    else:
        jobs = [{"name": "node", "template": {"spec": {"template": template}}}]
        patch = {"trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}
        spec["runtimePatches"] = [{"manager": "trainpool.invalid/launcher", **patch}]
        spec["activeDeadlineSeconds"] = job.deadline_s
    return _candidate(
        f"TrainJob of Trainer {version}",
        _manifest(job, "trainer.kubeflow.org/v1alpha1", "TrainJob", spec),
        "node",
        _unequal(job) + [key for key in wanted if not has(key)],
        pod_label="jobset.sigs.k8s.io/jobset-name",
        warnings=warnings,
        insecure="" if has("securityContext") else "the container of its runtime",
    )


def for_restricted_namespaces(candidate: Json, has_alternative: bool) -> Json:
    """Say what to do where Pod Security refuses a container that only an administrator can set."""
    rest = {key: value for key, value in candidate.items() if key != "insecure"}
    if not candidate.get("insecure"):
        return rest
    problem = f"Pod Security here needs a security context on {candidate['insecure']}"
    warning = f"{problem}. Its pods are refused unless an administrator has set one."
    warnings = [*candidate.get("warnings", []), warning]
    instead = {"refusal": problem} if has_alternative else {"warnings": warnings}
    return {**rest, "if_restricted": instead}


# In the order in which `kind: auto` tries them.
KINDS: dict[str, Callable[[Description], list[Json]]] = {
    "trainjob": train_jobs,
    "pytorchjob": pytorch_job,
    "job": indexed_job,
}
