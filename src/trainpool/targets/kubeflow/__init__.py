"""Kubeflow Pipelines: a job is a training job, made and followed by a light launcher step."""

import logging
from contextlib import AbstractContextManager
from functools import partial

from trainpool.config.layers import place_in, section, top_level
from trainpool.config.schema import KubeflowRuns
from trainpool.config.settings import needed
from trainpool.errors import InputError
from trainpool.ir.archives import Carrier
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.packaging.archive import Archive
from trainpool.packaging.buckets import KUBEFLOWS_OWN
from trainpool.planning.decision import Decision
from trainpool.planning.traits import Traits
from trainpool.targets.base import Target
from trainpool.targets.client import Client
from trainpool.targets.execution import Execution, Running, on_this_machine
from trainpool.targets.kubeflow import rehearsal
from trainpool.targets.kubeflow.compiling import checks, expansion, hardware, pod, steps, workflow


class Kubeflow(Target):
    name = "kubeflow"
    is_cloud = True
    traits = Traits(
        unchecked=(
            "which kinds of job the cluster has, and which the run's account may create",
            "that nodes, images, secrets and volumes exist, and that all pods can mount the "
            "volumes",
        ),
        job_keys=("service_account", "kubeflow.queue"),
        keeps_only_outputs=True,
        alteration=expansion.alteration,
        fallbacks_note="the launcher step tries the next fallback when pods get no room by "
        "join_timeout",
        carried_safely=55 << 10,
        carried_at_most=workflow.LIMIT,
        store_remedy="KFP's API takes no uploads, so set `store` to a bucket that the cluster "
        f"reads.\n{KUBEFLOWS_OWN}",
        reader=steps.reader,
    )
    workflow_size = staticmethod(workflow.estimate)

    def check(self, decision: Decision) -> Decision:
        decision = decision.copy()
        if decision.is_selected:
            hardware.check(decision)
        checks.check(decision)
        return decision

    def rewrite(self, decision: Decision) -> Json:
        checks.ask_for_workspace(decision)
        container = (steps.launcher_step if decision.is_job else steps.standard)(decision)
        checks.check_size(decision, container)
        return container

    def runtime(self) -> Archive:
        return steps.runtime()

    def carrier(self, task: Task, decision: Decision | None) -> Carrier:
        return steps.carrier(task, decision)

    def store(self, pipeline: Pipeline) -> str | None:
        given = top_level(self.config, "store")
        return needed(given) if given else None

    def mounts(self, pipeline: Pipeline) -> list[str]:
        return [path for task in pipeline.tasks for path in pod.shared_paths(task)]

    def check_pipeline(self, pipeline: Pipeline) -> list[str]:
        for task in (task for task in pipeline.tasks if "artifactIterator" in task.spec):
            raise InputError(
                f"task {task.path}: Kubeflow Pipelines cannot loop over artifacts. Give the whole "
                "list to one task, or loop over their URIs as parameters."
            )
        return []

    def execute(self, execution: Execution) -> AbstractContextManager[Running]:
        text = "%s: rehearsed without the cluster's volumes, secrets and config maps"
        if execution.plan and execution.plan.is_selected:
            logging.getLogger("trainpool").info(text, execution.task.name)
        if execution.plan and execution.plan.runs_as == "job":
            return rehearsal.as_pods(execution)
        return on_this_machine(execution, rehearsal.without_volumes)

    def client(self) -> Client:
        from trainpool.targets.kubeflow.client.pipelines import KubeflowPipelines

        place = partial(place_in, self.config, self.name)
        return KubeflowPipelines(section(self.config, self.name, KubeflowRuns), place)


TARGET = Kubeflow
