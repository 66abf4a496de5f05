"""Check a task's options against Vertex's rules, offline."""

import re
from collections.abc import Callable, Mapping, Sequence

from trainpool.errors import InputError, listing
from trainpool.planning import machines
from trainpool.planning.decision import Decision
from trainpool.targets import containers

RESOURCES_OUTPUT = "gcp_resources"
BILLING_LABEL = "vertex-ai-pipelines-run-billing-id"
_WEEK_S = 7 * 86400
_MAX_ENV = 100
# Linux refuses a longer argument, and the executor input needs room beside these.
_MAX_ARGUMENT = 131_072
UNCONFIRMED_SIZE = 100_000
_NAME = r"[\w.:-]+"
_SECRET = re.compile(
    rf"(projects/{_NAME}/(locations/{_NAME}/)?secrets/)?[A-Za-z0-9_-]+(/versions/[A-Za-z0-9_-]+)?"
)
_FORMS = {
    "service_account": (r"[^@\s]+@[^@\s]+\.[^@\s]+", "NAME@PROJECT.iam.gserviceaccount.com"),
    "base_output_directory": (r"gs://[a-z0-9][\w.-]*(/.*)?", "gs://BUCKET/FOLDER"),
    "pipeline_root": (r"gs://[a-z0-9][\w.-]*(/.*)?", "gs://BUCKET/FOLDER"),
    "network": (
        rf"projects/{_NAME}/global/networks/{_NAME}",
        "projects/NUMBER/global/networks/NAME",
    ),
    "tensorboard": (
        rf"projects/{_NAME}/locations/{_NAME}/tensorboards/{_NAME}",
        "projects/PROJECT/locations/REGION/tensorboards/ID",
    ),
    "encryption_spec_key_name": (
        rf"projects/{_NAME}/locations/{_NAME}/keyRings/{_NAME}/cryptoKeys/{_NAME}",
        "projects/PROJECT/locations/REGION/keyRings/RING/cryptoKeys/KEY",
    ),
    "persistent_resource_id": (r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", "my-resource"),
    "display_name": (r"(?s).{1,128}", "a name of at most 128 characters"),
    "region": (r"[a-z]+(-[a-z]+)+\d+", "europe-west4"),
    "project": (r"[a-z0-9][a-z0-9.:-]*", "my-project"),
}
Refuse = Callable[[str, str], InputError]


def check(decision: Decision) -> None:
    _check_task(decision)
    if decision.is_job:
        settings = decision.settings
        check_forms(dict(settings), decision.error)
        check_forms(dict(settings.vertex), lambda key, text: decision.error(f"vertex.{key}", text))
        check_labels(settings.vertex.labels, lambda k, text: decision.error(f"vertex.{k}", text))
        if settings.secret_env and not settings.service_account:
            raise decision.error(
                "secret_env",
                "a job's default account, the Custom Code Service Agent, cannot read Secret "
                "Manager. Set vertex.service_account, or distributed_training.service_account, "
                "to an account with roles/secretmanager.secretAccessor.",
            )
        _check_disk(decision)
        _check_scheduling(decision)
        _check_reservation(decision)
        _check_connections(decision)


def check_forms(values: Mapping[str, object], refuse: Refuse) -> None:
    for key, (pattern, example) in _FORMS.items():
        if values.get(key) and not re.fullmatch(pattern, str(values[key])):
            raise refuse(key, f"{values[key]} is not of the form that Vertex takes: {example}.")
    project = str(values.get("network") or "projects/0").split("/")[1]
    if not project.isdecimal():
        raise refuse(
            "network",
            f"Vertex takes the project's number here, not {project}. To find it, run: gcloud "
            f"projects describe {project} --format 'value(projectNumber)'",
        )


def check_labels(labels: Mapping[str, str], refuse: Refuse) -> None:
    if len(labels) > 64:
        raise refuse("labels", f"Vertex takes 64 labels at most, not {len(labels)}.")
    for key, value in labels.items():
        if key == BILLING_LABEL:
            raise refuse(f"labels.{key}", "Vertex reserves this label. Remove it.")
        valid = all(re.fullmatch(r"[\w-]{1,63}", t) and t == t.lower() for t in (key, value))
        if not valid or not key[0].isalpha():
            raise refuse(
                f"labels.{key}",
                "a label's key and value take 1 to 63 lowercase letters, digits, _ and -, and the "
                "key starts with a letter.",
            )


def check_size(decision: Decision, arguments: Sequence[str]) -> None:
    largest = max(len(argument.encode()) for argument in arguments)
    remedy = containers.size_remedy(None if decision.is_job else decision.task)
    if largest >= _MAX_ARGUMENT:
        raise InputError(
            f"task {decision.task.path}: its command needs an argument of {largest:,} bytes, and "
            f"Linux allows {_MAX_ARGUMENT:,}. {remedy}"
        )
    if largest > UNCONFIRMED_SIZE:
        decision.warnings.append(f"Vertex may refuse an argument of {largest:,} bytes. {remedy}")


def _check_task(decision: Decision) -> None:
    task, settings = decision.task, decision.settings
    kubernetes = [*sorted(task.kubernetes), *{"taskConfigPassthroughs"} & task.component.keys()]
    if kubernetes and decision.is_selected:
        raise InputError(
            f"task {task.path}: only Kubernetes has {listing(kubernetes)}. Remove that from the "
            "task, or use `target: kubeflow`. For a secret, there is secret_env."
        )
    outputs = task.component.get("outputDefinitions", {}).values()
    if decision.is_job and any(RESOURCES_OUTPUT in names for names in outputs):
        raise InputError(
            f"task {task.path}: Vertex's job launcher needs the output name {RESOURCES_OUTPUT} "
            "for itself. Rename the component's output."
        )
    names = [entry["name"] for entry in containers.container_env(decision)]
    # A standard step also carries trainpool's mark.
    if len(names) + (not decision.is_job) > _MAX_ENV:
        raise decision.error("env", f"Vertex takes {_MAX_ENV} variables at most. Remove some.")
    for name in names:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise decision.error(f"env.{name}", "Vertex takes letters, digits and _ in a name.")
    for name, reference in settings.secret_env.items():
        if not _SECRET.fullmatch(reference):
            raise decision.error(
                f"secret_env.{name}",
                "expected the name of a Secret Manager secret: NAME, NAME/versions/3 or "
                "projects/PROJECT/secrets/NAME.",
            )
    if (settings.timeout or 0) > _WEEK_S:
        decision.warnings.append(
            "Vertex cancels a pipeline task after 7 days, whatever its timeout"
        )
    _check_checkpoint_dir(decision)


def _check_checkpoint_dir(decision: Decision) -> None:
    folder, mounts = decision.settings.checkpoint_dir, decision.settings.vertex.nfs_mounts or []
    nfs = [f"/mnt/nfs/{mount.mount_point.strip('/')}/" for mount in mounts if decision.is_job]
    if folder and not f"{folder}/".startswith(("gs://", "/gcs/", *nfs)):
        raise decision.error(
            "checkpoint_dir",
            f"{folder} would be on each machine's own disk, and vanish with it, so nothing could "
            "resume. Use gs://BUCKET/FOLDER, or a folder under one of vertex.nfs_mounts.",
        )


def _check_disk(decision: Decision) -> None:
    job = decision.settings.vertex
    if not 100 <= (job.boot_disk_size_gb or 100) <= 64_000:
        problem = f"Vertex takes 100 to 64,000 GB, not {job.boot_disk_size_gb}."
        raise decision.error("vertex.boot_disk_size_gb", problem)
    for pool in decision.pools:
        restricted = machines.has_trait(pool.machine_type, "hyperdisk_only")
        if restricted and job.boot_disk_type not in (None, "hyperdisk-balanced"):
            problem = f"{pool.machine_type} boots from hyperdisk-balanced only. Use that, or null."
            raise decision.error("vertex.boot_disk_type", problem)


def _check_scheduling(decision: Decision) -> None:
    settings, job = decision.settings, decision.settings.vertex
    if job.strategy == "SPOT" and not settings.checkpoint_dir:
        decision.warnings.append(
            "spot machines can be taken away at any time, and without checkpoint_dir a new "
            "attempt may start from the beginning. Set it, and save to $TRAINPOOL_CHECKPOINT_DIR."
        )
    if job.strategy != "FLEX_START":
        if job.max_wait_duration is not None:
            problem = "only `strategy: flex_start` waits. Set that strategy, or remove this key."
            raise decision.error("vertex.max_wait_duration", problem)
        return
    shapes = {(p.machine_type, p.accelerator_type, p.accelerator_count) for p in decision.pools}
    accelerator, allowed = decision.pools[0].accelerator_type, machines.table()["flex_start"]
    if len(shapes) > 1:
        problem = "flex_start needs the same hardware in both pools. Remove the workers' own."
        raise decision.error("vertex.strategy", problem)
    if accelerator not in allowed and accelerator in (None, *machines.accelerators()):
        problem = f"flex_start needs one of {listing(allowed)}, not {accelerator or 'CPUs only'}."
        raise decision.error("vertex.strategy", problem)
    if (settings.timeout or 0) > _WEEK_S:
        raise decision.error("timeout", "flex_start allows 7 days at most. Lower it.")


def _check_reservation(decision: Decision) -> None:
    job = decision.settings.vertex
    kind, key = job.reservation_affinity_type, "vertex.reservation_affinity_type"
    named = job.reservation_affinity_key or job.reservation_affinity_values
    if kind == "SPECIFIC_RESERVATION" and not job.reservation_affinity_values:
        raise decision.error(key, "name the reservation in reservation_affinity_values.")
    if named and kind != "SPECIFIC_RESERVATION":
        given = decision.keys_below(
            *(f"vertex.reservation_affinity_{k}" for k in ("key", "values"))
        )
        raise decision.error(given[0], "it needs reservation_affinity_type: SPECIFIC_RESERVATION.")
    reserved = kind in ("ANY_RESERVATION", "SPECIFIC_RESERVATION")
    if reserved and job.strategy in ("SPOT", "FLEX_START"):
        raise decision.error(
            key, f"{job.strategy} machines never come from one. Keep one of the two."
        )
    for pool in decision.pools:
        if machines.has_trait(pool.machine_type, "needs_reservation") and not reserved:
            problem = f"{pool.machine_type} needs a reservation. Set {key}."
            raise decision.error(f"{pool.role}_pool.machine_type", problem)


def _check_connections(decision: Decision) -> None:
    settings, job = decision.settings, decision.settings.vertex
    psc = job.psc_interface_config
    if job.network and (psc.network_attachment or psc.dns_peering_configs):
        problem = "it and vertex.network exclude each other. Keep one."
        raise decision.error("vertex.psc_interface_config", problem)
    needs = {
        "psc_interface_config.dns_peering_configs": {"network_attachment": psc.network_attachment},
        "reserved_ip_ranges": {"vertex.network": job.network},
        "nfs_mounts": {"vertex.network": job.network or psc.network_attachment},
        "tensorboard": {
            "service_account": settings.service_account,
            "base_output_directory": settings.base_output_directory,
        },
    }
    for key, needed in needs.items():
        for other, value in needed.items():
            if decision.values.get(f"vertex.{key}") and not value:
                raise decision.error(f"vertex.{key}", f"it needs {other}. Set that too.")
    for key, value in decision.values.items():
        if key.startswith(("vertex.", "base_output")) and "{{$" in str(value):
            raise decision.error(key, "Vertex would take `{{$` for a placeholder. Remove it.")
