"""The components of `trainpool check`. They only report facts, and the client judges them."""

from typing import Any

from kfp import dsl

from trainpool.planning.images import TORCH_IMAGE

# Each rank 0 line that starts with this has the facts so far.
PREFIX = "proved so far: "


@dsl.component(base_image=TORCH_IMAGE)  # type: ignore[untyped-decorator]
def trainpool_probe(secrets: list, checkpoints: bool, files: dsl.Output[dsl.Artifact]) -> dict:  # type: ignore[type-arg]
    import datetime
    import json
    import os
    import pathlib
    import time

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_rank, replica = int(os.environ["LOCAL_RANK"]), int(os.environ["GROUP_RANK"])
    facts = {}

    def note(**more: object) -> None:
        facts.update(more)
        if rank == 0:
            print("proved so far:", json.dumps(facts), flush=True)

    def gathered(own: object) -> "list[Any]":
        found = [None] * size
        dist.all_gather_object(found, own)
        return found

    note(ranks=size)
    import torch
    import torch.distributed as dist

    patience = datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", timeout=patience)
    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    missing = [name for name in secrets if not os.environ.get(name)]
    seen = gathered([replica, gpus, missing, local_rank < len(gpus)])
    replicas = {own[0]: own for own in seen}
    note(gpus=[own[1] for own in replicas.values()], missing=[own[2] for own in replicas.values()])

    if checkpoints:
        path = pathlib.Path(os.environ["TRAINPOOL_CHECKPOINT_DIR"], os.urandom(8).hex())
        path, problem = pathlib.Path(gathered(str(path))[0]), ""
        for who, act in ((size - 1, lambda: path.write_text("written")), (0, path.read_text)):
            try:
                if rank == who and act() not in (len("written"), "written"):
                    problem = f"replica {replica} finds other contents in {path}"
            except OSError as error:
                problem = f"replica {replica}: {error}"
            problem = next(filter(None, gathered(problem)), "")
        if rank == 0:
            path.unlink(missing_ok=True)
        note(checkpoint_problem=problem)

    group, device = None, "cpu"
    if all(own[3] for own in seen):
        torch.cuda.set_device(local_rank)
        group, device = dist.new_group(backend="nccl", timeout=patience), "cuda"
    values = torch.full((1 << (24 if device == "cuda" else 22),), rank + 1.0, device=device)
    dist.all_reduce(values, group=group)
    sums = gathered([values.min().item(), values.max().item()])
    began = time.perf_counter()
    for _ in range(3):
        dist.all_reduce(values, group=group)
    values[0].item()
    rate = 3 * 4 * len(values) / (time.perf_counter() - began)
    note(backend="nccl" if device == "cuda" else "gloo", sums=sums, bytes_per_s=rate)

    if local_rank == 0:
        os.makedirs(files.path, exist_ok=True)
        pathlib.Path(files.path, str(replica)).write_text(str(len(replicas)))
    dist.barrier()
    dist.destroy_process_group()
    return facts


_COLLECT = """\
import os, sys
folder = sys.argv[1]
names = os.listdir(folder) if os.path.isdir(folder) else []
if not names or len(names) != int(open(os.path.join(folder, names[0])).read()):
    sys.exit("of the replicas' files in the output, only these have arrived: %s" % sorted(names))
"""


@dsl.container_component  # type: ignore[untyped-decorator]
def trainpool_collect(files: dsl.Input[dsl.Artifact]):  # type: ignore[no-untyped-def]
    return dsl.ContainerSpec(image="python", command=["python3", "-c", _COLLECT, files.path])
