"""The watch on real NCCL hangs of three ranks. With TEST_KEEP=DIR, the evidence and torch's own dumps are kept."""

import os
import shutil
import threading
import time
from pathlib import Path

import pytest

from tests.harness import RAYGPU
from tests.watch.stage import Stage, named

pytestmark = [pytest.mark.gpu, pytest.mark.ray]
HANG_AFTER = 8
TRUTH = {
    "never_calls": ("rank-absent", [1]),
    "never_calls-blocking": ("rank-absent", [1]),
    "never_calls_first": ("rank-absent", [1]),
    "never_replays_graph": ("rank-absent", [1]),
    "wrong_op": ("collective-mismatch", [1]),
    "wrong_op_after_batch": ("collective-mismatch", [1]),
    "wrong_shape": ("collective-mismatch", [1]),
    "opposite_order": ("collective-mismatch", [1]),
    "stuck_kernel": ("collective-timeout", []),
    "stuck_kernel-timed": ("rank-absent", [1]),
    "both_receive": ("collective-mismatch", [0, 1]),
    "dies": ("crash", [1]),
    "holds_gil": ("rank-absent", [1]),
}


def keep(stage, case):
    if folder := os.environ.get("TEST_KEEP"):
        for rank in range(3):  # one that is dead, or holds the GIL, takes nothing from its pipe
            threading.Thread(target=stage.write_to, args=(f"dump-{rank}",), daemon=True).start()
        time.sleep(1.5)
        for name in ("dumps", "out"):
            shutil.copytree(stage.sandbox.cwd / name, Path(folder, case, name))
        Path(folder, case, "output.txt").write_text(repr(stage.job.result()))


@pytest.mark.parametrize("case", TRUTH)
def test_the_hang_is_named_soon_after_the_threshold(sandbox, case):
    scene, _, way = case.partition("-")
    env = {"TORCH_NCCL_ENABLE_TIMING": int(way == "timed"), "TORCH_NCCL_BLOCKING_WAIT": int(way == "blocking")}
    stage = Stage(sandbox, ["--hang-after", HANG_AFTER], [scene], "nccl", env=env)
    try:
        began = stage.reach(scene)["at"]
        late = stage.said("      Fix  ", seconds=HANG_AFTER + 15) - began - HANG_AFTER
        # After a wrong shape NCCL may hang, or go on with wrong numbers. Then nothing is saved.
        verdict = stage.why() if scene == "wrong_shape" else stage.saved()
    finally:
        keep(stage, case)
    print(f"{case}: {late:.1f} s after the threshold: {verdict['summary']}")
    assert named(verdict) == TRUTH[case]
    assert late < 5
    if scene.startswith("never"):
        assert verdict["culprits"][0]["where"].startswith("load_batch (job.py:")


def test_a_job_with_cuda_graphs_is_unharmed_by_questions(sandbox):
    stage = Stage(sandbox, ["--hang-after", 6, "--on-hang", "stop"], ["graphs"] * 2, pause=9, backend="nccl")
    stage.reach("graphs")
    answers = []
    while stage.job.popen.poll() is None:
        answers.append(stage.sandbox.run([*RAYGPU, "why"]).stdout.partition("\n")[0])
    keep(stage, "graphs")
    print(*answers, sep="\n")
    assert stage.job.wait().code == 0, stage.job.result()
    assert sum(answer.startswith("OK") for answer in answers) >= 4
    assert not any(answer.startswith("HANG") for answer in answers)
