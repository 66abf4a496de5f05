import pytest
from kfp import compiler, dsl, kubernetes

import trainpool
from tests.rigs.vertex_backend import compile_to_ir, container_of, parse_job, payload_of, read_ir
from tests.samples.pipelines import planned, simple, train, with_task
from trainpool.planning import machines

SELECT = {"enabled_for_node_names": "train"}
NETWORK = "projects/1/global/networks/n"
ACCOUNT = "a@p.iam.gserviceaccount.com"
L4 = {"machine_type": "g2-standard-24", "accelerator_type": "NVIDIA_L4", "accelerator_count": 2}
EVERYTHING = {
    "display_name": "the job",
    "boot_disk_type": "pd-standard",
    "boot_disk_size_gb": 500,
    "restart_job_on_worker_restart": True,
    "network": NETWORK,
    "reserved_ip_ranges": ["range"],
    "nfs_mounts": [{"server": "10.0.0.1", "path": "/share", "mount_point": "share"}],
    "encryption_spec_key_name": "projects/p/locations/l/keyRings/r/cryptoKeys/k",
    "tensorboard": "projects/p/locations/l/tensorboards/1",
    "enable_web_access": True,
    "labels": {"team": "vision"},
    "persistent_resource_id": "kept",
    "reservation_affinity_type": "SPECIFIC_RESERVATION",
    "reservation_affinity_key": "compute.googleapis.com/reservation-name",
    "reservation_affinity_values": ["projects/p/zones/z/reservations/r"],
}
PEERING = [{"domain": "a.example.", "target_project": "p", "target_network": "n"}]
FLEX = {"strategy": "FLEX_START", "max_wait_duration": "600s"}
PSC = {"psc_interface_config": {"network_attachment": "a", "dns_peering_configs": PEERING}}


@pytest.mark.slow
@pytest.mark.parametrize("options", [EVERYTHING, {**FLEX, **PSC}, {"strategy": "SPOT"}])
def test_it_agrees_with_googles_wrapper_field_by_field(options):
    from google_cloud_pipeline_components.container.v1.gcp_launcher.utils import json_util
    from google_cloud_pipeline_components.v1 import custom_job

    shared = {"service_account": ACCOUNT, "base_output_directory": "gs://b/out", "timeout": "3600s"}
    env = [{"name": "A", "value": "1"}]
    wrapped = custom_job.create_custom_training_job_from_component(
        train, replica_count=3, env=env, **L4, **shared, **options
    )
    compiler.Compiler().compile(
        dsl.pipeline(lambda: wrapped() and None, name="theirs"), "theirs.yaml"
    )
    ir = read_ir("theirs.yaml")
    (component,) = ir["components"].values()
    # Its defect: these have no default, yet are spliced into the payload.
    for name, empty in {"labels": {}, "reserved_ip_ranges": [], "psc_interface_config": {}}.items():
        component["inputDefinitions"]["parameters"][name].setdefault("defaultValue", empty)
    theirs = json_util.recursive_remove_empty(payload_of(ir, "train"))
    block = {
        **SELECT,
        "replicas": 3,
        "primary_pool": L4,
        "env": {"A": "1"},
        **shared,
        "vertex": options,
    }
    own = compile_to_ir(simple, block)
    for key in ("image", "command"):
        assert container_of(own, "train")[key] == container_of(ir, "train")[key]
    ours, theirs = parse_job(payload_of(own, "train")), parse_job(theirs)

    # The intended differences, which docs/vertex.md lists.
    assert ours.job_spec.scheduling.restart_job_on_worker_restart
    theirs.job_spec.scheduling.restart_job_on_worker_restart = True
    theirs.display_name = options.get("display_name", "train")
    if options.get("strategy") != "FLEX_START":
        del theirs.job_spec.scheduling.max_wait_duration
    for job in (ours, theirs):
        for pool in job.job_spec.worker_pool_specs:
            del pool.container_spec.command, pool.container_spec.args
            if job is theirs:
                pool.disk_spec.boot_disk_type = options.get("boot_disk_type", "")
    assert type(ours).to_dict(ours) == type(theirs).to_dict(theirs)


def test_the_tasks_own_settings_carry_over():
    def change(task):
        task.set_accelerator_type("NVIDIA_TESLA_T4").set_accelerator_limit(2).set_memory_limit(
            "40G"
        )
        task.set_env_variable("OWN", "1").set_retry(2).set_caching_options(False)

    ir = compile_to_ir(with_task(change), {**SELECT, "replicas": 2})
    for pool in parse_job(payload_of(ir, "train")).job_spec.worker_pool_specs:
        assert (pool.machine_spec.machine_type, pool.machine_spec.accelerator_count) == (
            "n1-highmem-8",
            2,
        )
        assert [(entry.name, entry.value) for entry in pool.container_spec.env] == [("OWN", "1")]
    task = ir["root"]["dag"]["tasks"]["train"]
    assert task["retryPolicy"]["maxRetryCount"] == 2 and not task["cachingOptions"]
    assert "resources" not in container_of(ir, "train")


@pytest.mark.parametrize(("memory", "spare_gib"), [("8Gi", 5), ("15Gi", 6), ("26Gi", 6)])
def test_a_chosen_machine_has_memory_left_for_vertexs_agents(memory, spare_gib):
    chosen = planned("vertex", replicas=2, **pool(memory=memory)).pools[0].machine_type
    assert machines.machines()[chosen].gib >= int(memory[:-2]) + spare_gib


def test_pools_may_differ():
    block = {
        **SELECT,
        "replicas": 2,
        "primary_pool": L4,
        "worker_pool": {"machine_type": "g2-standard-48"},
    }
    pools = parse_job(payload_of(compile_to_ir(simple, block), "train")).job_spec.worker_pool_specs
    assert [pool.machine_spec.accelerator_count for pool in pools] == [2, 4]
    assert planned("vertex", **block).world_size == 6


def test_a_machine_that_refuses_the_default_disk_gets_its_own():
    pools = {**pool(machine_type="n4-standard-8"), "worker_pool": {"machine_type": "n2-standard-8"}}
    job = parse_job(payload_of(compile_to_ir(simple, {**SELECT, "replicas": 2, **pools}), "train"))
    disks = [each.disk_spec.boot_disk_type for each in job.job_spec.worker_pool_specs]
    assert disks == ["hyperdisk-balanced", ""]


def test_one_replica_is_a_standard_step_of_the_machines_size():
    block = {**SELECT, "primary_pool": {"machine_type": "g2-standard-24"}}
    resources = container_of(compile_to_ir(simple, block), "train")["resources"]
    assert (resources["cpuLimit"], resources["memoryLimit"]) == (24, 96)
    assert (resources["accelerator"]["type"], resources["accelerator"]["count"]) == (
        "NVIDIA_L4",
        "2",
    )
    notes = " ".join(planned("vertex", **block).notes)
    assert (
        "comes with 2 NVIDIA_L4: filled in" in notes and "Vertex will choose the nearest" in notes
    )


def pool(**hardware):
    return {"primary_pool": hardware}


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (pool(machine_type="n1-standrd-4"), "Did you mean n1-standard-4?"),
        (pool(**{**L4, "accelerator_count": 3}), "g2-standard-24 has 2 NVIDIA_L4 GPUs, not 3"),
        (pool(**{**L4, "machine_type": "n1-standard-8"}), "n1-standard-8 takes .*T4"),
        (pool(machine_type="ct5lp-hightpu-4t"), "is a TPU machine"),
        (pool(machine_type="cloud-tpu"), "is a TPU machine"),
        ({"secret_env": {"A": "token"}}, "Custom Code Service Agent, cannot read Secret"),
        (pool(accelerator_count=1), "a count needs a type"),
        (pool(accelerator_type="t4"), "a type needs a count"),
        (
            pool(accelerator_type="NVIDIA_TELSA_T4", accelerator_count=1),
            "Did you mean NVIDIA_TESLA_T4",
        ),
        (pool(accelerator_type="nvidia.com/gpu", accelerator_count=1), "a Kubernetes resource"),
        ({**pool(**L4), "worker_pool": {"machine_type": "n1-standard-4"}}, "one pool has GPUs"),
        ({"vertex": {"strategy": "spott"}}, "Did you mean SPOT"),
        ({"vertex": {"strategy": "flex_start"}}, "flex_start needs one of"),
        ({"vertex": {"max_wait_duration": 60}}, "only `strategy: flex_start` waits"),
        ({"vertex": {"boot_disk_size_gb": 10}}, "100 to 64,000"),
        (
            {**pool(machine_type="a3-ultragpu-8g"), "vertex": {"boot_disk_type": "pd-ssd"}},
            "hyperdisk",
        ),
        ({"vertex": {"labels": {"Team": "a"}}}, "labels.Team: .*lowercase"),
        ({"vertex": {"display_name": "x" * 129}}, "at most 128"),
        ({"vertex": {"network": NETWORK, **PSC}}, "exclude each other"),
        (
            {"vertex": {"strategy": "spot", "reservation_affinity_type": "any_reservation"}},
            "never come",
        ),
        ({"vertex": {"network": "projects/my-project/global/networks/n"}}, "describe my-project"),
        (
            {"service_account": ACCOUNT, "vertex": {"tensorboard": EVERYTHING["tensorboard"]}},
            "tensorboard: it needs base_output_directory",
        ),
        ({"env": {f"V{n}": 1 for n in range(101)}}, "100 variables at most"),
        ({"secret_env": {"A": "secret/key"}}, "a Secret Manager secret"),
        ({"checkpoint_dir": "/tmp/c"}, "each machine's own disk"),
    ],
)
def test_mistakes_are_caught_offline(block, message):
    with pytest.raises(trainpool.InputError, match=message):
        planned("vertex", replicas=2, **block)


def test_an_error_gives_the_file_and_the_line(workplace):
    text = "target: vertex\ndistributed_training:\n  tasks:\n    train:\n      primary_pool:\n"
    (workplace / "c.yaml").write_text(text + "        machine_type: n1-standrd-4\n")
    with pytest.raises(
        trainpool.InputError, match=r"^c.yaml:6: primary_pool.machine_type: .*n1-standard-4"
    ):
        trainpool.plan(simple, "c.yaml")


@pytest.mark.parametrize(
    ("block", "warning"),
    [
        (pool(machine_type="n7-standard-8"), "passed on unchecked"),
        (
            pool(machine_type="a9-highgpu-8g", accelerator_type="NVIDIA_R900", accelerator_count=8),
            "NVIDIA_R900 is not in the table",
        ),
        (pool(machine_type="n1-standard-4", memory="14Gi"), "agents may leave only 9 GiB"),
        ({"vertex": {"strategy": "spot"}}, "without checkpoint_dir"),
    ],
)
def test_warnings(block, warning):
    assert warning in " ".join(planned("vertex", replicas=2, **block).warnings)


def test_what_only_kubernetes_has_is_refused_by_name():
    with pytest.raises(trainpool.InputError, match="only Kubernetes has pvcMount"):
        planned("vertex", with_task(lambda task: kubernetes.mount_pvc(task, "data", "/data")))
