"""The ordered shutdown, and that a stopped Ray stays stopped."""

import os
import signal
import sys

import pytest

from tests.harness import RAYGPU, Sandbox, wait_until

pytestmark = pytest.mark.ray

CRASH_AT_EXIT = """
    import atexit

    class Policy:
        def __init__(self):
            self.worker = ray.remote(num_cpus=0)(type("Worker", (), {"stop": lambda self: 1})).remote()
            ray.get(self.worker.stop.remote())

        def __del__(self):
            ray.kill(self.worker)

    def main():
        policy = Policy()
        held.append(policy.worker)
        atexit.register(lambda: policy)

    held = []
    atexit.register(lambda: CALL_LATE and ray.get(held[0].stop.remote()))  # older than Ray's handler, so later
    import ray
    ray.init(num_cpus=1, include_dashboard=False)
    main()
"""


def test_stock_ray_2_46_crashes_at_exit():
    with Sandbox(ray_version="2.46.0") as sandbox:
        result = sandbox.python("CALL_LATE = False", CRASH_AT_EXIT)
        assert result.code != 0 and len(sandbox.sessions()) == 2


@pytest.mark.parametrize("ray_version", ["2.46.0", None], ids=["2_46", "installed"])
def test_with_raygpu_the_same_job_exits_cleanly(ray_version):
    with Sandbox(ray_version) as sandbox:
        result = sandbox.raygpu_run([], "CALL_LATE = True", CRASH_AT_EXIT)
        assert result.code == 0 and "Traceback" not in result.stderr and "Exception ignored" not in result.stderr
        assert "The call was skipped" in result.stderr
        assert len(sandbox.sessions()) == 1


@pytest.fixture(scope="module")
def cluster():
    with Sandbox() as box:
        box.start_cluster({"num_cpus": 1}, {"num_cpus": 1, "resources": {"far": 100}})
        yield box


SAVER = """
    import os, pathlib, sys, tempfile, time
    import ray, raygpu

    SAVED = pathlib.Path(tempfile.mkdtemp(dir="."), "saved").absolute()
    SAVED.mkdir()

    @ray.remote(num_cpus=0)
    class Saver:
        def __init__(self, name, waits_for=()):
            def save():
                (SAVED.parent / name).touch()
                while not all((SAVED.parent / other).exists() for other in waits_for):
                    time.sleep(0.05)
                with open(SAVED / name, "a") as file:
                    file.write("once\\n")

            raygpu.on_shutdown(save)
            raygpu.on_shutdown(lambda: 1 / 0)

        def pid(self):
            return os.getpid()

        def spin(self):
            while True:
                time.sleep(0.01)

        def own(self, name, **options):
            self.child = Saver.options(**options).remote(name)
            return ray.get(self.child.pid.remote())

    def saver(name, waits_for=(), /, **options):
        actor = Saver.options(**options).remote(name, waits_for)
        ray.get(actor.pid.remote())
        return actor

    def saved():
        return {path.name: path.read_text().split() for path in SAVED.iterdir()}

    def is_dead(actor):
        try:
            ray.get(actor.pid.remote())
        except ray.exceptions.RayActorError:
            return True
        return False

    def dies(actor):
        # A call can overtake a kill, with or without raygpu.
        return any(is_dead(actor) or time.sleep(0.1) for _ in range(100))

    FAR = {"resources": {"far": 1}}
    ray.init(namespace="tests")
"""


def test_kills_in_a_loop_save_side_by_side_and_still_kill(cluster):
    job = """
        # No callback ends until all have begun and the loop is over.
        others = ["near", "far", "busy", "loop"]
        actors = [saver("near", others), saver("far", others, **FAR), saver("busy", others, name="busy")]
        actors[2].spin.remote()
        for actor in actors:
            ray.kill(actor)
        (SAVED.parent / "loop").touch()
        again = saver("again", name="busy")
        emit([[dies(actor) for actor in actors], saved()])
    """
    result = cluster.raygpu_run([], SAVER, job)
    assert result.value == [[True] * 3, {"near": ["once"], "far": ["once"], "busy": ["once"]}]
    assert "ZeroDivisionError" in result.stderr


def test_an_owner_takes_what_it_owns_through_the_shutdown(cluster):
    job = """
        from ray.util import placement_group, remove_placement_group

        @ray.remote(num_cpus=0)
        class AsyncOwner:
            async def own_and_leave(self):
                self.child = Saver.options(**FAR).remote("of async")
                await self.child.pid.remote()
                ray.actor.exit_actor()

        asynchronous = AsyncOwner.remote()
        left = asynchronous.own_and_leave.remote()
        killed, leaving = saver("killed"), saver("leaving")
        group = placement_group([{"CPU": 0.1}])
        grouped = saver("grouped", placement_group=group)
        for owner, name in ((killed, "of killed"), (leaving, "of leaving"), (grouped, "of grouped")):
            ray.get(owner.own.remote(name, **FAR))
        bystander = saver("bystander")
        ray.wait([left])
        ray.kill(killed)
        leaving.__ray_terminate__.remote()
        remove_placement_group(group)
        while not all(map(is_dead, (killed, leaving, grouped))) or "leaving" not in saved():
            time.sleep(0.1)
        emit([sorted(saved()), is_dead(bystander)])
    """
    saved, bystander_died = cluster.raygpu_run([], SAVER, job).value
    assert saved == ["grouped", "killed", "leaving", "of async", "of grouped", "of killed", "of leaving"]
    assert not bystander_died


def test_a_worker_that_leaves_still_flushes_its_files(cluster):
    job = """
        import psutil

        def write(_):
            sys.log = open(SAVED / "log", "w")
            sys.log.write("unflushed")
            return os.getpid()

        actor = saver("leaving")
        worker = psutil.Process(ray.get(actor.__ray_call__.remote(write)))
        actor.__ray_terminate__.remote()
        worker.wait(60)
        emit(saved())
    """
    assert cluster.raygpu_run([], SAVER, job).value == {"leaving": ["once"], "log": ["unflushed"]}


def test_detached_actors_are_left_alone_and_a_second_init_works(cluster):
    job = """
        stays, goes = saver("stays", name="stays", lifetime="detached"), saver("goes", **FAR)
        ray.get(stays.own.remote("of stays"))
        raygpu.shutdown()
        raygpu.shutdown()
        ray.kill(goes)
        emit([sorted(saved()), ray.is_initialized()])
        ray.init(namespace="tests")
        stays = ray.get_actor("stays")
        ray.get(stays.pid.remote())
        ray.kill(stays)
        second = saver("second")
        ray.shutdown()
        emit(sorted(saved()))
    """
    result = cluster.raygpu_run([], SAVER, job)
    assert result.code == 0 and result.values == [[["goes"], False], ["goes", "of stays", "second", "stays"]], result


def test_ctrl_c_in_rays_exit_handler_does_not_skip_the_shutdown(cluster):
    job = """
        import atexit, signal
        actor = saver("interrupted")
        emit(str(SAVED))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        atexit.register(signal.setitimer, signal.ITIMER_REAL, 0.1)  # Ray's handler begins by sleeping for longer
        sys.exit(3)
    """
    result = cluster.raygpu_run([], SAVER, job)
    assert result.code == 3 and "KeyboardInterrupt" in result.stderr, result
    assert os.listdir(result.values[0]) == ["interrupted"]


def test_an_import_lock_that_ctrl_c_left_held_does_not_keep_rays_threads_waiting(cluster):
    last_handler = "import _imp, atexit; atexit.register(lambda: emit(_imp.lock_held()))"
    assert cluster.raygpu_run([], last_handler, SAVER, "_imp.acquire_lock()").value is False


def test_a_helper_that_dies_is_replaced(cluster):
    job = """
        from raygpu.runtime import ray_internals

        [other] = {node["NodeID"] for node in ray.nodes()} - {ray_internals.node_id()}  # Ray 2.44 may pick either
        there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(other, soft=False)
        first, second = (saver(name, scheduling_strategy=there) for name in ("first", "second"))
        ray.kill(first)
        assert dies(first)
        own = [one for one in ray_internals.live_actors() if one["job_id"] == ray_internals.job_id()]
        [helper] = [one for one in own if one["class_name"].endswith("NodeHelper")]
        os.kill(helper["pid"], 9)
        ray.shutdown()
        emit(sorted(saved()))
    """
    assert cluster.raygpu_run([], SAVER, job).value == ["first", "second"]


def test_a_node_that_answers_late_keeps_its_helper_and_is_believed_again(cluster):
    job = """
        import signal
        from raygpu.runtime import ray_internals
        from raygpu.runtime.cluster.client import Client
        from raygpu.runtime.waits import complete

        emit(complete(Client(0.01).remote(ray_internals.node_id()).ask(os.getpid)).reason)  # a start gets twice as long
        client = Client(60)
        helper = complete(client.remote(ray_internals.node_id()).call(os.getpid))
        node = client.remote(ray_internals.node_id())
        os.kill(helper, signal.SIGSTOP)
        next(patient := node.ask(os.getpid))
        node.seconds = 0.5
        emit(complete(node.ask(os.getpid)).reason)
        node.seconds = 60
        os.kill(helper, signal.SIGCONT)
        emit([complete(patient).value, complete(node.ask(os.getpid)).value] == [helper] * 2)
    """
    late = [f"its node did not answer for {seconds} s" for seconds in (0.02, 0.5)]
    assert cluster.raygpu_run([], SAVER, job).values == [*late, True]


def test_a_callback_that_hangs_costs_one_deadline(cluster):
    job = "stuck = saver('stuck', ['never']); fine = saver('fine'); ray.shutdown(); emit(sorted(saved()))"
    result = cluster.raygpu_run(["--shutdown-timeout", "5"], SAVER, job)
    assert result.value == ["fine"] and "did not finish its shutdown callbacks" in result.stderr


@pytest.mark.parametrize("to_the_group", [False, True])
def test_run_delivers_each_signal_once(sandbox, to_the_group):
    job = """
        import signal, time
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))
        emit("ready")
        while not seen:
            time.sleep(0.01)
        time.sleep(1)
        raise SystemExit(40 + len(seen))
    """
    process = sandbox.start([*RAYGPU, "run", "--", sys.executable, sandbox.script(job)])
    process.wait_for_value()
    (os.killpg if to_the_group else os.kill)(process.pid, signal.SIGINT)
    assert process.wait().code == 41
    wait_until(lambda: not sandbox.processes(), 10, "the processes to end")
