"""The shutdown of as many workers under nsys as this machine holds, beside ten times fewer."""

import argparse
import contextlib
import shutil
import socket
import statistics
import subprocess
import sys
import time

import psutil

from tests.harness import RAYGPU, Sandbox, nsys_path
from tests.runtime.reports import lines_of

MEMORY_PER_WORKER = 900e6  # Python, Ray and nsys's four processes, while the report is being written
WORKERS_PER_CORE = 10  # with a window open, these take half of the core while they do nothing
NODES = ("left", "right")
PEAK = "driver's own memory at most, MB"

JOB = """
    import base64, os, sys, time, ray

    @ray.remote(num_cpus=0)
    class Worker:
        def record(self, size):
            import nvtx
            for _ in range(size // 4000):  # random names, so that the report is as large as what went in
                nvtx.mark(base64.b64encode(os.urandom(3000)).decode())

    count, size, nodes = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    ray.init()
    workers, busy = [], []
    for rank in range(count):
        place = {"resources": {nodes[rank % len(nodes)]: 1}, "runtime_env": {"env_vars": {"RANK": str(rank)}}}
        workers.append(Worker.options(**place).remote())
        busy.append(workers[-1].record.remote(size))
        ray.get(busy[:-4])  # started all at once, they would outlast Ray's patience on a small machine
    ray.get(busy)
    emit(os.getpid())
    sys.stdin.readline()
    ray.shutdown()
"""

IDLE_JOB = """
    import sys, ray

    @ray.remote(num_cpus=0)
    class Idle:
        pass

    count, nodes, actors = int(sys.argv[1]), sys.argv[2:], []
    ray.init()
    for number in range(count):
        actors.append(Idle.options(resources={nodes[number % len(nodes)]: 1}).remote())
        ray.get(actors[-1].__ray_ready__.remote())
    emit(count)
    sys.stdin.readline()
"""


@contextlib.contextmanager
def idle_actors(box, count):
    """Of stock Ray, in another job. All nodes share this machine's cores, and a Ray worker is never quite idle."""
    process = box.start([sys.executable, box.script(IDLE_JOB), count, *NODES], stdin=subprocess.PIPE)
    process.wait_for_value(seconds=300)
    yield
    process.popen.stdin.close()
    process.wait()


def measure(box, workers, size):
    """Times the job's end from outside, and notes the driver's memory as the bytes arrive."""
    out = box.cwd / f"reports-{workers}"
    job = [sys.executable, box.script(JOB), workers, size, *NODES]
    # Dozens of nsys share a few cores here, so each may stand still for long.
    options = ["--profile", "nsys", "--out", out, "--shutdown-timeout", 600]
    process = box.start([*RAYGPU, "run", *options, "--", *job], stdin=subprocess.PIPE)
    driver = psutil.Process(process.wait_for_value(seconds=900))
    began, copying, free, memory = time.monotonic(), None, [], []
    process.popen.stdin.close()
    while process.popen.poll() is None:
        if copying is None and any(out.glob(f".{socket.gethostname()}.*.partial")):
            copying = time.monotonic()
        try:
            usage = driver.memory_info()
            memory.append((usage.rss - usage.shared, usage.rss))
        except psutil.NoSuchProcess:
            pass
        free.append(psutil.virtual_memory().available)
        time.sleep(0.02)
    ended, lines = time.monotonic(), lines_of(out)
    assert [line["status"] for line in lines] == ["complete"] * workers, process.result()
    print(f"{workers} workers shut down in {ended - began:.1f} s", flush=True)  # the larger run takes minutes
    megabytes = sum((out / line["path"]).stat().st_size for line in lines) / 1e6
    shutil.rmtree(out)
    return {
        "workers": workers,
        "MB": megabytes,
        "saving, s": copying - began,
        "copying, s": ended - copying,
        "shutdown, s": ended - began,
        "driver's own memory before, MB": memory[0][0] / 1e6,
        PEAK: max(own for own, _ in memory) / 1e6,
        "with Ray's object store, MB": max(resident for _, resident in memory) / 1e6,
        "machine's free memory at least, MB": min(free) / 1e6,
    }


def median_of(runs, *arguments):
    results = [measure(*arguments) for _ in range(runs)]
    return {name: statistics.median(result[name] for result in results) for name in results[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    fitting = min(int(psutil.virtual_memory().available / MEMORY_PER_WORKER), psutil.cpu_count() * WORKERS_PER_CORE)
    parser.add_argument("--workers", type=int, default=max(10, fitting // 10 * 10))
    parser.add_argument("--gigabytes", type=float, default=2, help="of reports, in the larger run")
    args = parser.parse_args()
    with Sandbox(RAYGPU_NSYS=nsys_path()) as box:
        # No worker is on the driver's node. All nodes share the output's disk, so they copy straight onto it.
        box.start_cluster({"num_cpus": 0}, *({"num_cpus": 0, "resources": {name: 9999}} for name in NODES))
        size = int(args.gigabytes * 1e9 / args.workers)
        tenth = args.workers // 10
        few = median_of(3, box, tenth, size)
        with idle_actors(box, args.workers - tenth):
            crowded = median_of(3, box, tenth, size)
        many = measure(box, args.workers, size)
    print(f"{'':36}{'few':>10}{'crowded':>10}{'many':>10}")
    for name in few:
        print(f"{name:36}{few[name]:10.1f}{crowded[name]:10.1f}{many[name]:10.1f}")
    growth = {name: many[name] / few[name] for name in few}
    for name in ("shutdown, s", "copying, s"):
        beside = f"{many[name] / crowded[name]:.2f}x of the few among as many idle workers"
        print(f"{name[:-3]}: {growth[name]:.2f}x (target: at most the bytes' {growth['MB']:.2f}x); {beside}")
    print(f"driver's peak memory: {growth[PEAK]:.2f}x (target: at most 1.10x)")


if __name__ == "__main__":
    main()
