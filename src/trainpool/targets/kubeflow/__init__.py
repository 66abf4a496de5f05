"""Kubeflow Pipelines: a job is a training job, made and followed by a light launcher step."""

import logging
from collections.abc import Container
from contextlib import AbstractContextManager

from trainpool.config.schema import KubeflowRuns
from trainpool.config.settings import needed
from trainpool.errors import InputError
from trainpool.ir.archives import Carrier, Reader
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.packaging.archive import Archive
from trainpool.packaging.buckets import KUBEFLOWS_OWN
from trainpool.planning.decision import Decision
from trainpool.runtime.group.supervisor import Command
from trainpool.targets.base import Target
from trainpool.targets.client import Client
from trainpool.targets.execution import Execution, Running
from trainpool.targets.kubeflow import rehearsal
from trainpool.targets.kubeflow.compiling import checks, expansion, hardware, pod, steps, workflow


class Kubeflow(Target):
    name = "kubeflow"
    unchecked = (
        "which kinds of job the cluster has, and which the run's account may create",
        "that nodes, images, secrets and volumes exist, and that all pods can mount the volumes",
    )
    is_cloud = keeps_only_outputs = True
    job_keys = ("service_account", "kubeflow.queue")
    fallbacks_note = (
        "the launcher step tries the next fallback when pods get no room by join_timeout"
    )
    carried_safely, carried_at_most = 55 << 10, workflow.LIMIT
    store_remedy = (
        f"KFP's API takes no uploads, so set `store` to a bucket that the cluster reads.\n"
        f"{KUBEFLOWS_OWN}"
    )
    workflow_size = staticmethod(workflow.estimate)

    def check(self, decision: Decision) -> None:
        hardware.check(decision)
        checks.check(decision)

    def rewrite(self, decision: Decision) -> Json:
        checks.ask_for_workspace(decision)
        container = (steps.launcher_step if decision.is_job else steps.standard)(decision)
        checks.check_size(decision, container)
        return container

    def runtime(self) -> Archive:
        return steps.runtime()

    def carrier(self, task: Task, decision: Decision | None) -> Carrier:
        return steps.carrier(task, decision)

    def reader(self) -> Reader:
        return steps.reader()

    def store(self, pipeline: Pipeline) -> str | None:
        given = self.configured_store()
        return needed(given) if given else None

    def mounts(self, pipeline: Pipeline) -> list[str]:
        return [path for task in pipeline.tasks for path in pod.shared_paths(task)]

    def alters(self, text: str, variables: Container[str]) -> str | None:
        return expansion.alteration(text, variables)

    def check_pipeline(self, pipeline: Pipeline) -> list[str]:
        for task in (task for task in pipeline.tasks if "artifactIterator" in task.spec):
            raise InputError(
                f"task {task.path}: Kubeflow Pipelines cannot loop over artifacts. Give the whole "
                "list to one task, or loop over their URIs as parameters."
            )
        return []

    def execute(self, execution: Execution) -> AbstractContextManager[Running]:
        text = "%s: rehearsed without the cluster's volumes, secrets and config maps"
        logging.getLogger("trainpool").info(text, execution.task.name)
        if execution.plan and execution.plan.runs_as == "job":
            return rehearsal.as_pods(execution, self.replicas(execution, "")[0])
        return super().execute(execution)

    def replicas(self, execution: Execution, address: str) -> list[Command]:
        (step,) = super().replicas(execution, address)
        return [rehearsal.without_volumes(step, execution.home)]

    def client(self) -> Client:
        from trainpool.targets.kubeflow.client.pipelines import KubeflowPipelines

        return KubeflowPipelines(self.section(KubeflowRuns), self.place)


TARGET = Kubeflow
