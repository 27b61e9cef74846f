"""A cluster for many jobs: a head, a far node, and spare nodes to ruin."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

import psutil

from tests.harness import Sandbox, free_port, nsys_path, wait_until

_NODES = """
    import contextlib, json, os, sys
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for line in sys.stdin:
        name, temp, more = json.loads(line)
        os.environ.update(CHAOS_NODE=name, TMPDIR=temp)
        room = {"num_cpus": 0, "resources": {name: 999}, "object_store_memory": 80 << 20, "include_dashboard": False}
        for attempt in range(3):  # now and then a raylet never joins
            with contextlib.suppress(Exception):
                emit({"id": cluster.add_node(**room | more).node_id, "address": cluster.address})
                break
"""
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
# As on a machine of its own, nobody else sees what it keeps in Ray's folder, and it does not see the jobs' folders.
_HIDE = 'for folder in "$RAY_TMPDIR/ray" "$PWD"; do mount -t tmpfs own "$folder" || exit; done; cd /; exec "$@"'
REGISTER_SECONDS = 30
# Ray's defaults take 20 s to miss a node, and 60 s to replace a worker that died as it started.
_BRISK = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_worker_register_timeout_seconds": str(REGISTER_SECONDS),
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",
    "RAY_worker_maximum_startup_concurrency": "4",  # or one stuck worker holds up every job's start on its node
    "RAY_raylet_start_wait_time_s": "38",
}


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _blocks(node):
    wait_until(lambda: "block forever" in node.result().stdout or node.popen.poll() is not None, 120, "ray start")
    return node.popen.poll() is None


def _holds_reports(home):
    with contextlib.suppress(OSError):
        return any(not name.endswith(".entry") for name in os.listdir(home / "reports"))


class Disk:
    """A real file system, small enough to fill. Only the campaign's own mount namespace sees it."""

    def __init__(self, path):
        self.path, self._mounts = path, 0
        path.mkdir(parents=True)
        assert self._mount("-t", "tmpfs", "-o", "size=256m", "chaos"), "cannot mount a tmpfs"

    def _mount(self, *arguments):
        mounted = subprocess.run(["mount", *arguments, self.path]).returncode == 0
        self._mounts += mounted
        return mounted

    def fill(self):
        with open(self.path / "filler", "wb", buffering=0) as filler, contextlib.suppress(OSError):
            while True:
                filler.write(bytes(1 << 20))

    def make_read_only(self):
        """A second mount on top, as the kernel will not remount a disk that has files open."""
        wait_until(lambda: self._mount("--bind", "-o", "ro", self.path), 5, "a read-only mount")

    def repair(self):
        self._unmount(keep=1)
        (self.path / "filler").unlink(missing_ok=True)

    def remove(self):
        self._unmount(keep=0)

    def _unmount(self, keep):
        while self._mounts > keep:
            subprocess.run(["umount", "--lazy", self.path], check=True)
            self._mounts -= 1


class Cluster(Sandbox):
    def __init__(self):
        super().__init__(RAYGPU_NSYS=nsys_path(), **_BRISK)
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # or every job compiles raygpu anew
        self.temp_of, self.dashboard = {}, None
        self._nodes = None
        self._adding, self._idle = threading.Lock(), []

    def is_up(self):
        return self._nodes.popen.poll() is None

    def _temp(self, name, disk):
        self.temp_of[name] = (disk.path if disk else self.root) / f"t-{name}"
        self.temp_of[name].mkdir()
        return str(self.temp_of[name])

    def add_head(self, takes_submissions=False):
        self._nodes = self.start([sys.executable, self.script(_NODES)], stdin=subprocess.PIPE)
        if not takes_submissions:
            return self.add_node("head")
        port = free_port()
        self.add_node("head", include_dashboard=True, dashboard_port=port, dashboard_agent_listen_port=free_port())
        self.dashboard = f"http://127.0.0.1:{port}"

    def give_nodes_their_share(self):
        """Linux shares the CPU out by session. Each driver and each nsys has one, and all nodes' processes only one."""
        with contextlib.suppress(OSError), open(f"/proc/{self._nodes.pid}/autogroup", "w") as nice:
            nice.write("-6")  # the weight of four sessions

    def add_node(self, name, disk=None, **options):
        count = len(self._nodes.result().values)
        self._nodes.popen.stdin.write(json.dumps([name, self._temp(name, disk), options]).encode() + b"\n")
        self._nodes.popen.stdin.flush()
        node = self._nodes.wait_for_value(count + 1)
        self.env["RAY_ADDRESS"] = node["address"]
        if disk:
            (disk.path / "homes").mkdir()
            (self.sessions()[0] / "raygpu").mkdir(exist_ok=True)
            (self.sessions()[0] / "raygpu" / node["id"]).symlink_to(disk.path / "homes")

    def ray_start(self, name, disk=None, **env):
        """A node as a scheduler starts it, by `ray start --block`. The first is the head."""
        command = [*RAY, "start", "--block", "--num-cpus=0", f"--object-store-memory={80 << 20}"]
        command += [f"--resources={json.dumps({name: 999})}", "--min-worker-port=0", "--max-worker-port=0"]
        command += ["--dashboard-agent-listen-port=0"]
        if address := self.env.get("RAY_ADDRESS"):
            command = ["unshare", "--mount", "sh", "-c", _HIDE, "sh", *command, f"--address={address}"]
        else:
            address = f"127.0.0.1:{(port := free_port())}"
            command += [
                "--head",
                f"--port={port}",
                "--disable-usage-stats",
                "--include-dashboard=false",
                "--no-monitor",
            ]
            command += [f"--ray-client-server-port={free_port()}"]
        env |= {"CHAOS_NODE": name, "TMPDIR": self._temp(name, disk), "RAY_ADDRESS": None}
        for _ in range(3):  # now and then a raylet never joins
            if _blocks(node := self.start(command, env)):
                break
            signal_all(self.processes_with(CHAOS_NODE=name), signal.SIGKILL)
        assert node.popen.poll() is None, node.result()
        self.env["RAY_ADDRESS"] = address
        return node

    @contextlib.contextmanager
    def spare_node(self):
        """A node for one job alone: its name, and the disk that holds its temp folder and its workers' reports."""
        with self._adding:
            if not self._idle:
                name = f"spare{len(self.temp_of)}"
                self._idle.append((name, Disk(self.root / name)))
                self.add_node(*self._idle[0])
            spare = self._idle.pop()
        yield spare
        if spare[1].path.is_mount():
            with self._adding:
                self._idle.append(spare)

    def kill_node(self, name, disk):
        """Every process at once, and the disk with them, as when a container is stopped."""
        while victims := self.processes_with(CHAOS_NODE=name):
            signal_all(victims, signal.SIGKILL)
        disk.remove()

    def processes_with(self, **variables):
        wanted, found = {**variables, "TEST_SANDBOX": str(self.root)}.items(), []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if wanted <= (process := psutil.Process(pid)).environ().items():
                    found.append(process)
        return found

    def records(self):
        found = {}
        for node in self.sessions()[0].glob("raygpu/*"):
            with contextlib.suppress(OSError):
                found |= {home: {} for home in node.iterdir()}
        for home in found:
            with contextlib.suppress(OSError):
                found[home] = json.loads((home / "record.json").read_text())
        return found

    def homes(self):
        """The workers' folders that hold reports. A bare record is one more of Ray's logs."""
        return list(filter(_holds_reports, self.records()))

    def close(self):
        for _, disk in self._idle:
            disk.remove()
        super().close()
