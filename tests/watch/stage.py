"""Runs job.py under `raygpu run`, and follows it from scene to scene."""

import json
import os
import sys
import time
from pathlib import Path

from tests.harness import RAYGPU, free_port, wait_until

JOB = Path(__file__).with_name("job.py")


def line_of(text):
    """Where job.py has this text."""
    return next(number for number, line in enumerate(JOB.read_text().splitlines(), 1) if text in line)


class Stage:
    def __init__(self, sandbox, options, scenes, backend="gloo", pause=0, env=None):
        self.sandbox, self.scenes, self.out = sandbox, list(scenes), sandbox.cwd / "out"
        (sandbox.cwd / "dumps").mkdir()
        for name in ("gate", "dump-0", "dump-1", "dump-2"):
            os.mkfifo(sandbox.cwd / name)
        own = {"TEST_PORT": free_port(), "NCCL_RAS_ADDR": f"localhost:{free_port()}", "GLOO_SOCKET_IFNAME": "lo"}
        command = [*RAYGPU, "run", "--out", self.out, *options, "--", sys.executable, JOB, backend, pause, *scenes]
        self.job = sandbox.start(command, own | (env or {}))

    def reach(self, scene):
        return self.job.wait_for_value(self.scenes.index(scene) + 1)

    def said(self, words, count=1, seconds=60):
        """Waits until raygpu has said this so many times, and returns the time."""

        def has_ended_or_said():
            return self.job.popen.poll() is not None or self.job.result().stderr.count(words) >= count

        try:
            wait_until(has_ended_or_said, seconds)
        finally:
            assert self.job.result().stderr.count(words) == count, self.job.result()
        return time.time()

    def saved(self):
        return json.loads(next(self.out.glob("records/*/hang.json")).read_text())

    def why(self, *arguments):
        result = self.sandbox.run([*RAYGPU, "why", "--json", *arguments])
        assert result.code in (0, 1), result
        verdict = json.loads(result.stdout)
        assert result.code == (verdict["cause"] != "none"), result
        return verdict

    def write_to(self, pipe):
        (self.sandbox.cwd / pipe).write_text("go")


def named(verdict):
    return verdict["cause"], [culprit["rank"] for culprit in verdict["culprits"]]
