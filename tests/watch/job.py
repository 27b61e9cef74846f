"""Three ranks that play the scenes named on the command line: healthy pauses, and hangs.

A hang lasts until something is written to the pipe `gate` in the working folder.
"""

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

import ray

BACKEND, PAUSE, SCENES = sys.argv[1], float(sys.argv[2]), sys.argv[3:]
HERE = Path.cwd()


def load_batch():
    (HERE / "gate").read_text()


def hold_gil():
    ctypes.PyDLL(None).read(gate := os.open(HERE / "gate", os.O_RDWR), ctypes.create_string_buffer(8), 8)
    os.close(gate)


def nap():
    time.sleep(0.2)


def keep_moving():
    for _ in range(int(PAUSE / 0.2)):
        nap()


@ray.remote(num_cpus=0)
def score(reply_to=None):
    keep_moving()
    if reply_to:
        socket.create_connection(reply_to).close()


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, rank, port):
        import torch
        import torch.distributed as dist

        self.torch, self.dist = torch, dist
        self.rank, self.device = rank, "cuda" if BACKEND == "nccl" else "cpu"
        # NCCL refuses several ranks on one GPU, unless it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        dist.init_process_group(BACKEND, init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)
        self.values = torch.ones(1 << 18, device=self.device)
        self.source = self.values.clone()
        self.first, self.second, self.pair = dist.new_group(), dist.new_group(), dist.new_group([1, 2])
        threading.Thread(target=self.dump_when_asked, daemon=True).start()

    def dump_when_asked(self):
        (HERE / f"dump-{self.rank}").read_text()
        c10d = self.torch._C._distributed_c10d
        dump = c10d._dump_nccl_trace if BACKEND == "nccl" else c10d._dump_fr_trace
        (HERE / "dumps" / f"rank_{self.rank}").write_bytes(dump(True, False, False))

    def pid(self):
        return os.getpid()

    def reduce(self, group=None):
        self.dist.all_reduce(self.values.fill_(1), group=group)
        return self.values[0].item()

    def warm_up(self):
        for group in (None, self.first, self.second):
            self.reduce(group)
        if self.rank < 2:
            for transfer in (self.dist.send, self.dist.recv)[:: 1 - 2 * self.rank]:
                transfer(self.values, 1 - self.rank)
        self.reduce()

    def late(self, by):
        """Rank 1 does something else first."""
        if self.rank == 1:
            by()
        self.reduce()

    def child_works(self):
        spin = f"import time\nend = time.time() + {PAUSE}\nwhile time.time() < end: pass"
        self.late(lambda: subprocess.run([sys.executable, "-c", spin], check=True))

    def reads_bytes(self):
        drip = f"for _ in $(seq {int(PAUSE / 0.2)}); do echo; sleep 0.2; done"
        self.late(lambda: subprocess.run(["sh", "-c", drip], stdout=subprocess.PIPE))

    def stack_changes(self):
        self.late(keep_moving)

    def awaits_a_task(self):
        self.late(lambda: ray.get(score.remote()))

    def awaits_a_server(self):
        """Rank 1 waits for a reply from a worker that is busy in one long call."""

        def ask():
            with socket.create_server(("127.0.0.1", 0)) as server:
                self.reply = score.remote(server.getsockname())
                server.accept()[0].close()

        self.late(ask)

    def rests(self):
        time.sleep(PAUSE)

    def never_calls(self):
        self.late(load_batch)

    never_calls_first = never_calls

    def holds_gil(self):
        self.late(hold_gil)

    def frozen(self):
        self.late(lambda: os.kill(os.getpid(), signal.SIGSTOP))

    def dies(self):
        self.late(lambda: os.kill(os.getpid(), signal.SIGKILL))

    def raises(self):
        self.late(lambda: {}["labels"])

    def two_groups(self):
        """Rank 0 waits for 1 and 2, but 2 only waits for 1."""
        if self.rank == 1:
            load_batch()
        if self.rank:
            self.reduce(self.pair)
        self.reduce()

    def never_sends(self):
        if self.rank == 1:
            load_batch()
            self.dist.send(self.values, 0)
        elif self.rank == 0:
            self.dist.recv(self.values, 1)

    def both_receive(self):
        if self.rank < 2:
            self.dist.recv(self.values, 1 - self.rank)
            self.dist.send(self.values, 1 - self.rank)
        self.reduce()

    def opposite_order(self):
        for group in (self.first, self.second)[:: -1 if self.rank == 1 else 1]:
            self.dist.all_reduce(self.values, group=group)
        self.reduce()

    def wrong_op(self):
        if self.rank == 1:
            self.dist.all_gather_into_tensor(self.values.repeat(3), self.values)
        else:
            self.dist.all_reduce(self.values)
        self.reduce()

    def wrong_op_after_batch(self):
        if self.rank < 2:
            pair = (self.dist.isend, self.source), (self.dist.irecv, self.values)
            for work in self.dist.batch_isend_irecv([self.dist.P2POp(*one, 1 - self.rank) for one in pair]):
                work.wait()
        self.wrong_op()

    def wrong_shape(self):
        self.dist.all_reduce(self.values.repeat(4) if self.rank == 1 else self.values)
        self.reduce()
        load_batch()

    def stuck_kernel(self):
        self.late(lambda: self.torch.cuda._sleep(10**11))  # about a minute

    def capture(self, during=lambda: None):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            self.values.copy_(self.source)
            during()
            self.dist.all_reduce(self.values)
        return graph

    def never_replays_graph(self):
        graph = self.capture()
        if self.rank == 1:
            load_batch()
        graph.replay()
        self.torch.cuda.synchronize()

    def graphs(self):
        """Captures that stay open, one beside an unfinished collective, then replays that move no counter."""
        graph = self.capture(lambda: time.sleep(PAUSE))
        other, counts = self.torch.cuda.CUDAGraph(), self.torch.zeros(8, device="cuda").add_(0)
        if self.rank == 1:
            keep_moving()
        unfinished = self.dist.all_reduce(self.values, group=self.first, async_op=True)
        with self.torch.cuda.stream(self.torch.cuda.Stream()):
            other.capture_begin()
            counts.add_(1)
            time.sleep(PAUSE * (self.rank != 1))
            other.capture_end()
        unfinished.wait()
        other.replay()
        end, votes = time.time() + PAUSE, 0
        while not votes:
            self.source[0] = float(time.time() > end)  # so that all ranks stop together
            graph.replay()
            self.torch.cuda._sleep(10**7)
            self.torch.cuda.synchronize()
            votes = self.values[0].item()
            assert self.values[1:].min().item() == self.values[1:].max().item() == 3
        assert counts.tolist() == [1] * 8


def emit(value):
    print(f"EMIT {json.dumps(value)}\n", end="", flush=True)


in_cluster = "RAY_ADDRESS" in os.environ
ray.init(include_dashboard=False, **({} if in_cluster else {"num_cpus": 1, "object_store_memory": 100 << 20}))
options = [{"resources": {f"rank-{rank}": 1}} if in_cluster else {} for rank in range(3)]
gpus = 0.3 if BACKEND == "nccl" else 0
ranks = [Trainer.options(num_gpus=gpus, **options[rank]).remote(rank, os.environ["TEST_PORT"]) for rank in range(3)]
pids = ray.get([rank.pid.remote() for rank in ranks])
for scene in SCENES:
    if scene == SCENES[0] and scene != "never_calls_first":
        ray.get([rank.warm_up.remote() for rank in ranks])
    emit({"scene": scene, "pids": pids, "at": time.time()})
    if scene == "never_called":
        calls = [rank.reduce.remote() for rank in ranks[::2]]
        load_batch()
        calls.append(ranks[1].reduce.remote())
    else:
        calls = [getattr(rank, scene).remote() for rank in ranks]
    ray.wait(calls, num_returns=3)  # unlike `ray.get`, it hides one rank's failure while the others wait
    ray.get(calls)
