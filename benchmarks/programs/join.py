"""Join, do one all-reduce, and exit. With an argument, the last rank fails in the first round."""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if sys.argv[1:] and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if dist.get_rank() == dist.get_world_size() - 1:
        print(f"fault: {time.time()}", flush=True)
        raise ValueError("as asked")
    dist.all_reduce(torch.ones(1))
os.write(1, f"joined: {time.time()}\n".encode())
dist.destroy_process_group()
