"""A rank that misbehaves as told. Usage: scenario.py RESULT_FILE ORDERS

ORDERS is JSON. "torch" makes the ranks join a group: of NCCL under `make test-gpu`, and otherwise of
gloo. They first take "silent_steps" together. Other keys are "RANK" or "*", with "@ROUND" to hold
for one round only; the value is the name of a function below.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

RANK, ROUND = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
ORDERS = json.loads(sys.argv[2])
DEVICE = "cuda" if os.environ.get("TRAINPOOL_TEST_GPU") else "cpu"


def collective():
    if ORDERS.get("torch"):
        total = torch.ones(1, device=DEVICE)
        dist.all_reduce(total, group=group)
        total.item()  # NCCL's call returns at once.


def until(name):
    while not os.path.exists(name):
        time.sleep(0.02)


def succeed():
    collective()


def train():
    """For ever, in silence."""
    while True:
        collective()
        time.sleep(0.02)


def train_until_told(step_s=0.02):
    done = False
    while not done:
        time.sleep(step_s)
        done = os.path.exists("finish")
        if ORDERS.get("torch"):
            votes = torch.tensor([float(done)], device=DEVICE)
            dist.all_reduce(votes, group=group)
            done = bool(votes.item())


def train_slowly_until_told():
    train_until_told(0.04)


def save_and_fail():
    """After a second of work that is saved, and a second that is not."""
    time.sleep(1)
    Path(os.environ["TRAINPOOL_CHECKPOINT_DIR"], "step-1").touch()
    time.sleep(1)
    raise_error()


def fill_the_gpu():
    torch.empty(1 << 44, device="cuda")


def assert_on_the_gpu():
    torch.zeros(2, device="cuda")[torch.tensor([7], device="cuda")].item()


def raise_error():
    raise ValueError("shard 17 is unreadable")


def raise_after_echoes():
    """Its peers see the connection close, and exit, before it has said what is wrong."""
    try:
        raise_error()
    finally:
        dist.destroy_process_group()
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_INET, 0) as connection:
                # This fails for a listening socket, whose loss would make gloo abort.
                connection.getpeername()
                connection.shutdown(socket.SHUT_RDWR)
        until("exiting-0")


def raise_and_linger():
    threading.Thread(target=time.sleep, args=(3600,)).start()
    raise_error()


def raise_late():
    until("exiting-0")
    time.sleep(1)
    raise_error()


def write_late():
    until("finish")
    Path("last-write").touch()


def get_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def abort():
    os.abort()


def exit_6():
    sys.exit(6)


def exit_3():
    print("bad flag --frobnicate", file=sys.stderr)
    sys.exit(3)


def eat_memory():
    hoard = []
    while len(hoard) < 64:
        hoard.append(b"x" * (32 << 20))


def hang():
    time.sleep(3600)


def wait_as_under_nccl():
    """The call returns at once, and the rank then waits in code of its own."""
    dist.all_reduce(torch.ones(1, device=DEVICE), group=group, async_op=True)
    hang()


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def chatter():
    for _ in range(25):
        print("still here")
        time.sleep(0.2)


def save_on_sigterm():
    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append(1))
    print("armed")
    while not told:
        time.sleep(0.02)
    # Longer than ranks get after a failure.
    time.sleep(4)
    Path(f"saved-{RANK}").write_text(str(len(told)))


def stubborn():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("armed")
    hang()


def have_children():
    subprocess.Popen(["sleep", "3600"])
    subprocess.run(["sh", "-c", "trap '' TERM; setsid sleep 3600 &"], check=True)
    print("armed")


def have_children_and_train():
    have_children()
    train()


def handle_a_helpers_exception():
    subprocess.run([sys.executable, "-c", "1/0"], check=False)
    time.sleep(3)


def show_variables():
    Path(f"env-{RANK}.json").write_text(json.dumps(dict(os.environ)))
    collective()


def print_awkwardly():
    for number in range(2000):
        for piece in (f"line {number} ", f"of {RANK} ", "x" * 3000, "\n"):
            os.write(1, piece.encode())
    for percent in range(101):
        os.write(2, f"\r{percent}%".encode())
    os.write(2, b"\nnot UTF-8: \xff\xfe\r\nno newline")


def print_a_lot():
    block = (b"x" * 99 + b"\n") * 10_000
    for number in range(500):
        os.write(1, block if number % 2 else block.replace(b"\n", b"y"))
    print("\nprinted", file=sys.stderr)
    until("finish")


if __name__ == "__main__":
    if ORDERS.get("torch"):
        import datetime

        import torch
        import torch.distributed as dist

        if DEVICE == "cuda":
            # As a local run does for replicas, but for each rank, so that 2 x 2 fits on one GPU.
            os.environ["NCCL_HOSTID"] = f"rank-{RANK}"
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
            torch.cuda.set_device(RANK % torch.cuda.device_count())
        dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
        impatient = datetime.timedelta(seconds=ORDERS.get("group_timeout_s", 1800))
        dist.barrier(device_ids=[torch.cuda.current_device()] if DEVICE == "cuda" else None)
        group = dist.new_group(timeout=impatient)
    print(f"round {ROUND} checkpoints {os.environ.get('TRAINPOOL_CHECKPOINT_DIR')}")
    # No fault comes before every rank is up, so that each test sees one order of events.
    Path(f"up-{ROUND}-{RANK}").touch()
    for rank in range(int(os.environ["WORLD_SIZE"])):
        until(f"up-{ROUND}-{rank}")
    Path(sys.argv[1]).write_text(f"rank {RANK} round {ROUND}")
    if steps := ORDERS.get("silent_steps"):
        for _ in range(steps):
            collective()
            time.sleep(0.05)
        print("its silent steps are over")
    keys = [f"{RANK}@{ROUND}", str(RANK), f"*@{ROUND}", "*"]
    try:
        globals()[next((ORDERS[key] for key in keys if key in ORDERS), "succeed")]()
    finally:
        Path(f"exiting-{RANK}").touch()
    if ORDERS.get("torch"):
        # With no teardown, in which torch 2.4 can deadlock just after a collective.
        os._exit(0)
