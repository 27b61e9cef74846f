"""A small RL loop on real gloo or NCCL, unaware of raygpu. Its plan says what goes wrong, where and when."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

PLAN = json.loads(sys.argv[1])
KIND, PAUSE, FOLDER = PLAN["kind"], PLAN["pause"], Path(PLAN["folder"])
DEVICE = "cuda" if PLAN["backend"] == "nccl" else "cpu"
# Ranks share the GPU as if each had a host of its own. After a time-out, torch would wait a minute before it aborts.
ON_ONE_GPU = {"CUDA_VISIBLE_DEVICES": "0", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
ON_ONE_GPU["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "500"


def load_batch():
    time.sleep(3600)


def take_lock():
    with (lock := threading.Lock()):
        lock.acquire()


def hold_gil():
    ctypes.PyDLL(None).sleep(3600)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def check_loss():
    raise FloatingPointError("loss is NaN")


def allocate():
    raise sys.modules["torch"].OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def read_null():
    ctypes.string_at(0)


def give_up():
    os.abort()


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def leave():
    os._exit(3)


def lose_node():
    (FOLDER / "lose-node").touch()
    time.sleep(3600)


def for_a_while(work):
    end = time.monotonic() + PAUSE
    while time.monotonic() < end:
        work()


def compile_in_child():
    work = f"import time\nend = time.time() + {PAUSE}\nwhile time.time() < end: sum(range(10**6)); time.sleep(0.05)"
    subprocess.run([sys.executable, "-S", "-c", work], check=True)


def compile_in_python():
    def one_pass():
        time.sleep(0.13)
        time.sleep(0.17)
        time.sleep(0.11)

    for_a_while(one_pass)


def save_checkpoint():
    with open(FOLDER / "checkpoint", "wb", buffering=0) as stream:
        for_a_while(lambda: (stream.write(bytes(1 << 18)), time.sleep(0.1)))


def read_dataset():
    for_a_while(lambda: (Path(ray.__file__).with_name("actor.py").read_bytes(), time.sleep(0.05)))


ACTION = globals().get(PLAN["action"])  # here, as Ray sends along only the functions that a class names


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, rank):
        if PLAN["backend"] == "nccl":
            os.environ.update(ON_ONE_GPU, NCCL_HOSTID=f"rank-{rank}")
        import torch
        import torch.distributed as dist

        torch.set_num_threads(1)
        self.rank, self.torch, self.dist = rank, torch, dist

    def meet(self):
        self.strike("meet", 0)
        store = self.dist.FileStore(str(FOLDER / "store"), len(PLAN["nodes"]))
        self.dist.init_process_group(PLAN["backend"], store=store, rank=self.rank, world_size=len(PLAN["nodes"]))
        if DEVICE == "cuda":  # NCCL connects at a group's first collective
            self.dist.all_reduce(self.torch.ones(1, device=DEVICE))
        # The time-out is for training, where a busy machine cannot keep the ranks seconds apart.
        limit = {"timeout": timedelta(seconds=PLAN["timeout"])}
        self.everyone = self.dist.new_group(**limit)
        if DEVICE == "cuda" and PLAN["timeout"] < 60:  # no time-out covers connecting, so the job would never die
            self.dist.all_reduce(self.torch.ones(1, device=DEVICE), group=self.everyone)
        self.pairs = [(pair, self.dist.new_group(pair, **limit)) for pair in PLAN["pairs"]]

    def strike(self, place, step):
        if (place, step) == (PLAN["place"], PLAN["step"]) and self.rank in PLAN["struck"]:
            ACTION()

    def evaluate(self):
        raise ValueError("the test set is missing")

    def train(self, step):
        self.strike("train", step)
        gradients = self.torch.ones(64, device=DEVICE)
        if (KIND, step, [self.rank]) == ("skips", PLAN["step"], PLAN["struck"]):
            return
        for pair, group in self.pairs:
            if self.rank in pair:
                self.dist.all_reduce(gradients, group=group)
        if (KIND, step, [self.rank]) == ("other-group-first", PLAN["step"], PLAN["struck"]):
            self.dist.all_reduce(gradients)
        self.dist.all_reduce(gradients, group=self.everyone)
        if KIND == "other-group-first" and (step, [self.rank]) != (PLAN["step"], PLAN["struck"]):
            self.dist.all_reduce(gradients)
        gradients.sum().item()


@ray.remote(num_cpus=0)
class Rollout:
    def generate(self, seconds):
        time.sleep(seconds)

    def crash(self):
        be_killed()


@ray.remote(num_cpus=0)
def reward():
    time.sleep(PAUSE)


def survive(call):
    try:
        ray.get(call)
    except ray.exceptions.RayError:
        return
    raise AssertionError("it was meant to fail")


def pause(trainers):
    far = {"resources": {"far": 1}}
    if KIND == "long-rollout":
        ray.get(Rollout.options(**far).remote().generate.remote(PAUSE))
    elif KIND == "driver-pauses":
        time.sleep(PAUSE)
    elif KIND == "queued-tasks":
        one_at_a_time = PlacementGroupSchedulingStrategy(ray.util.placement_group([{"far": 1}]))
        ray.get([reward.options(scheduling_strategy=one_at_a_time, **far).remote() for _ in range(2)])
    elif KIND == "rollout-replaced":
        rollout = Rollout.options(**far).remote()
        ray.get(rollout.generate.remote(0))
        ray.kill(rollout)
        survive(Rollout.options(**far).remote().crash.remote())
        time.sleep(PAUSE)
    elif KIND == "failed-evaluation":
        survive(trainers[-1].evaluate.remote())
        time.sleep(PAUSE)


def main():
    ray.init()
    trainers = []
    for rank, node in enumerate(PLAN["nodes"]):
        # Until it has met the others, a worker has no rank but the one in its variables.
        variables = {"RANK": str(rank)} if PLAN["place"] == "meet" else {}
        trainers.append(Trainer.options(resources={node: 1}, runtime_env={"env_vars": variables}).remote(rank))
    ray.get([trainer.__ray_ready__.remote() for trainer in trainers])
    ray.get([trainer.meet.remote() for trainer in trainers])
    if PLAN["decoy"] is not None:
        survive(trainers[PLAN["decoy"]].evaluate.remote())
    for step in range(1, 6):
        if step == PLAN["step"]:
            pause(trainers)
        calls = [trainer.train.remote(step) for trainer in trainers]
        # In turn, so that the driver hears of a victim first or of nobody.
        for asked in [[calls[rank]] for rank in PLAN["order"]] or [calls]:
            ray.get(asked)
        time.sleep(0.1)


main()
