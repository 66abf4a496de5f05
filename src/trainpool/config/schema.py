"""Every config key, with its kind, default and meaning. The reference is generated from this."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict

from trainpool.config.targets import TARGETS
from trainpool.config.values import (
    Boolean,
    CostLimit,
    Count,
    Cpus,
    Memory,
    Price,
    Processes,
    Seconds,
    Size,
    Store,
    Text,
    Timeout,
    Word,
    Words,
    Workers,
    one_of,
)

VERSION = 1

Strategy = Annotated[str, one_of("STANDARD", "SPOT", "FLEX_START")]
DiskType = Annotated[str, one_of("pd-ssd", "pd-standard", "hyperdisk-balanced")]
Reservation = Annotated[str, one_of("NO_RESERVATION", "ANY_RESERVATION", "SPECIFIC_RESERVATION")]


class Section(BaseModel):
    # Sections below are made with model_construct, since calling a class would build it.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class PoolSettings(Section):
    machine_type: Word | None = None
    """A Vertex machine type. Changing it in a later layer resets the pool's accelerator."""
    accelerator_type: Word | None = None
    """Such as `NVIDIA_L4` or `l4`; on Kubeflow also a resource such as `nvidia.com/gpu`."""
    accelerator_count: Count | None = None
    """Accelerators on each replica. 0 removes the task's own."""
    cpu: Cpus | None = None
    """CPUs on each replica."""
    memory: Memory | None = None
    """Memory on each replica, such as `32Gi`."""
    nproc_per_node: Processes | None = None
    """Processes on each replica of this pool, in place of the shared key."""
    replica_count: Workers | None = None
    """The primary pool has one. The workers' may be `{parameter: workers, default: 3}`."""


class NfsMount(Section):
    server: Word
    path: Word
    mount_point: Word


class DnsPeering(Section):
    domain: Word
    target_project: Word
    target_network: Word


class PscInterface(Section):
    network_attachment: Word | None = None
    """The network attachment of a Private Service Connect interface."""
    dns_peering_configs: list[DnsPeering] | None = None
    """Each with `domain`, `target_project` and `target_network`."""


class VertexJob(Section):
    display_name: Word | None = None
    """The job's name in the console. Default: the task's name."""
    strategy: Strategy | None = None
    """How machines are obtained. Default: `STANDARD`."""
    max_wait_duration: Seconds | None = None
    """How long `FLEX_START` waits for machines; 0 is for ever. Default: 24h."""
    restart_job_on_worker_restart: Boolean | None = None
    """Restart all replicas when Vertex restarts one. Default: true."""
    boot_disk_type: DiskType | None = None
    """Default: `hyperdisk-balanced` where the machine needs it, and Vertex's own elsewhere."""
    boot_disk_size_gb: Size | None = None
    """From 100, the default, to 64,000."""
    reservation_affinity_type: Reservation | None = None
    """Whether the replicas draw on a Compute Engine reservation."""
    reservation_affinity_key: Word | None = None
    """For `SPECIFIC_RESERVATION`. Default: `compute.googleapis.com/reservation-name`."""
    reservation_affinity_values: Words | None = None
    """The full names of the reservations."""
    nfs_mounts: list[NfsMount] | None = None
    """Each with `server`, `path` and `mount_point`; it appears under `/mnt/nfs/`."""
    network: Word | None = None
    """A peered network, as `projects/NUMBER/global/networks/NAME`. Default: the run's."""
    reserved_ip_ranges: Words | None = None
    """Names of ranges reserved in that network."""
    psc_interface_config: PscInterface = PscInterface.model_construct()
    encryption_spec_key_name: Word | None = None
    """A Cloud KMS key for the job. Default: the run's."""
    labels: dict[str, Text] = {}
    """Labels of the job."""
    tensorboard: Word | None = None
    """A Vertex TensorBoard's full name. It needs `service_account` and `base_output_directory`."""
    enable_web_access: Boolean | None = None
    """Offer a shell in each replica."""
    persistent_resource_id: Word | None = None
    """Run on this persistent resource. Default: the run's."""


class Toleration(Section):
    key: Word | None = None
    operator: Annotated[str, one_of("Equal", "Exists")] = "Equal"
    value: Text | None = None
    effect: Annotated[str, one_of("NoSchedule", "PreferNoSchedule", "NoExecute")] | None = None


class KubeflowJob(Section):
    kind: Annotated[str, one_of("auto", "trainjob", "pytorchjob", "job")] = "auto"
    """The kind of training job. `auto` takes the first that the cluster allows."""
    runtime: Word | None = None
    """The ClusterTrainingRuntime of a TrainJob. Default: `torch-distributed`."""
    queue: Word | None = None
    """A Kueue queue."""
    launcher_image: Word | None = None
    """The image of the launcher step, which creates the job. It needs Python only."""
    launcher_cpu: Cpus | None = None
    """The CPUs that the launcher step requests. Default: 0.25."""
    launcher_memory: Memory | None = None
    """The memory that the launcher step requests. Default: `512Mi`."""
    launcher_node_selector: dict[str, Text] = {}
    """Labels of the nodes on which the launcher step may run. The job ends if its node is lost."""
    launcher_tolerations: list[Toleration] | None = None
    """The launcher step's tolerations, each with `key`, `operator`, `value` and `effect`."""
    labels: dict[str, Text] = {}
    """Labels of the job and its pods."""
    annotations: dict[str, Text] = {}
    """Annotations of the job and its pods."""


class Shape(Section):
    enabled: Boolean = True
    """With false, a selected task is a standard step on one machine."""
    replicas: Size = 1
    """Machines in all: one primary, and the rest workers."""
    nproc_per_node: Processes = "auto"
    """Processes on each replica. `auto` is the pool's GPU count, or 1."""
    launcher: Annotated[str, one_of("torchrun", "direct")] = "torchrun"
    """`direct` sets the same variables without torch's agent, and needs no torch."""
    primary_pool: PoolSettings = PoolSettings.model_construct()
    worker_pool: PoolSettings = PoolSettings.model_construct()


class StepSettings(Section):
    image: Word | None = None
    """Default: the component's own."""
    source: Word | None = None
    """A folder to copy to each machine. The task runs in the copy, and can import from it."""
    exclude: Words = ()
    """What in `source` is not copied, as gitignore patterns. They also hold for tracked files."""
    include: Words = ()
    """What in `source` is copied although git ignores it."""
    requirements: Word | None = None
    """A requirements.txt or pyproject.toml, whose packages are installed once on each machine."""
    env: dict[str, Text] = {}
    """Variables for every process of the task. They are written into the compiled file."""
    secret_env: dict[str, Word] = {}
    """Variables whose values are fetched where the task runs, each with the name of its secret."""


class Choice(StepSettings, Shape):
    independent_ranks: Boolean = False
    """The ranks train separate models on purpose. Otherwise that fails the task."""
    max_restarts: Count = 0
    """How often the whole group is started again after a fault."""
    join_timeout: Timeout = 2700.0
    """How long to wait for all machines."""
    hang_timeout: Timeout | None = None
    """End a group in which no rank has printed or reached a collective for this long."""
    timeout: Timeout | None = None
    """The limit for the whole task, restarts included."""
    max_cost: CostLimit | None = None
    """End the task when it has spent this much at `prices`, restarts and fallbacks included."""
    grace_period: Seconds = 30.0
    """How long ranks get between SIGTERM and SIGKILL."""
    checkpoint_dir: Word | None = None
    """A folder that all replicas see. With it, a rerun resumes."""
    service_account: Word | None = None
    """The Google or Kubernetes service account of the replicas."""
    base_output_directory: Word | None = None
    """A `gs://` folder from which Vertex derives `AIP_MODEL_DIR` and its siblings."""
    vertex: VertexJob = VertexJob.model_construct()
    kubeflow: KubeflowJob = KubeflowJob.model_construct()


class TaskSettings(Choice):
    fallbacks: tuple[Choice, ...] = ()
    """Changes to these keys, tried in order when there is no capacity."""


class DistributedTraining(TaskSettings):
    enabled_for_node_names: Words = ()
    """Names or globs of the tasks to select."""
    enabled_for_tags: Words = ()
    """Select the tasks that `trainpool.tag` gave one of these tags."""
    tasks: dict[str, TaskSettings] = {}
    """Overrides by name or glob. Naming a task also selects it."""


class VertexRuns(Section):
    project: Word | None = None
    """The project that runs are submitted to."""
    region: Word | None = None
    """Such as `europe-west4`."""
    pipeline_root: Word | None = None
    """The `gs://` folder for artifacts. Default: the pipeline's own."""
    service_account: Word | None = None
    """The account of the run, and of jobs that name no other."""
    network: Word | None = None
    """The peered network of the run, and of jobs that name no other."""
    encryption_spec_key_name: Word | None = None
    """The Cloud KMS key of the run, and of jobs that name no other."""
    labels: dict[str, Text] = {}
    """Labels of the run."""
    templates: Word | None = None
    """The Artifact Registry repository for `publish`: `https://REGION-kfp.pkg.dev/PROJECT/NAME`."""
    experiment: Word | None = None
    """A Vertex experiment to file the run under."""
    enable_caching: Boolean | None = None
    """Overrides every task's own choice."""
    api_endpoint: Word | None = None
    """A private endpoint, in place of the region's public one."""


class KubeflowRuns(Section):
    host: Word | None = None
    """The address of the Pipelines API. Not needed inside the cluster."""
    namespace: Word | None = None
    """The profile namespace, on a multi-user install."""
    experiment: Word | None = None
    """Default: `Default`."""
    service_account: Word | None = None
    """The account of the run's steps."""
    pipeline_root: Word | None = None
    """Where artifacts go. Default: the pipeline's own, or the install's."""
    enable_caching: Boolean | None = None
    """Overrides every task's own choice."""
    token_env: Word | None = None
    """The name of the variable that holds a bearer token."""
    cookie_env: Word | None = None
    """The name of the variable that holds a session cookie."""
    token_file: Word | None = None
    """A file that holds a bearer token. Default, for the cluster's own service: the pod's token."""
    ssl_ca_cert: Word | None = None
    """A file with the certificate authority of `host`."""


class SshRuns(Section):
    hostfile: Word | None = None
    """The file that lists the hosts, relative to the config file."""
    python: Word = "python3"
    """The interpreter on the hosts."""
    ssh_config: Word | None = None
    """A file to use in place of `~/.ssh/config`, relative to the config file."""
    primary: Word | None = None
    """`HOST` or `HOST:PORT` at which the others find the first host. Default: its sshd's."""
    work_dir: Word = "/tmp"
    """Where inputs and outputs are kept on the hosts while a task runs."""


class Prices(Section):
    currency: Word = "USD"
    """Shown beside each cost. Nothing is converted."""
    per_hour: dict[str, Price] = {}
    """By machine type, by accelerator for one of them, or `default` for any other replica."""


class File(Section):
    version: Size = VERSION
    """The version of this format."""
    extends: Words = ()
    """Config files to start from, relative to this one. This file wins."""
    target: Annotated[str, one_of(*TARGETS)] = "local"
    """Where selected tasks run."""
    store: Store | None = None
    """Where code and local data are uploaded. Default on Vertex: `PIPELINE_ROOT/trainpool`."""
    parameters: dict[str, Any] = {}
    """Pipeline inputs for `run` and `submit`."""
    prices: Prices = Prices.model_construct()
    steps: dict[str, StepSettings] = {}
    """By name or glob: code, packages and variables for the tasks that are not selected."""
    vertex: VertexRuns = VertexRuns.model_construct()
    kubeflow: KubeflowRuns = KubeflowRuns.model_construct()
    ssh: SshRuns = SshRuns.model_construct()
    distributed_training: DistributedTraining = DistributedTraining.model_construct()
