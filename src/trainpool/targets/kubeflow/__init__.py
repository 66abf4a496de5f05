"""Kubeflow Pipelines: a job is a training job, made and followed by a light launcher step."""

from __future__ import annotations

from trainpool.config.schema import KubeflowRuns
from trainpool.ir.pipeline import Json
from trainpool.planning.decision import Decision
from trainpool.targets import wrapping
from trainpool.targets.base import Platform, Target
from trainpool.targets.kubeflow import checks, hardware, steps


class Kubeflow(Target):
    name = "kubeflow"
    unchecked = (
        "which kinds of job the cluster has, and which the run's account may create",
        "that nodes, images, secrets and volumes exist, and that all pods can mount the volumes",
    )

    def check(self, decision: Decision) -> None:
        hardware.check(decision)
        checks.check(decision)

    def rewrite(self, decision: Decision) -> Json:
        checks.ask_for_workspace(decision)
        spec = wrapping.make_spec(
            decision,
            placement="kubeflow" if decision.is_job else "single",
            shared_outputs=len(decision.nprocs) == 1,
        )
        container = (steps.launcher if decision.is_job else steps.standard)(decision, spec)
        checks.check_size(decision, container)
        return container

    def platform(self) -> Platform:
        from trainpool.targets.kubeflow.client import KubeflowPipelines

        return KubeflowPipelines(self.section(KubeflowRuns), self.place)


TARGET = Kubeflow
