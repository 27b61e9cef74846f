"""Who can read a run's folder, and how its results reach people."""

import json
import shlex
import stat
import sys

import pytest

from tests.harness import RAYGPU, Sandbox, nsys_path

JOB = """
    import os, time, ray

    @ray.remote(num_cpus=0)
    class Trainer:
        def train(self, fails=False):
            time.sleep(0.05)
            if fails:
                raise ValueError("bad `batch` $(here)")

    ray.init()
    trainer = Trainer.options(runtime_env={"env_vars": {"RANK": "0"}}).remote()
    for _ in range(8):
        ray.get(trainer.train.remote())
"""
KEY = "T0000/B0000/a-webhooks-key"

READ_BACK = """
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("board").Reload()
    found = {tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]}
    emit(found | {tag: events.Tensors(tag)[0].tensor_proto.string_val[0].decode() for tag in events.Tags()["tensors"]})
"""


@pytest.fixture(scope="module")
def cluster():
    with Sandbox() as box:
        box.root.chmod(0o750)
        box.start_cluster({})
        yield box


@pytest.mark.ray
def test_a_failure_is_passed_on_once_and_a_team_can_read_the_folder(cluster):
    options = ["--notify", f"cat >> told.json # {KEY}", "--log-to", "wandb,tensorboard=board"]
    options += ["--share", "--out", "team/run", "--profile", "stacks"]
    result = cluster.raygpu_run(options, JOB, "ray.get(trainer.train.remote(True))")
    told, out = json.loads((cluster.cwd / "told.json").read_text()), cluster.cwd / "team/run"
    assert result.code == 1 and "warning" not in result.stderr, result
    assert (told["cause"], told["culprits"][0]["rank"], told["out"]) == ("exception", 0, str(out))

    board = cluster.python(READ_BACK).value
    assert 50 <= board["raygpu/split_ms/Trainer.train"] <= board["raygpu/iteration_ms"]
    assert "bad `batch` $(here)" in board["raygpu/verdict"] and board["raygpu/page"].endswith("report.html")
    [offline] = cluster.cwd.glob("wandb/offline-run-*")
    logged = next(offline.glob("*.wandb")).read_bytes()
    assert b"raygpu/split_ms/Trainer.train" in logged and b"bad `batch`" in logged
    assert "Trainer" in next(offline.rglob("*.html")).read_text()

    for path in [out.parent, out, *out.rglob("*")]:
        assert path.stat().st_mode & stat.S_IRGRP and not path.stat().st_mode & stat.S_IWGRP, path
        assert path.is_dir() or KEY.encode() not in path.read_bytes()
    assert not out.stat().st_mode & stat.S_IRWXO


@pytest.mark.ray
def test_a_hang_is_told_before_the_job_is_stopped_and_a_failing_command_only_warns(cluster):
    notify = "cat > hang.json; echo the hook is gone >&2; exit 7"
    options = ["--notify", notify, "--hang-after", "2", "--on-hang", "stop", "--out", "hung"]
    result = cluster.raygpu_run(options, JOB, "ray.get((one := Trainer.options(num_gpus=1).remote()).train.remote())")
    assert result.code == 124 and "--notify ended with code 7: the hook is gone" in result.stderr, result
    assert json.loads((cluster.cwd / "hang.json").read_text())["cause"] == "unschedulable"
    assert not any(path.stat().st_mode & 0o077 for path in (cluster.cwd / "hung").rglob("*"))


@pytest.mark.ray
def test_a_mistyped_pattern_is_told_while_the_job_runs(cluster):
    wait = "import pathlib\nwhile pathlib.Path('/proc/self/fd/2').read_text().count('so far') < 2: time.sleep(0.1)"
    options = ["--profile", "stacks", "--workers", "Trianer,Train*", "--step-on", "trian", "--out", "typos"]
    result = cluster.raygpu_run(options, JOB, wait)
    assert [line for line in result.stderr.splitlines() if "so far" in line] == [
        "raygpu: --workers: 'Trianer' has matched no worker so far. Did you mean 'Trainer'?",
        "raygpu: --step-on: 'trian' has matched no method so far. Did you mean 'train'?",
    ]


@pytest.mark.parametrize(("ending", "is_told"), [("exit 3", True), ("exit 0", False), ("kill -TERM $$", False)])
def test_a_command_that_fails_before_ray_is_told_too(sandbox, ending, is_told):
    sandbox.run([*RAYGPU, "run", "--notify", "cat > told.json", "--", "sh", "-c", ending])
    assert (told := sandbox.cwd / "told.json").exists() == is_told
    assert not is_told or "code 3" in json.loads(told.read_text())["summary"]


def test_a_folder_that_ray_deletes_is_warned_of(sandbox):
    inside = sandbox.root / "ray/session_1/runtime_resources/working_dir_files/_ray_pkg_1"
    inside.mkdir(parents=True)
    run = f"cd {inside} && {shlex.join(RAYGPU)} run"
    assert "which Ray deletes" in sandbox.run(["sh", "-c", f"{run} -- true"]).stderr
    assert sandbox.run(["sh", "-c", f"{run} --out {sandbox.cwd} -- true"]).stderr == ""


def test_sharing_opens_raygpus_own_parent_folder_and_names_any_other_that_is_closed(sandbox):
    (parent := sandbox.cwd / "raygpu-reports").mkdir(mode=0o700)
    result = sandbox.run([*RAYGPU, "run", "--share", "--", "true"])
    assert f"as {sandbox.root} is closed" in result.stderr and stat.S_IMODE(parent.stat().st_mode) == 0o750


def test_nsys_reports_are_not_shared_without_a_warning(sandbox):
    run = [*RAYGPU, "run", "--profile", "nsys", "--share", "--out", "out", "--", sys.executable, "-c", "pass"]
    result = sandbox.run(run, {"RANK": 0, "RAYGPU_NSYS": nsys_path(), "HF_TOKEN": "hush-hush-hush"})
    assert "whole environment, such as HF_TOKEN" in result.stderr and "hush" not in result.stderr, result
