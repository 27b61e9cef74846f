"""torch's profiler and memory snapshots in a Ray actor on a real GPU."""

import pickle
import sys

import pytest

from tests.harness import RAYGPU
from tests.profiling import traces

pytestmark = [pytest.mark.gpu, pytest.mark.ray]

ACTOR = """
    import ray, raygpu, torch

    @ray.remote(num_gpus=1)
    class Trainer:
        def __init__(self):
            self.counter = torch.zeros(1, device="cuda")

        def train(self, kernels):
            for _ in range(kernels):
                self.counter.add_(1)

        def capture(self):
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.train(10)

        def replay(self):
            self.graph.replay()
            return self.counter.item()

        def profile_by_hand(self):
            with torch.profiler.profile() as own:
                self.replay()
                self.train(5)
            return sum(event.device_type.name == "CUDA" for event in own.events())

        def overflow(self):
            self.kept = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
            torch.empty(1 << 40, dtype=torch.uint8, device="cuda")

    ray.init(num_gpus=1, num_cpus=2, include_dashboard=False)
    trainer = Trainer.remote()
"""


def complete_reports(sandbox, result):
    reports = traces.manifest(sandbox.cwd / "out")
    assert reports and {report["status"] for report in reports} == {"complete"}, (reports, result)
    return [sandbox.cwd / "out" / report["path"] for report in reports]


def kernels(path):
    return sum(event.get("cat") == "kernel" for event in traces.events(path))


def test_every_kernel_survives_ray_kill(sandbox):
    job = "ray.get(trainer.train.remote(100_000)); ray.kill(trainer)"
    result = sandbox.raygpu_run(["--profile", "torch", "--out", "out"], ACTOR, job)
    assert result.code == 0, result
    assert [kernels(path) for path in complete_reports(sandbox, result)] == [100_000]


def test_windows_are_exact_and_graphs_work_after_cupti_has_left(sandbox):
    result = sandbox.raygpu_run(
        ["--profile", "torch", "--steps", "3,6:8", "--step-on", "train", "--out", "out"],
        ACTOR,
        """
        ray.get(trainer.capture.remote())
        ray.get([trainer.train.remote(100) for _ in range(9)])
        counts = [ray.get(trainer.replay.remote())]
        ray.get(trainer.capture.remote())
        counts.append(ray.get(trainer.replay.remote()))
        emit([counts, ray.get(trainer.profile_by_hand.remote())])
        """,
    )
    assert result.value == [[910, 920], 16]
    found = [(traces.steps(path), kernels(path)) for path in complete_reports(sandbox, result)]
    assert found == [([3], 100), ([6, 7], 200)]


def test_kernels_that_the_step_before_has_left_in_the_queue_are_not_recorded(sandbox):
    job = """
        import raygpu, torch

        for _ in range(3):
            torch.cuda._sleep(10**9)  # half a second
            torch.ones(1, device="cuda")
            raygpu.step()
    """
    result = sandbox.raygpu_run(["--profile", "torch", "--steps", "3", "--out", "out"], job, env={"RANK": "0"})
    assert [kernels(path) for path in complete_reports(sandbox, result)] == [2]


@pytest.mark.parametrize("detach", ["--no-detach-cupti", "--detach-cupti"])
def test_a_rank_whose_last_step_closes_the_window_still_exits(sandbox, detach):
    job = """
        import raygpu, torch

        for _ in range(3):
            torch.ones(1, device="cuda")
            raygpu.step()
    """
    command = [*RAYGPU, "run", "--profile", "torch", "--steps", "3", detach, "--out", "out", "--", sys.executable]
    result = sandbox.run([*command, sandbox.script(job)], {"RANK": "0"}, timeout=45)
    assert result.code == 0, result
    assert [kernels(path) for path in complete_reports(sandbox, result)] == [1]


def test_snapshots_at_a_step_and_on_a_real_out_of_memory_error(sandbox):
    result = sandbox.raygpu_run(
        ["--profile", "memory", "--steps", "1", "--step-on", "train", "--memory-stack-depth", "2", "--out", "out"],
        ACTOR,
        "ray.get(trainer.train.remote(1)); ray.get(trainer.overflow.remote())",
    )
    assert result.code == 1 and "OutOfMemoryError" in result.stderr, result
    at_step, at_error = complete_reports(sandbox, result)
    assert at_error.name.endswith(".oom.pickle") and pickle.loads(at_step.read_bytes())["segments"]
    snapshot = pickle.loads(at_error.read_bytes())
    [kept] = [block for segment in snapshot["segments"] for block in segment["blocks"] if block["size"] == 1 << 28]
    assert len(kept["frames"]) == 2 and kept["frames"][0]["name"] == "overflow"
    assert [event["size"] for event in snapshot["device_traces"][0] if event["action"] == "oom"] == [1 << 40]

    from torch.cuda import _memory_viz

    assert "<html" in _memory_viz.trace_plot(snapshot) and "total_allocated" in _memory_viz.segsum(snapshot)
