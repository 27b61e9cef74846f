"""A tiny GRPO job, unaware of raygpu: two trainers under DDP, a rollout actor, a reward task, a weight sync.

Its own timers are the truth that the report is held against. Rank 1 can be made slow in every fourth step, or from the
moment that a file exists.
"""

import argparse
import contextlib
import json
import os
import statistics
import time
from collections import defaultdict

import numpy as np
import ray

WORDS, WIDTH = 64, 64


def make_model():
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WORDS)
    )


def repack_sequences(seconds):
    time.sleep(seconds)


@ray.remote(num_gpus=1, num_cpus=0)
class Trainer:
    def __init__(self, rank, options):
        import torch

        self.rank, self.options, self.step = rank, options, 0
        torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{options.port}", rank=rank, world_size=2)
        self.model = torch.nn.parallel.DistributedDataParallel(make_model())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)

    def _logprobs(self, tokens):
        return self.model(tokens[:, :-1]).log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)

    def get_logprobs(self, tokens):
        import torch

        time.sleep(0.05)
        with torch.no_grad():
            return self._logprobs(torch.tensor(tokens)).numpy()

    def train(self, tokens, old, advantages):
        import torch

        self.step += 1
        tokens, old, advantages = map(torch.tensor, (tokens, old, advantages))
        if self.rank == 1 and self.options.fault == "slow" and self.step % 4 == 0:
            repack_sequences(0.8)
        if self.rank == 1 and self.options.fault == "degrade" and os.path.exists(self.options.flag):
            repack_sequences(1.0)
        for rows in torch.arange(len(tokens)).chunk(2):
            ratio = (self._logprobs(tokens[rows]) - old[rows]).exp()
            loss = -torch.min(ratio * advantages[rows, None], ratio.clamp(0.8, 1.2) * advantages[rows, None]).mean()
            time.sleep(0.05)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        torch.distributed.all_reduce(metric := loss.detach().clone())
        return float(metric)

    def get_weights(self):
        return {name: weight.numpy().copy() for name, weight in self.model.module.state_dict().items()}


@ray.remote(num_gpus=1, num_cpus=0)
class Rollout:
    def __init__(self):
        self.model = make_model()

    def generate(self, count):
        import torch

        tokens = torch.randint(WORDS, (count, 1))
        with torch.no_grad():
            for _ in range(24):
                tokens = torch.cat([tokens, torch.multinomial(self.model(tokens[:, -1]).softmax(-1), 1)], 1)
                time.sleep(0.025)
        return tokens.numpy()

    def update_weights(self, weights):
        import torch

        time.sleep(0.1)
        self.model.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})


@ray.remote(num_cpus=1)
def reward(tokens):
    time.sleep(0.3)
    return (tokens % 2 == 0).mean(1).astype("float32")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--iters", type=int, default=8)
    parser.add_argument("--fault", choices=["slow", "degrade"])
    parser.add_argument("--flag", default="degrade", help="the file that makes rank 1 slow; the job ends when it goes")
    options = parser.parse_args()
    options.flag = os.path.abspath(options.flag)
    own_ray = {"num_gpus": 4, "num_cpus": 2, "include_dashboard": False, "object_store_memory": 100 << 20}
    ray.init(**({} if "RAY_ADDRESS" in os.environ else own_ray))
    trainers, rollout = [Trainer.remote(rank, options) for rank in range(2)], Rollout.remote()
    times, was_flagged = defaultdict(list), False

    @contextlib.contextmanager
    def timer(name):
        start = time.perf_counter()
        yield
        times[name].append(time.perf_counter() - start)

    for step in range(1, options.iters + 1):
        with timer("iteration"):
            with timer("generate"):
                tokens = ray.get(rollout.generate.remote(32))
            with timer("reward"):
                scores = ray.get(reward.remote(tokens)).reshape(-1, 8)
                advantages = ((scores - scores.mean(1, keepdims=True)) / (scores.std(1, keepdims=True) + 1e-6)).ravel()
            shards = list(zip(trainers, np.split(tokens, 2), np.split(advantages, 2), strict=True))
            with timer("logprobs"):
                old = ray.get([trainer.get_logprobs.remote(some) for trainer, some, _ in shards])
            with timer("train"):
                ray.get(
                    [one.train.remote(some, logs, gains) for (one, some, gains), logs in zip(shards, old, strict=True)]
                )
            with timer("sync"):
                ray.get(rollout.update_weights.remote(trainers[0].get_weights.remote()))
        print(f"EMIT {step}\n", end="", flush=True)
        if was_flagged > (was_flagged := os.path.exists(options.flag)):
            break
    print("EMIT", json.dumps({name: 1e3 * statistics.median(all_[1:]) for name, all_ in times.items()}))


if __name__ == "__main__":
    main()
