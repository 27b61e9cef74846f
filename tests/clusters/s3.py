"""A real S3 server on loopback, which checks signatures."""

import json
import secrets
import socket
import subprocess
import sys

from tests.harness import TOOLS, Sandbox, free_port, need, wait_until

BUCKET = "runs"
_SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    return list(ports)


class Server(Sandbox):
    def __init__(self):
        self._program = TOOLS / "seaweedfs/bin/weed"
        need(self._program.exists(), "seaweedfs (make setup)")
        super().__init__()
        self._ports = free_ports(2 * len(_SERVICES))
        self.key, self.secret = secrets.token_hex(10), secrets.token_hex(20)
        endpoint = f"http://127.0.0.1:{self._ports[-2]}"
        self.variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        credentials = [{"accessKey": self.key, "secretKey": self.secret}]
        self.write(
            "s3.json", json.dumps({"identities": [{"name": "a", "credentials": credentials, "actions": ["Admin"]}]})
        )

    def up(self):
        ports = iter(self._ports)
        options = [f"-{name}.port{kind}={next(ports)}" for name in _SERVICES for kind in ("", ".grpc")]
        options += [f"-{name}.localSocket={self.root}/{name}.sock" for name in ("filer", "s3")]
        options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"]
        options += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-volume.max=100", f"-dir={self.cwd}"]
        self.process = self.start([self._program, "server", *options])
        wait_until(self._listens, 60, "the S3 server")
        self.client(f"files.exists('{BUCKET}') or files.mkdir('{BUCKET}'); files.pipe('{BUCKET}/up', b'up' * 9999)")
        return self

    def kill(self):
        self.process.popen.kill()
        self.process.wait()

    def client(self, code):
        """In a process of its own, as the library's threads would not survive the other tests' forks."""
        command = [sys.executable, "-c", f"import s3fs; files = s3fs.S3FileSystem(); {code}"]
        return subprocess.run(command, env=self.env | self.variables, check=True, stdout=subprocess.PIPE).stdout

    def copy_of(self, url):
        folder = self.root / secrets.token_hex(4)
        self.client(f"files.get({url!r}, {str(folder)!r}, recursive=True)")
        return folder

    def _listens(self):
        assert self.process.popen.poll() is None, self.process.result()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._ports[-2])) == 0
