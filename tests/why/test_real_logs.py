"""What a real Ray writes when a worker crashes after the job has caught another's error."""

import sys

import pytest

from raygpu.why.logs import judge_logs

JOB = """
import ctypes, os, time, traceback
import ray

@ray.remote(num_cpus=0)
class Trainer:
    def pid(self):
        return os.getpid()

    def reward(self):
        raise ValueError("a bad sample")

    def load_batch(self):
        ctypes.string_at(0)

ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
trainer = Trainer.remote()
emit(ray.get(trainer.pid.remote()))
try:
    ray.get(trainer.reward.remote())
except ValueError:
    traceback.print_exc()
for step in range(3):
    print(f"step {step} loss 0.{step}")
crashed = trainer.load_batch.remote()
ray.wait([crashed])
time.sleep(2)  # for Ray to pass the worker's last lines on
ray.get(crashed)
"""


@pytest.mark.ray
def test_a_crash_is_named_from_the_sessions_folder_and_from_the_drivers_output(sandbox):
    result = sandbox.run(
        ["bash", "-c", 'set -o pipefail; "$0" "$1" 2>&1 | tee job.log', sys.executable, sandbox.script(JOB)]
    )
    (pid,) = result.values
    (session,) = sandbox.sessions()
    verdict = judge_logs([str(session)])
    assert (verdict.cause, [(one.worker, one.pid) for one in verdict.culprits]) == ("crash", [("Trainer", pid)]), (
        verdict
    )
    assert verdict.culprits[0].where.startswith("load_batch (job"), verdict

    output = (sandbox.cwd / "job.log").read_text()
    verdict = judge_logs([str(sandbox.cwd / "job.log")])
    # On a busy machine the driver can end before the worker's lines reach it.
    assert verdict.cause == ("crash" if "SIGSEGV received" in output else "unknown"), verdict
    assert [party.pid for party in verdict.culprits] == [pid], verdict
