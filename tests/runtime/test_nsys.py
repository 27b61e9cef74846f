"""Real nsys around real workers: windows, Ray's own option, other interpreters, and what goes wrong at the start."""

import os
import shlex
import stat
import sys

import pytest

from tests.harness import RAYGPU, Sandbox, free_port, nsys_path
from tests.runtime.jobs import bare_python
from tests.runtime.reports import lines_of, ranges_in
from tests.standins.cuda import add_cuda

pytestmark = pytest.mark.ray

TRAINER = """
    import os, subprocess, sys, tempfile
    import ray

    @ray.remote(num_cpus=0)
    class Trainer:
        def train(self, steps):
            import nvtx, raygpu
            for number in range(1, steps + 1):
                with raygpu.range("rollout"):
                    nvtx.mark(f"work {number}")
                raygpu.step()
            return [sys.executable, tempfile.gettempdir()]

        def ranges(self, count):
            import nvtx
            for number in range(count):
                with nvtx.annotate("window"):
                    nvtx.mark(f"inside {number}")
                nvtx.mark("outside")

        def children(self):
            subprocess.run([sys.executable, "-c", "import nvtx; nvtx.mark('in a child')"], check=True)
            return ray.get(ray.remote(num_cpus=0)(lambda: "QUADD_AGENT_PID" in os.environ).remote())

    def trainer(rank, runtime_env={}, **options):
        env = {**runtime_env, "env_vars": {"RANK": str(rank), **runtime_env.get("env_vars", {})}}
        return Trainer.options(runtime_env=env, **options).remote()

    FAR = {"resources": {"far": 1}}
"""


@pytest.fixture(scope="module")
def cluster():
    with Sandbox(RAYGPU_NSYS=nsys_path()) as box:
        box.far_temp = box.root / "far 100%: é"
        box.far_temp.mkdir()
        far = {"num_cpus": 1, "resources": {"far": 9}, "env": {"TMPDIR": str(box.far_temp)}}
        box.start_cluster({"num_cpus": 1}, far)
        yield box


def test_each_window_is_a_report_of_just_its_steps_from_any_node(cluster, tmp_path):
    out = tmp_path / "100% done: é"
    job = "actors = [trainer(0), trainer(1, **FAR), trainer(2)]; emit(ray.get([a.train.remote(6) for a in actors]))"
    options = [
        "--profile",
        "nsys",
        "--steps",
        "2:4,5,50",
        "--ranks",
        "0,1,7",
        "--workers",
        "train*,Critic",
        "--out",
        out,
    ]
    result = cluster.raygpu_run(options, TRAINER, job)
    assert str(cluster.far_temp) in {temp for _, temp in result.value} <= {str(cluster.tmp), str(cluster.far_temp)}
    lines = lines_of(out)
    assert [(line["rank"], line["status"]) for line in lines] == [
        (rank, status) for rank in (0, 1) for status in ("complete", "complete", "missing")
    ], result
    for line, steps in zip(lines, [(2, 3), (5,), ()] * 2, strict=True):
        if not steps:
            assert "never reached" in line["reason"] and "6 steps" in line["reason"]
            continue
        expected = {f"{kind} {number}": 1 for kind in ("step", "work") for number in steps}
        assert ranges_in(out / line["path"]) == {**expected, "rollout": len(steps), "raygpu:end": 1}
        assert stat.S_IMODE((out / line["path"]).stat().st_mode) == 0o600
    assert "'Critic' matched no worker. Classes and names seen: Trainer" in result.stderr
    assert "no profiled worker had rank 7" in result.stderr and str(out) in result.stderr
    cluster.await_end_of_nsys()


def test_child_processes_are_recorded_and_child_tasks_are_not(cluster, tmp_path):
    job = "actor = trainer(0); emit(ray.get(actor.children.remote()))"
    assert cluster.raygpu_run(["--profile", "nsys", "--out", tmp_path], TRAINER, job).value is False
    assert ranges_in(tmp_path / "nsys/rank-0.nsys-rep")["in a child"] == 1


def test_rays_own_option_keeps_the_interpreter_and_the_jobs_capture_range(cluster, tmp_path):
    bare = bare_python(cluster)
    uv_run = shlex.join(
        [os.path.join(sys.prefix, "bin/uv"), "run", "--no-project", "--offline", "--python", str(bare), "python"]
    )
    job = f"""
        ranged = {{"t": "nvtx", "capture-range": "nvtx", "nvtx-capture": "window", "o": {str(tmp_path / "own/r_%p")!r}}}
        actors = [
            trainer(0, {{"nsight": "default"}}),
            trainer(1, {{"nsight": "default", "py_executable": {uv_run!r}}}),
            trainer(2, {{"nsight": ranged}}, **FAR),  # where TMPDIR has a %
            trainer(3, {{"nsight": {{**ranged, "capture-range-end": "stop", "o": "'never_%p'"}}}}),
        ]
        task = ray.remote(num_cpus=0, runtime_env={{"nsight": "default"}})(lambda: __import__("nvtx").mark("in a task"))
        emit(ray.get([actor.train.remote(1) for actor in actors]))
        ray.get([actors[2].ranges.remote(2), task.remote()])
        ray.kill(actors[0])
    """
    result = cluster.raygpu_run(["--out", tmp_path], TRAINER, job, env={"PATH": "/usr/bin:/bin"})
    assert [os.path.dirname(python) for python, _ in result.value[:2]] == [
        os.path.dirname(sys.executable),
        str(bare.parent),
    ]
    lines = lines_of(tmp_path)
    statuses = [(line["rank"], line["status"]) for line in lines]
    assert sorted(statuses, key=str) == [
        *[(rank, "complete") for rank in (0, 1, 2, 2)],
        (3, "missing"),
        (None, "complete"),
    ], result
    marks = {line["path"]: set(ranges_in(tmp_path / line["path"])) for line in lines if line["path"]}
    assert "work 1" in marks["nsys/rank-0.nsys-rep"] & marks["nsys/rank-1.nsys-rep"]
    assert [marks[f"nsys/rank-2.range-{n}.nsys-rep"] - {"window"} for n in (1, 2)] == [{"inside 0"}, {"inside 1"}]
    assert any("in a task" in found for found in marks.values()) and len(list((tmp_path / "own").iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "runtime_env", "cause"),
    [
        (["--profile", "nsys"], {"env_vars": {"RAYGPU_NSYS": "/no/nsys"}}, "nsys was not found"),
        (["--profile", "nsys"], {"env_vars": {"TMPDIR": "/proc"}}, "/proc is not writable"),
        ([], {"nsight": {"t": "bogus"}}, "--trace=bogus"),
        ([], {"nsight": "default", "py_executable": "no-such-python -u"}, "not found: no-such-python"),
        (["--profile", "torch"], {"nsight": "default"}, "one profiler at a time"),
    ],
)
def test_what_cannot_work_on_a_node_is_refused_before_training(cluster, options, runtime_env, cause):
    result = cluster.raygpu_run(
        options, TRAINER, f"one = trainer(0, {runtime_env}); emit(ray.get(one.train.remote(1)))"
    )
    assert (result.code, result.values) == (2, []) and cause in result.stderr, result


def test_a_slow_nsys_is_waited_for(cluster, tmp_path):
    slow = cluster.write("slow/nsys", f'#!/bin/sh\n[ "$1" != stop ] || sleep 5\nexec {shlex.quote(nsys_path())} "$@"\n')
    slow.chmod(0o700)
    job = f"""
        actor = trainer(0, {{"env_vars": {{"RAYGPU_NSYS": {str(slow)!r}}}}})
        ray.get(actor.train.remote(1))
        ray.kill(actor)
        ray.shutdown()
        emit(os.listdir({str(tmp_path / "nsys")!r}))
    """
    assert cluster.raygpu_run(["--profile", "nsys", "--out", tmp_path], TRAINER, job).value == ["rank-0.nsys-rep"]
    assert lines_of(tmp_path)[0]["status"] == "complete"


def test_ranks_under_torchrun_need_no_ray(sandbox, tmp_path):
    job = """
        import os, nvtx, raygpu
        for number in range(1, 5):
            nvtx.mark(f"rank {os.environ['RANK']} work {number}")
            raygpu.step()
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    command = [*RAYGPU, "run", "--profile", "nsys", "--steps", "3", "--out", tmp_path, "--", *torchrun]
    result = sandbox.run([*command, sandbox.script(job)], {"RAYGPU_NSYS": nsys_path()})
    assert [line["status"] for line in lines_of(tmp_path)] == ["complete"] * 2 and result.code == 0, result
    for rank in (0, 1):
        assert set(ranges_in(tmp_path / f"nsys/rank-{rank}.nsys-rep")) == {
            "step 3",
            f"rank {rank} work 3",
            "raygpu:end",
        }
    sandbox.await_end_of_nsys()


def test_a_rank_whose_gpu_is_stuck_still_exits(sandbox, tmp_path):
    job = """
        import time, nvtx, torch
        from raygpu.runtime.profiling import gpu_queue
        gpu_queue.WAIT_SECONDS = 0.1
        torch.cuda.gpu_in_use()
        torch.cuda.synchronize = lambda device: time.sleep(600)
        nvtx.mark("work")
        raise SystemExit(6)
    """
    add_cuda(sandbox)
    env = {"RAYGPU_NSYS": nsys_path(), "RANK": "0"}
    assert sandbox.raygpu_run(["--profile", "nsys", "--out", tmp_path], job, env=env).code == 6
    assert "work" in ranges_in(tmp_path / lines_of(tmp_path)[0]["path"])
