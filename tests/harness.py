"""Runs real jobs and real Ray clusters in private folders. Tests and benchmarks start Ray only through this."""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
SHARED = ROOT.parent / "shared"
RAYGPU = [sys.executable, "-m", "raygpu"]
NOSET = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"
OLDEST_RAY = "2.44.1"
DEFAULT_NSYS = "2025.3.1.4"
_NOT_INHERITED = ("RAY_", "RAYGPU_", "NEMO_RL_KEEP", "NRL_", "PROFILE_", "PYTEST_", "PYTHONDONTWRITEBYTECODE")
_NOT_INHERITED += ("AWS_", "FSSPEC_", "WANDB_")


def need(found, what):
    """`found`, or a skip. CI can install everything that is asked for this way, so there it is a failure."""
    if not found:
        import pytest

        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


def ray_path(version):
    """The PYTHONPATH entry that puts another Ray in front of the installed one."""
    path = TOOLS / f"ray-{version}"
    need(path.is_dir(), f"Ray {version} (make setup)")
    return str(path)


def nsys_path():
    version = os.environ.get("TEST_NSYS", DEFAULT_NSYS)
    installed = TOOLS.glob(f"nsys-{version}/nsight-compute-*/host/target-linux-x64/nsys")
    return str(need(next(installed, None) or os.environ.get("RAYGPU_NSYS") or shutil.which("nsys"), "nsys"))


def free_port():
    """Above Ray's workers' ports and below the kernel's own choices, or any process could get it before its user."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := 20000 + secrets.randbelow(12000)))
            return port


def wait_until(condition, seconds=60, what="a condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def values(self):
        """What the job passed to `emit`. It can land between a message of Ray's and that message's newline."""
        return [json.loads(text) for text in re.findall(r"(?<![ '\"])EMIT (.*)", self.stdout)]

    @property
    def value(self):
        assert self.code == 0 and len(self.values) == 1, self
        return self.values[0]

    def __repr__(self):
        return f"exit code {self.code}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"


class Process:
    """A started command. Its output goes to files, so that a surviving child cannot hold a pipe open."""

    def __init__(self, command, env, cwd, logs, stdin=None):
        self._out, self._err = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.popen = subprocess.Popen(
                [str(part) for part in command],
                env=env,
                cwd=cwd,
                stdin=stdin or subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
            )
        self.pid = self.popen.pid

    def result(self):
        return Result(self.popen.poll(), self._out.read_text(errors="replace"), self._err.read_text(errors="replace"))

    def wait_for_value(self, count=1, seconds=120):
        """The `count`-th thing that the job emits."""
        wait_until(lambda: len(self.result().values) >= count or self.popen.poll() is not None, seconds, "output")
        assert len(self.result().values) >= count, self.result()
        return self.result().values[count - 1]

    def wait(self, timeout=180):
        try:
            self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s: {self.result()}") from None
        return self.result()


class Sandbox:
    """A home, a temp folder and a working folder of its own. Closing it ends every process that it started."""

    defaults = {}  # noqa: RUF012

    def __init__(self, ray_version=None, **env):
        # Short, because Ray's socket paths may not pass 107 bytes.
        self.root = Path(tempfile.mkdtemp(prefix="rg", dir="/tmp"))
        self.cwd, self.tmp, home = self.root / "work", self.root / "t", self.root / "home"
        for folder in (self.cwd, self.tmp, home):
            folder.mkdir()
        # Without this file a head node asks three cloud metadata services which cloud it is on.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self.env |= {
            "HOME": str(home),
            "TMPDIR": str(self.tmp),
            "RAY_TMPDIR": str(self.root),
            "RAY_USAGE_STATS_ENABLED": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_DEDUP_LOGS": "0",
            "PYTHONUNBUFFERED": "1",
            "TEST_SANDBOX": str(self.root),
            "SPT_NOENV": "1",  # or Ray's process titles overwrite the line above in /proc
        }
        if version := ray_version or os.environ.get("TEST_RAY"):
            self.add_to_path(ray_path(version))
        self.env |= self.defaults | env
        self._count = 0

    def add_to_path(self, folder):
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), self.env.get("PYTHONPATH")]))

    def write(self, name, text):
        path = self.cwd / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def script(self, *parts, name=None):
        """A job file made of `parts`, in which `emit(value)` hands JSON back to the test."""
        self._count += 1
        emit = "def emit(value):\n    import json\n    print('EMIT ' + json.dumps(value) + '\\n', end='', flush=True)\n"
        return self.write(name or f"job{self._count}.py", "\n".join([emit, *map(textwrap.dedent, parts)]))

    def start(self, command, env=None, stdin=None):
        """Start `command`. In `env`, None removes a variable."""
        self._count += 1
        merged = {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}
        return Process(command, merged, self.cwd, self.root / f"log{self._count}", stdin)

    def run(self, command, env=None, timeout=180):
        return self.start(command, env).wait(timeout)

    def python(self, *parts, env=None):
        return self.run([sys.executable, self.script(*parts)], env)

    def raygpu_run(self, options, *parts, env=None):
        return self.run([*RAYGPU, "run", *options, "--", sys.executable, self.script(*parts)], env)

    def start_cluster(self, *nodes):
        """Start a cluster and point RAY_ADDRESS at it. A node is `Cluster.add_node` arguments, and maybe `env`."""
        nodes = [{"num_cpus": 2, "object_store_memory": 100 << 20, **node} for node in nodes]
        self.cluster = self.start([sys.executable, self.script(_CLUSTER), json.dumps(nodes)])
        started = self.cluster.wait_for_value()
        self.env["RAY_ADDRESS"] = started["address"]
        return started["nodes"]

    def sessions(self):
        return sorted(path for path in self.root.glob("ray/session_*") if not path.is_symlink())

    def processes(self):
        """The live processes that descend from this sandbox's commands."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_SANDBOX") == str(self.root):
                    found.append(process)
        return found

    def await_end_of_nsys(self, seconds=90):
        """Every session ends and its folder goes, or the failure says what has stayed."""

        def left():
            found = [str(path) for folder in (self.root, self.tmp) for path in folder.glob("raygpu-*")]
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    if process.name().startswith("nsys") or "QUADD_AGENT_PID" in process.environ():
                        found.append(f"{process.pid} {process.status()} {' '.join(process.cmdline())[:150]}")
            return found

        with contextlib.suppress(AssertionError):
            wait_until(lambda: not left(), seconds)
        assert not (stayed := left()), "\n".join(stayed)

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.root, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


_CLUSTER = """
    import json, os, sys, time
    from ray.cluster_utils import Cluster

    cluster, started = Cluster(), []
    for options in json.loads(sys.argv[1]):
        before = dict(os.environ)
        os.environ.update(options.pop("env", {}))
        node = cluster.add_node(**{"include_dashboard": False, **options})
        started.append({"id": node.node_id, "raylet_pid": node.all_processes["raylet"][0].process.pid})
        os.environ.clear()
        os.environ.update(before)
    emit({"address": cluster.address, "nodes": started})
    time.sleep(3600)
"""
