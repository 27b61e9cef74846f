"""Real jobs on two nodes: what their folders hold, and what is said when they fail."""

import os
import signal
import sys

import pytest

from raygpu.runtime.artifacts import manifest
from raygpu.runtime.artifacts.journal import saved
from raygpu.runtime.cluster.record import outcome
from tests.harness import OLDEST_RAY, RAYGPU, Sandbox, wait_until

pytestmark = pytest.mark.ray
HEAD = """
    import asyncio, os, signal, sys, time
    import ray, raygpu

    def on(node, **options):
        return ray.remote(num_cpus=0, resources={node: 1}, **options)
"""


@pytest.fixture(scope="module")
def cluster():
    with Sandbox(RAY_health_check_period_ms="300", RAY_health_check_initial_delay_ms="0") as box:
        box.nodes = box.start_cluster(*({"resources": {name: 99}, "num_gpus": 2} for name in ("near", "far")))
        yield box


def latest_run(cluster):
    return max((run for out in cluster.cwd.glob("raygpu-reports/*") for run in saved.runs(out)), key=lambda r: r.name)


def last_words(cluster, result):
    """The verdict, which must be the last thing printed, and the same when asked for again."""
    verdict = outcome.of_folder(latest_run(cluster))
    assert result.stderr.endswith(f"\n{verdict}\n"), (verdict, result)
    return verdict


def test_a_healthy_run_leaves_its_whole_record(cluster):
    job = """
        @on("far", num_gpus=0.5)
        class Trainer:
            def train(self, fails=False):
                with raygpu.range("forward"):
                    time.sleep(0.05)
                raygpu.step()
                assert not fails

            def batches(self):
                yield time.sleep(0.05)

        @on("near")
        class Rollout:
            async def generate(self):
                await asyncio.sleep(0.2)

        @on("far")
        def reward():
            time.sleep(0.05)

        ray.init(runtime_env={"env_vars": {"NCCL_DEBUG": "WARN", "NCCL_NOTE": "api_key=hunter2hunter2"}})
        trainer, rollout = Trainer.options(runtime_env={"env_vars": {"RANK": "3"}}).remote(), Rollout.remote()
        try:
            ray.get(trainer.train.remote(fails=True))
        except AssertionError:
            ray.get([trainer.train.remote(), reward.remote(), *trainer.batches.remote()])
        ray.get([rollout.generate.remote() for _ in range(3)])
        ray.kill(trainer)
        time.sleep(1)
    """
    result = cluster.run([*RAYGPU, "run", "--", sys.executable, cluster.script(HEAD, job), "--token", "hunter2hunter2"])
    folder = latest_run(cluster)
    out, run = folder.parent.parent, saved.read_run(folder)
    assert result.code == 0 and result.stderr.endswith(f"raygpu: the run's record is in {out}\n"), result
    assert manifest.read(out).reports == () and (out.parent / ".gitignore").read_text() == "*\n"
    assert (run.state, run.exit_code, run.settings["NCCL_DEBUG"]) == ("finished", 0, "WARN")
    assert {"python", "ray", "raygpu"} <= set(run.versions) and "--token" in run.command and "hunter2" not in str(run)
    found = {journal.who.role: journal for journal in saved.load(folder)}
    spans = {role: [(span.kind, span.name, span.outcome) for span in one.spans] for role, one in found.items()}
    stage, step = ("stage", "forward", "ok"), ("step", "step", "ok")
    calls = [("call", "train", "raised"), stage, step, ("call", "train", "ok"), ("call", "batches", "ok")]
    assert spans["Trainer"] == [("call", "__init__", "ok"), stage, step, *calls]
    assert spans["task"] == [("task", "reward", "ok")]
    lines = spans["driver"]
    if run.versions["ray"] == OLDEST_RAY:  # its generators wait through `ray.wait`, on the line of the second `get`
        lines = dict.fromkeys(lines)
    assert [how for _, line, how in lines if line.startswith("<module> (job")] == ["raised", "ok", "ok"]
    trainer, (*_, first, _, third), wait = found["Trainer"], found["Rollout"].spans, found["driver"].spans[-1]
    assert (trainer.who.rank, trainer.who.gpus, trainer.ending) == (3, 0.5, "stopped")
    assert trainer.spans[-1].end - trainer.spans[-1].start >= 0.05e9
    assert third.start < first.end <= wait.end and first.end - first.start >= 0.2e9
    assert not outcome.of_folder(folder).is_trouble
    assert not list(cluster.sessions()[0].glob("raygpu/*/*/journal*"))


def test_the_drivers_own_error_is_not_laid_on_what_it_survived(cluster):
    job = """
        import raygpu.auto

        @on("near", max_restarts=1)
        class Flaky:
            def work(self, dies):
                dies and os.kill(os.getpid(), signal.SIGKILL)

        def summarise():
            return {}["reward"]

        ray.init()
        try:
            try:
                ray.get((flaky := Flaky.remote()).work.remote(True))
            except ray.exceptions.RayActorError:
                pass
            summarise()
        finally:
            ray.shutdown()
    """
    verdict = last_words(cluster, cluster.python(HEAD, job))
    [culprit] = verdict.culprits
    assert (verdict.cause, culprit.worker, culprit.where.split()[0]) == ("exception", "driver", "summarise")


def test_an_error_is_followed_through_an_actor_and_a_printed_traceback(cluster):
    job = """
        import traceback

        @on("far", num_gpus=0.5)
        class Policy:
            def pid(self):
                return os.getpid()

            def train(self, other):
                sizes = f"Process {other} has 70.10 GiB memory in use. And this process has 8.00 GiB memory in use."
                raise RuntimeError(f"CUDA out of memory. Tried to allocate 2.00 GiB. {sizes}")

        @on("near")
        def runner():
            trainer, engine = (Policy.options(runtime_env={"env_vars": {"RANK": rank}}).remote() for rank in "01")
            ray.get(trainer.train.remote(ray.get(engine.pid.remote())))

        try:
            ray.get(runner.remote())
        except Exception:
            traceback.print_exc()
            sys.exit(1)
    """
    result = cluster.raygpu_run([], HEAD, job)
    verdict = last_words(cluster, result)
    assert (result.code, verdict.cause, [one.rank for one in verdict.culprits]) == (1, "cuda-oom", [0])
    assert verdict.evidence[0].startswith("Policy rank 1") and verdict.evidence[0].endswith("held 70.10 GiB")
    assert "ray_waits.py" not in result.stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_driver_has_failed_and_an_interrupted_one_has_not(cluster, number):
    job = """
        @on("far")
        class Trainer:
            def train(self):
                pass

        ray.get((trainer := Trainer.remote()).train.remote())
        emit(os.getpid())
        time.sleep(100)
    """
    process = cluster.start([*RAYGPU, "run", "--", sys.executable, cluster.script(HEAD, job)])
    os.kill(pid := process.wait_for_value(), number)
    result = process.wait()
    assert {one.who.role for one in saved.load(latest_run(cluster))} == {"driver", "Trainer"}, result
    if number == signal.SIGKILL:
        verdict = last_words(cluster, result)
        assert (verdict.cause, verdict.culprits[0].pid, "SIGKILL" in verdict.summary) == ("crash", pid, True)
    else:
        assert "FAIL" not in result.stderr and not outcome.of_folder(latest_run(cluster)).is_trouble


def test_an_unwritable_default_folder_is_a_warning(cluster):
    job = cluster.script("import ray; ray.init(); emit(1)")
    result = cluster.run(["env", "--chdir=/proc", *RAYGPU, "run", "--", sys.executable, job])
    assert result.value == 1 and result.stderr.count("raygpu:") == 1 and "record cannot be kept" in result.stderr, (
        result
    )


def test_demand_is_unmet_only_where_waiting_will_not_do(cluster):
    job = """
        from ray.util import placement_group, remove_placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside
        from raygpu.runtime.cluster import demand

        @ray.remote(num_cpus=0)
        class Holder:
            def ping(self):
                pass

        @ray.remote(num_cpus=0, num_gpus=2)
        def work():
            time.sleep(100)

        def ask(expected=True, **options):
            for _ in range(50):
                found = demand.verdict(ray.get_runtime_context().get_job_id(), 0, **options)
                if bool(found) == expected:
                    break
                time.sleep(0.2)
            emit(found and str(found))

        ray.init()
        groups = [placement_group([{"GPU": 1}] * 3, "STRICT_SPREAD")]
        ask()
        remove_placement_group(groups.pop())
        group, holder = placement_group([{"GPU": 2}], name="rollouts"), Holder.options(num_gpus=2).remote()
        inside = Holder.options(num_gpus=2, scheduling_strategy=Inside(group))
        ray.get([holder.ping.remote(), (member := inside.remote()).ping.remote()])
        late = Holder.options(num_gpus=1).remote()
        ask()
        ask(False, working=[holder._actor_id.hex()])
        ray.kill(late)
        ask(False)
        late = inside.remote()
        ask()
        ray.kill(late)
        ask(False)
        queue = [work.remote(), work.remote()]
        ask()
        ray.kill(holder)
        ask(False)
    """
    result = cluster.python(HEAD, job)
    spread, starved, queued, _, inside, _, task, behind_task = result.values
    assert spread and starved and inside and task, result
    assert "3 x (1 GPU)" in spread and "has 4 GPU on 2 nodes" in spread and "even when empty" in spread, result
    assert "actor Holder with 1 GPU" in starved and "Held by actor Holder: 2 GPU" in starved, result
    assert "Held by placement group rollouts, with Holder: 2 GPU" in starved
    assert "2 GPU of its placement group" in inside and "2 x task" in task, result
    assert queued is None and behind_task is None


def test_a_lost_node_is_named_with_its_ranks(cluster):
    """The last, as it costs the cluster its far node."""
    job = """
        @on("far", runtime_env={"env_vars": {"RANK": "5"}})
        class Trainer:
            def train(self):
                open("training", "w").close()
                time.sleep(100)

        ray.get((trainer := Trainer.remote()).train.remote())
    """
    process = cluster.start([*RAYGPU, "run", "--", sys.executable, cluster.script(HEAD, job)])
    wait_until(lambda: (cluster.cwd / "training").exists() or process.popen.poll())
    os.kill(cluster.nodes[1]["raylet_pid"], signal.SIGKILL)
    verdict = last_words(cluster, process.wait())
    assert [(one.worker, one.rank) for one in verdict.culprits] == [("Trainer", 5)]
    assert "lost with its node" in verdict.summary


def test_a_wait_begins_with_the_calls_just_before_it(cluster):
    job = """
        class SlowToSend:
            def __reduce__(self):
                return time.sleep(0.1) or (int, ())

        actor, task = on("near")(type("Actor", (), {"take": lambda self, x: x})).remote(), on("near")(lambda x: x)

        def at_once():
            ray.get([actor.take.remote(SlowToSend()), task.remote(SlowToSend())])

        def later():
            sent = actor.take.remote(SlowToSend())
            time.sleep(0.1)
            ray.get(sent)

        for _ in range(5):
            at_once(), later()
    """
    assert cluster.raygpu_run([], HEAD, job).code == 0
    (driver,) = (one for one in saved.load(latest_run(cluster)) if one.who.role == "driver")
    at_once, later = ([(s.end - s.start) / 1e9 for s in driver.spans if s.name.startswith(n)] for n in ("at_", "later"))
    assert max(at_once[1:]) >= 0.2 and min(later) < 0.1
