"""Stands in for the Workflow that KFP compiles a pipeline to, as Argo runs it.

The nodes follow KFP's argocompiler (dag.go, container.go), its driver and Argo's operator.
"""

import base64
import gzip
import json
import re
from dataclasses import dataclass
from datetime import datetime, timedelta

NAME = "pipeline-x7k2p"
START = datetime(2026, 1, 2, 3, 4, 5)
# As an outcome: the driver finds the task in the cache.
CACHED = "cached"
# What every task's output parameter is taken to be.
RESULT = 7
_GOING = ("Running", "Pending")


def _hash(text):
    value = 0x811C9DC5
    for byte in text.encode():
        value = (value ^ byte) * 0x01000193 % 2**32
    return value


def _combined(phases):
    phases = ["Running" if phase == "Pending" else phase for phase in phases]
    return next((p for p in ("Running", "Failed", "Error") if p in phases), "Succeeded")


def stamp(seconds):
    return f"{(START + timedelta(seconds=seconds)).isoformat()}Z"


def _as_go_writes(value):
    return json.loads(
        json.dumps(value), parse_float=lambda t: int(f) if (f := float(t)) % 1 == 0 else f
    )


@dataclass(frozen=True)
class _Scope:
    inputs: dict
    index: tuple = ()


@dataclass(frozen=True)
class Pod:
    """`key` is its task's or its driver's name, and in a loop such as `train[1]`."""

    key: str
    attempt: int
    node: dict


class Workflow:
    """With `retried`, every template has a retry strategy, as in the manifests of KFP 2.17."""

    def __init__(self, spec, parameters):
        self._spec = spec.get("pipeline_spec", spec)
        self._platform = spec.get("platform_spec", {}).get("platforms", {}).get("kubernetes", {})
        self._parameters, self._now = parameters, 0
        self.phase, self.nodes, self.pods = "Pending", {}, {}
        # By a task's key: what its launcher reports once it has succeeded.
        self._carried, self.results = {}, {}

    def advance(self, outcomes, retried=True):
        """`outcomes` gives a pod's phase and message by its key or name. Any other succeeds.

        A list has one for each attempt. A node keeps the times that it has.
        """
        self._outcomes, self._retried = outcomes, retried
        self._before, self.nodes, self.pods = self.nodes, {}, {}
        self.phase = self._add(None, NAME, "DAG", "entrypoint", self._entrypoint)

    def retry(self):
        """As GenerateRetryExecution. Returns the pods that are deleted."""
        for node in list(self.nodes.values()):
            if node["phase"] in ("Failed", "Error", "Omitted") and node["type"] == "DAG":
                node |= {"phase": "Running", "finishedAt": None}
            elif node["phase"] not in ("Succeeded", "Skipped"):
                del self.nodes[node["id"]]
        deleted = {name: pod for name, pod in self.pods.items() if pod.node["id"] not in self.nodes}
        self.phase, self.pods = "Running", {n: p for n, p in self.pods.items() if n not in deleted}
        # It files what it carries forward under the pod's name, where Argo does not look.
        self._carried = {name: dict(pod.node) for name, pod in self.pods.items()}
        return deleted

    def manifest(self, terminated, compressed=False):
        metadata = {"name": NAME, "namespace": "team", "creationTimestamp": stamp(0)}
        spec = {"entrypoint": "entrypoint"} | ({"activeDeadlineSeconds": 0} if terminated else {})
        status = {"phase": self.phase, "nodes": self.nodes | self._carried}
        if compressed:
            packed = gzip.compress(json.dumps(status.pop("nodes")).encode(), 1)
            status["compressedNodes"] = base64.b64encode(packed).decode()
        return json.dumps({"metadata": metadata, "spec": spec, "status": status})

    def task_details(self):
        """No message, no id of the node itself, and no state for one that was omitted."""
        states = {"Omitted": None, "Error": "FAILED"}
        details = [
            {
                "display_name": node["displayName"],
                "state": states.get(node["phase"], node["phase"].upper()),
                "start_time": node["startedAt"],
                "end_time": node["finishedAt"] or "0001-01-01T00:00:00Z",
                "child_tasks": [{"pod_name": child} for child in node["children"]],
            }
            for _, node in sorted(self.nodes.items())
        ]
        return [{key: value for key, value in each.items() if value} for each in details]

    def _time(self, node, key):
        self._now += 1
        return self._before.get(node["id"], {}).get(key) or stamp(self._now)

    def _node(self, boundary, shown, kind, template, phase="Running"):
        name = f"{boundary['name']}.{shown}" if boundary else shown
        node = {"id": NAME if name == NAME else f"{NAME}-{_hash(name)}", "name": name}
        node |= {"displayName": shown, "type": kind, "templateName": template, "children": []}
        node |= {"boundaryID": boundary["id"]} if boundary else {}
        self.nodes[node["id"]] = node | {"startedAt": self._time(node, "startedAt")}
        return self._set(self.nodes[node["id"]], phase)

    def _set(self, node, phase):
        node["phase"] = phase
        node["finishedAt"] = None if phase in _GOING else self._time(node, "finishedAt")
        return node

    def _add(self, boundary, shown, kind, template, run, attempts=1):
        parent = (self._retried or attempts > 1) and self._node(boundary, shown, "Retry", template)
        for attempt in range(attempts):
            node = self._node(boundary, f"{shown}({attempt})" if parent else shown, kind, template)
            if parent:
                parent["children"].append(node["id"])
            if boundary and not boundary["children"]:
                boundary["children"].append((parent or node)["id"])
            if (phase := run(node)) is None:
                # Argo is waiting before this attempt.
                del self.nodes[node["id"]]
                return "Running"
            self._set(node, phase)
        return self._set(parent, _combined([phase]))["phase"] if parent else phase

    def _outcome(self, name, scope):
        key = f"{name}[{'.'.join(map(str, scope.index))}]" if scope.index else name
        return key, self._outcomes.get(key, self._outcomes.get(name, ("Succeeded", "")))

    def _pod(self, boundary, shown, template, scope, name=None, outputs=None):
        key, outcome = self._outcome(name or shown, scope)
        outcomes = outcome if isinstance(outcome, list) else [outcome]
        attempts = iter(enumerate(outcomes))

        def run(node):
            attempt, (phase, node["message"]) = next(attempts)
            if phase:
                pod = f"{NAME}-{template}-{node['id'].rpartition('-')[2]}"
                self.pods[pod] = Pod(key, attempt, node)
            if phase in ("Succeeded", "Failed"):
                node["outputs"] = {"exitCode": str(int(phase == "Failed"))}
            if outputs and phase == "Succeeded":
                node["outputs"] = {"parameters": [{"name": n, "value": v} for n, v in outputs]}
            return phase

        return self._add(boundary, shown, "Pod", template, run, len(outcomes))

    def _driven(self, boundary, name, driver, template, run, scope, may_start, outputs=None):
        if may_start:
            phase = self._pod(boundary, f"{name}-driver", driver, scope, outputs=outputs)
        else:
            phase = self._node(boundary, f"{name}-driver", "Skipped", driver, "Omitted")["phase"]
        if phase == "Succeeded":
            return self._add(boundary, name, "DAG", template, run)
        if phase not in _GOING:
            self._node(boundary, name, "Skipped", template, "Omitted")
        return phase

    def _entrypoint(self, node):
        root = self._spec["root"]
        return self._sub_dag(node, "root", root, _Scope(_defaults(root) | self._parameters))

    def _sub_dag(self, boundary, name, component, scope, may_start=True):
        def run(node):
            tasks, phases = component["dag"]["tasks"], {}

            def phase_of(name):
                if name not in phases:
                    after = tasks[name].get("dependentTasks", [])
                    before = {phase_of(other) for other in after}
                    # A task has no node until those before it have ended.
                    if before & set(_GOING):
                        phases[name] = "Running"
                    elif "strategy" in tasks[name].get("triggerPolicy", {}):
                        phases[name] = self._exit_hook(node, after[0], name, tasks[name], scope)
                    else:
                        ready = before <= {"Succeeded"}
                        phases[name] = self._task(node, name, tasks[name], scope, ready)
                return phases[name]

            return _combined(list(map(phase_of, tasks)))

        return self._driven(boundary, name, "system-dag-driver", name, run, scope, may_start)

    def _exit_hook(self, boundary, handler, name, task, scope):
        def run(node):
            return _combined([self._task(node, name, task, scope, True)])

        return self._add(boundary, f"{handler}.onExit", "DAG", f"exit-hook-root-{name}", run)

    def _task(self, boundary, name, task, outer, may_start):
        component = self._spec["components"][task["componentRef"]["name"]]
        label, scope = component.get("executorLabel"), _Scope(_inputs(task, outer), outer.index)
        importer = label and "importer" in self._spec["deploymentSpec"]["executors"][label]
        if not may_start and (importer or "parameterIterator" in task):
            template = "system-importer" if importer else name
            return self._node(boundary, name, "Skipped", template, "Omitted")["phase"]
        if "parameterIterator" in task:
            return self._add(
                boundary, name, "DAG", name, lambda node: self._loop(node, task, component, scope)
            )
        if task.get("triggerPolicy") == {"condition": "false"}:
            phase = self._pod(boundary, f"{name}-driver", "system-dag-driver", scope)
            self._node(boundary, name, "Skipped", f"comp-{name}", "Skipped")
            return phase
        if "dag" in component:
            return self._sub_dag(boundary, name, component, scope, may_start)
        if importer:
            return self._pod(boundary, name, "system-importer", scope)
        own = self._platform.get("deploymentSpec", {}).get("executors", {}).get(label, {})
        counts = [len(own.get("podMetadata", {}).get(key, {})) for key in ("annotations", "labels")]
        stem = "metadata-{}-{}-".format(*counts) if any(counts) else ""
        if "retryPolicy" in task:
            stem += "retry-"
        defined = component.get("outputDefinitions", {}).get("parameters", {})
        self.results[self._outcome(name, scope)[0]] = dict.fromkeys(defined, RESULT)
        is_cached, impl = self._outcome(name, scope)[1] == CACHED, f"{stem}system-container-impl"

        def run(node):
            if is_cached:
                self._node(node, "executor", "Skipped", impl, "Skipped")
                return "Succeeded"
            return _combined([self._pod(node, "executor", impl, scope, name)])

        outputs = [
            ("pod-spec-patch", "" if is_cached else _pod_patch(name, component, scope)),
            ("cached-decision", json.dumps(is_cached)),
        ]
        driver, template = "system-container-driver", f"{stem}system-container-executor"
        return self._driven(boundary, name, driver, template, run, scope, may_start, outputs)

    def _loop(self, boundary, task, component, scope):
        iterator = task["parameterIterator"]
        source = iterator["items"]
        items = (
            json.loads(source["raw"]) if "raw" in source else scope.inputs[source["inputParameter"]]
        )

        def iteration(number, item):
            own = _Scope(scope.inputs | {iterator["itemInput"]: item}, (*scope.index, number))

            def run(node):
                return _combined([self._sub_dag(node, "iteration-item", component, own)])

            shown = f"iteration-iterations({number}:{number})"
            return self._add(boundary, shown, "DAG", "iteration", run)

        phase = self._pod(boundary, "iteration-driver", "system-dag-driver", scope)
        if phase != "Succeeded":
            return _combined([phase])
        group = self._node(boundary, "iteration-iterations", "TaskGroup", "iteration")
        items = items if isinstance(items, list) else [items]
        return self._set(group, _combined([iteration(*each) for each in enumerate(items)]))["phase"]


def _defaults(component):
    defined = component.get("inputDefinitions", {}).get("parameters", {})
    return {name: each["defaultValue"] for name, each in defined.items() if "defaultValue" in each}


def _inputs(task, scope):
    def value(bound):
        if "runtimeValue" in bound:
            return bound["runtimeValue"].get("constant")
        found = scope.inputs.get(bound.get("componentInputParameter"), RESULT)
        field = re.search(r'\["(.*)"\]', bound.get("parameterExpressionSelector", ""))
        return found[field[1]] if field else found

    return {name: value(b) for name, b in task.get("inputs", {}).get("parameters", {}).items()}


def _pod_patch(name, component, scope):
    """As initPodSpecPatch. The defaults are not in it: the launcher adds them."""
    outputs = [*component.get("outputDefinitions", {}).get("artifacts", {}), "executor-logs"]
    folder = "/".join(["minio://mlpipeline/v2/artifacts", name, *map(str, scope.index)])
    artifacts = {output: {"artifacts": [{"uri": f"{folder}/{output}"}]} for output in outputs}
    given = {"inputs": {"parameterValues": scope.inputs}, "outputs": {"artifacts": artifacts}}
    command = ["/kfp-launcher/launch", "--executor_input", json.dumps(_as_go_writes(given)), "--"]
    return json.dumps({"containers": [{"name": "main", "command": command}]})
