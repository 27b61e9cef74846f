"""`raygpu profile` against real jobs that were started with no profiler."""

import re
import signal
import sys

import pytest

from raygpu import cli
from tests.harness import RAYGPU, free_port, nsys_path, wait_until
from tests.profiling import traces
from tests.runtime.reports import ranges_in

LOOP = """
    import os, time, ray

    def repack_sequences():
        time.sleep(0.5)

    @ray.remote(num_cpus=0)
    class Trainer:
        def __init__(self, rank, port):
            import torch

            torch.set_num_threads(1)
            torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            self.rank = rank

        def score(self, number):
            import torch

            with torch.profiler.record_function(f"iteration {number}"):
                torch.ones(2, 2) @ torch.ones(2, 2)

        def train(self, is_degraded):
            import torch

            if is_degraded and self.rank == 1:
                repack_sequences()
            torch.distributed.all_reduce(torch.ones(2, 2) @ torch.ones(2, 2))
            return torch.autograd.profiler._is_profiler_enabled

    @ray.remote(num_cpus=0)
    class Rollout:
        def generate(self):
            time.sleep(0.2)

    ray.init()
    port = os.environ["TEST_PORT"]
    trainers = [Trainer.options(resources={f"node{rank}": 1}).remote(rank, port) for rank in (0, 1)]
    rollout, number = Rollout.remote(), 0
    while not os.path.exists("stop"):
        number += 1
        ray.get(rollout.generate.remote())
        for _ in range(2):
            ray.get([trainer.score.remote(number) for trainer in trainers])
        emit(ray.get([trainer.train.remote(os.path.exists("degrade")) for trainer in trainers]))
"""


def profile(sandbox, out, *options):
    return sandbox.start([*RAYGPU, "profile", "--out", out, *options])


@pytest.mark.ray
def test_a_loop_on_two_nodes_is_profiled_again_and_again(sandbox):
    sandbox.start_cluster({"resources": {"node0": 1}}, {"resources": {"node1": 1}})
    job = sandbox.start([*RAYGPU, "run", "--", sys.executable, sandbox.script(LOOP)], {"TEST_PORT": free_port()})
    job.wait_for_value(5)

    def wait_for_profilers(on):
        seen = len(job.result().values)
        wait_until(lambda: [on, on] in job.result().values[seen:])

    result = profile(sandbox, "steps", "--steps", "2").wait()
    lines = traces.manifest(sandbox.cwd / "steps")
    assert result.code == 0 and [(line["rank"], line["status"]) for line in lines] == [(0, "complete"), (1, "complete")]
    for line in lines:
        path = sandbox.cwd / "steps" / line["path"]
        first, second = traces.steps(path)
        assert line["window"] == f"{first}-{first + 1}" and traces.count(path, "aten::mm") == 6
        assert [ranges_in(path)[name] for name in (f"iteration {first}", f"iteration {second}", "train")] == [2, 2, 2]

    (sandbox.cwd / "degrade").touch()
    result = profile(sandbox, "steps", "--seconds", "2", "--profile", "stacks").wait()
    assert result.code == 0 and result.stdout.startswith("SLOW  Trainer rank 1 spends"), result
    assert "repack_sequences" in result.stdout.splitlines()[0] and result.stdout.count("SLOW") == 1
    assert "repack_sequences" in (sandbox.cwd / "steps/flamegraph.html").read_text()
    assert [line["tool"] for line in traces.manifest(sandbox.cwd / "steps")] == ["stacks"] * 3 + ["torch"] * 2
    (sandbox.cwd / "degrade").unlink()

    killed = profile(sandbox, "killed", "--steps", "1000")
    wait_for_profilers(True)
    killed.popen.kill()
    wait_for_profilers(False)
    assert all("was ended before" in line["reason"] for line in traces.manifest(sandbox.cwd / "killed"))

    interrupted = profile(sandbox, "interrupted", "--seconds", "600", "--workers", "train*")
    wait_for_profilers(True)
    interrupted.popen.send_signal(signal.SIGINT)
    assert interrupted.wait().code == 0
    assert {line["status"] for line in traces.manifest(sandbox.cwd / "interrupted")} == {"truncated"}

    outlived = profile(sandbox, "outlived", "--steps", "1000")
    wait_for_profilers(True)
    (sandbox.cwd / "stop").touch()
    result = job.wait()
    assert result.code == 0 and "raygpu: warning" not in result.stderr, result
    assert outlived.wait().code == 0
    assert [line["reason"] for line in traces.manifest(sandbox.cwd / "outlived")] == [
        "it ends early: the worker was ending"
    ] * 2


@pytest.mark.ray
def test_nsys_in_a_job_that_was_started_ready_and_then_a_frameworks_steps(sandbox):
    script = """
        import os, time, ray, raygpu
        from raygpu.runtime.cluster.steps import Teller

        @ray.remote(num_cpus=0)
        class Trainer:
            def fit(self, folder):
                import nvtx

                number = 0
                while not os.path.exists(f"{folder}/stop"):
                    number += 1
                    nvtx.mark(f"work {number}")
                    time.sleep(0.05)
                    raygpu.step()

        @ray.remote(num_cpus=0)
        class Helper:
            def work(self, step):
                exec(compile("time.sleep(0.1)", f"/step-{step}.py", "exec"), {"time": time})

        ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
        trainer, helper = Trainer.remote(), Helper.remote()
        emit(len(ray.get([actor.__ray_ready__.remote() for actor in (trainer, helper)])))
        ray.get(trainer.fit.remote(os.getcwd()))
        teller, step = Teller(), 500
        while not os.path.exists("end"):
            teller.begin(step := step + 1)
            ray.get([helper.work.remote(step) for _ in range(1 + step % 3)])
            emit(step)
    """
    sandbox.env["RAYGPU_NSYS"] = nsys_path()
    command = [*RAYGPU, "run", "--nsys-ready", "--workers", "Trainer", "--", sys.executable, sandbox.script(script)]
    job = sandbox.start(command)
    job.wait_for_value()
    refusals = {"Helper": "raygpu run --nsys-ready", "Nobody": "The job has Helper, Trainer."}
    for pattern, said in refusals.items():
        result = profile(sandbox, "none", "--profile", "nsys", "--seconds", "1", "--workers", pattern).wait()
        assert result.code == 2 and said in result.stderr and not (sandbox.cwd / "none").exists(), result
    for _ in range(2):
        assert (result := profile(sandbox, "out", "--profile", "nsys", "--steps", "2").wait()).code == 0, result
    lines = traces.manifest(sandbox.cwd / "out")
    assert [line["status"] for line in lines] == ["complete"] * 2
    for line in lines:
        names = {f"{word} {number}" for word in ("step", "work") for number in line["window"].split("-")}
        assert set(ranges_in(sandbox.cwd / "out" / line["path"])) == {*names, "raygpu:end"}

    (sandbox.cwd / "stop").touch()
    job.wait_for_value(2)
    result = profile(sandbox, "told", "--profile", "stacks", "--steps", "2", "--workers", "Helper").wait()
    [line] = traces.manifest(sandbox.cwd / "told")
    sampled = sorted(set(re.findall(r"/step-(\d+)", (sandbox.cwd / "told" / line["path"]).read_text())))
    assert line["status"] == "complete" and len(sampled) == 2 and line["window"] == "-".join(sampled), result

    outlived = profile(sandbox, "outlived", "--profile", "stacks", "--steps", "9000", "--workers", "Helper")
    wait_until(lambda: "recording" in outlived.result().stderr)
    job.wait_for_value(len(job.result().values) + 3)
    outlived.popen.send_signal(signal.SIGSTOP)  # so that the job's own cluster is gone before it looks again
    (sandbox.cwd / "end").touch()
    result = job.wait()
    outlived.popen.send_signal(signal.SIGCONT)
    assert outlived.wait().code == 0, outlived.result()
    [line] = traces.manifest(sandbox.cwd / "outlived")
    assert line["status"] == "truncated" and line["window"].endswith(f"-{result.values[-1]}")
    assert result.code == 0 and "missing" not in result.stderr and "raygpu: warning" not in result.stderr, result
    sandbox.await_end_of_nsys()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ([], "--seconds --steps is required"),
        (["--steps", "3:5"], "expected one number"),
        (["--seconds", "nan"], "expected one number"),
        (["--seconds", "1e5"], "at most 3600"),
        (["--seconds", "1", "--profile", "stack"], "--profile: 'stack' is not one of"),
        (["--seconds", "1", "--ranks", "a"], "--ranks: expected"),
        (["--seconds", "1", "--out", "/proc/x"], "not writable"),
    ],
)
def test_bad_usage_is_refused_before_any_job_is_looked_for(capsys, options, said):
    try:
        code = cli.main(["profile", *options])
    except SystemExit as error:
        code = error.code
    assert code == 2 and said in capsys.readouterr().err


@pytest.mark.ray
def test_a_rank_that_came_after_the_constructor_can_be_chosen(sandbox):
    script = """
        import os, time, ray

        @ray.remote
        class Learner:
            def fit(self):
                os.environ["RANK"] = "3"
                time.sleep(2)
                emit("stuck")
                time.sleep(600)

        ray.init(include_dashboard=False)
        learner = Learner.remote()
        learner.fit.remote()
        time.sleep(600)
    """
    job = sandbox.start([*RAYGPU, "run", "--", sys.executable, sandbox.script(script)])
    wait_until(lambda: '"stuck"' in job.result().stdout)
    assert profile(sandbox, "out", "--seconds", "0.5", "--profile", "stacks", "--ranks", "3").wait().code == 0
    assert [line["rank"] for line in traces.manifest(sandbox.cwd / "out")] == [3]
