"""What raygpu costs a job that profiles nothing, beside stock Ray and bare Python."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from benchmarks.timing import in_turns, timed
from tests.harness import RAYGPU, ROOT, Sandbox

START_ROUNDS, CALL_ROUNDS, PYTHON_ROUNDS = 17, 60, 200

# Both drivers stay up and take turns, so that the machine's drift falls on both alike.
DRIVER = """
    import sys, time, ray

    @ray.remote(num_gpus=1, num_cpus=0)
    class Worker:
        def ping(self):
            pass

    def start(per_rank):
        def variables(rank):
            return {"runtime_env": {"env_vars": {"RANK": str(rank), "ROUND": str(time.time())}}} if per_rank else {}

        began = time.perf_counter()
        workers = [Worker.options(**variables(rank)).remote() for rank in range(8)]
        ray.get([worker.ping.remote() for worker in workers])
        taken = time.perf_counter() - began
        for worker in workers:
            ray.kill(worker)
        time.sleep(1.5)  # for Ray to refill its pool of started workers
        return taken

    def call():
        began = time.perf_counter()
        for _ in range(200):
            ray.get(steady.ping.remote())
        return (time.perf_counter() - began) / 200

    ray.init(num_gpus=9, include_dashboard=False, log_to_driver=False)
    steady = Worker.remote()
    emit(call())
    for line in sys.stdin:
        emit(eval(line))
"""


class Driver:
    def __init__(self, sandbox, prefix):
        self._process = sandbox.start([*prefix, sys.executable, sandbox.script(DRIVER)], stdin=subprocess.PIPE)
        self._answers = 1
        self._process.wait_for_value()

    def measure(self, expression):
        self._process.popen.stdin.write(f"{expression}\n".encode())
        self._process.popen.stdin.flush()
        self._answers += 1
        return self._process.wait_for_value(self._answers)


def on_ray():
    with Sandbox() as plain, Sandbox() as patched:
        stock, ours = Driver(plain, []), Driver(patched, [*RAYGPU, "run", "--devices", "unmasked", "--"])
        for title, expression, rounds, target in (
            ("actor call", "call()", CALL_ROUNDS, "at most 1.03x"),
            ("start of 8 workers with per-rank variables", "start(True)", START_ROUNDS, "at most 1.10x"),
            ("start of 8 plain actors", "start(False)", START_ROUNDS, "at most 1.10x"),
        ):
            before, after = in_turns(
                rounds, lambda e=expression: stock.measure(e), lambda e=expression: ours.measure(e)
            )
            print(
                f"{title}: {before * 1e3:.3f} ms stock, {after * 1e3:.3f} ms: {after / before:.3f}x (target: {target})"
            )


def python_start(folder, code):
    return timed(subprocess.run, [folder / "bin/python", "-c", code], check=True, env={}, cwd=folder)


def in_bare_python():
    with tempfile.TemporaryDirectory() as scratch:
        bare, hooked = Path(scratch, "bare"), Path(scratch, "hooked")
        for folder in (bare, hooked):
            venv.create(folder, symlinks=True)
        for name in ("raygpu", "raygpu.pth"):
            next(hooked.glob("lib/*/site-packages")).joinpath(name).symlink_to(ROOT / name)
        for title, code, target in (("idle start-up hook", "pass", 1), ("import raygpu", "import raygpu", 10)):
            before, after = in_turns(PYTHON_ROUNDS, python_start(bare, "pass"), python_start(hooked, code))
            extra = (after - before) * 1e3
            print(f"{title}: {before * 1e3:.2f} ms bare, {extra:+.2f} ms (target: at most +{target} ms)")


if __name__ == "__main__":
    in_bare_python()
    on_ray()
