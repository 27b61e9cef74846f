"""A real RL job on Ray, with no profiler: the report against the job's own timers, and `top` while it runs."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.harness import RAYGPU, Sandbox, free_port
from tests.report.training import LOOPBACK
from tests.standins.nvml import nvml_env

JOB = Path(__file__).with_name("grpo_job.py")
PHASES = {
    "generate": ["generate"],
    "reward": ["reward"],
    "logprobs": ["get_logprobs"],
    "train": ["train"],
    "sync": ["get_weights", "update_weights"],
}


def start(sandbox, *options, env=None):
    command = [*RAYGPU, "run", "--", sys.executable, JOB, "--port", free_port(), *options]
    return sandbox.start(command, LOOPBACK | (env or {}))


def ask(sandbox, *command):
    result = sandbox.run([*RAYGPU, *command, "--json"])
    assert result.code == 0, result
    return json.loads(result.stdout)


def ratios(job, found):
    """The report's times over the job's own."""
    truth, iteration = job.values[-1], found["iteration"]
    parts = {part["name"]: part["median_ms"] for part in iteration["parts"]}
    times = {phase: sum(parts.get(name, 0) for name in names) for phase, names in PHASES.items()}
    return {name: time / truth[name] for name, time in (times | {"iteration": iteration["median_ms"]}).items()}


@pytest.mark.ray
def test_the_phases_are_the_jobs_own_and_a_rank_that_is_slow_now_and_then_is_named(sandbox):
    answers = ["UtilizationRates * * 0 73 10", f"MemoryInfo * * 0 {80 << 30} {50 << 30} {30 << 30}"]
    gpus = nvml_env("pcie", answers=[*answers, "ClockInfo * * 0 1980"])
    job = start(sandbox, "--fault", "slow", "--iters", 15, env=gpus).wait()
    assert job.code == 0, job
    found = ask(sandbox, "report")
    assert ratios(job, found) == pytest.approx(dict.fromkeys([*PHASES, "iteration"], 1), abs=0.05)
    (verdict,) = found["stragglers"]
    assert (found["slowest_rank"], verdict["late_steps"], verdict["stage"]) == (1, [4, 8, 12], "train")
    assert {role["role"]: role["gpu_busy_share"] for role in found["iteration"]["roles"] if role["gpus"]} == {
        "Trainer": 0.73,
        "Rollout": 0.73,
    }
    assert found["run"]["command"].endswith("--iters 15") and "ray" in found["run"]["versions"]


@pytest.mark.ray
def test_top_names_a_rank_once_it_turns_slow_also_on_another_node(sandbox):
    sandbox.start_cluster({"num_gpus": 1}, {"num_gpus": 2})
    job = start(sandbox, "--fault", "degrade", "--iters", 1000)
    job.wait_for_value(5)
    before = ask(sandbox, "top")
    workers = [(worker["role"], worker["rank"]) for worker in before["workers"] if worker["role"] != "task"]
    assert (workers, before["slowest_rank"]) == ([("Rollout", None), ("Trainer", 0), ("Trainer", 1)], None)
    assert before["iteration"]["step"] >= 5 and before["driver"]["step"] >= 5

    flag = sandbox.write("degrade", "")
    job.wait_for_value(len(job.result().values) + 4)
    after = sandbox.run([*RAYGPU, "top", "--address", sandbox.env["RAY_ADDRESS"]])
    assert "The straggler is Trainer rank 1" in after.stdout, after
    flag.unlink()
    assert job.wait().code == 0


def healthy_runs(count):
    """For `make healthy-runs`: nobody may be named."""
    named = 0
    for number in range(1, count + 1):
        with Sandbox() as sandbox:
            job = start(sandbox).wait()
            found = ask(sandbox, "report")
            (verdict,) = found["stragglers"]
            named += verdict["status"] != "none"
            errors = {name: f"{ratio - 1:+.1%}" for name, ratio in ratios(job, found).items()}
            print(f"run {number}: {verdict['summary']} Against the job's timers: {errors}", flush=True)
    print(f"{count - named} of {count} runs name nobody")
    return named


if __name__ == "__main__":
    sys.exit(healthy_runs(int(os.environ.get("RUNS", 20))))
