"""Turn a task's kfp-kubernetes settings into parts of a training pod."""

from dataclasses import dataclass, field
from typing import Any

from trainpool.errors import InputError
from trainpool.ir.pipeline import Json, Task
from trainpool.runtime.kubernetes.job import MERGE, SLOT
from trainpool.runtime.specs.task import HIDDEN

WORKSPACE = "/kfp-workspace"


def slot(name: str) -> Json:
    return {SLOT: name}


def shared_paths(task: Task) -> list[str]:
    """Where volumes that outlast a pod are mounted."""
    platform = (task.pipeline.platform or {}).get("platforms", {}).get("kubernetes", {})
    has_workspace = "workspace" in platform.get("pipelineConfig", {})
    claims = [mount["mountPath"] for mount in task.kubernetes.get("pvcMount", [])]
    return [*claims, WORKSPACE] if has_workspace else claims


@dataclass
class Pod:
    """Fields of a pod's spec, of its one container, and of its metadata."""

    spec: Json = field(default_factory=dict)
    container: Json = field(default_factory=dict)
    labels: Json = field(default_factory=dict)
    annotations: Json = field(default_factory=dict)

    def add(self, key: str, *items: Any) -> None:
        part = self.container if key in ("env", "volumeMounts") else self.spec
        part.setdefault(key, []).extend(items)

    def mount(self, path: str, source: Json, name: str = "", **options: Any) -> None:
        volumes = self.spec.get("volumes", [])
        # One claim is one volume, however often it is mounted.
        claims = (volume for volume in volumes if "persistentVolumeClaim" in volume)
        same = (claim["name"] for claim in claims if source.items() < claim.items())
        name = name or next(same, f"volume-{len(volumes)}")
        if all(volume["name"] != name for volume in volumes):
            self.add("volumes", {"name": name, **source})
        self.add("volumeMounts", {"name": name, "mountPath": path, **options})

    def has_mount(self, path: str) -> bool:
        return any(
            m["mountPath"].rstrip("/") == path for m in self.container.get("volumeMounts", [])
        )


def from_task(task: Task) -> Pod:
    """Also gives the task a hidden input for each value that only a run knows."""
    reader = _Reader(task)
    for key, value in sorted(task.kubernetes.items()):
        read = getattr(reader, f"read_{key}", None)
        if read is None:
            raise reader.refuse(f"trainpool cannot carry its {key} to training pods")
        for item in value if isinstance(value, list) else [value]:
            read(item)
    return reader.pod


def _only(item: Json, *keys: str) -> Json:
    return {key: item[key] for key in keys if key in item}


class _Reader:
    """One method for each field of kfp-kubernetes' executor config."""

    def __init__(self, task: Task) -> None:
        self.pod = Pod()
        self._task = task
        self._inputs: list[Json] = []

    def refuse(self, problem: str) -> InputError:
        return InputError(f"task {self._task.path}: {problem}. Remove that, or use one replica.")

    def _value(self, item: Json, key: str, plain: Any = None) -> Any:
        source = item.get(key)
        if source is None:
            return plain
        if "runtimeValue" in source and "{{$" not in str(source):
            return source["runtimeValue"]["constant"]
        if source not in self._inputs:
            self._inputs.append(source)
        name = f"{HIDDEN}pod-{self._inputs.index(source)}"
        source, definition = self._find(source)
        self._task.define(
            "input", "parameters", name, _only(definition, "parameterType", "isOptional")
        )
        self._task.bind("parameters", name, source)
        return slot(name)

    def _find(self, source: Json) -> tuple[Json, Json]:
        """The source as the task's own DAG knows it, and its definition."""
        task, pipeline = self._task, self._task.pipeline
        dag = task.parent.component if task.parent else pipeline.spec["root"]
        name = source.get("componentInputParameter")
        if output := source.get("taskOutputParameter"):
            producer, key = output["producerTask"], output["outputParameterKey"]
            if sibling := dag["dag"]["tasks"].get(producer):
                component = pipeline.spec["components"][sibling["componentRef"]["name"]]
                return source, component["outputDefinitions"]["parameters"][key]
            name = f"{producer}-{key}"
        if name is None:
            return source, {"parameterType": "STRING"}
        known = dag.get("inputDefinitions", {}).get("parameters", {})
        for candidate in (name, f"pipelinechannel--{name}"):
            if candidate in known:
                return {"componentInputParameter": candidate}, known[candidate]
        raise self.refuse(f"a Kubernetes setting takes {name}, which its DAG is not given")

    def _name(self, item: Json, kind: str) -> Any:
        return self._value(item, f"{kind}NameParameter", item.get(f"{kind}Name"))

    def _as_env(self, item: Json, kind: str) -> None:
        for pair in item.get("keyToEnv", []):
            source = {"name": self._name(item, kind), "key": pair[f"{kind}Key"]}
            reference = {f"{kind}KeyRef": {**source, **_only(item, "optional")}}
            self.pod.add("env", {"name": pair["envVar"], "valueFrom": reference})

    def read_secretAsEnv(self, item: Json) -> None:
        self._as_env(item, "secret")

    def read_configMapAsEnv(self, item: Json) -> None:
        self._as_env(item, "configMap")

    def read_fieldPathAsEnv(self, item: Json) -> None:
        source = {"fieldRef": _only(item, "fieldPath")}
        self.pod.add("env", {"name": item["name"], "valueFrom": source})

    def read_secretAsVolume(self, item: Json) -> None:
        source = {"secretName": self._name(item, "secret"), **_only(item, "optional")}
        self.pod.mount(item["mountPath"], {"secret": source})

    def read_configMapAsVolume(self, item: Json) -> None:
        source = {"name": self._name(item, "configMap"), **_only(item, "optional")}
        self.pod.mount(item["mountPath"], {"configMap": source})

    def read_pvcMount(self, item: Json) -> None:
        older = _only(item, "taskOutputParameter", "componentInputParameter") or None
        claim = self._value(
            {"pvcNameParameter": older, **item}, "pvcNameParameter", item.get("constant")
        )
        source = {"persistentVolumeClaim": {"claimName": claim}}
        self.pod.mount(item["mountPath"], source, **_only(item, "subPath"))

    def read_emptyDirMounts(self, item: Json) -> None:
        source = {"emptyDir": _only(item, "medium", "sizeLimit")}
        self.pod.mount(item["mountPath"], source, item["volumeName"])

    def read_enabledSharedMemory(self, item: Json) -> None:
        source = {"emptyDir": {"medium": "Memory", "sizeLimit": item.get("size")}}
        self.pod.mount("/dev/shm", source, item.get("volumeName", ""))

    def read_genericEphemeralVolume(self, item: Json) -> None:
        spec = {"resources": {"requests": {"storage": item["size"]}}, **_only(item, "accessModes")}
        if not item.get("defaultStorageClass"):
            spec["storageClassName"] = item.get("storageClassName", "")
        claim = {"volumeClaimTemplate": {"spec": spec, **_only(item, "metadata")}}
        self.pod.mount(item["mountPath"], {"ephemeral": claim}, item["volumeName"])

    def read_nodeSelector(self, item: Json) -> None:
        given = self._value(item, "nodeSelectorJson", {})
        more = {MERGE: given} if SLOT in given else given
        self.pod.spec["nodeSelector"] = {**item.get("labels", {}), **more}

    def read_tolerations(self, item: Json) -> None:
        plain = _only(item, "key", "operator", "value", "effect", "tolerationSeconds")
        given = self._value(item, "tolerationJson", plain)
        for toleration in given if isinstance(given, list) else [given]:
            seconds = {k: int(v) for k, v in _only(toleration, "tolerationSeconds").items()}
            self.pod.add("tolerations", {**toleration, **seconds})

    def read_nodeAffinity(self, item: Json) -> None:
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        preferred = "preferredDuringSchedulingIgnoredDuringExecution"
        term = _only(item, "matchExpressions", "matchFields")
        plain = (
            {preferred: [{"weight": item["weight"], "preference": term}]}
            if "weight" in item
            else {required: {"nodeSelectorTerms": [term]}}
        )
        given = self._value(item, "nodeAffinityJson", plain)
        affinity = self.pod.spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        if SLOT in given:
            if len(self._task.kubernetes["nodeAffinity"]) > 1:
                raise self.refuse("a node affinity from a parameter cannot be joined with others")
            affinity.update(given)
        if terms := given.get(required, {}).get("nodeSelectorTerms"):
            affinity.setdefault(required, {"nodeSelectorTerms": []})["nodeSelectorTerms"] += terms
        for wish in given.get(preferred, []):
            affinity.setdefault(preferred, []).append({**wish, "weight": int(wish["weight"])})

    def read_podMetadata(self, item: Json) -> None:
        self.pod.labels.update(item.get("labels", {}))
        self.pod.annotations.update(item.get("annotations", {}))

    def read_imagePullSecret(self, item: Json) -> None:
        self.pod.add("imagePullSecrets", {"name": self._name(item, "secret")})

    def read_imagePullPolicy(self, policy: str) -> None:
        self.pod.container["imagePullPolicy"] = policy

    def read_securityContext(self, item: Json) -> None:
        # Protobuf writes 64-bit integers as text.
        ids = {key: int(value) for key, value in _only(item, "runAsUser", "runAsGroup").items()}
        self.pod.container["securityContext"] = {**item, **ids}

    def read_initContainers(self, item: Json) -> None:
        mounts = [
            {"name": mount["volumeName"], "mountPath": mount["mountPath"]}
            for mount in item.get("volumeMounts", [])
        ]
        self.pod.add("initContainers", {**item, "volumeMounts": mounts})

    def read_podResourceClaims(self, item: Json) -> None:
        given = self._value(item, "resourceClaimJson", item)
        for claim in given if isinstance(given, list) else [given]:
            if "resourceClaimTemplateName" not in claim:
                raise self.refuse("a resource claim must be known when compiling")
            name = f"claim-{len(self.pod.spec.get('resourceClaims', []))}"
            self.pod.add(
                "resourceClaims", {"name": name, **_only(claim, "resourceClaimTemplateName")}
            )

    def read_activeDeadlineSeconds(self, _seconds: str) -> None:
        """It stays on the launcher step, whose end is the job's."""
