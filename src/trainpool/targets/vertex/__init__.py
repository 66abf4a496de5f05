"""Vertex AI: a job is a CustomJob, started by Google's own launcher step."""

import contextlib
from collections.abc import Iterator

from trainpool.config.layers import place_in, section, top_level
from trainpool.config.schema import VertexRuns
from trainpool.config.settings import needed
from trainpool.errors import InputError, listing
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.packaging.archive import Archive
from trainpool.packaging.bootstrap import runtime_archive
from trainpool.planning.decision import Decision
from trainpool.planning.traits import Traits
from trainpool.runtime.specs.task import PROJECT
from trainpool.targets import containers
from trainpool.targets.base import Target
from trainpool.targets.client import Client
from trainpool.targets.execution import Execution, Running, as_step, on_this_machine
from trainpool.targets.vertex import rehearsal, rehearsal_gcs
from trainpool.targets.vertex.compiling import checks, custom_job, hardware

_FROM_THE_RUN = ("service_account", "network", "encryption_spec_key_name")


class Vertex(Target):
    name = "vertex"
    is_cloud = True
    traits = Traits(
        unchecked=(
            "quota, and whether the region has these machines",
            "permissions, and that images, networks, secrets and reservations exist",
        ),
        job_keys=("service_account", "base_output_directory", "vertex"),
        # Google's own tools never send a pool with no replica.
        least_workers=1,
        run_placeholder="{{$.pipeline_job_name}}",
        client_falls_back=True,
        fallbacks_note="`submit --wait` tries the fallbacks. A detached or scheduled run, or one "
        "that the console starts, gets the first choice only",
        carried_safely=checks.UNCONFIRMED_SIZE,
        carrying_risk=f"Vertex may refuse more than {checks.UNCONFIRMED_SIZE:,}",
        # A job has its command once for each pool, and all in one argument of the launcher.
        exit_jobs_take_inputs=True,
        store_remedy="Set `store` or vertex.pipeline_root to a gs://BUCKET/FOLDER.",
    )

    def check(self, decision: Decision) -> Decision:
        decision = decision.copy()
        if decision.is_job:
            self._inherit_from_run(decision)
        if decision.is_selected:
            hardware.check(decision)
        if decision.settings.secret_env and not decision.is_job:
            decision.notes.append(
                "it reads its secrets as the run's account, vertex.service_account, which needs "
                "roles/secretmanager.secretAccessor on them"
            )
        checks.check(decision)
        return decision

    def rewrite(self, decision: Decision) -> Json:
        task, secrets = decision.task, bool(decision.settings.secret_env)
        if secrets or decision.is_job:
            custom_job.add_run_input(task, PROJECT)
        spec = containers.make_spec(
            decision,
            preemptible=decision.settings.vertex.strategy == "SPOT",
            target="vertex",
            secret_source="secret-manager" if secrets else "environment",
            launcher_outputs=[checks.RESOURCES_OUTPUT] if decision.is_job else [],
        )
        if decision.is_job:
            return custom_job.launcher_step(decision, spec, self.runtime())
        container = containers.step_container(decision, spec, self.runtime())
        checks.check_size(decision, container["command"])
        if not decision.is_selected:
            return container
        return containers.with_resources(container, hardware.step_limits(decision.pools[0]))

    def resize(self, task: Task, nprocs: list[int], has_parameter: bool) -> Json:
        if task.is_google_launcher:
            return custom_job.resized(task.container, nprocs, has_parameter)
        return super().resize(task, nprocs, has_parameter)

    def runtime(self) -> Archive:
        return runtime_archive("step", without=("local", "artifacts"))

    def store(self, pipeline: Pipeline) -> str | None:
        if given := top_level(self.config, "store"):
            if not needed(given).startswith("gs://"):
                raise given.error("Vertex reads Cloud Storage only. Give a gs://BUCKET/FOLDER.")
            return str(given.value)
        root = section(self.config, self.name, VertexRuns, "pipeline_root").pipeline_root
        root = root or pipeline.spec.get("defaultPipelineRoot")
        checks.check_forms(
            {"pipeline_root": root}, lambda key, text: InputError(f"{self._place(key)}: {text}")
        )
        return f"{root.rstrip('/')}/trainpool" if root else None

    def mounts(self, pipeline: Pipeline) -> list[str]:
        return ["/gcs", "/mnt/nfs"]

    def check_pipeline(self, pipeline: Pipeline) -> list[str]:
        names = [task.path for task in pipeline.tasks if task.kubernetes]
        problem = f"Vertex cannot run the kfp-kubernetes settings of {listing(names)}"
        return [f"{problem}, so `submit` will refuse this pipeline."] if names else []

    @contextlib.contextmanager
    def execute(self, execution: Execution) -> Iterator[Running]:
        replicas = rehearsal.replicas if execution.task.is_google_launcher else as_step
        with on_this_machine(execution, replicas) as running:
            yield rehearsal_gcs.Watched(running, execution)

    def client(self) -> Client:
        try:
            from trainpool.targets.vertex.client.pipelines import VertexPipelines
        except ImportError as error:
            if not (error.name or "").startswith("google"):
                raise
            raise InputError(
                "Vertex runs need google-cloud-aiplatform. Install trainpool with its `vertex` "
                'extra: pip install ".[vertex]" in a clone.'
            ) from None
        return VertexPipelines(section(self.config, self.name, VertexRuns), self._place)

    def _place(self, key: str) -> str:
        return place_in(self.config, self.name, key)

    def _inherit_from_run(self, decision: Decision) -> None:
        """As a standard step, the task would have had the run's account, network and key."""
        run = section(self.config, self.name, VertexRuns, *_FROM_THE_RUN)
        settings, job = decision.settings, decision.settings.vertex
        own = {key: getattr(job, key, None) for key in _FROM_THE_RUN}
        own["service_account"] = settings.service_account
        own["network"] = job.network or job.psc_interface_config.network_attachment
        taken = {key: getattr(run, key) for key in own if getattr(run, key) and not own[key]}
        for key in taken:
            name = key if key == "service_account" else f"vertex.{key}"
            decision.origins[name] = self._place(key).rpartition(": ")[0]
            decision.notes.append(f"the job takes its {key} from the run's: {taken[key]}")
        account = taken.pop("service_account", settings.service_account)
        update = {"service_account": account, "vertex": job.model_copy(update=taken)}
        decision.settings = settings.model_copy(update=update)


TARGET = Vertex
