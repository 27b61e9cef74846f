"""What setting raygpu up in a worker must and must not do to a job."""

import re
import shutil
import sys

import pytest

from tests.harness import OLDEST_RAY, RAYGPU, ROOT, Sandbox
from tests.runtime.jobs import bare_python, until_told
from tests.runtime.reports import lines_of

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster():
    with Sandbox() as box:
        box.start_cluster({"num_cpus": 1, "num_gpus": 1})
        yield box


def test_the_job_sees_its_own_runtime_env_and_can_hand_it_to_a_new_ray(sandbox):
    job = """
        import ray
        small = dict(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
        ray.init(runtime_env={"env_vars": {"A": "1"}}, **small)
        seen = dict(ray.get_runtime_context().runtime_env)
        ray.shutdown()
        ray.init(runtime_env=seen, **small)
        emit([seen, ray.get(ray.remote(lambda: dict(ray.get_runtime_context().runtime_env)).remote(), timeout=90)])
    """
    assert sandbox.raygpu_run([], job).value == [{"env_vars": {"A": "1"}}] * 2


def test_rays_own_actors_are_not_profiled(cluster, tmp_path):
    job = """
        import ray, sys
        from ray.util.queue import Queue

        queue = Queue(actor_options={"num_cpus": 0})
        queue.put(1)
        emit(ray.get(queue.actor.__ray_call__.remote(lambda _: "torch" in sys.modules)))
    """
    assert cluster.raygpu_run(["--profile", "torch", "--out", tmp_path], job).value is False
    assert lines_of(tmp_path) == []


@pytest.mark.parametrize(("devices", "expected"), [("unmasked", "devices=unmasked cannot be given"), ("keep", "ran")])
def test_a_worker_that_cannot_be_set_up_is_refused_if_a_mode_was_asked_for(cluster, devices, expected):
    cluster.write(
        "odd/sitecustomize.py",
        "from ray._private.function_manager import FunctionActorManager as Manager\n"
        "load = Manager.load_actor_class\n"
        "Manager.load_actor_class = lambda *moved: load(*moved)",
    )
    path = ":".join(filter(None, [f"{cluster.cwd}/odd", cluster.env.get("PYTHONPATH")]))  # an older Ray lies there
    job = f"""
        import ray

        @ray.remote(num_gpus=1, num_cpus=0, runtime_env={{"env_vars": {{"PYTHONPATH": "{path}"}}}})
        class Trainer:
            def train(self):
                return "ran"

        try:
            emit(ray.get((trainer := Trainer.remote()).train.remote()))
        except ray.exceptions.RayActorError as error:
            emit(str(error))
    """
    assert expected in cluster.raygpu_run(["--devices", devices], job).value


def test_a_worker_with_another_raygpu_installed_runs_the_shipped_one_alone(cluster):
    python = bare_python(cluster, "other")
    installed = next(python.parent.parent.glob("lib/*/site-packages"))
    shutil.copytree(ROOT / "raygpu", installed / "raygpu")
    with (installed / "raygpu/runtime/errors.py").open("a") as source:
        source.write("OF_ANOTHER_RELEASE = True\n")
    (installed / "early.pth").write_text("import raygpu.runtime.errors")
    job = f"""
        import ray, sys

        @ray.remote(num_cpus=0, runtime_env={{"py_executable": "{python}"}})
        def origins():
            from raygpu.runtime import errors
            files = {{getattr(module, "__file__", None) for name, module in sys.modules.items() if "raygpu" in name}}
            return [sys.executable, hasattr(errors, "OF_ANOTHER_RELEASE"), list(files)]

        emit(ray.get(origins.remote()))
    """
    assert cluster.raygpu_run([], job).value == [str(python), False, [None]]


JOBS_OWN_CONFIG = """
    import os, sys, ray

    @ray.remote(num_cpus=0)
    class Worker:
        def look(self):
            import beside_the_script
            print("from a worker", file=sys.stderr)
            return {
                "has raygpu": sys.modules["raygpu.runtime.worker.process"].this_process.worker.is_actor,
                "namespace": ray.get_runtime_context().namespace,
                "hook left behind": any("SETUP_HOOK" in name for name in os.environ),
                "has a runtime_env": ray._private.worker.global_worker.runtime_env not in ("", "{}"),
            }

        def child(self):
            child = Worker.remote()
            return ray.get(child.look.remote())

    ray.init(namespace="theirs", include_dashboard=False)
    plain, other = Worker.remote(), Worker.options(runtime_env={"env_vars": {"A": "1"}}).remote()
    emit(ray.get([plain.look.remote(), plain.child.remote(), other.look.remote(), other.child.remote()]))
"""


@pytest.mark.ray
@pytest.mark.parametrize("version", [None, OLDEST_RAY], ids=["newest", "oldest"])
def test_plain_actors_need_no_runtime_env_and_all_keep_the_jobs_config(version):
    with Sandbox(version) as box:
        box.write("scripts/beside_the_script.py", "")
        script = box.script(JOBS_OWN_CONFIG, until_told("from a worker"), name="scripts/job.py")
        result = box.run([*RAYGPU, "run", "--", sys.executable, script])
    same = {"has raygpu": True, "namespace": "theirs", "hook left behind": False}
    assert result.value == [same | {"has a runtime_env": has} for has in (False, False, True, True)]
    assert re.search(r"Worker pid=\d+.*from a worker", result.stderr), result
