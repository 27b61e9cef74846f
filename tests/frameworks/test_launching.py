"""Each way to launch gives a job both its placement and its reports, or is refused with the command to use."""

import json
import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.frameworks.support import JOBS, NODE_LIST, masked_on_own_gpus, unmasked_on_own_gpus
from tests.harness import OLDEST_RAY, RAYGPU, ROOT, Sandbox, free_port, need, nsys_path
from tests.runtime.jobs import bare_python
from tests.runtime.reports import lines_of, ranges_in
from tests.standins.cuda import add_cuda

pytestmark = pytest.mark.ray
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
WORK = """
    import builtins, nvtx, os, sys
    from whereabouts import where

    @ray.remote(num_gpus=1, num_cpus=0)
    class Trainer:
        def train(self):
            with nvtx.annotate("work"):
                return where() | {"hooked": getattr(builtins, "hooked", 0), "python": sys.prefix}

    # As NeMo RL does: the driver's variables include the one that names the job's setup hook.
    trainer = Trainer.options(runtime_env={"env_vars": dict(os.environ)}).remote()
    emit([ray.get(trainer.train.remote())])
"""
KEPT = "emit([ray.get(ray.remote(num_gpus=1)(where).remote())])"


def prepared(sandbox):
    add_cuda(sandbox)
    sandbox.add_to_path(JOBS)
    sandbox.env["RAYGPU_NSYS"] = nsys_path()
    return sandbox


def under_raygpu(out):
    return [
        *RAYGPU,
        "run",
        "--devices",
        "Trainer=unmasked",
        "--profile",
        "nsys",
        "--workers",
        "Trainer",
        "--out",
        out,
        "--",
    ]


def assert_placed_and_profiled(result, out):
    assert result.code == 0 and unmasked_on_own_gpus(result.values[0]), result
    [line] = lines_of(out)
    assert line["status"] == "complete" and ranges_in(out / line["path"])["work"] == 1


@pytest.fixture(scope="module")
def cluster():
    """Started by the `ray start` command, with none of the job's variables."""
    with Sandbox() as box:
        port, dashboard = free_port(), free_port()
        resources = ["--num-cpus=2", "--num-gpus=5", f"--object-store-memory={100 << 20}"]
        ports = [f"--port={port}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={free_port()}"]
        ports += [f"--ray-client-server-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"]
        start = [*RAY, "start", "--head", "--disable-usage-stats", *resources, *ports]
        started = prepared(box).run(start, {"CUDA_VISIBLE_DEVICES": NODE_LIST})
        assert started.code == 0, started
        box.address, box.dashboard = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
        yield box


def test_a_local_ray_init(sandbox):
    start = "import ray; ray.init(num_gpus=5, num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)"
    out, job = sandbox.cwd / "local", sandbox.script(start, WORK)
    result = prepared(sandbox).run([*under_raygpu(out), sys.executable, job], {"CUDA_VISIBLE_DEVICES": NODE_LIST})
    assert_placed_and_profiled(result, out)


def test_a_cluster_that_was_started_earlier(cluster):
    out, job = cluster.cwd / "earlier", cluster.script("import ray; ray.init('auto')", WORK)
    result = cluster.run([*under_raygpu(out), sys.executable, job], {"RAY_ADDRESS": cluster.address})
    assert_placed_and_profiled(result, out)


def test_the_entry_point_of_a_submitted_job_that_has_its_own_setup_hook(cluster):
    cluster.write(
        "project/hook.py", "import builtins\ndef count(): builtins.hooked = getattr(builtins, 'hooked', 0) + 1"
    )
    cluster.script("import ray; ray.init()", WORK, KEPT, name="project/train.py")
    runtime_env = {"working_dir": "project", "worker_process_setup_hook": "hook.count"}
    out = cluster.cwd / "submitted"
    submit = [*RAY, "job", "submit", "--address", cluster.dashboard, "--runtime-env-json", json.dumps(runtime_env)]
    result = cluster.run([*submit, "--", *under_raygpu(out), sys.executable, "train.py"])
    assert_placed_and_profiled(result, out)
    assert result.values[0][0]["hooked"] == 1
    assert masked_on_own_gpus(result.values[1])  # the NOSET that Ray sets for the entry point is not the job's wish


def test_uv_run_in_a_project_that_lacks_raygpu(cluster):
    uv = need(shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv"), "uv")
    environment = bare_python(cluster).parents[1]
    cluster.write("uv/pyproject.toml", "[project]\nname = 'job'\nversion = '1'\nrequires-python = '>=3.10'\n")
    env = {"UV_PROJECT_ENVIRONMENT": str(environment), "UV_OFFLINE": "1"}  # Ray starts the workers through uv too
    cluster.script(f"import ray; ray.init(runtime_env={{'env_vars': {env}}})", WORK, name="uv/train.py")
    env |= {"RAY_ADDRESS": cluster.address, "PATH": f"{Path(uv).parent}:{cluster.env['PATH']}"}
    out = cluster.cwd / "through-uv"
    command = shlex.join(map(str, [*under_raygpu(out), uv, "run", "--no-sync", "python", "train.py"]))
    result = cluster.run(["sh", "-c", f"cd uv && exec {command}"], env)
    assert_placed_and_profiled(result, out)
    if os.environ.get("TEST_RAY") != OLDEST_RAY:  # which starts its workers without uv
        assert result.value[0]["python"] == str(environment)


def test_ray_client_is_refused_with_the_command_to_use(sandbox):
    address = f"ray://127.0.0.1:{free_port()}"
    in_code = sandbox.raygpu_run([], f"import ray; ray.init({address!r})")
    by_variable = sandbox.raygpu_run([], "emit('started')", env={"RAY_ADDRESS": address})
    for result in (in_code, by_variable):
        assert (result.code, result.values) == (2, []) and "ray job submit -- raygpu run -- " in result.stderr, result


def test_run_around_ray_job_submit_is_refused_with_the_command_to_use(sandbox):
    submit = ["ray", "job", "submit", "--address", f"http://127.0.0.1:{free_port()}"]
    result = sandbox.run([*RAYGPU, "run", "--", *submit, "--", "python", "my job.py"])
    assert result.code == 2 and f"{shlex.join(submit)} -- raygpu run -- python 'my job.py'" in result.stderr, result


def test_the_worker_group_example(sandbox):
    result = sandbox.run([sys.executable, ROOT / "examples/worker_group.py"])
    assert result.code == 0 and "sums of the ranks: [1.0, 1.0]" in result.stdout, result
    [out] = sandbox.cwd.glob("raygpu-reports/*")
    assert [(line["rank"], line["status"]) for line in lines_of(out)] == [(0, "complete"), (1, "complete")]
