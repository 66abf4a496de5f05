"""Replicas as processes on this machine."""

from trainpool.ir.pipeline import Json
from trainpool.packaging.archive import Archive
from trainpool.packaging.bootstrap import runtime_archive
from trainpool.planning.decision import Decision
from trainpool.targets import containers
from trainpool.targets.base import Target


class Local(Target):
    name = "local"

    def check(self, decision: Decision) -> Decision:
        decision = containers.on_own_machines(decision)
        folder = decision.settings.checkpoint_dir or ""
        if folder.startswith("gs://"):
            decision.notes.append(f"checkpoints go to .trainpool/gcs/{folder[5:]} in a local run")
        elif "://" in folder:
            raise decision.error("checkpoint_dir", "a local run needs a folder. Give a path.")
        return decision

    def rewrite(self, decision: Decision) -> Json:
        spec = containers.make_spec(decision, target="local" if decision.is_job else "single")
        return containers.step_container(decision, spec, self.runtime())

    def runtime(self) -> Archive:
        return runtime_archive("step", without=("artifacts", "secret_manager"), comments=True)


TARGET = Local
